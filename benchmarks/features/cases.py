"""The features, each at a small size and at ten times that.

Answers are short, and whatever is long in a prompt is in the prefix cache, as in an agent's next
turn. Otherwise the model's time would swamp the feature's. The work that is done for each token is
timed with several requests at once, where the model's time for a token is least.
"""

import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]

PROSE = Path(__file__).parents[2] / "tests" / "data" / "prose.txt"
WORDS = re.findall("[a-z]{2,}", PROSE.read_text())
AT_ONCE = 8
_TYPES = [{"type": "string"}, {"type": "integer"}, {"type": "boolean"}, {"enum": ["low", "high"]}]


@dataclass(frozen=True)
class Ask:
    """A request in no interface's words. A chat interface sends `text` as the user's message."""

    text: str
    max_tokens: int = 8
    history: list[Json] | None = None
    schema: Json | None = None
    tools: list[Json] | None = None  # of which one must be called
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    beams: int | None = None
    n: int | None = None
    stop: list[str] | None = None

    @property
    def features(self) -> set[str]:
        return {x.name for x in fields(self) if x.default is None and getattr(self, x.name)}

    @property
    def temperature(self) -> float:
        return 1.0 if self.n else 0.0

    @property
    def messages(self) -> list[Json]:
        return [*(self.history or ()), {"role": "user", "content": self.text}]


class Case(NamedTuple):
    label: str
    make: Callable[[], Ask]  # no two have the same question
    count: int = 1  # of requests at once


class Inputs:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def cases(self) -> Iterator[Case]:
        for pair in zip(self._of_size(1), self._of_size(10), strict=True):
            yield from pair

    def words(self, count: int) -> str:
        return " ".join(self._random.choices(WORDS, k=count))

    def schema(self, num_properties: int) -> Json:
        names = [f"{self.words(1)}_{index}" for index in range(num_properties)]
        properties = {name: self._random.choice(_TYPES) for name in names}
        closed = {"required": names, "additionalProperties": False}
        return {"type": "object", "properties": properties, **closed}

    def _of_size(self, size: int) -> Iterator[Case]:
        def case(label: str, count: int = 1, opening: str = "", **features: Any) -> Case:
            label += f", {count} at once" if count > 1 else ""
            return Case(label, lambda: Ask(opening + self._question(), **features), count)

        yield case(f"Answer of {size} token{'s' if size > 1 else ''}", max_tokens=size)
        yield case(f"Answer of {8 * size} tokens", max_tokens=8 * size)
        yield case(f"Answer of {2 * size} tokens", AT_ONCE, max_tokens=2 * size)
        yield case(f"Tokenising {200 * size:,} words", opening=self.words(200 * size) + ". ")
        history = [
            {"role": role, "content": self.words(12)} for role in ["user", "assistant"] * 4 * size
        ]
        yield case(f"Template, {len(history)} messages", history=history)
        yield case(f"Known schema, {4 * size} keys", AT_ONCE, schema=self.schema(4 * size))
        yield Case(
            f"New schema, {4 * size} keys",
            lambda: Ask(self._question(), schema=self.schema(4 * size)),
        )
        yield case(f"{4 * size} tools", tools=[self._tool(x) for x in range(4 * size)])
        yield case(f"{2 * size} logprobs", AT_ONCE, logprobs=2 * size)
        yield Case(
            f"Scoring {10 * size} words",
            lambda: Ask(self.words(10 * size), max_tokens=1, prompt_logprobs=5),
        )
        yield case(f"{3 * size} beams", beams=3 * size)
        yield case(f"`n` of {3 * size}", n=3 * size)
        yield case(
            f"{6 * size} stop strings", AT_ONCE, stop=[self._stop() for _ in range(6 * size)]
        )

    def _question(self) -> str:
        return f"{self.words(2)}: tell a story"

    def _tool(self, index: int) -> Json:
        name = f"{self.words(1)}_{index}"
        return {"name": name, "description": self.words(6), "parameters": self.schema(2)}

    def _stop(self) -> str:
        """It starts as common text does, so text is held back, but it does not come."""
        return f" {self.words(2)}#"
