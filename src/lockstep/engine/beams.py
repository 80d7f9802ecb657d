"""Beam search as a job. Beams share every page that they have in common.

Each round ranks all (beam, token) pairs by the sum of their logprobs. A pair that ends the answer
counts as finished if it ranks among the best `width`; the best `width` of the others go on. A
finished beam's score is its sum over length ** length_penalty, the stop token counted in both.
"""

import functools
import heapq
from collections.abc import Iterator
from typing import NamedTuple

from lockstep.base import exact
from lockstep.engine.job import Job
from lockstep.engine.memory.checkpoints import Match
from lockstep.engine.memory.manager import MemoryManager
from lockstep.engine.memory.sequence import TokenSequence
from lockstep.engine.plan import Segment
from lockstep.engine.request import BeamSettings, Hypothesis, Request, Sampling, TokenScore, Update

_power = functools.lru_cache(maxsize=4096)(exact.power)  # in decimal, which is slow


class _Path(NamedTuple):
    tokens: tuple[TokenScore, ...]
    total_logprob: float


class _Candidate(NamedTuple):
    total_logprob: float
    beam: int
    token: TokenScore


class BeamSearch(Job):
    def __init__(self, request: Request, settings: BeamSettings, memory: MemoryManager) -> None:
        super().__init__(request, memory)
        self._settings = settings
        self._stop_token_ids = request.sampling.stop_token_ids
        # Enough that a single beam could supply every survivor.
        self._sampling = Sampling(
            barred_pairs=request.sampling.barred_pairs,
            num_alternatives=settings.width + len(self._stop_token_ids),
        )
        self._paths = [_Path((), 0.0)]  # one for each sequence
        self._offers: dict[TokenSequence, TokenScore] = {}  # this round's results so far
        self._finished: list[Hypothesis] = []
        # After a preemption, the other beams wait here until the first has computed these pages.
        self._num_shared_pages = len(request.prompt) // memory.page_size
        self._followers: list[TokenSequence] = []

    def is_stream(self) -> bool:
        return all(sequence.num_pending <= 1 for sequence in self.sequences)

    def may_grow(self) -> bool:
        return True  # each round forks

    def num_pages_to_start(self) -> int:
        num_new_tokens = len(self._paths[0].tokens)
        return self.memory.layout.count_beam_pages(
            len(self.request.prompt), num_new_tokens, len(self.sequences)
        )

    def match(self) -> Match:
        latest = min(
            self._num_shared_pages * self.memory.page_size, len(self.sequences[0].tokens) - 1
        )
        return self.memory.match(self.sequences[0], latest)

    def start(self, match: Match) -> None:
        super().start(match)
        self._offers.clear()
        self.sequences, self._followers = self.sequences[:1], self.sequences[1:]
        self._start_followers()

    def _start_followers(self) -> None:
        """Waits for the very end of the shared pages, since a sliding window holds no others."""
        lead = self.sequences[0]
        if lead.num_computed == self._num_shared_pages * self.memory.page_size:
            for sequence in self._followers:
                self.memory.start_from(sequence, lead)
            self.sequences, self._followers = [lead, *self._followers], []

    def release(self) -> None:
        super().release()
        self.sequences, self._followers = self.sequences + self._followers, []

    def segment(self, sequence: TokenSequence, stop: int) -> Segment:
        if self._followers:
            stop = min(stop, self._num_shared_pages * self.memory.page_size)
        return Segment(
            sequence.tokens,
            sequence.pages,
            sequence.num_computed,
            stop,
            sequence.num_stored,
            sampling=self._sampling if stop == len(sequence.tokens) else None,
            is_long=sequence.is_long,
            adapter=self.request.adapter,
        )

    def accept(self, sequence: TokenSequence, results: list[TokenScore]) -> Update | None:
        if self._followers:
            self._start_followers()
        if results:
            self._offers[sequence] = results[0]
        if len(self._offers) < len(self.sequences):
            return None
        length = len(self._paths[0].tokens) + 1
        divisor = _power(length, self._settings.length_penalty)
        survivors = self._rank(divisor, is_last=length == self.request.max_tokens)
        # A heuristic, as in transformers: a longer beam could still do better.
        is_settled = not survivors or (
            len(self._finished) == self._settings.width
            and self._finished[-1].score >= self._rival_logprob(survivors) / divisor
        )
        if is_settled:
            reason = self._finished[0].finish_reason
            return Update(
                self.request.id,
                finish_reason=reason,
                hypotheses=self._finished,
                num_cached_tokens=self.num_cached_tokens,
                started_at=self.started_at,
            )

        children = [self.memory.fork(self.sequences[c.beam], c.token.token_id) for c in survivors]
        self.release()
        self.sequences = children
        self._paths = [_Path(self._tokens_of(c), c.total_logprob) for c in survivors]
        self._offers.clear()
        return None

    def _rival_logprob(self, survivors: list[_Candidate]) -> float:
        if not self._settings.rival_may_be_finished:
            return survivors[0].total_logprob
        return max(next(self._candidates_of(b)).total_logprob for b in range(len(self.sequences)))

    def _tokens_of(self, candidate: _Candidate) -> tuple[TokenScore, ...]:
        return (*self._paths[candidate.beam].tokens, candidate.token)

    def _candidates_of(self, beam: int) -> Iterator[_Candidate]:
        total = self._paths[beam].total_logprob
        for token_id, logprob in self._offers[self.sequences[beam]].alternatives:
            yield _Candidate(total + logprob, beam, TokenScore(token_id, logprob))

    def _rank(self, divisor: float, is_last: bool) -> list[_Candidate]:
        """Updates the finished beams, and returns the candidates that go on."""
        # Each beam's offers are in order already. Ties go to the better beam, then the lower id.
        offers = map(self._candidates_of, range(len(self.sequences)))
        candidates = heapq.merge(*offers, key=lambda candidate: -candidate.total_logprob)
        width = self._settings.width
        survivors: list[_Candidate] = []
        for rank, candidate in enumerate(candidates):
            if rank >= width and (is_last or len(survivors) == width):
                break
            stops = candidate.token.token_id in self._stop_token_ids
            if not (stops or is_last):
                survivors.append(candidate)
            elif rank < width:
                score = candidate.total_logprob / divisor
                tokens = self._tokens_of(candidate)
                self._finished.append(Hypothesis(tokens, score, "stop" if stops else "length"))
        self._finished.sort(key=lambda hypothesis: -hypothesis.score)
        del self._finished[width:]
        return survivors
