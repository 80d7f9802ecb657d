"""Adds guessed tokens to a step, as far as they are likely to save more time than they take.

A draft is kept only if it is the token that the sampler picks anyway, so nothing here can change an
answer: these estimates decide only its speed.
"""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from msgspec.structs import replace

from lockstep.engine.choice import Choice
from lockstep.engine.job import Job
from lockstep.engine.memory.sequence import TokenSequence
from lockstep.engine.plan import Costs, Plan, Segment
from lockstep.engine.request import TokenScore

MAX_DRAFTS = 16
_MAX_CHANCE = 0.97
_USUAL_CHANCE = 0.9  # of a model's guess
# Until a long prompt has shown better, a step is taken to carry this many rows for about free.
_LEAST_FREE_ROWS = 4.0
_FEW_TOKENS = 4


class Guess(NamedTuple):
    token_id: int
    chance: float  # that it is right, if all before it are

    @classmethod
    def of(cls, pick: TokenScore, least_chance: float = 0.3) -> Self | None:
        """A model that shares the sampler's noise is often right even with an unlikely token."""
        chance = least_chance + (1 - least_chance) * math.exp(pick.logprob)
        return None if math.isnan(chance) else cls(pick.token_id, chance)


@dataclass(eq=False)
class Draft:
    """The guesses so far for the tokens after one segment."""

    index: int  # of the segment in the plan
    job: Choice
    segment: Segment
    token_ids: list[int] = field(default_factory=list)
    chance: float = 1.0  # that all of them are right

    def next_rows(self, start: int) -> Segment:
        """Returns the rows from `start` to the last guess, which pick one more."""
        tokens = self.segment.tokens + array("i", self.token_ids)
        masks = self.job.masks(first=len(self.token_ids))
        return replace(self.segment, tokens=tokens, start=start, stop=len(tokens), masks=masks)

    def join(self, plan: Plan) -> None:
        """Replaces its segment by one that checks the guesses too."""
        if self.token_ids:
            plan.segments[self.index] = replace(
                self.segment,
                tokens=self.segment.tokens + array("i", self.token_ids),
                stop=self.segment.stop + len(self.token_ids),
                num_drafts=len(self.token_ids),
                masks=self.job.masks(),
            )


class Round(NamedTuple):
    """What a model's round of guesses takes, as shares of the main model's."""

    reads: float  # of the bytes that a step with one row reads
    per_row: float  # of the arithmetic


# Says whether guesses for those drafts are worth such a round, and if so counts it as spent.
Affords = Callable[[Sequence[Draft], Round], bool]


Owners = Sequence[tuple[Job, TokenSequence]]  # of a plan's segments


class Drafter(ABC):
    @abstractmethod
    def begin(self, plan: Plan, drafts: Sequence[Draft], affords: Affords) -> list[Guess | None]:
        """Sees every plan, and gives each draft's first guess."""

    @abstractmethod
    def guess(self, drafts: Sequence[Draft], affords: Affords) -> list[Guess | None]:
        """Returns the next guess for some of those drafts, which hold all their earlier ones."""

    def follow(self, plan: Plan, owners: Owners) -> None:  # noqa: B027
        """Sees every plan again, with its drafts, once the model has run it."""

    def remember(self, job: Job) -> None:  # noqa: B027
        """Sees each job that has ended, if requests may gain from earlier ones."""


class Speculation:
    def __init__(self, drafter: Drafter, costs: Costs, max_tokens: int) -> None:
        self._drafter = drafter
        self._costs = costs
        self._max_tokens = max_tokens
        self._least_seconds = 0.0  # of the steps with few tokens, once there was one
        self._least_seconds_per_row = math.inf
        self._free_rows = _LEAST_FREE_ROWS
        # The step being planned. Rows are counted by what they cost, and tokens as expected.
        self._rows = self._tokens = self._overhead = 0.0
        self._num_tokens = 0

    def add_drafts(self, plan: Plan, owners: Owners) -> None:
        """Replaces some of the plan's segments by longer ones."""
        self._num_tokens = sum(s.stop - s.start for s in plan.segments)
        self._rows = sum(self._cost_of(segment) for segment in plan.segments)
        self._tokens = self._rows / (1 + self._costs.per_result)
        self._overhead = 0.0
        drafts = []
        if self._pays(_MAX_CHANCE, 1 + self._costs.per_result):  # or the batch is large enough
            drafts = [
                Draft(index, job, segment)
                for index, ((job, _), segment) in enumerate(zip(owners, plan.segments, strict=True))
                if isinstance(job, Choice) and job.can_draft(segment)
            ]
        growing = self._take(drafts, self._drafter.begin(plan, drafts, self._affords))
        while growing:
            growing = self._take(growing, self._drafter.guess(growing, self._affords))
        for draft in drafts:
            draft.join(plan)

    def record(self, seconds: float) -> None:
        """Notes the back end's time. It keeps the least, which other load has disturbed least."""
        seconds = max(seconds, 1e-6)
        if self._num_tokens <= _FEW_TOKENS:
            one_row = seconds / self._costs.count_reads(self._num_tokens)
            self._least_seconds = min(self._least_seconds or one_row, one_row)
        self._least_seconds_per_row = min(self._least_seconds_per_row, seconds / self._rows)
        self._free_rows = max(_LEAST_FREE_ROWS, self._least_seconds / self._least_seconds_per_row)

    def _cost_of(self, segment: Segment) -> float:
        per_row = 1 + segment.start * self._costs.per_key
        return (
            segment.stop - segment.start
        ) * per_row + segment.num_results * self._costs.per_result

    def _take(self, drafts: Sequence[Draft], guesses: Sequence[Guess | None]) -> list[Draft]:
        """Keeps the guesses that pay, the likeliest first. Returns the drafts that may go on."""
        offers = [
            (draft.chance * min(_MAX_CHANCE, guess.chance * draft.job.luck), draft, guess)
            for draft, guess in zip(drafts, guesses, strict=True)
            if guess is not None
        ]
        growing = []
        for chance, draft, guess in sorted(offers, key=lambda offer: -offer[0]):
            cost = self._cost_of(draft.segment)
            if self._num_tokens >= self._max_tokens or not self._pays(chance, cost):
                continue
            if draft.job.add_draft(*guess):
                draft.token_ids.append(guess.token_id)
                draft.chance = chance
                self._rows += cost
                self._tokens += chance
                self._num_tokens += 1
                if len(draft.token_ids) < MAX_DRAFTS:
                    growing.append(draft)
        return growing

    def _affords(self, drafts: Sequence[Draft], round: Round) -> bool:
        reads = round.reads * self._costs.count_reads(len(drafts))
        overhead = math.hypot(reads * self._free_rows, round.per_row * len(drafts))
        hope = sum(x.chance * min(_MAX_CHANCE, _USUAL_CHANCE * x.job.luck) for x in drafts)
        if is_worth := self._pays(hope, len(drafts), len(drafts), overhead):
            self._overhead += overhead
        return is_worth

    def _pays(self, tokens: float, rows: float, count: int = 1, overhead: float = 0) -> bool:
        """Returns whether the step would give more tokens a second with these."""
        # A step takes the time of reading the weights or that of its rows, whichever is far more.
        reads, free = self._costs.count_reads, self._free_rows
        now = math.hypot(free * reads(self._num_tokens), self._rows) + self._overhead
        then = math.hypot(free * reads(self._num_tokens + count), self._rows + rows)
        then += self._overhead + overhead
        return (self._tokens + tokens) * now > self._tokens * then
