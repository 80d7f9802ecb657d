"""Guesses from an MTP layer or an assistant, which read the model's hidden states.

Their row for a token takes the hidden state that the token was picked from: the model's for the
first guess, and their own for each later one. An MTP layer also attends to its earlier rows, so it
stores keys for each row that the model has run. An assistant reads the model's keys.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from lockstep.engine.memory.sequence import TokenSequence
from lockstep.engine.memory.states import StateUse
from lockstep.engine.plan import Plan, Rows, Segment
from lockstep.engine.request import TokenScore
from lockstep.engine.speculation.lookup import LookupFirst
from lockstep.engine.speculation.policy import Affords, Draft, Guess, Owners, Round


class Predictor(Protocol):
    has_cache: bool
    share: float  # of the bytes that a step of the model reads

    def read_target(self) -> Rows:
        """Returns the model's last hidden states: one for each row if this has a cache, and
        otherwise one for each result."""

    def run(self, plan: Plan, hidden: Rows) -> tuple[list[TokenScore], Rows]:
        """Takes a hidden state for each row, and gives one for each pick."""


class Mtp(LookupFirst):
    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self._predictor = predictor
        self._copies = Plan([], [])  # has those that are still to be made
        self._states: dict[int, StateUse | None] = {}  # by segment, once a guess has used it
        self._hidden: dict[tuple[Draft, int], Rows] = {}  # for the guess after so many

    def begin(self, plan: Plan, drafts: Sequence[Draft], affords: Affords) -> list[Guess | None]:
        own = Plan([], plan.page_copies.copy(), plan.state_copies.copy())
        self._copies, self._states = own if self._predictor.has_cache else plan, {}
        before = ((x, _hidden_before(x.job.sequences[0], x.segment.start)) for x in drafts)
        self._hidden = {(draft, 0): row for draft, row in before if row is not None}
        return super().begin(plan, drafts, affords)

    def follow(self, plan: Plan, owners: Owners) -> None:
        has_cache, hidden = self._predictor.has_cache, self._predictor.read_target()
        # After a hit in the prefix cache, nothing is known of the row before. Zeros stand in.
        inputs, segments, end = np.roll(hidden, 1, axis=0), [], 0
        for index, ((_, sequence), x) in enumerate(zip(owners, plan.segments, strict=True)):
            first, end = end, end + (x.stop - x.start if has_cache else x.num_results)
            if has_cache:
                before = _hidden_before(sequence, x.start)
                inputs[first] = 0 if before is None else before
                segments.append(Segment(x.tokens, x.pages, x.start, x.stop, x.num_stored))
                segments[-1].state = self._states.get(index, x.state)
            if has_cache or x.sampling:
                sequence.hidden = hidden[end - 1 - x.num_drafts : end].copy(), x.stop
        if has_cache:
            self._predictor.run(self._copies.take_copies(segments), inputs)

    def _ask(self, drafts: Sequence[Draft], affords: Affords) -> dict[Draft, Guess | None]:
        # A draft that has gone on by lookup alone has no hidden state.
        ready = [draft for draft in drafts if (draft, len(draft.token_ids)) in self._hidden]
        share = self._predictor.share
        if not (ready and affords(ready, Round(share, share))):
            return {}
        inputs = np.stack([self._hidden[draft, len(draft.token_ids)] for draft in ready])
        plan = self._copies.take_copies([*map(self._next, ready)])
        picks, hidden = self._predictor.run(plan, inputs)
        for draft, row in zip(ready, hidden, strict=True):
            self._hidden[draft, len(draft.token_ids) + 1] = row
        return dict(zip(ready, map(Guess.of, picks), strict=True))

    def _next(self, draft: Draft) -> Segment:
        start = draft.segment.start
        row = draft.next_rows(start + len(draft.token_ids))
        row.num_stored = start
        if use := self._states.get(draft.index, row.state):
            row.state, self._states[draft.index] = use.split(start)
        return row


def _hidden_before(sequence: TokenSequence, position: int) -> Rows | None:
    if sequence.hidden is None:
        return None
    rows, stop = sequence.hidden
    return np.asarray(rows[position - stop - 1]) if stop - len(rows) < position <= stop else None
