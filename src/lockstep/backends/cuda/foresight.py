"""Predicts the next plan, so that the device can start on it while the scheduler is still at work.

The prediction is that every sequence goes on with the token just picked. Its keys and values go
where no one reads yet: the next slot of the sequence's last page or, if that is full, a spare page
that is copied once the sequence has been given its own. So a wrong prediction costs only time.
If the plan has more in it, such as a new prompt, the prediction still serves the sequences before.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lockstep.backends.cuda.batch import PAGE_SIZE, Run
from lockstep.engine.plan import Plan, Segment
from lockstep.engine.request import TokenScore


class Foreseen(NamedTuple):
    """The start of a plan that has been computed already."""

    rows: list[int]  # of each of those segments
    page_copies: list[tuple[int, int]]  # in place of the plan's


class Foresight:
    def __init__(self, spare_pages: range, num_groups: int, context: int) -> None:
        # For each sequence, one in every group of the KV cache.
        starts = range(0, len(spare_pages) - num_groups + 1, num_groups)
        self._spare_pages = [spare_pages[start : start + num_groups] for start in starts]
        self._context = context
        self._runs: list[Run] = []
        self._rows: dict[tuple[int, int, int], int] = {}  # by position, token and the page before
        self._was_right = self._is_computed = False

    def match(self, plan: Plan) -> Foreseen:
        """Returns the part of `plan` that is computed already. Every plan must come here first."""
        nothing = Foreseen([], plan.page_copies)
        foreseen = nothing if plan.page_copies else self._find(plan.segments)
        self._was_right, self._rows = len(foreseen.rows) == len(plan.segments), {}
        return foreseen if self._is_computed else nothing

    def predict(self, segments: Sequence[Segment]) -> list[Run]:
        """Returns the runs to compute behind this step, if its own plan was predicted."""
        self._runs = []
        if len(segments) <= len(self._spare_pages) and all(map(self._can_go_on, segments)):
            for segment, spare in zip(segments, self._spare_pages, strict=False):
                length = segment.stop // PAGE_SIZE + 1
                pages = [[*x, page][:length] for x, page in zip(segment.pages, spare, strict=True)]
                self._runs.append(Run([0], pages, segment.stop, segment.stop, segment.is_long))
        self._is_computed = self._was_right
        return self._runs if self._is_computed else []

    def note(self, picks: Sequence[TokenScore]) -> None:
        """Takes the results of the step behind which it predicted."""
        for row, (run, pick) in enumerate(zip(self._runs, picks, strict=False)):
            self._rows[run.start, pick.token_id, run.pages[0][(run.start - 1) // PAGE_SIZE]] = row

    def _can_go_on(self, segment: Segment) -> bool:
        is_plain = segment.sampling is not None and segment.num_results == 1
        return is_plain and segment.stop < self._context

    def _find(self, segments: Sequence[Segment]) -> Foreseen:
        foreseen = Foreseen([], [])
        for segment in segments:
            start = segment.start
            if not 0 < start == segment.stop - 1 == segment.num_stored or segment.scored:
                break
            last, table = (start - 1) // PAGE_SIZE, segment.pages[0]  # which tells the tokens
            row = self._rows.get((start, segment.tokens[start], table[last]))
            if row is None or self._runs[row].pages[0][:last] != table[:last]:
                break
            foreseen.rows.append(row)
            for written, own in zip(self._runs[row].pages, segment.pages, strict=True):
                if written[-1] != own[start // PAGE_SIZE]:
                    foreseen.page_copies.append((written[-1], own[start // PAGE_SIZE]))
        return foreseen
