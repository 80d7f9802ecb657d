"""A request inside the scheduler: sequences that are admitted and preempted together."""

import time
from abc import ABC, abstractmethod

from lockstep.engine.memory.checkpoints import Match
from lockstep.engine.memory.manager import MemoryManager
from lockstep.engine.memory.sequence import TokenSequence
from lockstep.engine.plan import Rows, Segment
from lockstep.engine.request import Request, TokenScore, Update


class Job(ABC):
    # Each step reads every running job, after the model has pushed them out of the CPU's caches.
    # So a job and its sequence have slots, and keep at hand what a step needs.
    __slots__ = (
        "__weakref__",
        "call_id",
        "image_rows",
        "memory",
        "num_cached_tokens",
        "request",
        "sequences",
        "started_at",
        "width",
    )

    def __init__(self, request: Request, memory: MemoryManager) -> None:
        self.request = request
        self.memory = memory
        tokens = [*request.prompt, *request.answered] if request.answered else request.prompt
        salt, tiles = request.page_salt, request.tiles
        self.sequences = [TokenSequence(tokens, memory.layout, salt, self.is_scoring, tiles)]
        self.image_rows: dict[int, Rows] = {}  # of the tiles still to compute, by their starts
        self.call_id = request.id  # the same for requests that came in one call
        self.width = request.beams.width if request.beams else 1
        self.started_at = 0.0
        self.num_cached_tokens = 0

    @abstractmethod
    def segment(self, sequence: TokenSequence, stop: int) -> Segment:
        """Returns the work that brings one of the sequences up to `stop`."""

    @abstractmethod
    def accept(self, sequence: TokenSequence, results: list[TokenScore]) -> Update | None:
        """Takes the results of that segment, after the sequence has advanced."""

    @property
    def is_scoring(self) -> bool:
        return False

    def is_stream(self) -> bool:
        """Returns whether no sequence has more than its last token to compute."""
        lead = self.sequences[0]
        return len(lead.tokens) - lead.num_computed <= 1

    def may_grow(self) -> bool:
        """Returns False in most steps, which spares the scheduler the counting of pages."""
        lead = self.sequences[0]
        return len(lead.tokens) > lead.num_slots

    @property
    def num_pending(self) -> int:
        return sum(sequence.num_pending for sequence in self.sequences)

    def match(self) -> Match:
        """Returns what it can take from the prefix cache."""
        return self.memory.match(self.sequences[0])

    def wanted_keys(self, match: Match) -> list[bytes]:
        """Returns the keys of what is worth waiting for, if another job is about to cache it."""
        return self.memory.wanted_keys(self.sequences[0], match)

    def start(self, match: Match) -> None:
        """Begins, or begins again after preemption, on the first sequence's cached prefix."""
        lead, request = self.sequences[0], self.request
        self.memory.start(lead, match, request.prompt, request.turn_end_ids, self.is_scoring)
        self.started_at = self.started_at or time.monotonic()
        if len(lead.tokens) == len(self.request.prompt):
            self.num_cached_tokens = lead.num_computed

    def take_image_rows(self, start: int, stop: int) -> list[Rows]:
        """Returns the tower's rows for those positions, and lets go of the tiles that they pass."""
        taken = []
        for first, rows in sorted(self.image_rows.items()):
            if first < stop and start < first + len(rows):
                taken.append(rows[max(0, start - first) : stop - first])
            if first + len(rows) <= stop:
                del self.image_rows[first]
        return taken

    def num_pages_to_start(self) -> int:
        """Returns how many it needs with no cache hits."""
        return self.memory.layout.count_pages(len(self.sequences[0].tokens))

    def release(self) -> None:
        for sequence in self.sequences:
            self.memory.release(sequence)
