"""A checkpoint of gpt-oss-20b's shape with random weights: memory and speed, beside llama.cpp.

Two copies do not fit in memory, so each turn is a process of its own.
"""

import argparse
import multiprocessing
import resource
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from llama_cpp import SETTINGS, LlamaCpp, run
from speed import Row, header, report

from lockstep.base.machine import default_num_threads
from lockstep.base.options import EngineOptions
from lockstep.tools.bench import Bench, Result

PROMPT_TOKENS, DECODE_TOKENS = 512, 32
RUNS_PER_TURN = {"prefill": 1, "decode": 3}  # the median counts


def take_turn(model: Path, rows: list[str]) -> tuple[dict[str, Result], int]:
    """Also gives the peak of its memory."""
    bench = Bench(model, EngineOptions())
    bench.decode(1, 4)
    works = {
        "prefill": lambda: bench.prefill(PROMPT_TOKENS),
        "decode": lambda: bench.decode(1, DECODE_TOKENS),
    }
    results = {}
    for row in rows:
        runs, limits = [], [bench.measure_limits()]
        for _ in range(RUNS_PER_TURN[row]):
            runs.append(works[row]())
            limits.append(bench.measure_limits())
        results[row] = bench.summarize(runs, limits)
    return results, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=RUNS_PER_TURN, default=list(RUNS_PER_TURN))
    arguments = parser.parse_args()

    folder = arguments.llama_cpp / "build" / "random-gpt-oss-20b"
    if not (folder / "config.json").exists():
        run(sys.executable, Path(__file__).with_name("random_models.py"), "gpt-oss-20b", folder)
    peer = LlamaCpp(arguments.llama_cpp, str(folder), "q8_0", default_num_threads())
    rows = {"prefill": Row("prefill", PROMPT_TOKENS), "decode": Row("decode", 1)}
    models = {"safetensors": folder, "GGUF": peer.file}
    turns, peer_speeds = defaultdict(list), defaultdict(list)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for _ in range(arguments.rounds):
            for name, model in models.items():
                turns[name].append(pool.apply(take_turn, [model, arguments.rows]))
                print(name, turns[name][-1], file=sys.stderr)
            for row in arguments.rows:
                peer_speeds[row].append([rows[row].theirs(peer, x) for x in SETTINGS])
                print("llama.cpp", row, peer_speeds[row][-1], file=sys.stderr)

    print(header(peer.name))
    for row, speeds in peer_speeds.items():
        fastest = list(max(zip(*speeds, strict=True), key=median))
        for name, own in turns.items():
            report(name, rows[row], [results[row] for results, _ in own], [fastest])
    for name, own in turns.items():
        print(f"{name}: a peak of {max(peak for _, peak in own) / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
