"""Greedy bf16 generation on a GPU, by turns with the same engine on cuBLAS and with transformers.

A time runs from the arrival of the prompts, as ids, to the last token. The weights are random.
"""

import argparse
import contextlib
import math
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import gpu_sampler
import torch
import transformers
import triton
from figures import spread
from gpu_cublas import Cublas
from gpu_shapes import checkpoint, config_of
from gpu_timing import IS_GPU, Limits, measure_limits
from gpu_transformers import Load, Transformers

from lockstep import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.limits import MAX_RUNNING
from lockstep.engine.request import Update
from lockstep.loading.model import load as load_model
from lockstep.models.work import Work


class Row(NamedTuple):
    title: str
    shape: str
    load: Load
    target: int | None = None  # tokens/s on an H100

    @property
    def num_counted(self) -> int:
        num_requests, num_in, num_out = self.load
        return num_requests * (num_out if num_out > 1 else num_in)


ROWS = {
    "8b": Row("Llama-3.1-8B's shape, one request", "8b", (1, 8, 256), 160),
    "1b": Row("Llama-3.2-1B's shape, one request", "1b", (1, 8, 256), 700),
    "batch": Row("8B, 1,000 requests of 128 tokens in and 128 out", "8b", (1000, 128, 128), 11_000),
    "prefill": Row("8B, prefill of 4,096 tokens", "8b", (1, 4096, 1), 32_000),
    "tiny": Row("A tiny shape, to try this script", "tiny", (1, 3, 2)),
}
# Logprobs differ by about 1 if a product is wrong, and bf16's rounding gives hundredths.
MOST_DISAGREEMENT = 0.2


class Lockstep:
    def __init__(self, shape: str, folder: Path, loads: list[Load]) -> None:
        config = config_of(shape)
        token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        # Room for all that run at once, and no more: the peers need the rest.
        num_tokens = max(min(count, MAX_RUNNING) * (a + b + 16) for count, a, b in loads)
        self._options = EngineOptions.parse(
            {"device": "cuda", "kv_cache_size": num_tokens * token_bytes}
        )
        model, self._backend = load_model(folder, self._options)
        self._builder, self._ids = RequestBuilder(model), range(model.vocab_size)
        self._cublas = Cublas(self._backend)

    def time(self, load: Load) -> float:
        num_requests, num_in, num_out = load
        prompts = [random.choices(self._ids, k=num_in) for _ in range(num_requests)]
        seconds, updates = self._run(prompts, max_tokens=num_out)
        assert sum(len(update.tokens) for update in updates) == num_requests * num_out
        return seconds

    def time_on_cublas(self, load: Load) -> float:
        with self._cublas.in_place():
            return self.time(load)

    def disagreement(self) -> float:
        """The mean difference between its logprobs and those on cuBLAS."""
        prompt = random.choices(self._ids, k=12)
        _, (ours,) = self._run([prompt], max_tokens=1, prompt_logprobs=0)
        with self._cublas.in_place():
            _, (theirs,) = self._run([prompt], max_tokens=1, prompt_logprobs=0)
        pairs = zip(ours.prompt_scores, theirs.prompt_scores, strict=True)
        return fmean(abs(a.logprob - b.logprob) for a, b in pairs)

    def least_seconds(self, load: Load, limits: Limits) -> dict[str, float]:
        """That each of the card's limits allows."""
        (num_requests, num_in, num_out), work = load, Work.of(self._backend.spec)
        num_passed = num_in + num_out - 1
        multiplies = num_passed * work.per_token + num_out * work.per_reading
        multiplies += work.count_keys(range(num_passed)) * work.per_key
        num_steps = num_out * max(1, num_requests / MAX_RUNNING)
        token_bytes = self._backend.page_bytes / self._backend.page_size
        num_bytes = num_steps * 2 * (work.per_token + work.per_reading)
        num_bytes += num_requests * work.count_keys(range(num_in, num_passed)) * token_bytes
        return {
            "bandwidth": num_bytes / limits.bytes_per_second,
            "multiply rate": num_requests * multiplies / limits.multiplies_per_second,
        }

    def _run(self, prompts: list[list[int]], **settings: int) -> tuple[float, list[Update]]:
        engine = Engine(self._backend, self._options.max_batch_tokens, self._options.prefix_cache)
        params, updates = SamplingParams(temperature=0, ignore_eos=True, **settings), []
        started = time.perf_counter()
        checked = map(self._builder.prompt_ids, prompts)
        engine.scheduler.add(*(x for ids in checked for x in self._builder.choices(ids, params)))
        while engine.has_work:
            updates += engine.step()
        seconds = time.perf_counter() - started
        if errors := [update.error for update in updates if update.error]:
            sys.exit(errors[0])
        if IS_GPU:
            torch.cuda.synchronize()  # a step that was begun in vain is not the next one's
        return seconds, updates


