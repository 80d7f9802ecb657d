"""What a user waits for and pays: stalls of a stream, peak memory, and the time to start."""

import argparse
import itertools
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from figures import spread

from lockstep import LLM, SamplingParams
from lockstep.base.options import EngineOptions
from lockstep.loading.model import load

LONG_PROMPT_TOKENS = 4096


def stall_and_memory(model: str, quantize: str | None, seed: int) -> tuple[float, int, int]:
    """In a fresh process: the longest wait between tokens, peak memory, and the tokens cached."""
    prompt = random.Random(seed).choices(range(100, 10_000), k=LONG_PROMPT_TOKENS)
    with LLM(model, quantize=quantize) as llm:
        newcomer = threading.Thread(
            target=llm.generate, args=[prompt, SamplingParams(max_tokens=1)]
        )
        times = []
        for _ in llm.stream("Once upon a time", SamplingParams(seed=seed, ignore_eos=True)):
            times.append(time.perf_counter())
            if len(times) == 10:
                newcomer.start()
            elif len(times) > 10 and not newcomer.is_alive():
                break
    # Not getrusage, whose figure starts at that of the parent process.
    status = Path("/proc/self/status").read_text()
    peak_bytes = 1024 * int(status.partition("VmHWM:")[2].split()[0])
    longest = max(b - a for a, b in itertools.pairwise(times))
    return longest, peak_bytes, LONG_PROMPT_TOKENS + len(times)


def sizes(model: str, quantize: str | None) -> tuple[int, float]:
    """Bytes of weights, and of KV cache for each token."""
    _, backend = load(model, EngineOptions(quantize=quantize))
    return backend.weight_bytes, backend.token_bytes


def seconds_to_first_token(model: str, quantize: str | None) -> float:
    command = [sys.executable, "-m", "lockstep", "generate", model, "Why is the sky blue?"]
    command += ["--chat", "--temperature", "0", *(["--quantize", quantize] if quantize else [])]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        if not process.stdout.read(1):
            sys.exit("lockstep generate printed nothing")
        seconds = time.perf_counter() - started
        process.terminate()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--start-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    # pip leaves bytecode behind, and without it each start would compile every module.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    print("| Weights | Longest wait | Peak memory beyond weights and KV | Start to first token |")
    print("|---|---|---|---|")
    for quantize in (None, "q8"):
        weight_bytes, token_bytes = sizes(arguments.model, quantize)
        waits, overheads = [], []
        for seed in range(arguments.rounds):
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                result = fresh.submit(stall_and_memory, arguments.model, quantize, seed).result()
            longest, peak_bytes, num_tokens = result
            waits.append(longest * 1e3)
            overheads.append((peak_bytes - weight_bytes - num_tokens * token_bytes) / 1e6)
        # The first start fills the caches, and does not count.
        _, *starts = [
            seconds_to_first_token(arguments.start_model, quantize)
            for _ in range(1 + 3 * arguments.rounds)
        ]
        cells = [spread(waits, 0, "ms"), spread(overheads, 0, "MB"), spread(starts, 2, "s")]
        print(f"| {quantize or 'bf16'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
