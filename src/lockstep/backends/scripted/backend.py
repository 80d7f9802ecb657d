"""Runs plans by asking for each next token. It has no logits, so it scores no prompts or beams."""

import math
from array import array
from collections.abc import Callable, Sequence

from lockstep.base.checks import shown
from lockstep.base.errors import GenerationError
from lockstep.engine.constraint import allows
from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.plan import Costs, Plan, Segment
from lockstep.engine.request import Sampling, TokenScore

# Takes the whole sequence, and options that are one object for all of an answer. A GenerationError
# fails that answer alone.
NextToken = Callable[["array[int]", Sampling], int]
Decode = Callable[[Sequence[int]], str]  # only to quote an answer in an error


class ScriptedBackend:
    costs = Costs(per_key=0.0, per_result=0.0)

    def __init__(self, next_token: NextToken, decode: Decode, cache: CacheLayout) -> None:
        """The pages hold nothing, but the scheduler counts them as it does any others."""
        self._next_token = next_token
        self._decode = decode
        self.cache = cache

    def run(self, plan: Plan) -> list[TokenScore]:
        return [self._pick(s, s.sampling) for s in plan.segments if s.sampling is not None]

    def _pick(self, segment: Segment, sampling: Sampling) -> TokenScore:
        try:
            token_id = self._next_token(segment.tokens, sampling)
            self._check_allowed(token_id, segment, sampling)
        except GenerationError as error:
            segment.failure = str(error)
            return TokenScore(0, math.nan)
        # The token is certain, so it is its own only alternative.
        return TokenScore(token_id, 0.0, ((token_id, 0.0),)[: sampling.num_alternatives])

    def _check_allowed(self, token_id: int, segment: Segment, sampling: Sampling) -> None:
        if segment.masks is None or allows(segment.masks[0], token_id):
            return
        answer = segment.tokens[sampling.num_prompt_tokens :]
        place = f"after {shown(self._decode(answer)[-24:])}" if answer else "at the start"
        raise GenerationError(
            f"token {len(answer)} of the scripted answer is {token_id} "
            f"({shown(self._decode([token_id]))}), "
            f"which the request's format or tool choice does not allow {place}"
        )
