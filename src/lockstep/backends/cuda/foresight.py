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
        # A sequence is known by its list of tables, which it keeps until it loses its pages.
        self._tables: list[list[list[int]]] = []
        self._rows: dict[tuple[int, int, int], int] = {}  # by that list's id, position and token
        self._was_right = self._is_computed = False

    def match(self, plan: Plan) -> Foreseen:
        """Returns the part of `plan` that is computed already. Every plan must come here first."""
        nothing = Foreseen([], plan.page_copies)
        foreseen = nothing if plan.page_copies else self._find(plan.segments)
        self._was_right, self._rows = len(foreseen.rows) == len(plan.segments), {}
        return foreseen if self._is_computed else nothing

    def predict(self, segments: Sequence[Segment]) -> list[Run]:
        """Returns the runs to compute behind this step, if its own plan was predicted."""
        self._runs, self._tables = [], [segment.pages for segment in segments]
        if len(segments) <= len(self._spare_pages) and all(map(self._can_go_on, segments)):
            for segment, spare in zip(segments, self._spare_pages, strict=False):
                pages, stop = segment.pages, segment.stop
                if stop % PAGE_SIZE == 0:
                    length = stop // PAGE_SIZE + 1
                    pages = [[*x, page][:length] for x, page in zip(pages, spare, strict=True)]
                self._runs.append(Run([0], pages, stop, stop, segment.is_long))
        self._is_computed = self._was_right
        return self._runs if self._is_computed else []

    def note(self, picks: Sequence[TokenScore]) -> None:
        """Takes the results of the step behind which it predicted."""
        rows = enumerate(zip(self._tables, self._runs, picks, strict=False))
        self._rows = {(id(own), run.start, pick.token_id): row for row, (own, run, pick) in rows}

    def _can_go_on(self, segment: Segment) -> bool:
        is_plain = segment.sampling is not None and not (segment.scored or segment.num_drafts)
        return is_plain and segment.stop < self._context

    def _find(self, segments: Sequence[Segment]) -> Foreseen:
        rows, page_copies = foreseen = Foreseen([], [])
        for segment in segments:
            start = segment.start
            row = self._rows.get((id(segment.pages), start, segment.tokens[start]))
            if row is None or not start == segment.stop - 1 == segment.num_stored or segment.scored:
                break
            rows.append(row)
            if start % PAGE_SIZE == 0:
                for written, own in zip(self._runs[row].pages, segment.pages, strict=True):
                    if written[-1] != own[start // PAGE_SIZE]:
                        page_copies.append((written[-1], own[start // PAGE_SIZE]))
        return foreseen
