"""Reads a choice as its dialect does, and ends it at the first token that differs from the log."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Generic

import msgspec

from lockstep.api.answers import Part, Piece, Reader
from lockstep.api.turns import TurnPart
from lockstep.engine.request import Update
from lockstep.loading.model import Model
from lockstep.server.openai.common import token_text
from lockstep.tools.audit.claims import Claim
from lockstep.tools.audit.findings import Divergence, Token

_SHOWN_CHARS = 24


class Watcher(Generic[Piece]):
    def __init__(self, model: Model, reader: Reader[Piece], claim: Claim, choice: int) -> None:
        self.request = replace(reader.request, expected=claim.guess(model))
        self.token_ids: list[int] = []
        self.divergence: Divergence | None = None
        self._model, self._reader, self._claim, self._choice = model, reader, claim, choice
        self._num_chars: Counter[str] = Counter()  # that matched, in each of the claim's texts
        self._is_over = False

    def read(self, update: Update) -> Piece:
        if not update.tokens:  # a prompt that is only scored
            pieces = [self._reader.read(update)]
        else:
            pieces = []
            for count, token in enumerate(update.tokens, 1):
                reason = update.finish_reason if count == len(update.tokens) else None
                alone = msgspec.structs.replace(update, tokens=[token], finish_reason=reason)
                pieces.append(self._reader.read(alone))
                self.token_ids.append(token.token_id)
                self._check(pieces[-1])
                if self.is_last(pieces[-1]):
                    break
        if self._reader.is_last(pieces[-1]) and not self._is_over:
            self._check_end()
        return self._reader.join(pieces)

    def is_last(self, piece: Piece) -> bool:
        return self._is_over or self._reader.is_last(piece)

    def join(self, pieces: Sequence[Piece]) -> Piece:
        return self._reader.join(pieces)

    def _check(self, piece: Piece) -> None:
        logged, index = self._claim.token_ids, len(self.token_ids) - 1
        if logged is None:
            for kind, text in _texts_in(piece):
                if self._claim.is_verbatim and not self._is_over:
                    self._check_text(kind, text)
        elif index < len(logged):
            if logged[index] != self.token_ids[index]:
                self._diverge(index, self._token(logged[index]))
            self._is_over |= self._claim.is_partial and index == len(logged) - 1
        elif self._claim.is_partial:  # the log ends before this choice began
            self.token_ids.pop()
            self._is_over = True
        else:
            self._diverge(index, None)

    def _check_text(self, kind: str, text: str) -> None:
        logged, start = self._claim.texts[kind], self._num_chars[kind]
        if logged.startswith(text, start):
            self._num_chars[kind] += len(text)
            return
        count = next(i for i, char in enumerate(text) if not logged.startswith(char, start + i))
        index, num_right = self._find_token(text, count)
        self._diverge(index, self._rest_of(logged, max(0, start + count - num_right)))

    def _find_token(self, text: str, offset: int) -> tuple[int, int]:
        """Returns the index of the token that wrote `text[offset]`, and the offset within it.

        It need not be the last token, since a reader may hold text back.
        """
        spellings = list(map(self._model.tokenizer.token_bytes, self.token_ids))
        spelt = b"".join(spellings)
        if (place := spelt.rfind(text.encode())) < 0:  # the reader has rewritten it
            return len(spellings) - 1, offset
        place += len(text[:offset].encode())
        starts = [0, *itertools.accumulate(map(len, spellings))]
        index = bisect.bisect_right(starts, place) - 1
        return index, len(spelt[starts[index] : place].decode(errors="ignore"))

    def _check_end(self) -> None:
        """Checks that the log ends where the answer has."""
        logged, index = self._claim.token_ids, len(self.token_ids)
        if logged is not None:
            if index < len(logged):
                self._diverge(index, self._token(logged[index]))
        elif self._claim.is_verbatim:
            for kind, text in self._claim.texts.items():
                if not self._is_over and (rest := self._rest_of(text, self._num_chars[kind])):
                    self._diverge(index, rest)

    def _diverge(self, index: int, logged: Token | None) -> None:
        actual = self._token(self.token_ids[index]) if index < len(self.token_ids) else None
        self.divergence, self._is_over = Divergence(self._choice, index, logged, actual), True

    def _token(self, id: int) -> Token:
        is_known = 0 <= id < self._model.vocab_size
        return Token(id, token_text(self._model.tokenizer.token_bytes(id)) if is_known else "")

    @staticmethod
    def _rest_of(text: str, start: int) -> Token | None:
        return Token(None, text[start : start + _SHOWN_CHARS]) if start < len(text) else None


def _texts_in(piece: object) -> Iterator[tuple[str, str]]:
    """Yields each kind and text in a piece. Chat joins items by line breaks; Responses does not."""
    match piece:
        case Part():
            yield "text", piece.text
        case TurnPart():
            yield "reasoning", piece.reasoning
            yield "text", piece.part.text
            yield from (("call", delta.text) for delta in piece.deltas if delta.kind == "call")
        case list():
            yield from ((delta.kind, delta.text) for one in piece for delta in one.deltas)
