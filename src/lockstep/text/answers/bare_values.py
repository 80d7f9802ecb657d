"""Decides from a tool's schema whether a value with no quotes is a string, a number or more."""

from collections.abc import Iterator, Mapping
from typing import Any

from lockstep.text.grammars.branches import TYPES, type_of
from lockstep.text.grammars.references import References

# Templates print these as JSON does or as Python does, and models write both.
CONSTANTS = {None: ("null", "None"), True: ("true", "True"), False: ("false", "False")}
FIRST_CHARACTERS = {
    "null": "nN",
    "boolean": "tTfF",
    "integer": "-0123456789",
    "number": "-0123456789",
    "array": "[",
    "object": "{",
}
ALL_BUT_STRING = frozenset(FIRST_CHARACTERS)


def literal_types(parameters: Mapping[str, Any], key: str) -> frozenset[str]:
    """Returns the types that the key's value is tried as. If it is none of them, it is a string.

    The schema may be malformed, since nothing checks it unless it is enforced.
    """
    references = References(dict(parameters))
    own = []
    for schema in _reachable([parameters], references):
        properties = schema.get("properties")
        is_listed = isinstance(properties, dict) and key in properties
        own.append(schema["properties"][key] if is_listed else schema.get("additionalProperties"))
    types = {name for schema in _reachable(own, references) for name in _stated_types(schema)}
    return ALL_BUT_STRING & types if "string" in types else ALL_BUT_STRING


def _stated_types(schema: Mapping[str, Any]) -> list[str]:
    if "const" in schema:
        return [type_of(schema["const"])]
    if isinstance(values := schema.get("enum"), list):
        return list(map(type_of, values))
    stated = schema.get("type")
    return [name for name in TYPES if name in (stated if isinstance(stated, list) else [stated])]


def _reachable(schemas: list[Any], references: References) -> Iterator[Mapping[str, Any]]:
    """Yields the schemas, and all that their unions and $refs lead to."""
    pending, seen = list(schemas), set()
    while pending:
        if not isinstance(schema := pending.pop(), Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(others := schema.get(keyword), list):
                pending += others
        if "$ref" in schema and not isinstance(
            found := references.resolve((), schema["$ref"]), str
        ):
            pending.append(found[1])
