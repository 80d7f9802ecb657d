"""Rewrites keywords that llguidance lacks into ones that it has, where that is exact."""

import itertools
from collections.abc import Callable
from typing import Any

Object = dict[str, Any]
# Returns a schema without its annotations, or the one that a lone $ref stands for.
Follow = Callable[[object], object]

MAX_UNIQUE_VALUES = 5  # they make 326 arrays


def equivalent(key: str, schema: Object, follow: Follow) -> list[object] | None:
    """Returns schemas that together allow just what this keyword does, or None if unknown."""
    value = follow(schema[key])
    if key == "not" and (isinstance(value, bool) or value == {}):
        return [] if value is False else [False]
    if key == "propertyNames":
        return _names(value)
    if key == "uniqueItems" and isinstance(value, bool):
        return _unique(schema, follow) if value else []
    return None


def _names(rule: object) -> list[object] | None:
    if isinstance(rule, bool):
        return [{"additionalProperties": rule}]
    if not isinstance(rule, dict) or rule.get("type", "string") != "string":
        return None
    keys = rule.keys() - {"type"}
    if not keys:
        return []
    if keys == {"pattern"} and isinstance(rule["pattern"], str):
        return [{"patternProperties": {rule["pattern"]: True}, "additionalProperties": False}]
    if len(keys) > 1 or (values := _listed(rule)) is None:
        return None
    names = {name: True for name in values if isinstance(name, str)}
    return [{"properties": names, "additionalProperties": False}]


def _unique(schema: Object, follow: Follow) -> list[object] | None:
    if schema.get("maxItems") in (0, 1):
        return []
    values = _listed(follow(schema.get("items")))
    if schema.get("type") != "array" or "prefixItems" in schema or values is None:
        return None
    # Python takes true for 1, and JSON does not.
    if len(values) > MAX_UNIQUE_VALUES or any(type(v) not in (str, int) for v in values):
        return None
    values = list(dict.fromkeys(values))
    orders = (itertools.permutations(values, count) for count in range(len(values) + 1))
    return [{"enum": list(map(list, itertools.chain(*orders)))}]


def _listed(schema: object) -> list[object] | None:
    match schema:
        case {"const": value}:
            return [value]
        case {"enum": list() as values}:
            return values
    return None
