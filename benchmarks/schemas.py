"""The share of real-world JSON schemas that is accepted, and whether their answers are valid.

FOLDER is `data/` of https://github.com/guidance-ai/jsonschemabench. Each schema is compiled as a
request's would be. Random walks through its masks stand in for a model, and `jsonschema` checks
those that finish. It needs `pip install "jsonschema[format-nongpl]"`, to check every format.
"""

import argparse
import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np
import referencing

from lockstep import GenerationError, RequestError
from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.files import open_model
from lockstep.engine.constraint import Mask, allows
from lockstep.text.grammars.compiler import GrammarCompiler
from lockstep.text.grammars.grammar import Grammar, read_schema
from lockstep.text.grammars.matcher import CompiledGrammar
from lockstep.text.tokenizers.base import Tokenizer, load_tokenizer

MAX_TOKENS = 2000


class Walker:
    """Writes listed properties often, and ends sooner than uniform draws would."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._end = min(tokenizer.special_token_ids)
        self._bytes = [tokenizer.token_bytes(id) for id in range(vocab_size)]
        self._single = np.array([id for id, data in enumerate(self._bytes) if len(data) == 1])
        self._closers = [self._bytes.index(closer) for closer in (b'"', b"}", b"]", b",")]

    def walk(self, grammar: CompiledGrammar, names: list[str], rng: random.Random) -> bytes | None:
        """Returns None if the answer does not end within MAX_TOKENS."""
        matcher, text = grammar.start([self._end]), b""
        mask, wish = matcher.advance([]), list[int]()
        patience, place = rng.randrange(10, 300), 0
        for step in range(MAX_TOKENS):
            if allows(mask, self._end) and rng.random() < 0.5:
                return text
            if not wish and names and text.endswith((b"{", b",")) and rng.random() < 0.8:
                place += int(rng.expovariate(rng.choice([1, 0.3, 1 / len(names)])))
                key = json.dumps(names[place % len(names)], ensure_ascii=False) + ":"
                wish, place = self._tokenizer.encode_plain(key, at_start=False), place + 1
            if not (wish and allows(mask, wish[0])):
                wish = [self._draw(mask, rng, is_hurried=step > patience)]
            if (token_id := wish.pop(0)) == self._end:
                return text
            text += self._bytes[token_id]
            mask = matcher.advance([token_id])
        return None

    def _draw(self, mask: Mask, rng: random.Random, is_hurried: bool) -> int:
        closers = [id for id in self._closers if allows(mask, id)]
        if closers and rng.random() < (0.9 if is_hurried else 0.4):
            return rng.choice(closers[:3] if is_hurried else [*closers, closers[-1]])
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little").view(bool)
        ids = self._single[allowed[self._single]]
        if not len(ids) or rng.random() < 0.4:
            ids = np.flatnonzero(allowed)
        return int(ids[rng.randrange(len(ids))])


class WrittenNumber(float):
    """Keeps its digits. In binary, 0.07 is no multiple of 0.01."""

    def __init__(self, text: str) -> None:
        self.text = text


def multiple_of(
    validator: Any, divisor: float, value: object, schema: object
) -> Iterator[jsonschema.ValidationError]:
    if validator.is_type(value, "number"):
        written = getattr(value, "text", str(value))
        if Fraction(written) % Fraction(str(divisor)):
            yield jsonschema.ValidationError(f"{written} is not a multiple of {divisor}")


def fault_in(answer: bytes, schema: Any) -> str | None:
    draft = jsonschema.validators.validator_for(schema)
    validator = jsonschema.validators.extend(draft, {"multipleOf": multiple_of})(
        schema,
        format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER,  # it has the most
        registry=referencing.Registry(),  # so that no $ref is fetched
    )
    value = json.loads(answer.decode(), parse_float=WrittenNumber)
    if error := jsonschema.exceptions.best_match(validator.iter_errors(value)):
        return f"{error.validator} at {error.json_path[-80:]!r}: {error.message[-300:]}"
    return None


def property_names(value: object) -> Iterator[str]:
    """In the order in which they are written."""
    if isinstance(value, list):
        for item in value:
            yield from property_names(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key == "properties" and isinstance(item, dict):
                for name, inner in item.items():
                    yield name
                    yield from property_names(inner)
            else:
                yield from property_names(item)


def cause_of(error: RequestError) -> str:
    """Without what differs from one schema to the next."""
    message = re.sub(r'^in the schema at ".*?", |^.* cannot be enforced: ', "", str(error))
    return re.sub(r"\d{3,}", "N", re.split(r": | /", message)[0])[:90]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemas", type=int, default=2000)
    parser.add_argument("--walks", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not {"time", "uri", "hostname", "duration"} <= jsonschema.FormatChecker.checkers.keys():
        parser.error("install jsonschema[format-nongpl]")

    tokenizer = load_tokenizer(open_model(arguments.model, None, DiskCache()))
    vocab_size = sum(1 for _ in tokenizer.pieces())
    compiler, walker = GrammarCompiler(tokenizer, vocab_size), Walker(tokenizer, vocab_size)
    paths = sorted(arguments.folder.rglob("*.json"))
    refusals, outcomes = Counter[str](), Counter[str]()
    for path in random.Random(arguments.seed).sample(paths, arguments.schemas):
        try:
            schema = read_schema("the schema", path.read_text(encoding="utf-8"))
            grammar = compiler.compile(Grammar("json_schema", schema))
        except RequestError as error:
            refusals[cause_of(error)] += 1
            continue
        rng, names = random.Random(f"{arguments.seed} {path.name}"), list(property_names(schema))
        for _ in range(arguments.walks):
            try:
                answer = walker.walk(grammar, names, rng)
            except GenerationError as error:
                outcome, fault = "failed", str(error)
            else:
                fault = None if answer is None else fault_in(answer, schema)
                outcome = "unfinished" if answer is None else "invalid" if fault else "valid"
            outcomes[outcome] += 1
            if fault:
                print(f"{path.relative_to(arguments.folder)}: {outcome}: {fault}", flush=True)

    num_accepted = arguments.schemas - refusals.total()
    print(f"Accepted {num_accepted} of {arguments.schemas}, drawn from {len(paths)}")
    for outcome in ("valid", "invalid", "failed", "unfinished"):
        print(f"{outcomes[outcome]:6} walks {outcome}")
    for cause, count in refusals.most_common(20):
        print(f"{count:6} refused: {cause}")


if __name__ == "__main__":
    main()
