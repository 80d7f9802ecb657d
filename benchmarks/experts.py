"""A checkpoint of gpt-oss-20b's shape with random weights: memory and speed, beside the peers.

Two copies do not fit in memory, so each turn is a process of its own.
"""

import argparse
import multiprocessing
import resource
import sys
from collections import defaultdict
from pathlib import Path

from llama_cpp import IkLlamaCpp, LlamaCpp, run
from speed import Row, at_its_fastest, header, report

from lockstep.base.machine import default_num_threads
from lockstep.base.options import EngineOptions
from lockstep.tools.bench import Bench, Result

ROWS = [Row("prefill", 512), Row("decode", 1), Row("decode", 12)]


def take_turn(model: Path, quantize: str | None) -> tuple[dict[Row, Result], int]:
    """Also gives the peak of its memory."""
    bench = Bench(model, EngineOptions.parse({"quantize": quantize}))
    bench.decode(1, 4)
    results = {}
    for row in ROWS:
        before, timed, after = bench.measure_limits(), row.ours(bench)(), bench.measure_limits()
        results[row] = bench.summarize([timed], [before, after])
    return results, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ik", type=Path, help="likewise, ik_llama.cpp's")
    arguments = parser.parse_args()

    folder = arguments.llama_cpp / "build" / "random-gpt-oss-20b"
    if not (folder / "config.json").exists():
        run(sys.executable, Path(__file__).with_name("random_models.py"), "gpt-oss-20b", folder)
    setting = arguments.llama_cpp, str(folder), "q8_0", default_num_threads()
    peers = [LlamaCpp(*setting), *([IkLlamaCpp(arguments.ik, *setting)] if arguments.ik else [])]
    fastest = {row: [at_its_fastest(peer, row, 1) for peer in peers] for row in ROWS}
    models = {"safetensors, q8": (folder, "q8"), "GGUF": (peers[0].file, None)}
    turns, peer_speeds = defaultdict(list), defaultdict(list)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for _ in range(arguments.rounds):
            for name, model in models.items():
                turns[name].append(pool.apply(take_turn, model))
            for row in ROWS:
                peer_speeds[row].append([run_peer() for run_peer in fastest[row]])

    print(header(*(peer.name for peer in peers)))
    for row, speeds in peer_speeds.items():
        for name, own in turns.items():
            report(
                name,
                row,
                [results[row] for results, _ in own],
                [*map(list, zip(*speeds, strict=True))],
            )
    for name, own in turns.items():
        print(f"{name}: a peak of {max(peak for _, peak in own) / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
