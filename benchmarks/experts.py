"""A checkpoint of gpt-oss-20b's shape with random weights: memory and speed, beside llama.cpp.

Two copies do not fit in memory, so each turn is a process of its own.
"""

import argparse
import multiprocessing
import resource
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

from llama_cpp import SETTINGS, LlamaCpp, run
from speed import ROWS, report

from lockstep.bench import Bench, Result
from lockstep.machine import default_num_threads
from lockstep.options import EngineOptions

PROMPT_TOKENS, DECODE_TOKENS = 512, 32


class Turn(NamedTuple):
    prefill: Result
    decode: Result
    peak_bytes: int


def take_turn(model: Path) -> Turn:
    return measure(Bench(model, EngineOptions()))


def measure(bench: Bench) -> Turn:
    bench.decode(1, 4)
    results = []
    for work in (lambda: bench.prefill(PROMPT_TOKENS), lambda: bench.decode(1, DECODE_TOKENS)):
        before, timed, after = bench.measure_limits(), work(), bench.measure_limits()
        results.append(bench.summarize([timed], [before, after]))
    return Turn(*results, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)


def report_alone(model: Path, num_rounds: int) -> None:
    bench = Bench(model, EngineOptions())
    print("| Prefill | Of the multiply rate | Decode | Of the bandwidth | Peak GB |")
    print("|--:|--:|--:|--:|--:|")
    for _ in range(num_rounds):
        prefill, decode, peak_bytes = measure(bench)
        print(
            f"| {prefill.tokens_per_second:.1f} | {prefill.share_of_multiply_rate or 0:.0%} "
            f"| {decode.tokens_per_second:.1f} | {decode.share_of_bandwidth or 0:.0%} "
            f"| {peak_bytes / 1e9:.1f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="only Lockstep, on safetensors")
    arguments = parser.parse_args()

    folder = arguments.llama_cpp / "build" / "random-gpt-oss-20b"
    if not (folder / "config.json").exists():
        run(sys.executable, Path(__file__).with_name("random_gpt_oss.py"), folder)
    if arguments.no_peer:
        report_alone(folder, arguments.rounds)
        return
    peer = LlamaCpp(arguments.llama_cpp, str(folder), "q8_0", default_num_threads())
    models = {"safetensors": folder, "GGUF": peer.file}
    turns: dict[str, list[Turn]] = {name: [] for name in models}
    prefills, decodes = [], []
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for _ in range(arguments.rounds):
            for name, model in models.items():
                turns[name].append(pool.apply(take_turn, [model]))
            prefills.append([peer.prefill(PROMPT_TOKENS, each) for each in SETTINGS])
            decodes.append([peer.decode(1, DECODE_TOKENS, each) for each in SETTINGS])

    print("| Work | Weights | Lockstep | llama.cpp | Ratio | Lockstep's share of the limit |")
    print("|---|---|--:|--:|---|---|")
    for row, speeds in (("prefill", prefills), ("decode", decodes)):
        fastest = list(max(zip(*speeds, strict=True), key=median))
        for name, own in turns.items():
            report(name, ROWS[row], [getattr(turn, row) for turn in own], fastest)
    for name, own in turns.items():
        print(f"{name}: a peak of {max(turn.peak_bytes for turn in own) / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
