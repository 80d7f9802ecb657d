"""Decoding with and without speculation, the two taking turns on each prompt."""

import argparse
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from figures import spread

from lockstep import LLM, SamplingParams

PROSE = (Path(__file__).parents[1] / "tests" / "data" / "prose.txt").read_text()
SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
EDITS = [
    f"Repeat this text exactly, but write every number in digits.\n\n{paragraph[:500]}"
    for paragraph in PROSE.split("\n\n")[:5]
]
QUESTIONS = [
    "Why is the sky blue?",
    "Give me three tips for a first job interview.",
    "Write a Python function that checks whether a year is a leap year.",
    "What caused the fall of the Western Roman Empire?",
    "Tell me a short story about a lighthouse.",
]
GREEDY = SamplingParams(max_tokens=96, temperature=0, seed=0)
# So hot that no two tokens come twice in a row.
RANDOM = SamplingParams(max_tokens=48, temperature=50, seed=0, ignore_eos=True)
CROWD = SamplingParams(max_tokens=24, n=32, temperature=0.7, seed=0, ignore_eos=True)
CASES = {
    "chat": ("chat", "auto", QUESTIONS, GREEDY),
    "sampled": ("chat, at temperature 0.7", "auto", QUESTIONS, replace(GREEDY, temperature=0.7)),
    "edit": ("editing a text", "auto", EDITS, GREEDY),
    "lookup": ("chat, by lookup alone", "ngram", QUESTIONS, GREEDY),
    "nothing": ("nothing to look up", "ngram", EDITS, RANDOM),
    "batch": ("32 chats at once", "auto", QUESTIONS, CROWD),
    "draft": ("chat, with the 135M model drafting", SMALL, QUESTIONS, GREEDY),
}


def decode(llm: LLM, text: str, params: SamplingParams) -> tuple[float, list[float]]:
    """Tokens a second after the first, and their logprobs."""
    pieces = llm.stream(llm.tokenize_chat([{"role": "user", "content": text}]), params)
    next(pieces)
    started = time.perf_counter()
    logprobs = [logprob for piece in pieces for logprob in piece.logprobs]
    return len(logprobs) / (time.perf_counter() - started), logprobs


def crowd(llm: LLM, text: str, params: SamplingParams) -> tuple[float, list[float]]:
    """Tokens a second of many answers at once, their prompts' time included."""
    started = time.perf_counter()
    answers = llm.chat([{"role": "user", "content": text}], params)
    logprobs = [logprob for answer in answers for logprob in answer.logprobs]
    return len(logprobs) / (time.perf_counter() - started), logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--quantize", choices=["q8", "q4"])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=1, help="over the prompts")
    arguments = parser.parse_args()

    print("| Case | Without | With | Ratio |\n|---|--:|--:|---|")
    # Without the prefix cache, no answer is looked up in an earlier round's.
    options = {"quantize": arguments.quantize, "prefix_cache": False, "kv_cache_size": "512M"}
    with LLM(arguments.model, speculate="off", **options) as plain:
        for label, drafter, texts, params in map(CASES.get, arguments.cases):
            rates = []
            with LLM(arguments.model, speculate=drafter, **options) as drafting:
                decode(drafting, PROSE[:200], GREEDY)  # during which the model's copy is built
                for turn, text in enumerate(texts * arguments.rounds):
                    order = 1 if turn % 2 else -1
                    timed = crowd if params.n > 1 else decode
                    runs = [timed(llm, text, params) for llm in (plain, drafting)[::order]]
                    assert runs[0][1] == runs[1][1]
                    rates.append([rate for rate, _ in runs[::order]])
            ratios = [fast / slow for slow, fast in rates]
            slow, fast = map(median, zip(*rates, strict=True))
            print(f"| {label} | {slow:.1f} | {fast:.1f} | {spread(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
