"""Spreads a narrowed schema into branches that each have one type, and no union or $ref.

llguidance does this itself for JSON. A grammar for any other notation is built from these branches.
"""

from itertools import combinations
from typing import Any

from lockstep.base.checks import shown
from lockstep.base.errors import RequestError
from lockstep.text.grammars.rewrites import Object

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# The keywords that apply to each type. Here `pattern` and `format` are lists, which all hold.
_KEYWORDS = {
    "null": (),
    "boolean": (),
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties"),
}
TYPES = tuple(_KEYWORDS)
_REFUSED = ("patternProperties", "minProperties", "maxProperties")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_PYTHON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
# Unions multiply. This is counted over one schema, and is the same on any machine.
_MAX_STEPS = 50_000


def type_of(value: object) -> str:
    return "null" if value is None else _PYTHON_TYPES.get(type(value), "object")


def unenforceable(what: str) -> RequestError:
    return RequestError(f"in this model's format for calls, Lockstep cannot enforce {what}")


class Branches:
    def __init__(self, root: Object) -> None:
        self._targets = {f"#/$defs/{name}": x for name, x in root["$defs"].items()} | {"#": root}
        self._known: dict[int, tuple[object, list[Object]]] = {}  # it keeps each id in use
        self._num_steps = 0

    def of(self, schema: object) -> list[Object]:
        """Returns the branches, which are the same objects each time. A value fits one or more."""
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, self._spread(schema)
        return self._known[id(schema)][1]

    def _spread(self, schema: object) -> list[Object]:
        if not isinstance(schema, bool | dict):
            raise RequestError(f"a schema must be an object or a boolean, not {shown(schema)}")
        if isinstance(schema, bool):
            return _own_branches({}) if schema else []
        unions = [[each] for each in schema.get("allOf", [])]
        unions += [schema[key] for key in ("anyOf", "oneOf") if key in schema]
        if "$ref" in schema:
            unions.append([self._targets[schema["$ref"]]])
        if "const" in schema and "enum" in schema:
            unions.append([{"enum": schema["enum"]}])
        self._check_exclusive(schema.get("oneOf", []))
        found = _own_branches(schema)
        self._count(len(found))
        for union in unions:
            others = [branch for each in union for branch in self.of(each)]
            self._count(len(found) * len(others))
            found = [both for one in found for other in others if (both := _both(one, other))]
        return found

    def _check_exclusive(self, union: list[object]) -> None:
        branches = [(index, branch) for index, each in enumerate(union) for branch in self.of(each)]
        self._count(len(branches) ** 2 // 2)
        if any(i != j and _both(a, b) for (i, a), (j, b) in combinations(branches, 2)):
            raise unenforceable("a oneOf whose branches may overlap; use anyOf")

    def _count(self, num_steps: int) -> None:
        self._num_steps += num_steps
        if self._num_steps > _MAX_STEPS:
            raise unenforceable("a schema with so many branches")


def _own_branches(schema: Object) -> list[Object]:
    """Returns a branch for each type that the schema's own keywords allow."""
    _check(schema)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    stated = schema.get("type", [name for name in TYPES if name != "integer"])
    branches = []
    for name in stated if isinstance(stated, list) else [stated]:
        if name not in TYPES:
            raise RequestError(f"a schema has the unknown type {shown(name)}")
        branch = {"type": name} | {key: schema[key] for key in _KEYWORDS[name] if key in schema}
        branch |= {key: [branch[key]] for key in ("pattern", "format") if key in branch}
        if values is not None:
            branch["enum"] = [x for x in values if _common_type(type_of(x), name) == type_of(x)]
            if not branch["enum"]:
                continue
            if name in ("array", "object"):
                raise unenforceable("an array or an object in const or enum")
        branches.append(branch)
    return branches


def _check(schema: Object) -> None:
    for key, value in schema.items():
        if key in _REFUSED:
            raise unenforceable(f"the keyword {key!r}")
        is_bad_count = key in _COUNTS and (type(value) is not int or value < 0)
        is_bad_bound = key in _BOUNDS and type(value) not in (int, float)
        is_bad_pattern = key == "pattern" and not isinstance(value, str)
        is_bad_list = key == "enum" and not isinstance(value, list)
        is_bad_name = key == "required" and not all(isinstance(name, str) for name in value)
        if is_bad_count or is_bad_bound or is_bad_pattern or is_bad_list or is_bad_name:
            raise RequestError(f"a schema's {key} cannot be {shown(value)}")


def _common_type(one: str, other: str) -> str | None:
    if {one, other} == {"integer", "number"}:
        return "integer"
    return one if one == other else None


def _both(one: Object, other: Object) -> Object | None:
    """Returns the branch for the values that fit both, or None if there is plainly none."""
    if (name := _common_type(one["type"], other["type"])) is None:
        return None
    if len(one) == 1 and name == other["type"]:
        return other
    both = one | other | {"type": name}
    for key in both:
        if key in one and key in other and key not in ("type", "properties"):
            both[key] = _joined(key, one[key], other[key])
    if "properties" in both:
        keys = {**one.get("properties", {}), **other.get("properties", {})}
        both["properties"] = {
            key: {"allOf": [member(one, key), member(other, key)]} for key in keys
        }
    if "prefixItems" in both and all(x.keys() & {"items", "prefixItems"} for x in (one, other)):
        raise unenforceable("two schemas for the items of one tuple")
    return None if both.get("enum") == [] else both


def _joined(key: str, one: Any, other: Any) -> object:
    if key in ("pattern", "format", "required"):
        return list(dict.fromkeys([*one, *other]))
    if key == "enum":
        allowed = set(other)
        return [value for value in one if value in allowed]
    if key == "multipleOf" and one != other:
        raise unenforceable("two values of multipleOf for one number")
    if key in _BOUNDS or key in _COUNTS:
        return max(one, other) if "min" in key.lower() else min(one, other)
    return {"allOf": [one, other]}


def member(branch: Object, key: str) -> object:
    """Returns the schema for one property of an object."""
    return branch.get("properties", {}).get(key, branch.get("additionalProperties", True))
