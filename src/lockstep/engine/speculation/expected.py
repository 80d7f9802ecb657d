"""Drafts from `Request.expected`, so that a known answer is checked at the speed of a prompt."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from lockstep.engine.choice import Choice
from lockstep.engine.job import Job
from lockstep.engine.memory.sequence import TokenSequence
from lockstep.engine.plan import Plan
from lockstep.engine.speculation.policy import Draft

# Once an answer has left what was expected, it gets this many drafts, and two more for each since.
_DRAFTS_AFTER_A_MISS = 4


class _Place:
    """Where an answer is in its expected tokens, some of which may be wrong or missing."""

    def __init__(self, job: Job) -> None:
        self._expected = job.request.expected
        self._num_seen = len(job.request.prompt)
        self._index = 0  # of the next one
        self._num_trusted = len(self._expected)  # from there on; 0 while the place is lost

    def upcoming(self, tokens: Sequence[int], limit: int) -> Sequence[int]:
        for position in range(self._num_seen, len(tokens)):
            self._pass(tokens[position - 1], tokens[position])
        self._num_seen = len(tokens)
        return self._expected[self._index : self._index + min(limit, self._num_trusted)]

    def _pass(self, before: int, token_id: int) -> None:
        expected, index = self._expected, self._index
        if self._num_trusted and index < len(expected) and expected[index] == token_id:
            self._index, self._num_trusted = index + 1, self._num_trusted + 2
            return
        self._num_trusted = 0
        for later in range(index + 1, len(expected)):
            if expected[later] == token_id and expected[later - 1] == before:
                self._index, self._num_trusted = later + 1, _DRAFTS_AFTER_A_MISS
                return


class Expectations:
    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._places: WeakKeyDictionary[Job, _Place] = WeakKeyDictionary()

    def add_drafts(self, plan: Plan, owners: Sequence[tuple[Job, TokenSequence]]) -> None:
        """Fills the step up with them, the oldest answer's first."""
        indices = [index for index, (job, _) in enumerate(owners) if job.request.expected]
        if not indices:
            return
        room = self._max_tokens - sum(s.stop - s.start for s in plan.segments)
        for index in indices:
            job, segment = owners[index][0], plan.segments[index]
            if not (isinstance(job, Choice) and job.can_draft(segment)):
                continue
            if job not in self._places:
                self._places[job] = _Place(job)
            draft = Draft(index, job, segment)
            for token_id in self._places[job].upcoming(segment.tokens, room):
                if not job.add_draft(token_id, 1.0):
                    break
                draft.token_ids.append(token_id)
            draft.join(plan)
            room -= len(draft.token_ids)
