"""The engine's Python grows no faster than its work. Lines that ran are counted, not seconds."""

import gc
import sys
import types

import pytest

from lockstep.engine.engine import Engine
from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.plan import Costs
from lockstep.engine.request import Request, Sampling, TokenScore


class NoModel:
    cache = CacheLayout(page_size=16, num_pages=100_000)
    costs = Costs(per_key=0.0, per_result=0.0)

    def run(self, plan):
        return [TokenScore(1, -1.0)] * sum(segment.num_results for segment in plan.segments)


def count_lines(function):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    previous = sys.gettrace()
    gc.disable()  # or the finalisers of other tests' objects would count
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
        gc.enable()
    return count


def engine_with(num_requests, num_prompt_tokens, max_tokens, *, one_call=False):
    engine = Engine(NoModel(), 512, True)
    requests = [
        Request(id, [id] * num_prompt_tokens, max_tokens, Sampling()) for id in range(num_requests)
    ]
    for call in [requests] if one_call else zip(requests):
        engine.scheduler.add(*call)
    return engine


def finish(engine):
    while engine.has_work:
        engine.step()


@pytest.mark.parametrize("one_call", [False, True])
def test_a_step_does_not_look_through_the_queue(one_call):
    short, long = (engine_with(count, 200, 1, one_call=one_call) for count in (500, 5000))
    assert count_lines(long.step) == count_lines(short.step)


def test_a_decoding_step_does_not_look_through_the_context():
    def lines(num_prompt_tokens):
        engine = engine_with(1, num_prompt_tokens, 100)
        while not engine.step():
            pass
        return count_lines(lambda: [engine.step() for _ in range(2 * NoModel.cache.page_size)])

    assert lines(3200) == lines(320)


def test_a_longer_context_gives_the_collector_no_more_objects():
    def count_objects(num_prompt_tokens):
        engine = engine_with(1, num_prompt_tokens, 100)
        while not engine.step():
            pass
        found, unvisited = {}, [engine.scheduler]
        code = type, types.FunctionType  # which leads to every module in the process
        while unvisited:
            for item in gc.get_referents(unvisited.pop()):
                if gc.is_tracked(item) and not isinstance(item, code) and id(item) not in found:
                    found[id(item)] = item
                    unvisited.append(item)
        return len(found)

    assert count_objects(3200) == count_objects(320)


def test_ten_times_the_prompt_takes_ten_times_the_lines():
    short, long = engine_with(1, 2048, 1), engine_with(1, 20480, 1)
    assert count_lines(lambda: finish(long)) <= 10.5 * count_lines(lambda: finish(short))
