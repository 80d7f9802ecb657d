"""What Lockstep needs from a tokenizer, whichever file it comes from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property

from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import ModelFiles
from lockstep.errors import ModelError

_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer(ABC):
    digest: str  # of the vocabulary's file
    special_ids: dict[str, int]  # the markers, by their text
    adds_leading_space: bool  # to the start of a text, which decoding takes off again

    def __init__(self, settings: Config) -> None:
        self.settings = settings
        # bos_token, eos_token and the like.
        self.named_tokens = {
            key: text
            for key, value in settings.values.items()
            if key.endswith("_token") and (text := token_text(value))
        }

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A marker's text becomes its id. `add_special_tokens` adds BOS if the model wants it."""

    @abstractmethod
    def encode_plain(self, text: str, *, at_start: bool) -> list[int]:
        """Everything stays text. `at_start` says that no marker comes before it."""

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text. Empty for an id that only pads the model's table."""

    @abstractmethod
    def pieces(self) -> Iterable[str]:
        """Every token, as the vocabulary spells it."""

    @abstractmethod
    def piece_id(self, piece: str) -> int | None: ...

    @cached_property
    def max_token_chars(self) -> int:
        return max(map(len, self.pieces()))

    @cached_property
    def marker_pattern(self) -> re.Pattern[str]:
        return any_of(self.special_ids)

    @cached_property
    def marker_ids(self) -> frozenset[int]:
        return frozenset(self.special_ids.values())

    def encode_around_markers(self, text: str, guard: str = "") -> list[int]:
        """Encodes the markers, and the plain text between them with each `guard` taken out."""
        ids: list[int] = []
        for index, part in enumerate(self.marker_pattern.split(text)):
            if index % 2:
                ids.append(self.special_ids[part])
            elif part:
                ids += self.encode_plain(part.replace(guard, ""), at_start=index == 0)
        return ids

    def decode(self, token_ids: Iterable[int]) -> str:
        text = b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_leading_space else text


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Finds the longest of the texts at each place, as its one group."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def token_text(value: object) -> str | None:
    """A token as a config gives it: a string, or an object with `content`."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None


def sentencepiece_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def load_tokenizer(files: ModelFiles) -> Tokenizer:
    settings = Config(
        "tokenizer_config.json",
        files.config("special_tokens_map.json").values
        | files.config("tokenizer_config.json").values,
    )
    if path := files.find("tokenizer.json"):
        from lockstep.text.json_tokenizer import JsonTokenizer

        return JsonTokenizer(path, settings)
    if path := files.find("tokenizer.model"):
        from lockstep.text.sentencepiece_tokenizer import SentencePieceTokenizer

        return SentencePieceTokenizer(path, settings, files.config("added_tokens.json"))
    raise ModelError(f"{files.name} has neither tokenizer.json nor tokenizer.model")
