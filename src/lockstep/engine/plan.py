"""The contract between the scheduler and a back end."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from lockstep.engine.adapter import Adapter
from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.memory.states import StateUse
from lockstep.engine.request import Sampling, Tile, TokenScore

Rows = NDArray[np.float32]


class Segment(msgspec.Struct, gc=False):  # several times as quick to make as a dataclass
    """One sequence's share of a step. The native module reads its fields by name."""

    tokens: "array[int]"  # every token known so far
    pages: list[list[int]]  # a page table for each group of the KV cache
    start: int  # the positions to compute
    stop: int
    num_stored: int  # keys and values below this position are in the pages already
    scored: range = range(0)  # positions of known tokens to score, each from the row before it
    num_score_alternatives: int = 0
    sampling: Sampling | None = None  # if set, `stop` is the end, and the next token is picked
    num_drafts: int = (
        0  # the last tokens are draft tokens; a token is picked in each one's place too
    )
    follows_draft: bool = False  # the token before `start` was the last draft token of a step
    # A row for each pick: bit id % 32 of word id // 32 is set if that token may be picked.
    masks: NDArray[np.uint32] | NDArray[np.int32] | None = None
    is_long: bool = False  # its rows and its pages use LongRoPE's long factors
    state: StateUse | None = None  # if the model has recurrent layers
    second_start: int = 0  # if the tokens are a pair of texts
    spans: Sequence[tuple[int, int, int]] = ()  # of all its tiles: start, height and width
    image_rows: Sequence[Rows] = ()  # the tower's, for those tokens from `start` to `stop`
    vector: bytes = b""  # set by the back end of a model that pools, if `stop` is the end
    adapter: Adapter | None = None
    failure: str | None = None  # set by a back end that can say why it gave a NaN

    @property
    def num_results(self) -> int:
        return len(self.scored) if self.sampling is None else len(self.scored) + 1 + self.num_drafts


@dataclass(eq=False)
class Encoding:
    """A tile on its way through the vision tower, which may take several plans."""

    tile: Tile
    seconds: float = 0.0  # that this plan may spend on it
    rows: Rows | None = None  # set by the back end at the end


@dataclass(frozen=True)
class Plan:
    segments: list[Segment]
    page_copies: list[tuple[int, int]]  # (source, target), done in order before the segments
    state_copies: list[tuple[int, int]] = field(default_factory=list)  # likewise, of slots
    encoding: Encoding | None = None  # in place of all that

    def take_copies(self, segments: list[Segment]) -> "Plan":
        """Returns a plan for rows that run before these, and so must make the copies instead."""
        earlier = Plan(segments, self.page_copies.copy(), self.state_copies.copy())
        self.page_copies.clear()
        self.state_copies.clear()
        return earlier


@dataclass(frozen=True)
class Costs:
    """Rough times, in units of one token's way through the weights."""

    per_key: float  # for each key that a token attends to
    per_result: float  # for each row of logits
    experts_share: float = 0.0  # of the weights that a step with one row reads
    active_share: float = 1.0  # of the experts, for one row

    def count_reads(self, num_rows: float) -> float:
        """Returns how many times the weights of a step with one row a step with so many reads."""
        num_sets = (1 - (1 - self.active_share) ** max(1, num_rows)) / self.active_share
        return float(1 + self.experts_share * (num_sets - 1))


class Backend(Protocol):
    cache: CacheLayout
    costs: Costs

    def run(self, plan: Plan) -> list[TokenScore]:
        """Returns, segment by segment, the scores and then the picked tokens.

        A segment may read pages that an earlier one of the same plan fills. A row of logits that
        is no distribution gives a NaN logprob.
        """
