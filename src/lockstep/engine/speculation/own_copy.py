"""Guesses by lookup and, where that is unsure, from a small copy of the model itself.

The copy reads the model's own pages and states, so it never sees a prompt. What it writes there is
for positions that the same step then computes, and so writes over.
"""

import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lockstep.engine.plan import Plan, Segment
from lockstep.engine.request import TokenScore
from lockstep.engine.speculation.lookup import LookupFirst
from lockstep.engine.speculation.policy import Affords, Draft, Guess, Round

_LEAST_CHANCE = 0.6
_PER_ROW = 0.6  # integer products against the model's floats
_LONG_ANSWER = 32  # tokens to go

_log = logging.getLogger("lockstep")

Run = Callable[[Plan], list[TokenScore]]


class Copy(NamedTuple):
    build: Callable[[], Run]  # may raise MemoryError
    reads: float  # its share of the bytes that a step with one row reads
    reads_per_key: float  # likewise, for each key that a row sees
    patience: float  # it is built once it could have served so many steps


class OwnCopy(LookupFirst):
    def __init__(self, copy: Copy) -> None:
        super().__init__()
        self._copy, self._patience = copy, copy.patience
        self._run: Run | None = None
        self._plan = Plan([], [])
        self._stops: dict[Draft, int] = {}  # how far the copy has computed each

    def begin(self, plan: Plan, drafts: Sequence[Draft], affords: Affords) -> list[Guess | None]:
        self._plan, self._stops = plan, {}
        return super().begin(plan, drafts, affords)

    def _ask(self, drafts: Sequence[Draft], affords: Affords) -> dict[Draft, Guess | None]:
        run = self._run or self._build_if_due(drafts)
        if not (run and affords(drafts, self._round(drafts))):
            return {}
        picks = run(self._plan.take_copies([*map(self._next, drafts)]))
        return {x: Guess.of(pick, _LEAST_CHANCE) for x, pick in zip(drafts, picks, strict=True)}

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
        rows = draft.next_rows(self._stops.get(draft, own.start))
        self._stops[draft] = rows.stop
        # It brings the state up to the segment's start, in the model's place. That replays what
        # the model itself left beside the state, so it gives the model's bits.
        if own.state:
            rows.state, own.state = own.state.split(own.start)
        return rows
