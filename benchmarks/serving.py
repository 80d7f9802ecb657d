"""Output tokens a second for 16 clients: Lockstep's server, its Python API, and llama-server."""

import argparse
import asyncio
import contextlib
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import aiohttp
import requests
import uvloop
from figures import spread
from llama_cpp import BATCH_SETTINGS, LlamaCpp

from lockstep import AsyncLLM, SamplingParams
from lockstep.base.machine import default_num_threads

WORDS = (Path(__file__).parents[1] / "tests" / "data" / "prose.txt").read_text().split()
PROMPT_WORDS = 24
# llama-server's defaults differ, so all three are told.
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.0, "ignore_eos": True}

Complete = Callable[[str], Awaitable[int]]  # gives the number of tokens


@contextlib.contextmanager
def running(*command: object) -> Iterator[str]:
    """Starts a server on a free port, and yields its URL once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while not is_healthy(url := f"http://127.0.0.1:{port}"):
                if server.poll() is not None:
                    sys.exit(f"this did not start: {' '.join(arguments)}")
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def is_healthy(url: str) -> bool:
    try:
        return requests.get(url + "/health", timeout=10).ok
    except requests.ConnectionError:
        return False


async def over_http(session: aiohttp.ClientSession, url: str, num_tokens: int, prompt: str) -> int:
    body = {"prompt": prompt, "max_tokens": num_tokens, **SAMPLING}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    async with session.post(url + "/v1/completions", json=body, raise_for_status=True) as response:
        chunks = [json.loads(line[6:]) async for line in response.content if line[:7] == b"data: {"]
    return int(chunks[-1]["usage"]["completion_tokens"])


async def in_process(llm: AsyncLLM, num_tokens: int, prompt: str) -> int:
    (answer,) = await llm.generate(prompt, SamplingParams(max_tokens=num_tokens, **SAMPLING))
    return len(answer.token_ids)


async def rate(complete: Complete, num_clients: int, seed: int) -> float:
    """Each client sends two requests, one after the other. No prompt is in any cache."""
    rng = random.Random(seed)
    prompts = [" ".join(rng.choices(WORDS, k=PROMPT_WORDS)) for _ in range(2 * num_clients)]

    async def client(index: int) -> int:
        return sum([await complete(prompt) for prompt in prompts[index::num_clients]])

    started = time.perf_counter()
    counts = await asyncio.gather(*map(client, range(num_clients)))
    return sum(counts) / (time.perf_counter() - started)


async def compare(arguments: argparse.Namespace) -> None:
    num_clients, num_tokens = arguments.clients, arguments.tokens
    peer = LlamaCpp(arguments.llama_cpp, arguments.model, "Q8_0", default_num_threads())
    async with contextlib.AsyncExitStack() as stack:
        timeout = aiohttp.ClientTimeout(total=None)
        session = await stack.enter_async_context(aiohttp.ClientSession(timeout=timeout))

        def start(*command: object) -> Complete:
            return partial(over_http, session, stack.enter_context(running(*command)), num_tokens)

        llm = await stack.enter_async_context(AsyncLLM(arguments.model, quantize="q8"))
        serve = sys.executable, "-m", "lockstep", "serve", arguments.model, "--quantize", "q8"
        log_folder = stack.enter_context(tempfile.TemporaryDirectory())
        engines = {
            "in process": partial(in_process, llm, num_tokens),
            "server with --record": start(*serve, "--record", log_folder),
            "server": start(*serve),
        }
        if not arguments.no_peer:
            # They sleep while the others run.
            candidates = {x: start(*peer.server_command(num_clients, x)) for x in BATCH_SETTINGS}
            trials = {x: [] for x in candidates}
            for seed in (1000, 1001):
                for settings, complete in candidates.items():
                    trials[settings].append(await rate(complete, num_clients, seed))
            best = max(trials, key=lambda settings: max(trials[settings]))
            print(f"llama-server runs with {' '.join(best)}", file=sys.stderr)
            engines["llama-server"] = candidates[best]
        rates: dict[str, list[float]] = {name: [] for name in engines}
        for turn in range(1 + arguments.rounds):
            for name in list(engines)[:: 1 if turn % 2 else -1]:
                rates[name].append(await rate(engines[name], num_clients, turn))

    print("| Engine | Tokens/s | Lockstep's server against it |\n|---|--:|---|")
    for name, (_, *own) in rates.items():  # the first round warms up
        ratios = [ours / x for ours, x in zip(rates["server"][1:], own, strict=True)]
        print(f"| {name} | {median(own):.1f} | {spread(ratios)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source, built in build/")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--no-peer", action="store_true", help="leave llama-server out")
    uvloop.run(compare(parser.parse_args()))


if __name__ == "__main__":
    main()
