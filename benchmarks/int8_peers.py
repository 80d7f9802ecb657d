"""q8 beside OpenVINO GenAI and CTranslate2 at int8, the three taking turns in one run."""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from figures import spread
from llama_cpp import run

from lockstep.base.disk_cache import DiskCache
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.files import open_model
from lockstep.tools.bench import DECODE_PROMPT_TOKENS, Bench

ROWS = {
    "prefill of 512 tokens": ("prefill", 512),
    "decode, one request": ("decode", 1, 64),
    "decode, 16 at once": ("decode", 16, 32),
}


class Variant(NamedTuple):
    weights: str  # a key of CONVERTERS
    settings: dict[str, object]


_EXPORT = "optimum-cli export openvino --task text-generation-with-past --weight-format int8"
CONVERTERS = {
    "openvino": f"{_EXPORT} --model {{source}} {{target}}",
    "openvino-symmetric": f"{_EXPORT} --sym --model {{source}} {{target}}",
    "ctranslate2": "ct2-transformers-converter --quantization int8 --model {source} "
    "--output_dir {target}",
}

# Where the CPU has bf16, OpenVINO multiplies in that unless it is told to use integers. Groups
# of 32, 64 and 512 activations were no faster.
_INTEGERS = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128}
# Each row is run with whichever variant of a peer is fastest at it.
PEERS = {
    "OpenVINO GenAI": [
        Variant(weights, {"pipeline": pipeline, **arithmetic})
        for pipeline in ("stateful", "continuous")
        for weights, arithmetic in [
            ("openvino", {}),
            ("openvino", _INTEGERS),
            ("openvino-symmetric", _INTEGERS),
            ("openvino-symmetric", _INTEGERS | {"KV_CACHE_PRECISION": "f16"}),
        ]
    ],
    "CTranslate2": [
        Variant("ctranslate2", {}),
        Variant("ctranslate2", {"replica_per_thread": True}),
    ],
}


def convert(programs: Path, model: str, folder: Path) -> None:
    source = open_model(model, None, DiskCache()).require("config.json").parent
    for weights, command in CONVERTERS.items():
        if not (folder / weights).exists():
            draft = folder / f"{weights}.part"
            shutil.rmtree(draft, ignore_errors=True)
            folder.mkdir(parents=True, exist_ok=True)
            program, *words = (w.format(source=source, target=draft) for w in command.split())
            run(programs / program, *words)
            draft.rename(folder / weights)


class Peer:
    """A process that is stopped between its turns, so that its threads cannot spin."""

    def __init__(
        self, programs: Path, folder: Path, bench: Bench, name: str, variant: Variant
    ) -> None:
        self._vocabulary = range(bench.model.vocab_size)
        self._random = random.Random(0)
        command = [
            *(programs / "python", Path(__file__).with_name("int8_worker.py"), name),
            *(folder / variant.weights, bench.backend.num_threads, json.dumps(variant.settings)),
        ]
        self._process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.version = self._read()
        self.prefill(512)  # a first run compiles kernels and takes memory

    def prefill(self, num_tokens: int) -> float:
        return num_tokens / self._seconds(1, num_tokens, 1)

    def decode(self, num_requests: int, num_tokens: int) -> float:
        """Like Lockstep's, the time leaves out the prompts and their first tokens."""
        whole = self._seconds(num_requests, DECODE_PROMPT_TOKENS, num_tokens + 1)
        # The lesser of two, since load on this short run would raise the rate.
        start = min(self._seconds(num_requests, DECODE_PROMPT_TOKENS, 1) for _ in range(2))
        return num_requests * num_tokens / (whole - start)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()

    def _seconds(self, num_requests: int, num_prompt_tokens: int, num_tokens: int) -> float:
        prompts = [
            self._random.choices(self._vocabulary, k=num_prompt_tokens) for _ in range(num_requests)
        ]
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps([prompts, num_tokens]), file=self._process.stdin, flush=True)
        seconds = float(self._read())
        self._process.send_signal(signal.SIGSTOP)
        return seconds

    def _read(self) -> str:
        assert self._process.stdout is not None
        return self._process.stdout.readline().strip() or sys.exit("a peer failed")


def rate(engine: Bench | Peer, row: str) -> float:
    work, *sizes = ROWS[row]
    result = getattr(engine, str(work))(*sizes)
    return float(result if isinstance(engine, Peer) else result.tokens_per_second)


def fastest_variants(
    name: str, start: Callable[[str, Variant], Peer], num_trials: int
) -> dict[str, Variant]:
    """For each row. One variant is loaded at a time, so its best trial counts: load only slows."""
    rates = []
    for variant in PEERS[name]:
        with closing(start(name, variant)) as peer:
            rates.append({row: max(rate(peer, row) for _ in range(num_trials)) for row in ROWS})
        shown = ", ".join(f"{value:.1f}" for value in rates[-1].values())
        print(f"{name} {peer.version}, {variant}: {shown}", file=sys.stderr)
    return {row: PEERS[name][max(range(len(rates)), key=lambda i: rates[i][row])] for row in ROWS}


def compare(row: str, engines: list[Bench | Peer], num_rounds: int) -> None:
    rates: dict[Bench | Peer, list[float]] = {engine: [] for engine in engines}
    for engine in engines:
        rate(engine, row)  # warms up
    for turn in range(num_rounds):
        for engine in engines[:: -1 if turn % 2 else 1]:
            time.sleep(0.1)  # until Lockstep's threads sleep
            rates[engine].append(rate(engine, row))

    ours, *others = rates.values()
    cells = [row, f"{median(ours):.1f}"]
    for theirs in others:
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        cells.append(f"{median(theirs):.1f}")
        cells.append(spread(ratios))
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="the peers' virtual environment")
    parser.add_argument("folder", type=Path, help="where the converted models are kept")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--trials", type=int, default=2, help="of each variant of a peer")
    arguments = parser.parse_args()

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    programs = arguments.environment / "bin"
    folder = arguments.folder / Path(arguments.model).name
    bench = Bench(arguments.model, EngineOptions(quantize="q8"))  # fetches the weights too
    convert(programs, arguments.model, folder)
    start = partial(Peer, programs, folder, bench)
    fastest = {name: fastest_variants(name, start, arguments.trials) for name in PEERS}

    print("| Work | Lockstep |" + "".join(f" {name} | Ratio |" for name in PEERS))
    print("|---|--:|" + "--:|---|" * len(PEERS))
    for row in ROWS:
        with ExitStack() as stack:
            peers = [stack.enter_context(closing(start(n, fastest[n][row]))) for n in PEERS]
            compare(row, [bench, *peers], arguments.rounds)
        for name in PEERS:
            print(f"{row}: {name} ran with {fastest[name][row]}", file=sys.stderr)


if __name__ == "__main__":
    main()
