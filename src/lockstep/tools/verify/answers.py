"""An answer as it is compared, from an engine or a server, and how two sets of them differ."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Token:
    text: str
    id: int | None  # most servers give none
    logprob: float | None
    alternatives: tuple[tuple[int | str, float], ...] = ()  # by id or text, best first

    @property
    def name(self) -> tuple[str, int | None]:
        return self.text, self.id

    @property
    def bits(self) -> tuple[str | None, list[tuple[int | str, str]]]:
        """Returns the logprobs in hex, since `==` equates 0.0 with -0.0, and no NaN with itself."""
        own = None if self.logprob is None else self.logprob.hex()
        return own, [(key, logprob.hex()) for key, logprob in self.alternatives]


@dataclass(frozen=True)
class Answer:
    prompt: str
    seed: int | None  # None: greedy
    text: str
    tokens: Sequence[Token]  # none from a server without logprobs


Pair = tuple[Answer, Answer]  # the expected one first


@dataclass(frozen=True)
class Place:
    """Where two answers differ."""

    prompt: str
    seed: int | None
    unit: str  # "token", or "character" if only the text shows it
    position: int  # in the answer, from 0
    expected: Token | None  # None: the answer had ended
    actual: Token | None


@dataclass(frozen=True)
class Comparison:
    num_answers: int = 0
    num_tokens: int = 0
    num_differing: int = 0  # answers that differ in any way
    num_parted: int = 0  # of those, the ones whose tokens or text differ
    largest_logprob_difference: float | None = None
    first_in_logprobs: Place | None = None  # in the first answer that has one
    first_in_text: Place | None = None


def compare(pairs: Sequence[Pair]) -> Comparison:
    places = [(_in_logprobs(*pair), _in_text(*pair)) for pair in pairs]
    gaps = (gap for pair in pairs for a, b in _in_same_context(*pair) for gap in _gaps(a, b))
    return Comparison(
        num_answers=len(pairs),
        num_tokens=sum(len(expected.tokens) for expected, _ in pairs),
        num_differing=sum(1 for both in places if any(both)),
        num_parted=sum(1 for _, in_text in places if in_text is not None),
        largest_logprob_difference=max(filter(math.isfinite, gaps), default=None),
        first_in_logprobs=next(filter(None, (in_logprobs for in_logprobs, _ in places)), None),
        first_in_text=next(filter(None, (in_text for _, in_text in places)), None),
    )


def count_common(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the common prefix."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def count_common_tokens(first: Answer, second: Answer) -> int:
    return count_common([x.name for x in first.tokens], [x.name for x in second.tokens])


def _in_same_context(expected: Answer, actual: Answer) -> list[tuple[Token, Token]]:
    """Pairs tokens up to the first that differ. Later logprobs are about different texts."""
    stop = count_common_tokens(expected, actual) + 1
    return list(zip(expected.tokens[:stop], actual.tokens[:stop], strict=False))


def _gaps(expected: Token, actual: Token) -> Iterator[float]:
    if expected.name == actual.name and expected.logprob is not None and actual.logprob is not None:
        yield abs(expected.logprob - actual.logprob)
    others = dict(actual.alternatives)
    yield from (abs(x - others[key]) for key, x in expected.alternatives if key in others)


def _in_logprobs(expected: Answer, actual: Answer) -> Place | None:
    for position in range(count_common_tokens(expected, actual)):
        a, b = expected.tokens[position], actual.tokens[position]
        if a.bits != b.bits:
            return Place(expected.prompt, expected.seed, "token", position, a, b)
    return None


def _in_text(expected: Answer, actual: Answer) -> Place | None:
    both = expected, actual
    if (at := count_common_tokens(*both)) < max(len(x.tokens) for x in both):
        tokens = [x.tokens[at] if at < len(x.tokens) else None for x in both]
        return Place(expected.prompt, expected.seed, "token", at, *tokens)
    if expected.text != actual.text:
        at = count_common(expected.text, actual.text)
        tokens = [Token(x.text[at : at + 16], None, None) if x.text[at:] else None for x in both]
        return Place(expected.prompt, expected.seed, "character", at, *tokens)
    return None
