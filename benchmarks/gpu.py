"""Greedy generation on a GPU, by turns with the same engine on cuBLAS and with transformers.

A time runs from the arrival of the prompts, as ids, to the last token. For a load at a depth, the
prompts are in the prefix cache, and it runs from the first tokens. The weights are random.
"""

import argparse
import contextlib
import gc
import math
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import fmean, median
from typing import NamedTuple

import gpu_sampler
import torch
import transformers
import triton
from figures import spread
from gpu_cublas import Cublas
from gpu_shapes import checkpoint, config_of
from gpu_timing import IS_GPU
from gpu_transformers import Load, Transformers
from serving import running
from streams import NUM_STREAMS, stream_all

from lockstep import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.backends.cuda.peaks import measure_peaks
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.limits import MAX_RUNNING
from lockstep.engine.request import Update
from lockstep.graph.work import Work
from lockstep.loading.model import load as load_model


class Row(NamedTuple):
    title: str
    shape: str
    load: Load
    has_peer: bool = True  # the others need the memory that transformers would take
    only_decodes: bool = False

    @property
    def num_counted(self) -> int:
        num_requests, num_in, num_out = self.load
        return num_requests * (num_out if num_out > 1 else num_in)


ROWS = {
    "8b": Row("Llama-3.1-8B's shape, one request", "8b", (1, 8, 256)),
    "1b": Row("Llama-3.2-1B's shape, one request", "1b", (1, 8, 256)),
    "batch": Row("8B, 1,000 requests of 128 tokens in and 128 out", "8b", (1000, 128, 128)),
    "prefill": Row("8B, prefill of 4,096 tokens", "8b", (1, 4096, 1)),
    "long": Row("8B, prefill of 32,768 tokens", "8b", (1, 32768, 1), False),
    "deep": Row("8B, 32 requests at depth 8,192", "8b", (32, 8192, 48), False, True),
    "oss": Row("gpt-oss-20b's shape, one request", "oss", (1, 8, 256), False),
    "oss-batch": Row("gpt-oss-20b, 32 requests at depth 512", "oss", (32, 512, 64), False, True),
    "tiny": Row("A tiny shape, to try this script", "tiny", (1, 3, 2)),
    "tiny-deep": Row("A tiny shape at depth 17", "tiny", (1, 17, 2), False, True),
}
# Logprobs differ by about 1 if a product is wrong, and bf16's rounding gives hundredths.
MOST_DISAGREEMENT = 0.2
Q8 = {"quantize": "q8", "kv_dtype": "q8"}
SHORT_PROMPT = 4096  # up to this length, a prefill is quick enough to repeat often


class Step(NamedTuple):
    updates: list[Update]
    ended: float


