"""Prefill and decode beside llama.cpp, the two taking turns in one run."""

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from figures import spread
from llama_cpp import BATCH_SETTINGS, SETTINGS, LlamaCpp

from lockstep.base.machine import default_num_threads
from lockstep.base.options import EngineArguments, EngineOptions
from lockstep.tools.bench import Bench, Result, Run

# For each of llama.cpp's files, its rivals: options for the original, or None for that file.
MODES: dict[str, dict[str, EngineArguments | None]] = {
    "bf16": {"bf16": {}, "bf16 activations": {"activations": "bf16"}},
    "Q8_0": {"q8": {"quantize": "q8"}, "Q8_0": None},
    "Q4_0": {"q4": {"quantize": "q4"}, "Q4_0": None},
    "Q4_K_M": {"Q4_K_M": None},
}
ROWS = {
    "prefill": "prefill of 512 tokens",
    "decode": "decode, one request",
    "batch": "decode, 16 at once",
    "depth": "decode at depth 4096",
}


def prepare_ours(bench: Bench, row: str) -> Callable[[], Run]:
    if row == "depth":
        return bench.decoder_at_depth(4096, 32)
    if row == "prefill":
        return partial(bench.prefill, 512)
    return partial(bench.decode, *((1, 64) if row == "decode" else (16, 32)))


def prepare_theirs(
    peer: LlamaCpp, row: str, settings: tuple[str, ...], stack: ExitStack
) -> Callable[[], float]:
    if row == "depth":
        return stack.enter_context(peer.decoder_at_depth(4096, 32, settings))
    if row == "prefill":
        return partial(peer.prefill, 512, settings)
    return partial(peer.decode, *((1, 64) if row == "decode" else (16, 32)), settings)


def fastest(candidates: dict[str, Callable[[], float]], num_trials: int) -> str:
    trials = [[run() for run in candidates.values()] for _ in range(num_trials)]
    return max(zip(map(median, zip(*trials, strict=True)), candidates, strict=True))[1]


def compare(
    row: str, benches: dict[str, Bench], theirs: Callable[[], float], num_rounds: int
) -> None:
    ours = {mode: prepare_ours(bench, row) for mode, bench in benches.items()}
    results: dict[str, list[Result]] = {mode: [] for mode in benches}
    peer_speeds = []
    for run in ours.values():
        run()  # llama.cpp warms up too
    # With two modes the peer runs between them, so that it is next to both.
    order = [*benches]
    order.insert(1, "peer")
    for turn in range(num_rounds):
        for name in order[:: -1 if turn % 2 else 1]:
            if name == "peer":
                peer_speeds.append(theirs())
                continue
            bench = benches[name]
            before, timed, after = bench.measure_limits(), ours[name](), bench.measure_limits()
            results[name].append(bench.summarize([timed], [before, after]))
    for mode, own in results.items():
        report(mode, ROWS[row], own, peer_speeds)


def report(mode: str, work: str, results: list[Result], peer_speeds: list[float]) -> None:
    speeds = [result.tokens_per_second for result in results]
    ratios = [speed / peer for speed, peer in zip(speeds, peer_speeds, strict=True)]
    shares = {
        "bandwidth": median(result.share_of_bandwidth or 0 for result in results),
        "multiply rate": median(result.share_of_multiply_rate or 0 for result in results),
    }
    limit = max(shares, key=shares.__getitem__)
    share = f"{shares[limit]:.0%} of {limit}" if shares[limit] else "not measured"
    print(
        f"| {work} | {mode} | {median(speeds):.1f} | {median(peer_speeds):.1f} "
        f"| {spread(ratios)} | {share} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--files", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--trials", type=int, default=2, help="of each of llama.cpp's settings")
    parser.add_argument("--isa", help="limits Lockstep alone, so build llama.cpp to match")
    arguments = parser.parse_args()

    print("| Work | Weights | Lockstep | llama.cpp | Ratio | Lockstep's share of the limit |")
    print("|---|---|--:|--:|---|---|")
    for kind in arguments.files:
        peer = LlamaCpp(arguments.llama_cpp, arguments.model, kind, default_num_threads())
        benches = {
            mode: Bench(
                peer.file if options is None else arguments.model,
                EngineOptions.parse({**(options or {}), "isa": arguments.isa}),
            )
            for mode, options in MODES[kind].items()
        }
        for row in arguments.rows:
            with ExitStack() as stack:
                candidates = {
                    " ".join(settings): prepare_theirs(peer, row, settings, stack)
                    for settings in (BATCH_SETTINGS if row == "batch" else SETTINGS)
                }
                best = fastest(candidates, arguments.trials)
                print(f"{kind}, {ROWS[row]}: llama.cpp runs with {best}", file=sys.stderr)
                compare(row, benches, candidates[best], arguments.rounds)
        del benches


if __name__ == "__main__":
    main()
