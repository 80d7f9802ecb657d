"""Decides how many tokens a step may take. While answers stream, that follows measured time."""

import math
from collections.abc import Sequence

from lockstep.engine.plan import Costs

# What a step should last while a prompt shares it with streams: long enough for the prompt to run
# at nearly full speed, short enough that a stream does not seem to stall.
TARGET_STEP_SECONDS = 0.14
# Prompts move on by this much even when the streams alone use up the time.
MIN_PROMPT_TOKENS = 8
SLOW_MODEL_STRETCH = 1.5


class StepBudget:
    def __init__(self, max_tokens: int, costs: Costs) -> None:
        self.max_tokens = max_tokens
        self._costs = costs
        self._work_per_second = 0.0
        self._least_seconds = 0.0  # of the steps with next to no prompt in them
        self.begin([])

    def begin(self, positions: Sequence[int]) -> None:
        """Starts a step with the decoding sequences' tokens, which are at those positions."""
        self._num_tokens, self._num_prompt_tokens = len(positions), 0
        mean_position = sum(positions) / max(1, len(positions))
        self._work = self._stream_work = len(positions) * self._work_of(mean_position, 1, True)
        self._is_paced = bool(positions)
        # A large model takes the target just to read its weights, and prompts ride along for free.
        seconds = max(TARGET_STEP_SECONDS, SLOW_MODEL_STRETCH * self._least_seconds)
        self._max_work = self._work_per_second * seconds if self._is_paced else math.inf
        self.is_spent = self._num_tokens == self.max_tokens

    def take_for_prompt(self, start: int, num_wanted: int, is_scoring: bool) -> int:
        """Grants up to `num_wanted` tokens from position `start` on."""
        count = min(num_wanted, self.max_tokens - self._num_tokens)
        # Where a step of streams alone is slow, prompts still get an equal share.
        spare = max(self._max_work, 2 * self._stream_work) - self._work
        if (work := self._work_of(start, count, is_scoring)) > spare:
            affordable = int(count * spare / work) if count else 0
            count = min(count, max(0, affordable, MIN_PROMPT_TOKENS - self._num_prompt_tokens))
        self._num_prompt_tokens += count
        self._num_tokens += count
        self._work += self._work_of(start, count, is_scoring)
        self.is_spent = count < num_wanted or self._num_tokens == self.max_tokens
        return count

    def take_whole(self, count: int) -> int:
        """Grants all of those tokens or none. An empty step takes any number."""
        if self._num_tokens and self._num_tokens + count > self.max_tokens:
            return 0
        self._num_tokens += count
        self.is_spent = self._num_tokens >= self.max_tokens
        return count

    def record(self, seconds: float) -> None:
        # A small step is bound by memory, so this errs low, and climbs over the next few steps.
        self._work_per_second = self._work / max(seconds, 1e-6)
        if self._is_paced and self._num_prompt_tokens <= MIN_PROMPT_TOKENS:
            self._least_seconds = min(self._least_seconds or seconds, seconds)

    def _work_of(self, start: float, num_tokens: int, has_results: bool) -> float:
        fixed = 1 + self._costs.per_result if has_results else 1
        return num_tokens * (fixed + (start + num_tokens / 2) * self._costs.per_key)
