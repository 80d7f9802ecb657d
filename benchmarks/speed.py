"""Prefill, decode and batched decode beside llama.cpp, the two taking turns in one run."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from llama_cpp import BATCH_SETTINGS, SETTINGS, LlamaCpp

from lockstep.bench import Bench, Run
from lockstep.options import EngineOptions

MODES = {
    "bf16": EngineOptions(),
    "bf16-activations": EngineOptions(activations="bf16"),
    "q8": EngineOptions(quantize="q8"),
}


def compare(
    label: str,
    bench: Bench,
    ours: Callable[[], Run],
    theirs: Callable[[tuple[str, ...]], float],
    candidates: list[tuple[str, ...]],
    num_rounds: int,
) -> None:
    trials = [[theirs(settings) for settings in candidates] for _ in range(3)]
    _, best = max(zip(map(median, zip(*trials, strict=True)), candidates, strict=True))
    ours()  # llama.cpp warms up too
    results, peer_speeds = [], []
    for turn in range(num_rounds):
        if turn % 2:
            peer_speeds.append(theirs(best))
        before = bench.measure_limits()
        run = ours()
        results.append(bench.summarize([run], [before, bench.measure_limits()]))
        if not turn % 2:
            peer_speeds.append(theirs(best))

    speeds = [result.tokens_per_second for result in results]
    ratios = [speed / peer for speed, peer in zip(speeds, peer_speeds, strict=True)]
    shares = {
        "bandwidth": median(result.share_of_bandwidth or 0 for result in results),
        "multiply rate": median(result.share_of_multiply_rate or 0 for result in results),
    }
    limit = max(shares, key=shares.__getitem__)
    print(
        f"| {label} | {median(speeds):.1f} | {median(peer_speeds):.1f} | {median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f}) | {shares[limit]:.0%} of {limit} |",
        flush=True,
    )
    print(f"{label}: llama.cpp ran with {' '.join(best)}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--rows", nargs="+", choices=["prefill", "decode", "batch"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--isa")
    arguments = parser.parse_args()

    print("| Work | Lockstep | llama.cpp | Ratio | Lockstep's share of the limit |")
    print("|---|--:|--:|---|---|")
    for mode in arguments.modes:
        options = replace(MODES[mode], isa=arguments.isa)
        bench = Bench(arguments.model, options)
        num_threads = bench.backend.num_threads
        peer = LlamaCpp(arguments.llama_cpp, arguments.model, options.quantize, num_threads)
        rows = {
            "prefill": ("prefill of 512 tokens", "prefill", (512,), SETTINGS),
            "decode": ("decode, one request", "decode", (1, 64), SETTINGS),
            "batch": ("decode, 16 at once", "decode", (16, 32), BATCH_SETTINGS),
        }
        for row in arguments.rows or rows:
            label, work, sizes, candidates = rows[row]
            ours, theirs = (partial(getattr(engine, work), *sizes) for engine in (bench, peer))
            compare(f"{mode}, {label}", bench, ours, theirs, candidates, arguments.rounds)


if __name__ == "__main__":
    main()
