"""Provides tokenizers for models whose ids are not all text."""

from collections.abc import Iterable
from typing import NoReturn

from lockstep.base.errors import RequestError
from lockstep.media.modalities import Modalities
from lockstep.text.tokenizers.base import NO_TAGS, Tags, Tokenizer
from lockstep.text.tokenizers.settings import TokenizerSettings


class TextOnlyTokenizer(Tokenizer):
    """Spells only the ids that are text, so that no echo, logprob or grammar sees the others."""

    def __init__(self, whole: Tokenizer, modalities: Modalities) -> None:
        super().__init__(whole.settings)
        self._whole = whole
        self._kind_of = modalities.kind_of
        self.digest = whole.digest
        self.named_tokens = whole.named_tokens
        self.added_tokens = whole.added_tokens
        self.adds_leading_space = whole.adds_leading_space
        self.is_byte_level = whole.is_byte_level

    def piece(self, token_id: int) -> str:
        return self._whole.piece(token_id) if self._kind_of(token_id) == "text" else ""

    def token_bytes(self, token_id: int) -> bytes:
        return self._whole.token_bytes(token_id) if self._kind_of(token_id) == "text" else b""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self._whole.encode(text, add_special_tokens=add_special_tokens)

    def encode_plain(self, text: str, *, at_start: bool, tags: Tags = NO_TAGS) -> list[int]:
        return self._whole.encode_plain(text, at_start=at_start, tags=tags)

    def encode_continuation(self, text: str) -> list[int]:
        return self._whole.encode_continuation(text)

    def holds_special_token(self, text: str) -> bool:
        return self._whole.holds_special_token(text)

    def pieces(self) -> Iterable[str]:
        return self._whole.pieces()

    def piece_id(self, piece: str) -> int | None:
        return self._whole.piece_id(piece)


class NoTokenizer(Tokenizer):
    """The tokenizer of a checkpoint that has none. It refuses all text."""

    digest = ""
    adds_leading_space = False

    def __init__(self) -> None:
        super().__init__(TokenizerSettings("tokenizer_config.json", {}))
        self.added_tokens = {}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        _refuse_text()

    def encode_plain(self, text: str, *, at_start: bool, tags: Tags = NO_TAGS) -> list[int]:
        _refuse_text()

    def encode_continuation(self, text: str) -> list[int]:
        _refuse_text()

    def piece(self, token_id: int) -> str:
        return ""

    def token_bytes(self, token_id: int) -> bytes:
        return b""

    def pieces(self) -> Iterable[str]:
        return [""]

    def piece_id(self, piece: str) -> int | None:
        return None


def text_only(tokenizer: Tokenizer, modalities: Modalities) -> Tokenizer:
    return tokenizer if modalities.is_text_only else TextOnlyTokenizer(tokenizer, modalities)


def _refuse_text() -> NoReturn:
    raise RequestError("this model has no tokenizer, so it takes token ids and no text")
