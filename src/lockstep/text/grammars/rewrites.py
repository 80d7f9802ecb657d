"""Says in keywords that llguidance has what some others say, where that can be done exactly."""

import itertools
import re
from collections.abc import Callable
from typing import Any

Object = dict[str, Any]
# The schema that a lone $ref stands for, or else the one given.
Follow = Callable[[object], object]

MAX_UNIQUE_VALUES = 5  # they make 326 arrays

_ZOD_DOMAIN = r"[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
# llguidance cannot negate a pattern. These are Zod's email address and pydantic's Decimal.
SAME_PATTERNS = {
    rf"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*){_ZOD_DOMAIN}": (
        rf"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*{_ZOD_DOMAIN}"
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
}
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|[()|]", re.DOTALL)


def equivalent(key: str, schema: Object, follow: Follow) -> list[object] | None:
    """Schemas that together allow just what this keyword does. None if none are known."""
    value = follow(schema[key])
    if key == "not" and (isinstance(value, bool) or value == {}):
        return [] if value is False else [False]
    if key == "propertyNames":
        return _names(value)
    if key == "uniqueItems" and value is True:
        return _unique(schema, follow)
    return None


def without_look_ahead(pattern: str) -> list[str]:
    """Patterns that a text matches all of if it matches this one. `^(?=a)b` is `^a` and `^b`."""
    if not pattern.startswith("^(?="):
        return [SAME_PATTERNS.get(pattern, pattern)]
    parts, depth, start = [], 0, 1
    for token in _REGEX_TOKEN.finditer(pattern):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == 0 and token[0] == "|":  # the look-ahead is only the first branch's
            return [pattern]
        if depth == 0 and token[0] == ")" and pattern.startswith("(?=", start):
            parts.append(f"^(?:{pattern[start + 3 : token.start()]})")
            start = token.end()
    is_repeated = pattern.startswith(("?", "*", "+", "{"), start)
    return [pattern] if is_repeated else ["^" + pattern[start:], *parts]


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
