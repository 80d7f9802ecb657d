"""Each feature through each interface: its whole time over the engine's own for the same tokens.

The whole time runs from the caller's first byte or call to the end of the last answer. The engine's
own is the native call alone, as it runs the same steps again straight afterwards, in the same
process, with no masks, alternatives or page copies. So the scheduler, the drafter and the sampler's
work for a feature all count against the interface. A cell is the median of the rounds' ratios, and
is empty if the interface lacks the feature.
"""

import argparse
import contextlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import interfaces
import replay
from cases import Ask, Case, Inputs
from dialects import CHAT, DIALECTS, serving
from interfaces import Interface
from starting import print_start_ups

from lockstep.integrations.lm_eval import LockstepLM
from lockstep.stream import Client
from lockstep.tools.batch.answering import open_answerer
from lockstep.tools.batch.job import Job

TARGET = 1.15
# The cache is filled first, as a server's soon is, since its first use of memory is slow.
OPTIONS = {"quantize": "q8", "kv_cache_size": "160MiB"}
FILLING_WORDS = 8000


@contextlib.contextmanager
def open_interfaces(model: str, folder: Path) -> Iterator[list[Interface]]:
    with contextlib.ExitStack() as stack:
        here, harness_model = replay.Recorder(), LockstepLM(model, **OPTIONS)
        llm = stack.enter_context(harness_model._llm)

        in_server = replay.InWorker(folder / "server")
        serve = ["serve", model, *interfaces.as_flags(OPTIONS), "--stream-bind=tcp://127.0.0.1:0"]
        server = stack.enter_context(serving(folder / "server.log", replay.__file__, *serve))
        client = stack.enter_context(Client(server.stream))

        job = Job.parse(model, OPTIONS, None)
        in_batch = replay.InWorker(folder / "batch")
        batch = partial(interfaces.batch, stack.enter_context(open_answerer(job)), folder)
        logger = Interface("Batch", CHAT.features, batch, in_batch.replay)
        in_audit = replay.InWorker(folder / "audit")
        audit = partial(interfaces.audit, stack.enter_context(open_answerer(job)), logger, folder)

        flags = "logprobs prompt_logprobs n stop"
        options = f"{flags} history schema beams"
        evaluate = partial(interfaces.evaluate, harness_model)
        yield [
            Interface("Command", flags, partial(interfaces.generate, llm), here.replay),
            Interface("Python", f"{options} tools", partial(interfaces.python, llm), here.replay),
            *(
                Interface(x.name, x.features, partial(server.prepare, x), in_server.replay)
                for x in DIALECTS
            ),
            Interface("Stream", options, partial(interfaces.stream, client), in_server.replay),
            logger,
            Interface("Eval", "history prompt_logprobs stop", evaluate, here.replay),
            Interface("Audit", CHAT.features, audit, in_audit.replay),
        ]


def fill_caches(every: list[Interface], inputs: Inputs) -> None:
    for interface in {x.replay: x for x in every}.values():
        for _ in range(FILLING_WORDS // 400):
            interface.prepare([Ask(inputs.words(400), max_tokens=1)])()
        interface.replay(False)


def time_once(interface: Interface, case: Case) -> tuple[float, float]:
    """Returns the whole time and the engine's own."""
    call = interface.prepare([case.make() for _ in range(case.count)])
    started = time.perf_counter()
    call()
    return time.perf_counter() - started, interface.replay(True)


def print_features(columns: list[Interface], cases: list[Case], num_rounds: int) -> None:
    names = " | ".join(x.name for x in columns)
    print(f"| Feature | Engine, ms | {names} |\n|---|--:|{'--:|' * len(columns)}")
    for case in cases:
        able = [x for x in columns if case.make().features <= set(x.features.split())]
        for interface in able:  # this fills the caches
            interface.prepare([case.make()])()
            interface.replay(False)
        times: dict[str, list[tuple[float, float]]] = {x.name: [] for x in able}
        for _ in range(num_rounds):
            for interface in able:
                times[interface.name].append(time_once(interface, case))
        engine = [1e3 * median(own for _, own in rounds) for rounds in times.values()]
        cells = [_cell(times[x.name]) if x in able else "" for x in columns]
        span = f"{min(engine, default=0):.0f} to {max(engine, default=0):.0f}"
        print(f"| {case.label} | {span} | {' | '.join(cells)} |", flush=True)


def _cell(rounds: list[tuple[float, float]]) -> str:
    ratio = round(median(whole / own for whole, own in rounds), 2)
    return f"**{ratio:.2f}**" if ratio > TARGET else f"{ratio:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0, help="of the inputs")
    parser.add_argument("--rows", default="", help="a pattern, which may match 'Start-up'")
    parser.add_argument("--columns", default="", help="a pattern")
    arguments = parser.parse_args()
    inputs = Inputs(arguments.seed)
    cases = [case for case in inputs.cases() if re.search(arguments.rows, case.label)]
    sys.stdin = Path(os.devnull).open()  # noqa: SIM115 - or `generate` would wait for a pipe
    with tempfile.TemporaryDirectory() as name:
        if re.search(arguments.rows, "Start-up"):
            print_start_ups(arguments.model, Path(name), inputs)
            print()
        if cases:
            with open_interfaces(arguments.model, Path(name)) as every:
                fill_caches(every, inputs)
                columns = [x for x in every if re.search(arguments.columns, x.name)]
                print_features(columns, cases, arguments.rounds)


if __name__ == "__main__":
    main()
