"""Runs plans on a native program."""

import weakref
from collections.abc import Sequence
from itertools import repeat

from lockstep import _native
from lockstep.backends.cpu.lowering import Lowering
from lockstep.backends.cpu.sampler import native_options
from lockstep.engine.plan import Plan
from lockstep.engine.request import Sampling, TokenScore


class Steps:
    def __init__(self, lowering: Lowering) -> None:
        self.lowering = lowering
        self._options: dict[int, _native.SamplerOptions] = {}  # by the id() of a live Sampling

    def run(self, plan: Plan, adapters: Sequence[int] = ()) -> list[TokenScore]:
        """Without the segments' `adapters`, as in a drafter, it runs the base model."""
        known, lowering = self._options, self.lowering
        samplers = [
            None if (own := s.sampling) is None else known.get(id(own)) or self._convert(own)
            for s in plan.segments
        ]
        lowering.feed(plan.segments)
        copies = plan.page_copies, plan.state_copies
        results = lowering.program.step(plan.segments, samplers, *copies, adapters)
        if lowering.gives_vectors:
            ended = [x for x in plan.segments if x.stop == len(x.tokens)]
            for segment, row in zip(ended, lowering.read_hidden() if ended else (), strict=True):
                segment.vector = row.tobytes()
        return list(map(tuple.__new__, repeat(TokenScore), results))  # with no call of Python code

    def _convert(self, sampling: Sampling) -> _native.SamplerOptions:
        options = self._options[id(sampling)] = native_options(sampling)
        weakref.finalize(sampling, self._options.pop, id(sampling))
        return options
