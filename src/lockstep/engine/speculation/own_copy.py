"""Guesses by lookup and, where that is unsure, from a small copy of the model itself.

The copy reads the model's own pages and states, so it never sees a prompt. What it writes there is
for positions that the same step then computes, and so writes over.
"""

import logging
import math
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from lockstep.engine.job import Job
from lockstep.engine.memory.states import MAX_UNCOMMITTED, StateUse
from lockstep.engine.plan import Plan, Segment
from lockstep.engine.request import TokenScore
from lockstep.engine.speculation.lookup import PromptLookup
from lockstep.engine.speculation.policy import Affords, Draft, Guess, Round

_SURE = 0.7  # a chance of lookup's, from which the copy is not asked
_PER_ROW = 0.6  # integer products against the model's floats
_LONG_ANSWER = 32  # tokens to go

_log = logging.getLogger("lockstep")

Run = Callable[[Plan], list[TokenScore]]


class Copy(NamedTuple):
    build: Callable[[], Run]  # may raise MemoryError
    reads: float  # its share of the bytes that a step with one row reads
    reads_per_key: float  # likewise, for each key that a row sees
    patience: float  # it is built once it could have served so many steps


class OwnCopy:
    def __init__(self, copy: Copy) -> None:
        self._copy, self._lookup = copy, PromptLookup()
        self._run: Run | None = None
        self._patience = copy.patience
        self._plan = Plan([], [])
        self._stops: dict[Draft, int] = {}  # how far the copy has computed each

    def begin(self, plan: Plan, drafts: Sequence[Draft], affords: Affords) -> list[Guess | None]:
        self._plan, self._stops = plan, {}
        return self._improve(drafts, self._lookup.begin(plan, drafts, affords), affords)

    def guess(self, drafts: Sequence[Draft], affords: Affords) -> list[Guess | None]:
        return self._improve(drafts, self._lookup.guess(drafts, affords), affords)

    def remember(self, job: Job) -> None:
        self._lookup.remember(job)

    def _improve(
        self, drafts: Sequence[Draft], guesses: list[Guess | None], affords: Affords
    ) -> list[Guess | None]:
        best = dict(zip(drafts, guesses, strict=True))
        unsure = [
            draft
            for draft, guess in best.items()
            if not (guess and guess.chance >= _SURE)
            and draft.job.num_tokens_left > len(draft.token_ids) + 1
            and not (draft.segment.state and len(draft.token_ids) >= MAX_UNCOMMITTED)
        ]
        if not unsure or not (run := self._run or self._build_if_due(unsure)):
            return guesses
        if affords(unsure, self._round(unsure)):
            # The plan's copies come before any row, so the first round makes them.
            plan = Plan([*map(self._next, unsure)], self._plan.page_copies, self._plan.state_copies)
            for draft, pick in zip(unsure, run(plan), strict=True):
                if not math.isnan(pick.logprob):
                    best[draft] = Guess(pick.token_id, 0.6 + 0.4 * math.exp(pick.logprob))
            plan.page_copies.clear()
            plan.state_copies.clear()
        return [*best.values()]

    def _round(self, drafts: Sequence[Draft]) -> Round:
        num_keys = sum(draft.segment.stop for draft in drafts)
        return Round(self._copy.reads + num_keys * self._copy.reads_per_key, _PER_ROW)

    def _build_if_due(self, drafts: Sequence[Draft]) -> Run | None:
        """Building takes as long as some steps, which short answers and batches would not repay."""
        if self._patience > 0:
            is_long = any(x.job.num_tokens_left >= _LONG_ANSWER and not x.token_ids for x in drafts)
            self._patience -= is_long and len(self._plan.segments) <= 2
            return None
        try:
            self._run = self._copy.build()
        except MemoryError:
            _log.info("no memory is left for a copy of the model, so only lookup guesses")
            self._patience = math.inf
        return self._run

    def _next(self, draft: Draft) -> Segment:
        """Returns the rows that the copy lacks, up to the last guess."""
        own = draft.segment
        tokens = own.tokens + array("i", draft.token_ids)
        start, self._stops[draft] = self._stops.get(draft, own.start), len(tokens)
        return replace(
            own,
            tokens=tokens,
            start=start,
            stop=len(tokens),
            state=self._take_replay(draft),
            masks=draft.job.masks(first=len(draft.token_ids)),
        )

    def _take_replay(self, draft: Draft) -> StateUse | None:
        """Brings a state up to the segment's start, in the model's place.

        That replays what the model itself left beside the state, so it gives the model's bits.
        """
        start = draft.segment.start
        if not (use := draft.segment.state):
            return None
        later = [snapshot for snapshot in use.snapshots if snapshot[0] > start]
        draft.segment.state = use._replace(position=start, snapshots=later)
        return use._replace(commit=start, snapshots=[x for x in use.snapshots if x not in later])
