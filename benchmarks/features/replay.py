"""The engine's own time: the steps that it has just run, run again bare and undisturbed.

A clock around the real steps would count some costs on both sides: the sampler's work on masks and
alternatives, and the time that a busy server takes from the engine's threads.

As a program, this is `lockstep serve`, or the worker that it starts.
"""

import functools
import os
import runpy
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Client, Listener
from pathlib import Path

from lockstep.backends.cpu.sampler import native_options
from lockstep.backends.cpu.steps import Steps
from lockstep.engine.plan import Plan, Segment
from lockstep.engine.request import Sampling, TokenScore
from lockstep.runtime.workers import process

_ADDRESS = "FEATURES_REPLAY"
_WORKER = process._MAIN


class Recorder:
    """Notes the steps of every engine in this process."""

    def __init__(self) -> None:
        self._steps: list[tuple[Steps, list[tuple[Segment, Sequence[int], list[list[int]]]]]] = []
        self._lock = threading.Lock()
        run = Steps.run

        def noting(steps: Steps, plan: Plan, adapters: Sequence[int] = ()) -> list[TokenScore]:
            with self._lock:
                rows = [(x, x.tokens[:], [*map(list, x.pages)]) for x in plan.segments]
                self._steps.append((steps, rows))
                return run(steps, plan, adapters)

        Steps.run = noting

    def replay(self, is_wanted: bool) -> float:
        """Forgets the noted steps. If that is wanted, returns the native call's time for them."""
        seconds = 0.0
        with self._lock:
            noted, self._steps = self._steps, []
            for steps, rows in noted if is_wanted else ():
                segments = [_bare(*row) for row in rows]
                samplers = [x.sampling and native_options(x.sampling) for x in segments]
                started = time.perf_counter()
                steps.lowering.program.step(segments, samplers, [], [], ())
                seconds += time.perf_counter() - started
        return seconds


def _bare(segment: Segment, tokens: Sequence[int], pages: list[list[int]]) -> Segment:
    """The same rows, with no masks or alternatives. It writes no page, as others own them now."""
    sampling = segment.sampling and Sampling(temperature=segment.sampling.temperature)
    return Segment(
        tokens,
        pages,
        segment.start,
        segment.stop,
        num_stored=segment.stop,
        scored=segment.scored,
        sampling=sampling,
        num_drafts=segment.num_drafts,
    )


class InWorker:
    """The `Recorder` of the next worker that this process or a child of it starts."""

    def __init__(self, address: Path) -> None:
        self._address = os.environ[_ADDRESS] = str(address)
        _replace_worker()

    @functools.cached_property
    def _connection(self) -> "Client":
        return Client(self._address)

    def replay(self, is_wanted: bool) -> float:
        self._connection.send(is_wanted)
        return self._connection.recv()


def _replace_worker() -> None:
    os.environ["PYTHONPATH"], process._MAIN = str(Path(__file__).parent), "replay"


def _answer(listener: Listener, recorder: Recorder) -> None:
    connection = listener.accept()
    while True:
        connection.send(recorder.replay(connection.recv()))


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _replace_worker()
        runpy.run_module("lockstep", run_name="__main__")
    else:
        arguments = Listener(os.environ[_ADDRESS]), Recorder()
        threading.Thread(target=_answer, args=arguments, daemon=True).start()
        runpy.run_module(_WORKER, run_name="__main__")
