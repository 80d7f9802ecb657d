"""Which of a worker's steps are reported together, by a clock that the test sets."""

import itertools
from dataclasses import replace

import pytest

from lockstep import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.base.options import EngineOptions
from lockstep.loading.starting import load_weights, make_engine
from lockstep.media.modalities import Modalities
from lockstep.runtime.workers.core import EngineCore
from lockstep.runtime.workers.messages import Command, Submit
from lockstep.runtime.workers.pacing import MAX_HELD_SECONDS, Pacer
from support.resuming import AtOnce, over_the_wire

OPTIONS = EngineOptions(threads=1)
QUICK = MAX_HELD_SECONDS / 4.5


@pytest.fixture(scope="module")
def count_steps(tiny_model):
    loaded = load_weights(tiny_model("llama"), OPTIONS)
    builder = RequestBuilder(loaded.model)

    def count(seconds=QUICK, stop=(), answered=(), has_commands=False):
        """Returns the number of steps in each report of an answer whose every token is `ab`."""
        params = SamplingParams(max_tokens=11, ignore_eos=True, stop=stop)
        (request,) = builder.choices([5, 6, 7], params)
        engine = make_engine(loaded.backend, OPTIONS, None)
        core = EngineCore(engine, Modalities(), builder.grammars, AtOnce())
        core.apply(over_the_wire(Submit.of([replace(request, answered=answered)]), Command))
        clock = itertools.count(step=seconds)
        pacer = Pacer(core, lambda _: b"ab", lambda: has_commands, lambda: next(clock))
        counts = []
        while core.has_work:
            counts.append(len(pacer.steps().entries))
        return counts

    return count


@pytest.mark.parametrize("stop", [(), ["abc"]])
def test_quick_steps_between_the_first_and_the_last_are_joined(count_steps, stop):
    assert count_steps(stop=stop) == [1, 4, 4, 2]


@pytest.mark.parametrize(
    "cause",
    [
        {"seconds": MAX_HELD_SECONDS / 1.9},
        {"stop": ["c", "xa"]},
        {"answered": (8,)},
        {"has_commands": True},
    ],
)
def test_news_that_cannot_wait_is_reported_after_each_step(count_steps, cause):
    assert set(count_steps(**cause)) == {1}