class Lockstep:
    def __init__(self, shape: str, loads: list[Load], is_q8: bool) -> None:
        config = config_of(shape)
        token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        # Room for all that run at once, and no more: the peers need the rest.
        num_tokens = max(min(count, MAX_RUNNING) * (a + b + 16) for count, a, b in loads)
        self._options = EngineOptions.parse(
            {"device": "cuda", "kv_cache_size": num_tokens * token_bytes} | (Q8 if is_q8 else {})
        )
        model, self._backend = load_model(checkpoint(shape), self._options)
        self._is_q8, self._is_dense = is_q8, config.model_type == "llama"
        self._builder, self._ids = RequestBuilder(model), range(model.vocab_size)
        self._cached: dict[Row, tuple[Engine, list[list[int]]]] = {}
        # cuBLAS has no MXFP4, and no scales for blocks.
        self.cublas = Cublas(self._backend) if self._is_dense and not is_q8 else None
        # At 0, cuBLAS would not have run.
        if self.cublas and not 0 < (difference := self._disagreement()) < MOST_DISAGREEMENT:
            sys.exit(f"at {shape}, logprobs on cuBLAS differ by {difference}")

    def time(self, row: Row) -> float:
        """Returns the seconds that the row's counted tokens take."""
        num_requests, num_in, num_out = row.load
        if row in self._cached:
            engine, prompts = self._cached[row]
        else:
            engine = self._new_engine()
            prompts = [random.choices(self._ids, k=num_in) for _ in range(num_requests)]
            if row.only_decodes:
                self._run(engine, prompts, max_tokens=1)
                self._cached = {row: (engine, prompts)}
        started = time.perf_counter()
        steps = self._run(engine, prompts, max_tokens=num_out)
        counts = [sum(len(update.tokens) for update in step.updates) for step in steps]
        assert sum(counts) == num_requests * num_out
        if not row.only_decodes:
            return steps[-1].ended - started
        starts: dict[int, int] = {}  # the step of each request's first token
        for index, step in enumerate(steps):
            for update in step.updates:
                starts.setdefault(update.request_id, index)
        first = max(starts.values())
        return (steps[-1].ended - steps[first].ended) * sum(counts) / sum(counts[first + 1 :])

    def time_on_cublas(self, row: Row) -> float:
        if self.cublas is None:
            return math.nan
        with self.cublas.in_place():
            return self.time(row)

    def share_of_limit(self, row: Row, seconds: float) -> str:
        """Returns how near that time is to the least that the card allows a dense model."""
        if not (self._is_dense and (peaks := measure_peaks())):
            return ""
        bandwidth, _, bfloats, integers = peaks
        (num_requests, num_in, num_out), work = row.load, Work.of(self._backend.graph)
        passed = range(num_in - 1 if row.only_decodes else 0, num_in + num_out - 1)
        multiplies = len(passed) * work.per_token + num_out * work.per_reading
        multiplies += work.count_keys(passed) * work.per_key
        num_steps = num_out * max(1, num_requests / MAX_RUNNING)
        token_bytes = self._backend.token_bytes
        num_bytes = num_steps * self._backend.step_bytes
        num_bytes += num_requests * work.count_keys(range(num_in - 1, passed.stop)) * token_bytes
        least, limit = max(
            (num_bytes / bandwidth, "bandwidth"),
            (num_requests * multiplies / (integers if self._is_q8 else bfloats), "multiply rate"),
        )
        return f"{least / seconds:.0%} of {limit}"

    def _disagreement(self) -> float:
        """Returns the mean difference between its logprobs and those on cuBLAS."""

        def logprobs() -> list[float]:
            (step,) = self._run(self._new_engine(), [prompt], max_tokens=1, prompt_logprobs=0)
            return [score.logprob for score in step.updates[0].prompt_scores]

        prompt = random.choices(self._ids, k=12)
        with self.cublas.in_place():
            theirs = logprobs()
        return fmean(abs(a - b) for a, b in zip(logprobs(), theirs, strict=True))

    def _new_engine(self) -> Engine:
        return Engine(self._backend, self._options.max_batch_tokens, self._options.prefix_cache)

    def _run(self, engine: Engine, prompts: list[list[int]], **settings: int) -> list[Step]:
        params, steps = SamplingParams(temperature=0, ignore_eos=True, **settings), []
        checked = map(self._builder.prompt_ids, prompts)
        engine.scheduler.add(*(x for ids in checked for x in self._builder.choices(ids, params)))
        while engine.has_work:
            steps.append(Step(engine.step(), time.perf_counter()))
        if errors := [update.error for step in steps for update in step.updates if update.error]:
            sys.exit(errors[0])
        if IS_GPU:
            torch.cuda.synchronize()  # a step that was begun in vain is not the next one's
        return steps


