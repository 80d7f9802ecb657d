"""Reads the settings in the files beside a vocabulary, with transformers' precedence."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import ModelFiles

_TOKEN_ID = re.compile(r"[0-9]{1,8}")


class AddedToken(NamedTuple):
    text: str
    is_special: bool
    lstrip: bool = False  # it swallows the white space before it
    rstrip: bool = False


class TokenizerSettings(Config):
    def __init__(self, filename: str, values: Mapping[str, Any]) -> None:
        super().__init__(filename, values)
        # bos_token, eos_token and the like.
        self.named_tokens = {
            key: text
            for key, value in self.values.items()
            if key.endswith("_token") and (text := _text_of(value))
        }
        self.special_texts = list(self.named_tokens.values())
        for key in ("additional_special_tokens", "extra_special_tokens"):
            extra = self.values.get(key)
            listed = extra.values() if isinstance(extra, dict) else extra
            if isinstance(extra, dict | list):
                self.special_texts += filter(None, map(_text_of, listed or ()))
        self.added_tokens: dict[int, AddedToken] = {}

    @classmethod
    def read(cls, files: ModelFiles) -> Self:
        main, older = files.config("tokenizer_config.json"), files.config("special_tokens_map.json")
        is_recent = "added_tokens_decoder" in main
        settings = cls(
            main.filename, older.values | main.values if is_recent else main.values | older.values
        )
        settings.added_tokens = settings._read_added_tokens(files.config("added_tokens.json"))
        return settings

    def _read_added_tokens(self, by_text: Config) -> dict[int, AddedToken]:
        added = {
            id: AddedToken(text, is_special=False)
            for text in by_text.values
            for id in by_text.token_ids(text)
        }
        by_id = self.section("added_tokens_decoder")
        for key, value in by_id.values.items():
            if not (_TOKEN_ID.fullmatch(key) and (text := _text_of(value))):
                raise ModelError(
                    f"added_tokens_decoder in {self.filename} has a bad entry {shown(key)}"
                )
            flags = (
                by_id.section(key).flag(name, False) for name in ("special", "lstrip", "rstrip")
            )
            added[int(key)] = AddedToken(text, *flags)
        return dict(sorted(added.items()))


def _text_of(value: object) -> str | None:
    """Returns the text of a token that a config gives as a string or as an object."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None
