"""A request inside the scheduler: sequences that are admitted and preempted together."""

import time
from abc import ABC, abstractmethod

from lockstep.engine.memory.pages import CachedPage, PagePool
from lockstep.engine.plan import Segment
from lockstep.engine.request import Request, TokenScore, Update
from lockstep.engine.sequence import TokenSequence


class Job(ABC):
    # Each step reads every running job, after the model has pushed them out of the CPU's caches.
    # So a job and its sequence have slots, and keep at hand what a step needs.
    __slots__ = (
        "__weakref__",
        "call_id",
        "num_cached_tokens",
        "pool",
        "request",
        "sequences",
        "started_at",
        "width",
    )

    def __init__(self, request: Request, pool: PagePool) -> None:
        self.request = request
        self.pool = pool
        tokens = [*request.prompt, *request.answered] if request.answered else request.prompt
        self.sequences = [TokenSequence(tokens, pool, request.cache_salt, self.is_scoring)]
        self.call_id = request.id  # the same for requests that came in one call
        self.width = request.beams.width if request.beams else 1
        self.started_at = 0.0
        self.num_cached_tokens = 0

    @abstractmethod
    def segment(self, sequence: TokenSequence, stop: int) -> Segment:
        """The work that brings one of the sequences up to `stop`."""

    @abstractmethod
    def accept(self, sequence: TokenSequence, results: list[TokenScore]) -> Update | None:
        """Takes the results of that segment, after the sequence has advanced."""

    @property
    def is_scoring(self) -> bool:
        return False

    def is_stream(self) -> bool:
        """Whether no sequence has more than its last token to compute."""
        lead = self.sequences[0]
        return len(lead.tokens) - lead.num_computed <= 1

    def may_grow(self) -> bool:
        """False in most steps, which spares the scheduler the counting of pages."""
        lead = self.sequences[0]
        return len(lead.tokens) > len(lead.pages) * self.pool.page_size

    @property
    def num_pending(self) -> int:
        return sum(sequence.num_pending for sequence in self.sequences)

    def first_page_wanted(self, hits: list[CachedPage]) -> int:
        """The first page of which the cache could have more to give than it has."""
        return len(hits)

    def start(self, hits: list[CachedPage]) -> None:
        """Begins, or begins again after preemption, on the first sequence's cached pages."""
        lead = self.sequences[0]
        # The last token is always computed: its logits are the point.
        num_computed = min(len(hits) * self.pool.page_size, len(lead.tokens) - 1)
        lead.start_on([hit.page for hit in hits], num_computed)
        self.started_at = self.started_at or time.monotonic()
        if len(lead.tokens) == len(self.request.prompt):
            self.num_cached_tokens = num_computed

    def num_pages_to_start(self) -> int:
        """With no cache hits."""
        return self.pool.pages_for(len(self.sequences[0].tokens))

    def num_pages_to_grow(self) -> int:
        return self.sequences[0].num_missing_pages()

    def release(self) -> None:
        for sequence in self.sequences:
            sequence.release()
