"""A tokenizer from `tokenizer.json`."""

import hashlib
import json
import secrets
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import read_text
from lockstep.errors import ModelError, one_line
from lockstep.text.tokenizer import Tokenizer, sentencepiece_bytes

# A byte-level vocabulary spells printable bytes as themselves, and numbers the rest from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_SENTENCEPIECE_STEPS = {"Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}
# Random, so that no text holds it.
_BOUNDARY = f"<{secrets.token_hex(16)}>"


class JsonTokenizer(Tokenizer):
    def __init__(self, path: Path, settings: Config) -> None:
        super().__init__(settings)
        source = read_text(path)
        self.digest = hashlib.sha256(source.encode()).hexdigest()
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"{path} is damaged: {one_line(error)}") from None
        # A file saved during training may still cut or pad what it encodes.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        named = [text for text in self.named_tokens.values() if self.piece_id(text) is not None]
        marked = {
            t.content for t in self._tokenizer.get_added_tokens_decoder().values() if t.special
        }
        self._tokenizer.add_special_tokens([text for text in named if text not in marked])

        self._added = self._tokenizer.get_added_tokens_decoder()
        self.special_ids = {token.content: id for id, token in self._added.items() if token.special}
        steps = _decoder_steps(self._tokenizer)
        kinds = {step["type"] for step in steps}
        self._is_byte_level = kinds == {"ByteLevel"}
        if not (self._is_byte_level or (kinds and kinds <= _SENTENCEPIECE_STEPS)):
            raise ModelError(
                f"the decoder in {path} is {' + '.join(sorted(kinds)) or 'missing'}; "
                "Lockstep reads byte-level and SentencePiece vocabularies"
            )
        self.adds_leading_space = any(
            step["type"] == "Strip" or step.get("prepend_scheme", "never") != "never"
            for step in steps
        )

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return _encode(self._tokenizer, text, add_special_tokens)

    def encode_plain(self, text: str, *, at_start: bool) -> list[int]:
        # Some vocabularies put a space before a text's first piece only. So give this one the
        # context that it has: an added token that is still recognised, and that is dropped again.
        if at_start:
            return _encode(self._plain, text, add_special_tokens=False)
        return _encode(self._plain, _BOUNDARY + text, add_special_tokens=False)[1:]

    def token_bytes(self, token_id: int) -> bytes:
        if token_id in self._added:
            return str(self._added[token_id].content).encode()
        piece: str = self._tokenizer.id_to_token(token_id) or ""
        if not self._is_byte_level:
            return sentencepiece_bytes(piece)
        try:
            return bytes(_BYTE_OF[char] for char in piece)
        except KeyError:
            return piece.encode()

    def pieces(self) -> Iterable[str]:
        return list(self._tokenizer.get_vocab())

    def piece_id(self, piece: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(piece)
        return token_id

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        """A copy, since the switch is not safe to flip while another thread encodes."""
        plain = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        plain.encode_special_tokens = True
        plain.add_tokens([tokenizers.AddedToken(_BOUNDARY, normalized=False)])
        return plain


def _encode(tokenizer: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    # The batch call releases the GIL, so a long prompt does not hold up the engine's thread.
    return list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _decoder_steps(tokenizer: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    if tokenizer.decoder is None:
        return []
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return list(decoder.get("decoders", [decoder]))
