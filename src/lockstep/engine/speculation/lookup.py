"""Guesses that what followed the last tokens when they came before will follow them again."""

from abc import abstractmethod
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lockstep.engine.job import Job
from lockstep.engine.memory.states import MAX_UNCOMMITTED
from lockstep.engine.plan import Plan
from lockstep.engine.speculation.policy import Affords, Draft, Drafter, Guess

_MATCH_LENGTHS = (2, 3, 4, 6, 10, 16)
_SURE = 0.7  # a chance from which no model is asked
_KEY_TOKENS = 3  # by which an earlier answer is found
_REMEMBERED_TOKENS = 1 << 16  # of all callers' answers, which take about 200 bytes each


class _Match(NamedTuple):
    source: "array[int]"
    end: int  # of the tokens that match
    length: int


class PromptLookup(Drafter):
    """Looks in a request's own tokens, and in earlier answers with its cache salt."""

    def __init__(self) -> None:
        self._matches: dict[Draft, _Match] = {}  # that gave their last guesses
        self._answers: deque[tuple[bytes, array[int]]] = deque()
        self._places: dict[tuple[bytes, bytes], tuple[array[int], int]] = {}
        self._num_tokens = 0

    def begin(self, plan: Plan, drafts: Sequence[Draft], affords: Affords) -> list[Guess | None]:
        self._matches = {}
        return self.guess(drafts, affords)

    def guess(self, drafts: Sequence[Draft], affords: Affords) -> list[Guess | None]:
        return [*map(self._look_up, drafts)]

    def remember(self, job: Job) -> None:
        salt, start = job.request.cache_salt, max(0, len(job.request.prompt) - _KEY_TOKENS)
        answer = job.sequences[0].tokens[start : start + _REMEMBERED_TOKENS]
        self._answers.append((salt, answer))
        self._places.update((key, (answer, end)) for key, end in _keys_of(salt, answer))
        self._num_tokens += len(answer)
        while self._num_tokens > _REMEMBERED_TOKENS:
            salt, oldest = self._answers.popleft()
            self._num_tokens -= len(oldest)
            for key, _ in _keys_of(salt, oldest):
                if (place := self._places.get(key)) and place[0] is oldest:
                    del self._places[key]

    def _look_up(self, draft: Draft) -> Guess | None:
        match = self._matches.pop(draft, None)
        if (
            match
            and match.source[match.end] == draft.token_ids[-1]
            and match.end + 1 < len(match.source)
        ):
            match = _Match(match.source, match.end + 1, match.length + 1)
        else:
            tokens = draft.segment.tokens + array("i", draft.token_ids)
            earlier = self._match_earlier(draft.job.request.cache_salt, tokens)
            match = max(_match_own(tokens), earlier, key=lambda x: x.length)
        if not match.length:
            return None
        self._matches[draft] = match
        return Guess(match.source[match.end], match.length / (match.length + 3))

    def _match_earlier(self, salt: bytes, tokens: "array[int]") -> _Match:
        answer, end = self._places.get((salt, tokens[-_KEY_TOKENS:].tobytes()), (tokens, 0))
        length, most = 0, min(end, len(tokens), _MATCH_LENGTHS[-1])
        while length < most and answer[end - 1 - length] == tokens[-1 - length]:
            length += 1
        return _Match(answer, end, length)


class LookupFirst(PromptLookup):
    """Asks a model for the guesses that lookup is unsure of."""

    def guess(self, drafts: Sequence[Draft], affords: Affords) -> list[Guess | None]:
        best = dict(zip(drafts, super().guess(drafts, affords), strict=True))
        unsure = [
            draft
            for draft, guess in best.items()
            if not (guess and guess.chance >= _SURE)
            and draft.job.num_tokens_left > len(draft.token_ids) + 1
            and not (draft.segment.state and len(draft.token_ids) >= MAX_UNCOMMITTED)
        ]
        asked = self._ask(unsure, affords) if unsure else {}
        return [asked.get(draft) or guess for draft, guess in best.items()]

    @abstractmethod
    def _ask(self, drafts: Sequence[Draft], affords: Affords) -> dict[Draft, Guess | None]:
        """Returns the model's guesses for any of them."""


def _keys_of(salt: bytes, answer: "array[int]") -> Iterator[tuple[tuple[bytes, bytes], int]]:
    """Yields each run of tokens that has one after it, and where it ends."""
    data, size = answer.tobytes(), answer.itemsize
    for end in range(_KEY_TOKENS, len(answer)):
        yield (salt, data[(end - _KEY_TOKENS) * size : end * size]), end


def _match_own(tokens: "array[int]") -> _Match:
    """Returns the latest of the longest earlier copies of the last tokens, or length 0."""
    data, size = tokens.tobytes(), tokens.itemsize
    end, found = len(tokens) - 1, 0
    for length in _MATCH_LENGTHS:
        start = data.rfind(data[-length * size :], 0, end * size)
        if start < 0 or start % size:  # the second is a chance likeness of parts of ids
            break
        end, found = start // size + length, length
    return _Match(tokens, end, found)
