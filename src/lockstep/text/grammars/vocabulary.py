"""Indexes a model's tokens for llguidance."""

from collections.abc import Iterable

import numpy as np

from lockstep.engine.constraint import Mask
from lockstep.text.grammars.library import NOT_TEXT, index_tokens
from lockstep.text.tokenizers.base import Tokenizer


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.size = size
        self._encode = tokenizer.encode_continuation
        self.num_words = -(-size // 32)
        self.special_tokens = {id: text for text, id in tokenizer.special_ids.items() if id < size}
        tokens = [tokenizer.token_bytes(id) for id in range(size)]
        for id in self.special_tokens:
            tokens[id] = NOT_TEXT + tokens[id]
        self.real_tokens = self.mask_of(id for id, data in enumerate(tokens) if data)
        self.tokenizer = index_tokens(tokens)

    def find_token(self, text: str) -> int | None:
        """Returns the id if the tokenizer makes just one token of the text."""
        ids = self._encode(text)
        return ids[0] if len(ids) == 1 and ids[0] < self.size else None

    def mask_of(self, token_ids: Iterable[int]) -> Mask:
        bits = np.zeros(32 * self.num_words, bool)
        bits[list(token_ids)] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)
