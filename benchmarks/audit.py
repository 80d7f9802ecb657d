"""Generating sampled answers one at a time, and auditing them, by turns on one engine."""

import argparse
import json
import time
from collections import defaultdict
from statistics import median

from figures import spread
from speculation import QUESTIONS

from lockstep.tools.audit.checking import check
from lockstep.tools.audit.pairing import Entry, Pair
from lockstep.tools.batch.answering import Answerer, open_answerer
from lockstep.tools.batch.job import Job
from lockstep.tools.batch.lines import Line

GENERATING = "generating, one at a time"


def question(number: int, max_tokens: int, with_ids: bool) -> Line:
    body = {
        "messages": [{"role": "user", "content": QUESTIONS[number % len(QUESTIONS)]}],
        "max_tokens": max_tokens,
        "temperature": 1,
        "seed": number,
        "return_token_ids": with_ids,
    }
    return Line(number, "", str(number), "/v1/chat/completions", json.dumps(body).encode())


def without_ids(text: bytes) -> bytes:
    record = json.loads(text)
    answer = record["response"]["body"]
    del answer["prompt_token_ids"], answer["choices"][0]["token_ids"]
    return json.dumps(record).encode()


def audit(answerer: Answerer, lines: list[Line], records: list[bytes]) -> int:
    """The number of tokens confirmed."""
    pairs = [Pair(x, Entry(0, x.custom_id, text)) for x, text in zip(lines, records, strict=True)]
    futures = [answerer.run(check(answerer, pair, date=None)) for pair in pairs]
    findings = [future.result() for future in futures]
    assert all(finding.verdict == "confirmed" for finding in findings), findings
    return sum(finding.num_tokens for finding in findings)


def one_round(answerer: Answerer, numbers: range, max_tokens: int) -> dict[str, float]:
    """The answers' tokens a second. The time of their prompts counts on both sides."""
    lines, plain = ([question(x, max_tokens, ids) for x in numbers] for ids in (True, False))
    started = time.perf_counter()
    records = [answerer.submit(line).result() for line in lines]
    seconds = {GENERATING: time.perf_counter() - started}
    cases = {
        "auditing ids": [(lines, records)],
        "auditing text": [(plain, list(map(without_ids, records)))],
        "auditing ids, one at a time": [([x], [y]) for x, y in zip(lines, records, strict=True)],
    }
    for name, logs in cases.items():
        started = time.perf_counter()
        num_tokens = sum(audit(answerer, *log) for log in logs)
        seconds[name] = time.perf_counter() - started
    return {name: num_tokens / taken for name, taken in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--answers", type=int, default=3, help="in each round")
    parser.add_argument("--max-tokens", type=int, default=160)
    arguments = parser.parse_args()

    # The prefix cache would hand the audit the pages that the generation has just filled.
    flags = {"prefix_cache": False, "threads": arguments.threads}
    rates = defaultdict(list)
    with open_answerer(Job.parse(arguments.model, flags, None)) as answerer:
        one_round(answerer, range(1), 2)
        for first in range(0, arguments.rounds * arguments.answers, arguments.answers):
            own = one_round(answerer, range(first, first + arguments.answers), arguments.max_tokens)
            print("; ".join(f"{name}: {rate:.1f}" for name, rate in own.items()), flush=True)
            for name, rate in own.items():
                rates[name].append(rate)

    print("\n| Case | Tokens a second | Ratio |\n|---|--:|---|")
    for name, own in rates.items():
        ratios = [fast / slow for fast, slow in zip(own, rates[GENERATING], strict=True)]
        print(f"| {name} | {median(own):.1f} | {spread(ratios)} |")


if __name__ == "__main__":
    main()
