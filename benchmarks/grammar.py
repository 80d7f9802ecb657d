"""Decoding through `AsyncLLM` with and without a JSON schema, for equal numbers of tokens.

A shared host changes its pace within one answer, by more than a schema costs. So each side has a
process, and the two are stopped and continued by turns.
"""

import argparse
import asyncio
import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from statistics import median

from figures import spread

from lockstep import AsyncLLM, SamplingParams

CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "population": {"type": "integer", "minimum": 0},
        "size": {"enum": ["small", "medium", "large"]},
        "is_capital": {"type": "boolean"},
        "sights": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
        "summary": {"type": "string", "maxLength": 200},
    },
    "required": ["name", "population", "size", "is_capital", "sights", "summary"],
    "additionalProperties": False,
}
QUESTION = "List the cities of France as JSON, with their population, sights and a summary."
TURN_SECONDS = 0.25


def schema_for(number: int) -> dict:
    """No answer is complete within the benchmark, and no round finds an earlier one's work."""
    return {"type": "array", "items": CITY, "minItems": 1000 + number}


async def decode(llm: AsyncLLM, params: SamplingParams, clock: Callable[[], float]) -> float:
    """Tokens a second, from when every answer has its first."""
    prompt = llm.tokenize_chat([{"role": "user", "content": QUESTION}])
    waiting, started, num_timed, num_tokens = set(range(params.n)), 0.0, 0, 0
    async for piece in llm.stream(prompt, params):
        num_tokens += len(piece.token_ids)
        if waiting:
            waiting.discard(piece.index)
            started = clock()
        else:
            num_timed += len(piece.token_ids)
    assert num_tokens == params.n * params.max_tokens
    return num_timed / (clock() - started)


async def serve(model: str, quantize: str, connection, seconds_stopped) -> None:
    async with AsyncLLM(model, quantize=quantize) as llm:
        await decode(llm, SamplingParams(max_tokens=4, json_schema=schema_for(-1)), time.monotonic)
        connection.send("ready")
        while True:
            params = SamplingParams(**connection.recv())
            rate = await decode(llm, params, lambda: time.monotonic() - seconds_stopped.value)
            connection.send(rate)


def run_side(*arguments: object) -> None:
    asyncio.run(serve(*arguments))


class Side:
    """A process that runs only in its turns, and whose clock counts only those."""

    def __init__(self, model: str, quantize: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self._seconds_stopped = context.RawValue("d")
        self.process = context.Process(
            target=run_side, args=(model, quantize, theirs, self._seconds_stopped)
        )
        self.process.start()
        theirs.close()
        self.connection.recv()
        self._stop()

    def take_turn(self) -> None:
        self._seconds_stopped.value += time.monotonic() - self._stopped_at
        os.kill(self.process.pid, signal.SIGCONT)
        self.connection.poll(TURN_SECONDS)
        self._stop()

    def _stop(self) -> None:
        os.kill(self.process.pid, signal.SIGSTOP)
        self._stopped_at = time.monotonic()


def run_round(sides: list[Side], settings: list[dict]) -> list[float]:
    for side, own in zip(sides, settings, strict=True):
        side.connection.send(own)
    while unfinished := [side for side in sides if not side.connection.poll()]:
        for side in unfinished:
            side.take_turn()
    return [side.connection.recv() for side in sides]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", default="q8")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()

    try:
        sides = [Side(arguments.model, arguments.quantize) for _ in range(2)]
        print("| Requests | Without | With | Ratio |\n|--:|--:|--:|---|")
        for count in arguments.requests:
            rates = []
            for seed in range(arguments.rounds):
                same = {
                    "n": count,
                    "max_tokens": arguments.tokens,
                    "temperature": 0.7,
                    "seed": seed,
                }
                schema = schema_for(100 * count + seed)
                both = [same | {"ignore_eos": True}, same | {"json_schema": schema}]
                rates.append(run_round(sides, both))
                sides.reverse()  # in case one's memory is the faster
            ratios = [constrained / free for free, constrained in rates]
            free, constrained = map(median, zip(*rates, strict=True))
            print(f"| {count} | {free:.1f} | {constrained:.1f} | {spread(ratios, 3)} |", flush=True)
    finally:
        for process in multiprocessing.active_children():
            process.kill()  # one that is stopped takes no other signal


if __name__ == "__main__":
    main()
