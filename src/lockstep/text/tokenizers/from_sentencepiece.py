"""Wraps a SentencePiece `tokenizer.model`, with Llama's conventions for special tokens."""

import hashlib
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Self

from sentencepiece import SentencePieceProcessor

from lockstep.base.errors import ModelError, one_line
from lockstep.checkpoint.contents import read_bytes
from lockstep.text.tokenizers.base import NO_TAGS, Tags, Tokenizer, any_of, sentencepiece_bytes
from lockstep.text.tokenizers.settings import AddedToken, TokenizerSettings

# Protobuf merges what is appended to a message. This turns normalizer_spec.add_dummy_prefix off.
_NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


class SentencePieceTokenizer(Tokenizer):
    def __init__(
        self,
        source: bytes,
        digest: str,
        origin: str,
        settings: TokenizerSettings,
        *,
        spaces_before_spaces: bool = False,
    ) -> None:
        """Loads a model. `spaces_before_spaces` adds the leading space even before another one.

        SentencePiece itself does that, and transformers does not.
        """
        super().__init__(settings)
        self.digest = digest
        self._spaces_before_spaces = spaces_before_spaces
        try:
            self._spaced, self._unspaced = SentencePieceProcessor(), SentencePieceProcessor()
            self._spaced.LoadFromSerializedProto(source)
            self._unspaced.LoadFromSerializedProto(source + _NO_DUMMY_PREFIX)
        except (RuntimeError, ValueError) as error:
            raise ModelError(f"{origin} is not a SentencePiece model: {one_line(error)}") from None
        if not settings.flag("add_prefix_space", True):
            self._spaced = self._unspaced
        self.adds_leading_space = self._spaced.Normalize("a").startswith("▁")
        # The legacy rule puts a space after every special token as well.
        self._spaces_after_special_tokens = settings.flag("legacy", False)

        model = self._spaced
        self._pieces: dict[int, str] = dict(enumerate(model.IdToPiece(list(range(len(model))))))
        self._pieces |= {id: token.text for id, token in settings.added_tokens.items()}
        self._ids = {piece: id for id, piece in self._pieces.items()}
        for name, id in [("bos", model.bos_id()), ("eos", model.eos_id()), ("unk", model.unk_id())]:
            if id >= 0:
                self.named_tokens.setdefault(f"{name}_token", self._pieces[id])

        self.added_tokens = dict(settings.added_tokens)
        controls = [self._pieces[id] for id in range(len(model)) if model.IsControl(id)]
        for text in [*controls, *settings.special_texts, *self.named_tokens.values()]:
            if (token_id := self.piece_id(text)) is not None:
                token = self.added_tokens.get(token_id, AddedToken(text, is_special=True))
                self.added_tokens[token_id] = token._replace(is_special=True)
        self._word_pattern = any_of(t.text for t in self.added_tokens.values() if not t.is_special)
        self._prefix = self._named_ids("bos_token", settings.flag("add_bos_token", True))
        self._suffix = self._named_ids("eos_token", settings.flag("add_eos_token", False))

    @classmethod
    def read(cls, path: Path, settings: TokenizerSettings) -> Self:
        source = read_bytes(path)
        return cls(source, hashlib.sha256(source).hexdigest(), str(path), settings)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        ids = self.encode_around_special_tokens(text)
        return [*self._prefix, *ids, *self._suffix] if add_special_tokens else ids

    def encode_continuation(self, text: str) -> list[int]:
        plain = self.special_pattern.split(text, maxsplit=1)[0]
        ids = self._encode_words(plain, spaces_first=False)
        return ids + self.encode_around_special_tokens(text[len(plain) :])

    def encode_plain(self, text: str, *, at_start: bool, tags: Tags = NO_TAGS) -> list[int]:
        ids: list[int] = []
        # The library itself may know a tag, so each is cut in two.
        cuts = [match.start() + 1 for match in any_of(tags).finditer(text)] if tags else []
        for start, stop in pairwise([0, *cuts, len(text)]):
            spaces_first = start == 0 and (at_start or self._spaces_after_special_tokens)
            ids += self._encode_words(text[start:stop], spaces_first)
        return ids

    def piece(self, token_id: int) -> str:
        return self._pieces.get(token_id, "")

    def _encode_words(self, text: str, spaces_first: bool) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._word_pattern.split(text)):
            if index % 2:
                ids.append(self._ids[part])
            elif (part[:1] != " " or self._spaces_before_spaces) and (
                self._spaces_after_special_tokens if index else spaces_first
            ):
                ids += self._spaced.Encode(part)
            else:
                ids += self._unspaced.Encode(part)
        return ids

    def token_bytes(self, token_id: int) -> bytes:
        piece = self.piece(token_id)
        return piece.encode() if token_id in self.added_tokens else sentencepiece_bytes(piece)

    def pieces(self) -> Iterable[str]:
        return self._ids

    def piece_id(self, piece: str) -> int | None:
        return self._ids.get(piece)

    def _named_ids(self, name: str, wanted: bool) -> list[int]:
        token_id = self.piece_id(self.named_tokens.get(name, ""))
        return [token_id] if wanted and token_id is not None else []
