"""Defines a grammar for structured output, and the limits on its size."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Protocol

from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError, one_line

Kind = Literal["json_schema", "regex", "lark"]
Schema = bool | dict[str, Any]

# The size of a grammar and its parts, with each schema as compact JSON without annotations.
MAX_GRAMMAR_CHARS = 256 << 10
# Its size as given, which is known before any work is done.
MAX_GIVEN_CHARS = 8 * MAX_GRAMMAR_CHARS

_check = Checker(RequestError)


class GrammarLimitError(RequestError):
    """A grammar is too large or too complex."""


class Notation(Protocol):
    """A way other than JSON to write the values that a schema allows."""

    @property
    def key(self) -> str: ...

    def lark(self, schema: dict[str, Any]) -> str:
        """Returns the grammar of a narrowed schema, or raises RequestError."""


@dataclass(frozen=True)
class Grammar:
    kind: Kind | Literal["gbnf"]
    source: str | bool | Mapping[str, Any]
    # A Lark grammar refers to each of these as @name. Parts of parts share the one set of names.
    parts: Mapping[str, "Grammar"] = field(default_factory=dict)
    is_strict: bool = False  # a schema's `format` is enforced or refused, and never ignored
    notation: Notation | None = None  # of a schema's values, if it is not JSON

    @cached_property
    def key(self) -> str:
        """Returns a key that is equal for equal grammars. The order of properties counts."""
        source = self.source if isinstance(self.source, str) else _dump("the schema", self.source)
        parts = "".join(f"{name} {part.key}" for name, part in self.parts.items())
        kind = self.kind if self.notation is None else self.notation.key
        return f"{kind} {self.is_strict} {len(source)} {len(self.parts)} {source}{parts}"


def check_size(name: str, text: str, limit: int = MAX_GRAMMAR_CHARS) -> None:
    if len(text) > limit:
        raise GrammarLimitError(f"{name} has {len(text)} characters, and the limit is {limit}")


def check_enforced_size(num_chars: int) -> None:
    """Raises GrammarLimitError if the characters counted so far pass the limit."""
    if num_chars > MAX_GRAMMAR_CHARS:
        raise GrammarLimitError(
            f"without annotations, the schema or grammar has at least {num_chars} characters, "
            f"and the limit is {MAX_GRAMMAR_CHARS}"
        )


def count_chars(schema: object) -> int:
    return len(_dump("the schema", schema))


def read_schema(name: str, value: object) -> Schema:
    """Returns a copy of a JSON schema that is given as itself or as JSON text."""
    text = value if isinstance(value, str) else _dump(name, value)
    check_size(name, text, MAX_GIVEN_CHARS)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not JSON: {one_line(error)}") from None
    if not isinstance(schema, bool | dict):
        raise _check.refuse(name, "a JSON schema", value)
    return schema


def _dump(name: str, value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_as_dict)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{name} is not JSON: {one_line(error)}") from None


def _as_dict(value: object) -> dict[object, object]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return dict(value)
