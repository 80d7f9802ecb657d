"""What workers cost: the process boundary, tensor parallelism, and the pause after a kill."""

import argparse
import contextlib
import functools
import json
import queue
import sys
import time
from itertools import pairwise
from statistics import median, quantiles

import psutil
import requests
from figures import spread
from serving import WORDS, running

from lockstep import SamplingParams
from lockstep.api.answers import PartReader
from lockstep.api.call import Call
from lockstep.api.requests import RequestBuilder
from lockstep.base.options import EngineOptions
from lockstep.loading.starting import Started, load_weights, start_here
from lockstep.runtime.workers.starting import start_in_worker

CASES = ("boundary", "ranks", "kills")
STEP_TIMEOUT = 600
TOKENS_IN_A_TURN = 16
STREAM_TOKENS = 256


def decode_rate(started: Started, num_requests: int) -> float:
    """Tokens a second after the first, detokenised as the server does it."""
    params = SamplingParams(max_tokens=1 + TOKENS_IN_A_TURN, n=num_requests, ignore_eos=True)
    choices = RequestBuilder(started.model).choices([100, 200], params)
    call = Call(started.engine, [PartReader(started.model, x, params) for x in choices])
    inbox: queue.SimpleQueue = queue.SimpleQueue()
    call.start(inbox.put)
    call.read(inbox.get())
    first, count = time.perf_counter(), 0
    while not call.is_done:
        count += len(call.read(inbox.get()))
    return count / (time.perf_counter() - first)


def compare(name: str, ours: Started, base: Started, arguments: argparse.Namespace) -> None:
    for num_requests in arguments.requests:
        rates: list[list[float]] = [[], []]
        for turn in range(1 + arguments.rounds):
            for index in (turn % 2, 1 - turn % 2):
                rates[index].append(decode_rate((ours, base)[index], num_requests))
                time.sleep(0.01)  # until its threads have stopped spinning
        ratios = [a / b for a, b in zip(*rates, strict=True)][1:]  # the first round warms up
        low, middle, high = quantiles(ratios)
        print(
            f"| {name}, {num_requests} at once | {median(rates[0]):.1f} | {median(rates[1]):.1f} "
            f"| {middle:.3f} ({low:.3f} to {high:.3f}) |",
            flush=True,
        )


def private_megabytes(process: psutil.Process) -> float:
    memory = process.memory_info()
    return (memory.rss - memory.shared) / 1e6


def measure_speeds(arguments: argparse.Namespace) -> None:
    me, model, quantize = psutil.Process(), arguments.model, arguments.quantize
    with contextlib.ExitStack() as stack:

        def start_worker(tp: int) -> tuple[Started, list[float]]:
            before = set(me.children(recursive=True))
            options = EngineOptions(threads=2, tp=tp, quantize=quantize)
            started = start_in_worker(model, options, STEP_TIMEOUT)
            stack.callback(started.engine.close)
            return started, [*map(private_megabytes, set(me.children(recursive=True)) - before)]

        (worker, (whole,)), (ranks, shares) = start_worker(1), start_worker(2)
        print("| Decode | Tokens/s | Against | Ratio (quartiles) |\n|---|--:|--:|---|")
        if "boundary" in arguments.cases:
            options = EngineOptions(threads=2, quantize=quantize)
            here = start_here(functools.partial(load_weights, model), options)
            stack.callback(here.engine.close)
            compare("A worker against a thread", worker, here, arguments)
        if "ranks" in arguments.cases:
            compare("Two ranks against two threads", ranks, worker, arguments)
    held = " and ".join(f"{share:.0f} MB ({share / whole:.0%})" for share in shares)
    print(f"The ranks' processes hold {held}; one worker holds {whole:.0f} MB.")


def stream(url: str, kill_after: int | None) -> tuple[list[float], float]:
    """The logprobs, and the longest wait for one after the first."""
    body = {"prompt": " ".join(WORDS[:24]), "max_tokens": STREAM_TOKENS, "ignore_eos": True}
    body |= {"stream": True, "seed": 1, "logprobs": 0}
    logprobs: list[float] = []
    times = []
    with requests.post(url + "/v1/completions", json=body, stream=True, timeout=60) as response:
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                logprobs += json.loads(line[6:])["choices"][0]["logprobs"]["token_logprobs"]
                times.append(time.perf_counter())
            if kill_after is not None and len(logprobs) >= kill_after:
                kill_after = None
                for child in psutil.Process().children(recursive=True):
                    if "lockstep.runtime.workers.main" in child.cmdline():
                        child.kill()
    return logprobs, max(after - before for before, after in pairwise(times))


def measure_pauses(model: str, quantize: str | None, num_kills: int) -> None:
    options = ["--quantize", quantize] if quantize else []
    with running(sys.executable, "-m", "lockstep", "serve", model, *options) as url:
        expected, _ = stream(url, None)
        print("| Killed after token | Pause in seconds |\n|--:|---|")
        for kill_after in (16, STREAM_TOKENS // 2, STREAM_TOKENS - 16):
            results = [stream(url, kill_after) for _ in range(num_kills)]
            if any(logprobs != expected for logprobs, _ in results):
                sys.exit("a resumed answer differs")
            pauses = [pause for _, pause in results]
            print(f"| {kill_after} | {spread(pauses)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", choices=["q8", "q4"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16], help="at once")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--kills", type=int, default=2, help="at each place")
    arguments = parser.parse_args()
    if {"boundary", "ranks"} & set(arguments.cases):
        measure_speeds(arguments)
    if "kills" in arguments.cases:
        measure_pauses(arguments.model, arguments.quantize, arguments.kills)


if __name__ == "__main__":
    main()
