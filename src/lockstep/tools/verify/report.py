"""Writes the results as a table or as JSON, escaping whatever a server or a model wrote."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from lockstep.tools.verify.answers import Place, Token, count_common
from lockstep.tools.verify.rows import Row, overall

_INDENT = 16
_PROMPT_CHARS = 48

HEADING = f"{'axis':{_INDENT}}{'verdict':16}{'answers':>7}{'tokens':>8}  evidence"


def printable(line: str) -> str:
    """Escapes all that a terminal might obey, or that could pose as another line."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in line)


def fact_lines(facts: dict[str, str]) -> list[str]:
    return [f"{name:{_INDENT}}{value}" for name, value in facts.items()]


def row_lines(row: Row) -> Iterator[str]:
    found = row.comparison
    counts = f"{found.num_answers or '-':>7}{found.num_tokens or '-':>8}"
    yield f"{row.axis:{_INDENT}}{row.verdict:16}{counts}  {row.evidence}"
    if found.num_differing:
        share = f"{found.num_parted} ({found.num_parted / found.num_answers:.0%})"
        line = f"    {found.num_differing} of {found.num_answers} differ, {share} in their text"
        if gap := found.largest_logprob_difference:
            line += f"; logprobs differ by up to {gap:.3g}"
        yield line
    if place := found.first_in_logprobs:
        yield f"    logprobs part at {_where(place)}"
        yield f"        {_two_logprobs(place)}"
    if place := found.first_in_text:
        yield f"    text parts at {_where(place)}"
        yield f"        {_token(place.expected)} became {_token(place.actual)}"


def summary(rows: Sequence[Row]) -> str:
    counts = Counter(row.verdict for row in rows)
    opening = {"same": "No difference", "different": "The answers differ"}
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    return f"{opening.get(overall(rows), 'Could not check')}. Axes: {tally}."


def as_json(facts: dict[str, str], rows: Sequence[Row]) -> str:
    """Returns the results as JSON in ASCII. A logprob that is not finite becomes null."""
    document = {"version": 1, **facts, "verdict": overall(rows), "axes": list(map(asdict, rows))}
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None))


def _where(place: Place) -> str:
    prompt = place.prompt
    shown = prompt if len(prompt) <= _PROMPT_CHARS else "..." + prompt[-_PROMPT_CHARS:]
    how = "greedy" if place.seed is None else f"seed {place.seed}"
    return f"{place.unit} {place.position} after {shown!r} ({how}):"


def _token(token: Token | None) -> str:
    if token is None:
        return "the end"
    return repr(token.text[:_PROMPT_CHARS]) + ("" if token.id is None else f" (id {token.id})")


def _two_logprobs(place: Place) -> str:
    expected, actual = place.expected, place.actual
    assert expected is not None
    assert actual is not None
    if expected.bits[0] != actual.bits[0]:
        return f"{_token(expected)} had {expected.logprob}, then {actual.logprob}"
    rank = count_common(expected.bits[1], actual.bits[1])
    first, second = (
        x.alternatives[rank] if rank < len(x.alternatives) else None for x in (expected, actual)
    )
    return f"alternative {rank} to {_token(expected)} was {first}, then {second}"
