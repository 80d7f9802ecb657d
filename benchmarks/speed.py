"""Prefill and decode beside llama.cpp and ik_llama.cpp, all taking turns in one run."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from figures import spread
from llama_cpp import IkLlamaCpp, LlamaCpp, Load

from lockstep.base.machine import default_num_threads
from lockstep.base.options import EngineArguments, EngineOptions
from lockstep.tools.bench import DECODE_PROMPT_TOKENS, Bench, Result, Run

# For each of llama.cpp's files, its rivals: options for the original, or None for that file.
MODES: dict[str, dict[str, EngineArguments | None]] = {
    "bf16": {"bf16": {}, "fp32 activations": {"activations": "f32"}},
    "Q8_0": {
        "q8": {"quantize": "q8"},
        "q8 and its cache": {"quantize": "q8", "kv_dtype": "q8"},
        "Q8_0": None,
    },
    "Q4_0": {"q4": {"quantize": "q4"}, "Q4_0": None},
    "Q4_K_M": {"Q4_K_M": None},
}


class Row(NamedTuple):
    """On the command line, `prefill:512`, `decode:16` or `depth:4096`."""

    kind: Literal["prefill", "decode", "depth"]
    size: int

    def __str__(self) -> str:
        if self.kind == "decode":
            return "decode, one request" if self.size == 1 else f"decode, {self.size} at once"
        if self.kind == "depth":
            return f"decode at depth {self.size:,}"
        return f"prefill of {self.size:,} tokens"

    @property
    def load(self) -> Load:
        if self.kind == "decode":
            return Load(self.size, DECODE_PROMPT_TOKENS, 32 if self.size == 1 else 16)
        return Load(1, self.size, 32 if self.kind == "depth" else 1)

    def ours(self, bench: Bench) -> Callable[[], Run]:
        if self.kind == "depth":
            return bench.decoder_at_depth(self.size, self.load.num_tokens)
        if self.kind == "prefill":
            return partial(bench.prefill, self.size)
        return partial(bench.decode, self.size, self.load.num_tokens)

    def theirs(self, peer: LlamaCpp, settings: tuple[str, ...]) -> float:
        speeds = peer.time(self.load, settings)
        return speeds.prefill if self.kind == "prefill" else speeds.decode


def parse_row(text: str) -> Row:
    match text.split(":"):
        case ["prefill" | "decode" | "depth" as kind, size]:
            return Row(kind, int(size))
    raise ValueError(text)


def at_its_fastest(peer: LlamaCpp, row: Row, num_trials: int) -> Callable[[], float]:
    choices = peer.settings_for(row.load)
    trials = [[row.theirs(peer, settings) for settings in choices] for _ in range(num_trials)]
    speeds = dict(zip(choices, map(median, zip(*trials, strict=True)), strict=True))
    print(f"{peer.file.name}, {row}, {peer.name}: {speeds}", file=sys.stderr)
    return partial(row.theirs, peer, max(speeds, key=speeds.__getitem__))


def compare(
    row: Row, benches: dict[str, Bench], peers: list[Callable[[], float]], num_rounds: int
) -> None:
    ours = {mode: row.ours(bench) for mode, bench in benches.items()}
    results: dict[str, list[Result]] = {mode: [] for mode in benches}
    peer_speeds: list[list[float]] = [[] for _ in peers]
    for run in ours.values():
        run()  # the peers warm up too
    # With several modes the peers run among them, so that none is far from them.
    first, *others = benches
    order: list[str | int] = [first, *reversed(range(len(peers))), *others]
    for turn in range(num_rounds):
        for name in order[:: -1 if turn % 2 else 1]:
            if isinstance(name, int):
                peer_speeds[name].append(peers[name]())
                continue
            bench = benches[name]
            before, timed, after = bench.measure_limits(), ours[name](), bench.measure_limits()
            results[name].append(bench.summarize([timed], [before, after]))
    for mode, own in results.items():
        report(mode, row, own, peer_speeds)


def header(*peers: str) -> str:
    names = (
        "Work",
        "Weights",
        "Lockstep",
        *peers,
        "Times the faster",
        "Lockstep's share of the limit",
    )
    return f"| {' | '.join(names)} |\n|---|---|--:|{'--:|' * len(peers)}---|---|"


def report(mode: str, row: Row, results: list[Result], peer_speeds: list[list[float]]) -> None:
    speeds = [result.tokens_per_second for result in results]
    ratios = [own / peer for own, peer in zip(speeds, max(peer_speeds, key=median), strict=True)]
    shares = {
        "bandwidth": median(result.share_of_bandwidth or 0 for result in results),
        "multiply rate": median(result.share_of_multiply_rate or 0 for result in results),
    }
    limit = max(shares, key=shares.__getitem__)
    share = f"{shares[limit]:.0%} of {limit}" if shares[limit] else "not measured"
    rates = [f"{median(own):.1f}" for own in (speeds, *peer_speeds)]
    print(f"| {row} | {mode} | {' | '.join(rates)} | {spread(ratios)} | {share} |", flush=True)


def main() -> None:
    modes = [mode for own in MODES.values() for mode in own]
    rows = [Row("prefill", 512), Row("decode", 1), Row("decode", 16)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--ik", type=Path, help="likewise, ik_llama.cpp's")
    parser.add_argument("--only-ik", action="store_true", help="where llama.cpp takes too long")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--modes", nargs="+", choices=modes, default=modes)
    parser.add_argument("--rows", nargs="+", type=parse_row, default=rows, help=Row.__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=1, help="of each of a peer's settings")
    parser.add_argument("--isa", help="limits Lockstep alone, so build the peers to match")
    arguments = parser.parse_args()

    print(header(*[LlamaCpp.name, IkLlamaCpp.name][arguments.only_ik : 1 + bool(arguments.ik)]))
    for kind, own in MODES.items():
        if not (chosen := {mode: x for mode, x in own.items() if mode in arguments.modes}):
            continue
        setting = arguments.llama_cpp, arguments.model, kind, default_num_threads()
        peers = [
            LlamaCpp(*setting),
            *([IkLlamaCpp(arguments.ik, *setting)] if arguments.ik else []),
        ]
        benches = {
            mode: Bench(
                peers[0].file if options is None else arguments.model,
                EngineOptions.parse({**(options or {}), "isa": arguments.isa}),
            )
            for mode, options in chosen.items()
        }
        for row in arguments.rows:
            fastest = [at_its_fastest(x, row, arguments.trials) for x in peers[arguments.only_ik :]]
            compare(row, benches, fastest, arguments.rounds)
        del benches


if __name__ == "__main__":
    main()
