"""The job that computes a prompt for its vector: an embedding, or a reranker's score."""

import numpy as np

from lockstep.engine.job import Job
from lockstep.engine.memory.sequence import TokenSequence
from lockstep.engine.plan import Segment
from lockstep.engine.request import TokenScore, Update


class Pooling(Job):
    __slots__ = ("_segment",)

    def is_stream(self) -> bool:
        return False

    def segment(self, sequence: TokenSequence, stop: int) -> Segment:
        place = sequence.num_computed, stop, sequence.num_stored
        segment = self._segment = Segment(sequence.tokens, sequence.pages, *place)
        segment.is_long, segment.second_start = sequence.is_long, self.request.second_start
        segment.adapter = self.request.adapter
        return segment

    def accept(self, sequence: TokenSequence, results: list[TokenScore]) -> Update | None:
        if sequence.num_pending:
            return None
        if not np.isfinite(np.frombuffer(vector := self._segment.vector, np.float32)).all():
            return Update(self.request.id, error="the model gave a NaN or an infinity")
        return Update(
            self.request.id,
            finish_reason="stop",
            num_cached_tokens=self.num_cached_tokens,
            started_at=self.started_at,
            vector=vector,
        )
