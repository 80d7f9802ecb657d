"""Reads an answer a token at a time, so that its events do not depend on how tokens arrived."""

import functools
from collections.abc import Sequence

from msgspec.structs import replace

from lockstep.api.turns import TurnPart, TurnReader
from lockstep.engine.request import TokenScore, Update
from lockstep.server.bodies import Json
from lockstep.server.openai.common import describe_token
from lockstep.server.service import Service
from lockstep.text.conversation import Delta


class TokenwiseReader:
    def __init__(self, reader: TurnReader) -> None:
        self.request = reader.request
        self._reader = reader

    def read(self, update: Update) -> list[TurnPart]:
        pieces = []
        for token in update.tokens[:-1]:
            pieces.append(self._reader.read(replace(update, tokens=[token], finish_reason=None)))
            if self.is_last(pieces):
                return pieces
        return [*pieces, self._reader.read(replace(update, tokens=update.tokens[-1:]))]

    def is_last(self, piece: list[TurnPart]) -> bool:
        return self._reader.is_last(piece[-1])

    @staticmethod
    def join(pieces: Sequence[list[TurnPart]]) -> list[TurnPart]:
        return [one for piece in pieces for one in piece]


class TextLogprobs:
    """Finds the tokens of a message's text among those of headers, reasoning and calls."""

    def __init__(self, service: Service) -> None:
        self._bytes = service.token_bytes
        self._describe = functools.partial(describe_token, self._bytes)
        self._special_ids = frozenset(service.model.tokenizer.special_ids.values())
        self._unclaimed: list[TokenScore] = []
        self._item = -1
        self._num_owed = 0  # bytes of that item's text that no token covers yet

    def add(self, tokens: Sequence[TokenScore]) -> None:
        self._unclaimed += [token for token in tokens if token.token_id not in self._special_ids]

    def of(self, delta: Delta) -> list[Json]:
        """Returns the logprobs of the latest tokens that cover the delta's text."""
        if delta.item != self._item:
            self._item, self._num_owed = delta.item, 0
        self._num_owed += len(delta.text.encode())
        tokens = []
        while delta.kind == "text" and self._unclaimed and self._num_owed > 0:
            tokens.append(self._unclaimed.pop())
            self._num_owed -= len(self._bytes(tokens[-1].token_id))
        self._unclaimed.clear()
        return [
            {**self._describe(id, logprob), "top_logprobs": [self._describe(*x) for x in others]}
            for id, logprob, others in reversed(tokens)
        ]
