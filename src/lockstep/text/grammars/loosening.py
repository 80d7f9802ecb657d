"""Takes out of a schema just the keywords that cannot be enforced."""

from collections.abc import Callable
from itertools import chain

from lockstep.text.grammars.grammar import Schema, read_schema
from lockstep.text.grammars.rewrites import Object
from lockstep.text.grammars.schema import CONTAINERS, KEYWORDS, Narrowing

# llguidance most often refuses these. A oneOf is last, since its overlaps depend on all the rest.
_LIKELY = ["pattern", "patternProperties", "minProperties", "maxProperties", "oneOf"]


def loosen(given: object, compiles: Callable[[Schema], bool], max_tries: int) -> Schema:
    """Returns a schema that compiles. What is still in doubt after the tries is left out."""
    root = read_schema("the schema", given)
    narrowing = Narrowing(root, is_strict=False)
    for fault in narrowing.faults:
        _take_out(fault.schema, fault.key)
    if compiles(root):
        return root

    # llguidance does not say which keyword it refuses, so they are put back by halves.
    schemas = {id(schema): (schema, dict(schema)) for schema in narrowing.originals}
    doubted = [
        (id(schema), key)
        for schema, _ in schemas.values()
        for key in schema
        if key in KEYWORDS - CONTAINERS
    ]

    def without(keywords: list[tuple[int, str]]) -> Schema:
        for schema, whole in schemas.values():
            schema.clear()
            schema |= whole
        for schema_id, key in keywords:
            _take_out(schemas[schema_id][0], key)
        return root

    if not compiles(without(doubted)):
        return True
    groups = [[keyword for keyword in doubted if keyword[1] == key] for key in reversed(_LIKELY)]
    groups.append([keyword for keyword in doubted if keyword[1] not in _LIKELY])
    groups, refused = list(filter(None, groups)), list[tuple[int, str]]()
    for _ in range(max_tries):
        if not groups:
            break
        group = groups.pop()
        if compiles(without([*refused, *chain(*groups)])):
            continue
        if len(group) == 1:
            refused += group
        else:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return without([*refused, *chain(*groups)])


def _take_out(schema: Object, key: str) -> None:
    value = schema.pop(key, None)
    if key == "oneOf" and isinstance(value, list):
        schema.setdefault("anyOf", value)
    if key == "patternProperties":  # or the names that it matched would count as additional
        schema.pop("additionalProperties", None)
