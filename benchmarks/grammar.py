"""Decoding with and without a JSON schema, in two engines that take turns every few steps.

Whole answers by turns cannot tell a few percent, since a shared host changes its pace faster.
"""

import argparse
import time
from statistics import median

from lockstep import SamplingParams
from lockstep.api.model import load
from lockstep.api.requests import RequestBuilder
from lockstep.api.turns import Turn
from lockstep.engine.engine import Engine
from lockstep.engine.request import Request
from lockstep.options import EngineOptions
from lockstep.text.conversation import Conversation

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
STEPS_PER_TURN = 8


def schema_for(number: int) -> dict:
    """No answer is complete within the benchmark, and no round finds an earlier one's work."""
    return {"type": "array", "items": CITY, "minItems": 1000 + number}


class Decoder:
    def __init__(self, name: str, options: EngineOptions) -> None:
        model, backend = load(name, options)
        self._builder = RequestBuilder(model)
        self._engine = Engine(backend, options.max_batch_tokens, options.prefix_cache)
        conversation = Conversation([{"role": "user", "content": QUESTION}])
        self._prompt = Turn(self._builder, model, conversation).prompt
        self._requests: list[Request] = []

    def start(self, params: SamplingParams) -> None:
        """Runs until every answer has its first token."""
        for request in self._requests:
            self._engine.scheduler.remove(request.id)
        self._requests = self._builder.choices(self._prompt, params)
        for request in self._requests:
            self._engine.scheduler.add(request)
        while len(self._engine.step()) < params.n:
            pass

    def take_turn(self) -> float:
        started = time.perf_counter()
        for _ in range(STEPS_PER_TURN):
            updates = self._engine.step()
            assert sum(len(update.tokens) for update in updates) == len(self._requests)
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantize", default="q8")
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    options = EngineOptions(quantize=arguments.quantize)
    free, held = Decoder(arguments.model, options), Decoder(arguments.model, options)
    num_turns = arguments.tokens // STEPS_PER_TURN
    print("| Requests | Without | With | Ratio |\n|--:|--:|--:|---|")
    for count in arguments.requests:
        rates = []
        for seed in range(arguments.rounds):
            same = {"n": count, "max_tokens": 2 * arguments.tokens + 32, "temperature": 0.7}
            free.start(SamplingParams(**same, seed=seed, ignore_eos=True))
            held.start(
                SamplingParams(**same, seed=seed, json_schema=schema_for(100 * count + seed))
            )
            turns = [(free.take_turn(), held.take_turn()) for _ in range(num_turns)]
            num_tokens = count * num_turns * STEPS_PER_TURN
            rates.append([num_tokens / sum(seconds) for seconds in zip(*turns, strict=True)])
            free, held = held, free  # in case one's memory is the faster
        ratios = [constrained / unconstrained for unconstrained, constrained in rates]
        spread = f"{median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"
        without, with_schema = map(median, zip(*rates, strict=True))
        print(f"| {count} | {without:.1f} | {with_schema:.1f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()
