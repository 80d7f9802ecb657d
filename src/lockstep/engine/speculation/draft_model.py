"""Guesses from a smaller model, which has a KV cache of its own."""

import logging
import math
from collections.abc import Sequence

from msgspec.structs import replace

from lockstep.base.errors import one_line
from lockstep.engine.memory.states import StateUse
from lockstep.engine.plan import Backend, Plan, Segment
from lockstep.engine.request import TokenScore
from lockstep.engine.speculation.policy import Affords, Draft, Drafter, Guess, Round

_log = logging.getLogger("lockstep")


class DraftModel(Drafter):
    """Runs every plan on a smaller model too, which shares the requests' options, masks and noise.

    Its KV cache has the same page numbers, so the prefix cache and preemption serve both models.
    """

    def __init__(self, backend: Backend, max_context: int, round_cost: float) -> None:
        self._backend: Backend | None = backend  # None once it has failed
        self._max_context, self._has_states = max_context, backend.cache.num_states > 0
        self._round = Round(round_cost, round_cost)

    def begin(self, plan: Plan, drafts: Sequence[Draft], affords: Affords) -> list[Guess | None]:
        drafting = {draft.index for draft in drafts}
        segments = {
            index: _mirrored(segment, picks=index in drafting)
            for index, segment in enumerate(plan.segments)
            if segment.stop <= self._max_context
        }
        state_copies = plan.state_copies if self._has_states else []
        picks = self._run(Plan(list(segments.values()), plan.page_copies, state_copies))
        by_index = dict(zip((i for i in segments if i in drafting), picks, strict=True))
        return [Guess.of(by_index[d.index]) if d.index in by_index else None for d in drafts]

    def guess(self, drafts: Sequence[Draft], affords: Affords) -> list[Guess | None]:
        if not affords(drafts, self._round):
            return [None] * len(drafts)
        segments = {}
        for draft in drafts:
            rows = draft.next_rows(draft.segment.stop + len(draft.token_ids) - 1)
            if rows.stop <= self._max_context:
                state = _uncommitted(rows.state)
                segments[draft] = replace(rows, num_stored=rows.start, state=state, adapter=None)
        picks = dict(zip(segments, self._run(Plan(list(segments.values()), [])), strict=True))
        return [Guess.of(picks[draft]) if draft in picks else None for draft in drafts]

    def _run(self, plan: Plan) -> list[TokenScore]:
        if self._backend is not None:
            try:
                return self._backend.run(plan)
            except Exception as error:  # no answer needs it, so none should fail for it
                _log.warning("the draft model failed, and guesses no more: %s", one_line(error))
                self._backend = None
        return [TokenScore(0, math.nan)] * sum(segment.num_results for segment in plan.segments)


def _mirrored(segment: Segment, picks: bool) -> Segment:
    """A step's last draft is never fed to this model, so if it was kept it has to be now."""
    start, num_stored = segment.start, segment.num_stored
    if segment.follows_draft:
        start = num_stored = start - 1
    mirrored = Segment(segment.tokens, segment.pages, start, segment.stop, num_stored)
    mirrored.is_long, mirrored.state = segment.is_long, segment.state
    if picks:
        mirrored.sampling, mirrored.masks = segment.sampling, segment.masks
    return mirrored


def _uncommitted(use: StateUse | None) -> StateUse | None:
    """Returns the use of a state that a step has committed already, for the draft tokens after."""
    return use and StateUse(use.slot, use.commit, use.commit, [])
