"""What the engine's Python costs for each request, and what ten times the work costs.

The engine's Python is the CPU time of its thread in `Engine.step`, less that in the native call.
It includes the back end's lists and the garbage collector. It leaves out the native call's reading
of its arguments, and what other threads do: HTTP, JSON and tokenising.
"""

import argparse
import random
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from figures import spread

from lockstep.api.answers import ChoiceReader
from lockstep.api.call import Call
from lockstep.api.params import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.limits import MAX_RUNNING
from lockstep.engine.request import Request, Update
from lockstep.engine.thread import EngineThread
from lockstep.graph.work import Work
from lockstep.tools.bench import Bench, median_limits

OPTIONS = EngineOptions(quantize="q8")


class Workload(NamedTuple):
    num_requests: int
    num_prompt_tokens: int
    max_tokens: int


TENFOLD = {
    "25 and 250 requests, all running": (Workload(25, 4, 4), Workload(250, 4, 4)),
    "300 and 3,000 requests, most waiting": (Workload(300, 1, 1), Workload(3000, 1, 1)),
    "A prompt of 400 and 4,000 tokens": (Workload(1, 400, 1), Workload(1, 4000, 1)),
}


class TimedProgram:
    """Stands between the back end and the native call."""

    def __init__(self, program: Any) -> None:
        self._program = program
        self._seconds = 0.0

    def step(self, *arguments: object) -> object:
        started = time.thread_time()
        results = self._program.step(*arguments)
        self._seconds += time.thread_time() - started
        return results

    def python_time(self) -> float:
        """A clock of this thread's CPU time that stands still during the native call."""
        return time.thread_time() - self._seconds


class Scaling:
    def __init__(self, model: str) -> None:
        self._bench = Bench(model, OPTIONS)
        self._builder = RequestBuilder(self._bench.model)
        self._random = random.Random(0)
        lowering = self._bench.backend.steps.lowering
        self._program = lowering.program = TimedProgram(lowering.program)

    def per_request(self, num_prompt_tokens: int, num_rounds: int) -> list[list[float]]:
        """Each round's microseconds for a request and step: in the engine, and in the API."""
        # A round is as long as a page, so that each request takes and caches one.
        num_steps = self._bench.backend.cache.page_size
        params = SamplingParams(max_tokens=(num_rounds + 4) * num_steps, ignore_eos=True)
        # They share all but their last token, or the prompts would take minutes.
        start = self._tokens(num_prompt_tokens - 1)
        requests = [self._request(start + self._tokens(1), params) for _ in range(MAX_RUNNING)]
        engine, api = self._engine(requests), Api(self._bench, requests, params)
        while len(engine.step()) < MAX_RUNNING:
            if not engine.has_work:
                sys.exit(f"the KV cache does not hold {MAX_RUNNING} requests")

        in_engine, in_api = [], []
        for _ in range(num_rounds):
            engine_seconds = api_seconds = 0.0
            for _ in range(num_steps):
                started = self._program.python_time()
                updates = engine.step()
                stepped = self._program.python_time()
                api.deliver(updates)
                api_seconds += self._program.python_time() - stepped
                engine_seconds += stepped - started
                assert len(updates) == MAX_RUNNING
            in_engine.append(1e6 * engine_seconds / (num_steps * MAX_RUNNING))
            in_api.append(1e6 * api_seconds / (num_steps * MAX_RUNNING))
        return [in_engine, in_api]

    def tenfold(self, small: Workload, large: Workload, num_rounds: int) -> list[list[float]]:
        """Each round's ratio of the large to the small: in time, and in Python's time."""
        in_all, in_python = [], []
        for _ in range(num_rounds):
            before, middle, after = (self._seconds(workload) for workload in (small, large, small))
            in_all.append(2 * middle[0] / (before[0] + after[0]))
            in_python.append(2 * middle[1] / (before[1] + after[1]))
        return [in_all, in_python]

    def demanded(self, small: Workload, large: Workload) -> list[float]:
        """The same ratio in multiply-adds, and in their time at the machine's peak rates."""
        limits = median_limits([self._bench.measure_limits() for _ in range(3)])
        integers, floats = limits.integer_multiplies_per_second, limits.float_multiplies_per_second
        (weights, keys), (more_weights, more_keys) = map(self._multiplies, (small, large))
        key_costs = [1.0, integers / floats if integers and floats else 1.0]
        return [(more_weights + cost * more_keys) / (weights + cost * keys) for cost in key_costs]

    def _multiplies(self, workload: Workload) -> tuple[int, int]:
        """In the matrices, and in attention."""
        work = Work.of(self._bench.backend.graph)
        num_rows = workload.num_prompt_tokens + workload.max_tokens - 1
        return (
            workload.num_requests
            * (num_rows * work.per_token + workload.max_tokens * work.per_reading),
            workload.num_requests * num_rows * (num_rows + 1) // 2 * work.per_key,
        )

    def _seconds(self, workload: Workload) -> tuple[float, float]:
        """From the requests' arrival to their end: in all, and in Python."""
        params = SamplingParams(max_tokens=workload.max_tokens, ignore_eos=True)
        prompts = [self._tokens(workload.num_prompt_tokens) for _ in range(workload.num_requests)]
        requests = [self._request(prompt, params) for prompt in prompts]
        started, python_started = time.perf_counter(), self._program.python_time()
        engine = self._engine(requests)
        while engine.has_work:
            updates = engine.step()
            assert not any(update.error for update in updates)
        return time.perf_counter() - started, self._program.python_time() - python_started

    def _tokens(self, count: int) -> list[int]:
        return self._random.choices(range(self._bench.model.vocab_size), k=count)

    def _request(self, prompt: list[int], params: SamplingParams) -> Request:
        (request,) = self._builder.choices(prompt, params)
        return request

    def _engine(self, requests: Sequence[Request]) -> Engine:
        engine = Engine(self._bench.backend, OPTIONS.max_batch_tokens, OPTIONS.prefix_cache)
        for request in requests:
            engine.scheduler.add(request)  # each is a call of its own, as on a server
        return engine


class Api:
    """Hands each update to its call, which detokenises it and builds a `Completion`."""

    def __init__(self, bench: Bench, requests: Sequence[Request], params: SamplingParams) -> None:
        # Only its routing is used, from this thread, so that no waking of a thread is timed.
        self._thread = EngineThread(Engine(bench.backend, 1, prefix_cache=False))
        self._thread.close()
        for request in requests:
            call = Call(self._thread, [ChoiceReader(bench.model, request, 0, params)])
            self._thread._sinks[request.id] = cast(Any, call.read)

    def deliver(self, updates: list[Update]) -> None:
        self._thread._deliver(updates)


def print_row(label: str, columns: list[list[float]], *others: float) -> None:
    cells = [spread(values, 1) for values in columns]
    print("|", " | ".join([label, *cells, *(f"{value:.1f}" for value in others)]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    scaling = Scaling(arguments.model)

    print(f"| {MAX_RUNNING} requests | Engine, µs a request and step | API, µs a token |")
    print("|---|---|---|")
    for length in (8, 2048):
        print_row(f"Prompts of {length:,} tokens", scaling.per_request(length, arguments.rounds))

    print("\n| Ten times the work | Time | Python's time | Multiply-adds | Their time at peak |")
    print("|---|---|---|--:|--:|")
    for label, pair in TENFOLD.items():
        print_row(label, scaling.tenfold(*pair, arguments.rounds), *scaling.demanded(*pair))


if __name__ == "__main__":
    main()