def compare(
    row: Row, ours: Lockstep, peer: Transformers | None, rounds: int, limits: Limits
) -> str:
    rivals: list[Callable[[Load], float]] = [ours.time, ours.time_on_cublas]
    num_requests, num_in, num_out = row.load
    for rival in rivals:
        rival((min(num_requests, MAX_RUNNING), num_in, min(num_out, 4)))
    rivals.append(peer.time if peer else lambda _: math.nan)
    times: list[list[float]] = [[], [], []]
    for turn in range(rounds if num_out > 1 else 5 * rounds):
        for rival, own in list(zip(rivals, times, strict=True))[:: -1 if turn % 2 else 1]:
            own.append(rival(row.load))

    cells = [row.title, f"{row.num_counted / median(times[0]):,.0f}", f"{row.target or 0:,}"]
    for theirs in times[1:]:
        figures = spread([b / a for a, b in zip(times[0], theirs, strict=True)])
        is_whole = not math.isnan(sum(theirs))
        cells += [f"{row.num_counted / median(theirs):,.0f}", figures] if is_whole else ["none", ""]
    limit, least = max(ours.least_seconds(row.load, limits).items(), key=lambda pair: pair[1])
    return f"| {' | '.join(cells)} | {least / median(times[0]):.0%} of {limit} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=[*ROWS][:-1])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--no-transformers", action="store_true", help="saves minutes of compiling")
    arguments = parser.parse_args()
    random.seed(0)
    rows = [ROWS[name] for name in arguments.rows]
    loads = {row.shape: [x.load for x in rows if x.shape == row.shape] for row in rows}

    limits = measure_limits()
    print(
        f"{torch.cuda.get_device_name() if IS_GPU else 'No GPU'}: a copy moves "
        f"{limits.bytes_per_second / 1e12:.2f} TB/s, and cuBLAS does "
        f"{2 * limits.multiplies_per_second / 1e12:.0f} TFLOP/s. torch {torch.__version__}, "
        f"Triton {triton.__version__}, transformers {transformers.__version__}."
    )
    gpu_sampler.main()
    with contextlib.ExitStack() as stack:
        peers: dict[str, Transformers] = {}
        for shape in () if arguments.no_transformers else loads:
            peers[shape] = Transformers(checkpoint(shape), loads[shape])
            stack.callback(peers[shape].close)
        engines = {shape: Lockstep(shape, checkpoint(shape), loads[shape]) for shape in loads}
        for shape, engine in engines.items():
            # At 0, cuBLAS would not have run.
            if not 0 < (difference := engine.disagreement()) < MOST_DISAGREEMENT:
                sys.exit(f"at {shape}, logprobs on cuBLAS differ by {difference}")
        for peer in peers.values():
            peer.wait_until_ready()

        print(
            "\n| Tokens/s | Lockstep | Target | On cuBLAS | Ratio | transformers | Ratio | Limit |"
        )
        print("|---|--:|--:|--:|---|--:|---|---|")
        for row in rows:
            print(compare(row, engines[row.shape], peers.get(row.shape), arguments.rounds, limits))


if __name__ == "__main__":
    main()
