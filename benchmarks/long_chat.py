"""A chat of ten turns on a long system prompt: what each turn computes, and whether its bits hold.

The prompts are ids, so a model with random weights will do. Every second answer comes back without
its first half, as it does when a template drops the reasoning.
"""

import argparse
import random
from pathlib import Path

from lockstep import LLM, SamplingParams

NUM_TURNS, SYSTEM_TOKENS = 10, 4000
PARAMS = SamplingParams(max_tokens=24, seed=0, logprobs=2, ignore_eos=True)


def measure(model: str) -> str:
    chance = random.Random(0)

    def text(num_tokens: int) -> list[int]:
        return chance.choices(range(300, 30000), k=num_tokens)

    history, known, excess = text(SYSTEM_TOKENS), [], []
    with LLM(model, max_context=8192) as llm:
        for turn in range(NUM_TURNS):
            prompt = history + text(chance.randrange(10, 90))
            (answer,) = llm.generate(prompt, PARAMS)
            pairs = enumerate(zip(known, prompt, strict=False))
            num_seen = next((index for index, (old, new) in pairs if old != new), len(known))
            excess.append(num_seen - answer.num_cached_tokens)
            known = prompt + answer.token_ids
            history = prompt + answer.token_ids[turn % 2 * PARAMS.max_tokens // 2 :]
    with LLM(model, max_context=8192) as llm:
        (fresh,) = llm.generate(prompt, PARAMS)
    is_same = (fresh.logprobs, fresh.top_logprobs) == (answer.logprobs, answer.top_logprobs)
    return f"| {Path(model).stem} | {max(excess)} | {'the same' if is_same else 'DIFFERENT'} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    print("| Model | Most tokens computed again in a turn | A fresh engine's last answer |")
    print("|---|--:|---|")
    for model in parser.parse_args().models:
        print(measure(model), flush=True)


if __name__ == "__main__":
    main()
