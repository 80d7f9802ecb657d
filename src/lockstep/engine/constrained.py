"""A choice whose every pick is masked. It is a class of its own so that others pay nothing."""

import numpy as np

from lockstep.base.errors import GenerationError
from lockstep.engine.choice import Choice
from lockstep.engine.constraint import Constraint, Mask, Matcher, allows
from lockstep.engine.memory.manager import MemoryManager
from lockstep.engine.memory.sequence import TokenSequence
from lockstep.engine.plan import Segment
from lockstep.engine.request import Request, TokenScore, Update


class ConstrainedChoice(Choice):
    def __init__(self, request: Request, constraint: Constraint, memory: MemoryManager) -> None:
        super().__init__(request, memory)
        # It sees accepted tokens alone, so neither drafts nor preemption ever take it back.
        self._matcher = constraint.start(request.sampling.stop_token_ids)
        self._scout: Matcher | None = None  # a fork that follows this step's drafts
        self._masks: list[Mask] = []  # for the next token, and for the one after each draft
        self._error: str | None = None

    def segment(self, sequence: TokenSequence, stop: int) -> Segment:
        segment = super().segment(sequence, stop)
        if segment.sampling is not None:
            if not self._masks and self._error is None:
                self._advance(list(self.request.answered))
            segment.masks = self.masks()
        return segment

    def masks(self, first: int = 0) -> Mask | None:
        if len(self._masks) == first + 1:
            return self._masks[first][None]  # without a copy
        return np.array(self._masks[first:]) if self._masks else None

    def can_draft(self, segment: Segment) -> bool:
        return self._error is None and super().can_draft(segment)

    def add_draft(self, token_id: int, chance: float) -> bool:
        is_end = token_id in self._stop_token_ids
        if is_end or not allows(self._masks[-1], token_id):
            return False
        self._scout = self._scout or self._matcher.fork()
        try:
            mask = self._scout.advance([token_id])
        except GenerationError:  # the answer meets it too, if the draft is right
            return False
        if has_room := super().add_draft(token_id, chance):
            self._masks.append(mask)
        return has_room

    def accept(self, sequence: TokenSequence, results: list[TokenScore]) -> Update | None:
        if self._error is not None:
            return Update(self.request.id, error=self._error)
        update = super().accept(sequence, results)
        if update is not None and not update.is_final:
            self._advance([token.token_id for token in update.tokens])
        return update

    def _advance(self, token_ids: list[int]) -> None:
        """A failure waits for the next step, since a stop string in these tokens comes first."""
        self._scout, self._masks = None, []
        try:
            self._masks.append(self._matcher.advance(token_ids))
        except GenerationError as error:
            self._error = str(error)
