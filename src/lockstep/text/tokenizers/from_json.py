"""Wraps a tokenizer of the tokenizers library, whose file is `tokenizer.json`."""

import hashlib
import json
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers import pre_tokenizers
from tokenizers.normalizers import BertNormalizer

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError, one_line
from lockstep.checkpoint.config import MAX_DIMENSION
from lockstep.checkpoint.contents import read_text
from lockstep.text.tokenizers.base import NO_TAGS, Tags, Tokenizer, sentencepiece_bytes
from lockstep.text.tokenizers.settings import AddedToken, TokenizerSettings

# A byte-level vocabulary spells printable bytes as themselves, and numbers the rest from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_SENTENCEPIECE_STEPS = {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}
# Some faults of a file show only in use, or only for a character that it lacks.
_SAMPLE = "a 1\U0010fffd"
# Random, so that no text holds it.
_BOUNDARY = f"<{secrets.token_hex(16)}>"


class JsonTokenizer(Tokenizer):
    def __init__(
        self, tokenizer: tokenizers.Tokenizer, digest: str, settings: TokenizerSettings
    ) -> None:
        super().__init__(settings)
        self._tokenizer = tokenizer
        self._plain_copies: dict[Tags, tokenizers.Tokenizer] = {}
        self.digest = digest
        ids = tokenizer.get_vocab()
        # The library counts up to the last id whenever it is copied.
        if not 0 <= max(ids.values(), default=-1) < MAX_DIMENSION:
            raise ModelError(f"the tokenizer must have tokens, with ids below {MAX_DIMENSION}")
        _follow_space_settings(self._tokenizer, settings)
        if isinstance(stage := tokenizer.normalizer, BertNormalizer):  # as transformers does
            stage.lowercase = settings.flag("do_lower_case", stage.lowercase)
        _add_described_tokens(self._tokenizer, settings)
        added = self._tokenizer.get_added_tokens_decoder()
        self.added_tokens = {
            id: AddedToken(token.content, token.special, token.lstrip, token.rstrip)
            for id, token in added.items()
        }
        self.max_token_chars = max(map(len, [*ids, *self.added_ids]))  # listing them is slow
        self._normalizes_special_tokens = self._tokenizer.normalizer is not None and any(
            token.special and token.normalized for token in added.values()
        )

        steps = _steps(self._tokenizer.decoder, "decoders")
        kinds = {step["type"] for step in steps}
        self.is_byte_level = kinds == {"ByteLevel"}
        self._is_word_piece = kinds == {"WordPiece"}
        is_sentencepiece = kinds and kinds <= _SENTENCEPIECE_STEPS
        if not (self.is_byte_level or self._is_word_piece or is_sentencepiece):
            raise ModelError(
                f"the decoder in tokenizer.json is {' + '.join(sorted(kinds)) or 'missing'}; "
                "Lockstep reads byte-level, SentencePiece and WordPiece vocabularies"
            )
        self.adds_leading_space = self._is_word_piece or any(
            step["type"] == "Strip" or step.get("prepend_scheme", "never") != "never"
            for step in steps
        )

    @classmethod
    def read(cls, path: Path, settings: TokenizerSettings) -> Self:
        source = read_text(path)
        try:
            tokenizer = tokenizers.Tokenizer.from_str(source)
            _leave_training(tokenizer)
            _encode(tokenizer, _SAMPLE, add_special_tokens=True)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # the library's panics are no Exception
            raise ModelError(f"{path} is damaged: {one_line(error)}") from None
        return cls(tokenizer, hashlib.sha256(source.encode()).hexdigest(), settings)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return _encode(self._tokenizer, text, add_special_tokens)

    def encode_many(self, texts: list[str], *, is_plain: bool) -> list[list[int]]:
        """Encodes the texts on all cores, and adds no special tokens."""
        tokenizer = self._plain(NO_TAGS) if is_plain else self._tokenizer
        return [x.ids for x in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_plain(self, text: str, *, at_start: bool, tags: Tags = NO_TAGS) -> list[int]:
        # Some vocabularies put a space before a text's first piece only. So give this one the
        # context that it has: an added token that is still recognised, and that is dropped again.
        if at_start:
            return _encode(self._plain(tags), text, add_special_tokens=False)
        return _encode(self._plain(tags), _BOUNDARY + text, add_special_tokens=False)[1:]

    def encode_continuation(self, text: str) -> list[int]:
        if self.adds_leading_space:
            # The space then goes before the line break, which such vocabularies merge with nothing.
            lead = self.encode("\n", add_special_tokens=False)
            ids = self.encode("\n" + text, add_special_tokens=False)
            if ids[: len(lead)] == lead:
                return ids[len(lead) :]
        return self.encode(text, add_special_tokens=False)

    def frame(self, num_texts: int) -> list[list[int]]:
        """Returns the special tokens before, between and after one text or a pair of them."""
        encoding = self._tokenizer.encode("a", "a" if num_texts == 2 else None)
        runs: list[list[int]] = [[] for _ in range(num_texts + 1)]
        place = 0
        for id, text in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if text is None:
                runs[place].append(id)
            else:
                place = text + 1
        return runs

    def piece(self, token_id: int) -> str:
        return self._tokenizer.id_to_token(token_id) or ""

    def holds_special_token(self, text: str) -> bool:
        if super().holds_special_token(text):
            return True
        # Normalising can make a special token of other text, such as its full-width spelling.
        ids = self.encode(text, add_special_tokens=False) if self._normalizes_special_tokens else []
        return not self.special_token_ids.isdisjoint(ids)

    def token_bytes(self, token_id: int) -> bytes:
        if token_id in self.added_tokens:
            return self.added_tokens[token_id].text.encode()
        piece = self.piece(token_id)
        if self._is_word_piece and piece:
            return (piece[2:] if piece.startswith("##") else f" {piece}").encode()
        if not self.is_byte_level:
            return sentencepiece_bytes(piece)
        try:
            return bytes(map(_BYTE_OF.__getitem__, piece))
        except KeyError:
            return piece.encode()

    def pieces(self) -> Iterable[str]:
        return list(self._tokenizer.get_vocab())

    def piece_id(self, piece: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(piece)
        return token_id

    def _plain(self, tags: Tags) -> tokenizers.Tokenizer:
        """Returns a copy that encodes special tokens as text, as switching is not thread-safe."""
        if tags not in self._plain_copies:
            plain = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
            plain.add_special_tokens(sorted(tags))
            plain.encode_special_tokens = True
            plain.add_tokens([tokenizers.AddedToken(_BOUNDARY, normalized=False)])
            self._plain_copies[tags] = plain
        return self._plain_copies[tags]


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # The batch call releases the GIL, so a long prompt does not hold up the engine's thread.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _leave_training(tokenizer: tokenizers.Tokenizer) -> None:
    """Turns off the truncation, padding and dropout that a file may keep from training."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if isinstance(model := tokenizer.model, tokenizers.models.BPE):
        model.dropout = None


def _steps(stage: Any, list_key: str) -> list[dict[str, Any]]:
    """Returns the settings of a stage of the pipeline, or of each step if it is a sequence."""
    if stage is None:
        return []
    state = json.loads(stage.__getstate__())
    return list(state.get(list_key, [state]))


def _follow_space_settings(tokenizer: tokenizers.Tokenizer, settings: TokenizerSettings) -> None:
    """Lets tokenizer_config.json decide where a leading space goes, as transformers does."""
    normalizers = [step["type"] for step in _steps(tokenizer.normalizer, "normalizers")]
    if normalizers == ["Prepend", "Replace"] and tokenizer.pre_tokenizer is None:
        # As Llama 2 was converted. Left so, it would put a space after every special token.
        scheme = "always" if settings.flag("legacy", False) else "first"
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
            prepend_scheme=scheme if settings.flag("add_prefix_space", True) else "never",
            split=False,
        )
    elif isinstance(tokenizer.pre_tokenizer, pre_tokenizers.ByteLevel):
        stage = tokenizer.pre_tokenizer
        stage.add_prefix_space = settings.flag("add_prefix_space", stage.add_prefix_space)


def _add_described_tokens(tokenizer: tokenizers.Tokenizer, settings: TokenizerSettings) -> None:
    """Adds the tokens, and sets the special flags, that only the settings know of."""
    for token_id, (text, is_special, lstrip, rstrip) in settings.added_tokens.items():
        if tokenizer.token_to_id(text) is None:
            token = tokenizers.AddedToken(text, lstrip=lstrip, rstrip=rstrip, normalized=False)
            (tokenizer.add_special_tokens if is_special else tokenizer.add_tokens)([token])
            if tokenizer.token_to_id(text) != token_id:
                raise ModelError(f"the added token {shown(text)} cannot have the id {token_id}")
    marked = {t.content for t in tokenizer.get_added_tokens_decoder().values() if t.special}
    known = [text for text in settings.special_texts if tokenizer.token_to_id(text) is not None]
    tokenizer.add_special_tokens([text for text in known if text not in marked])