def compare(row: Row, ours: Lockstep, peer: Transformers | None, rounds: int) -> str:
    rivals: list[Callable[[Row], float]] = [ours.time, ours.time_on_cublas]
    num_requests, num_in, num_out = row.load
    short = min(num_requests, MAX_RUNNING), min(num_in, SHORT_PROMPT), min(num_out, 4)
    for rival in rivals:
        rival(row._replace(load=short, only_decodes=False))
    rivals.append(lambda row: peer.time(row.load) if peer else math.nan)
    times: list[list[float]] = [[], [], []]
    for turn in range(5 * rounds if num_out == 1 and num_in <= SHORT_PROMPT else rounds):
        for rival, own in list(zip(rivals, times, strict=True))[:: -1 if turn % 2 else 1]:
            own.append(rival(row))

    cells = [row.title, f"{row.num_counted / median(times[0]):,.0f}"]
    for theirs in times[1:]:
        figures = spread([b / a for a, b in zip(times[0], theirs, strict=True)])
        is_whole = not math.isnan(sum(theirs))
        cells += [f"{row.num_counted / median(theirs):,.0f}", figures] if is_whole else ["none", ""]
    return f"| {' | '.join(cells)} | {ours.share_of_limit(row, median(times[0]))} |"


def measure(rows: list[Row], has_peers: bool, rounds: int, is_q8: bool) -> None:
    """Loads the models of these rows together, and prints the rows' figures."""
    loads = {row.shape: [x.load for x in rows if x.shape == row.shape] for row in rows}
    with contextlib.ExitStack() as stack:
        peers: dict[str, Transformers] = {}
        for shape in loads if has_peers else ():
            peers[shape] = Transformers(checkpoint(shape), loads[shape])
            stack.callback(peers[shape].close)
        engines = {shape: Lockstep(shape, loads[shape], is_q8) for shape in loads}
        for peer in peers.values():
            peer.wait_until_ready()
        for row in rows:
            print(compare(row, engines[row.shape], peers.get(row.shape), rounds))


def measure_server(rounds: int, is_q8: bool) -> None:
    command = sys.executable, "-m", "lockstep", "serve", checkpoint("1b"), "--device", "cuda"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in Q8.items() if is_q8]
    rates = []
    with running(*command, "--kv-cache-size", "8G", *flags) as url:
        for _ in range(1 + rounds):
            started = time.perf_counter()
            rates.append(stream_all(url, temperature=0) / (time.perf_counter() - started))
    print(f"| 1B, {NUM_STREAMS} streams over HTTP | {median(rates[1:]):,.0f} | | | | | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    real = [name for name, row in ROWS.items() if row.shape != "tiny"]
    parser.add_argument("--rows", nargs="+", choices=[*ROWS, "http"], default=[*real, "http"])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--no-transformers", action="store_true", help="saves minutes of compiling")
    parser.add_argument("--q8", action="store_true", help="q8 weights and cache, with no peers")
    arguments = parser.parse_args()
    has_peers = not (arguments.no_transformers or arguments.q8)
    random.seed(0)

    if peaks := measure_peaks():
        print(
            f"{torch.cuda.get_device_name()}: the memory's peak is "
            f"{peaks.bytes_per_second / 1e12:.2f} TB/s, and cuBLAS does "
            f"{2 * peaks.bfloat_multiplies_per_second / 1e12:.0f} TFLOP/s in bf16 and "
            f"{2 * peaks.integer_multiplies_per_second / 1e12:.0f} TOP/s in int8."
        )
    print(*(f"{x.__name__} {x.__version__}" for x in (torch, triton, transformers)), sep=", ")
    gpu_sampler.main()
    print("\n| Tokens/s | Lockstep | On cuBLAS | Ratio | transformers | Ratio | Limit |")
    print("|---|--:|--:|---|--:|---|---|")
    # Peers compile side by side. Each other shape has the card to itself.
    groups: defaultdict[str, list[Row]] = defaultdict(list)
    for row in (ROWS[name] for name in arguments.rows if name in ROWS):
        groups["peers" if row.has_peer and has_peers else row.shape].append(row)
    for name, rows in groups.items():
        measure(rows, name == "peers", arguments.rounds, arguments.q8)
        gc.collect()
    if "http" in arguments.rows:
        torch.cuda.empty_cache()
        measure_server(arguments.rounds, arguments.q8)


if __name__ == "__main__":
    main()
