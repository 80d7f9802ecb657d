"""Narrows a JSON schema to what llguidance enforces exactly, or refuses it."""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from lockstep.checks import shown
from lockstep.errors import RequestError
from lockstep.text.grammars.grammar import Schema, check_enforced_size, count_chars
from lockstep.text.grammars.patterns import check_regex
from lockstep.text.grammars.rewrites import equivalent, without_look_ahead

_SCHEMAS = {"additionalProperties", "items", "additionalItems", "prefixItems"}
_SCHEMAS |= {"allOf", "anyOf", "oneOf", "not", "propertyNames"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_LOWER_BOUNDS, _UPPER_BOUNDS = {"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}
_EXCLUSIVE_BOUNDS = [("exclusiveMinimum", "minimum", 1), ("exclusiveMaximum", "maximum", -1)]
_NUMBERS = _LOWER_BOUNDS | _UPPER_BOUNDS | {"multipleOf", "const", "enum"}
_ENFORCED = _SCHEMAS | _SCHEMAS_BY_NAME | _NUMBERS | {"type", "$ref", "required"}
_ENFORCED |= {"minLength", "maxLength", "pattern", "format"}
_ENFORCED |= {"minItems", "maxItems", "minProperties", "maxProperties", "uniqueItems"}
_REWRITTEN = ("not", "propertyNames", "uniqueItems")
# Any other is an annotation, as the specification has it.
_FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6"}
_FORMATS |= {"uuid", "uri"}
# These rule no value out.
_NOTES = {"title", "description", "default", "examples", "example", "$comment", "deprecated"}
_NOTES |= {"readOnly", "writeOnly", "contentMediaType", "contentEncoding", "contentSchema"}
_NOTES |= {"$schema", "$id", "id", "$anchor", "nullable", "discriminator"}
_NOTES |= {"enumNames", "enumDescriptions", "markdownDescription", "externalDocs"}
# llguidance reads every number as a double.
_MAX_EXACT = 2**53 - 1

_Object = dict[str, Any]
_Path = tuple[str, ...]


def narrow_schema(root: Schema) -> None:
    """In place. Raises RequestError, with the keyword and where it is."""
    by_path: dict[_Path, object] = {}
    pending: list[tuple[_Path, object, bool]] = [((), root, False)]
    while pending:
        path, schema, has_own_base = pending.pop()
        by_path[path] = schema
        if isinstance(schema, dict):
            has_own_base |= bool(path) and not schema.keys().isdisjoint(["$id", "id"])
            if has_own_base and "$ref" in schema:
                raise _refuse(path, "Lockstep cannot follow a $ref within an inner $id")
            _narrow_keywords(path, schema)
            pending += [(path + steps, inner, has_own_base) for steps, inner in _inner(schema)]
            check_enforced_size(3 * (len(by_path) + len(pending)))  # each is at least "{},"
    schemas = {path: schema for path, schema in by_path.items() if isinstance(schema, dict)}
    for path, schema in schemas.items():
        if "$ref" in schema and _target(schema["$ref"]) not in by_path:
            given = shown(schema["$ref"])
            raise _refuse(path, f"$ref must be a pointer like '#/$defs/name' to a schema: {given}")
    _rewrite(schemas, by_path)
    for schema in schemas.values():
        # llguidance would see this for itself, but it does not look behind a $ref.
        if "anyOf" not in schema and _is_tagged_union(schema.get("oneOf"), schemas):
            schema["anyOf"] = schema.pop("oneOf")
    _tighten_exclusive_bounds(schemas.values())


def _narrow_keywords(path: _Path, schema: _Object) -> None:
    for key, value in list(schema.items()):
        if _is_annotation(key, value):
            del schema[key]
            continue
        if key not in _ENFORCED:
            raise _refuse_keyword(path, key)
        if isinstance(value, list | dict):
            check_enforced_size(2 * len(value))  # before each entry is looked at
        if key in _LOWER_BOUNDS and isinstance(value, int | float) and value < -_MAX_EXACT:
            schema[key] = -_MAX_EXACT
        elif key in _UPPER_BOUNDS and isinstance(value, int | float) and value > _MAX_EXACT:
            schema[key] = _MAX_EXACT
        elif key in _NUMBERS and _holds_huge_number(value):
            raise _refuse(path, f"{key} has a number beyond ±{_MAX_EXACT}")
        elif key == "pattern" and isinstance(value, str):
            check_regex(value)
            schema[key], *others = without_look_ahead(value)
            _also(path, schema, [{key: other} for other in others])
        elif key == "patternProperties" and isinstance(value, dict):
            for pattern in value:
                check_regex(pattern)
    if not isinstance(required := schema.get("required", []), list):
        raise _refuse(path, f"required must be a list of names, not {shown(required)}")
    least = schema.get("minProperties")
    if isinstance(least, int) and least > max(1, len(set(map(str, required)))):  # a key may repeat
        raise _refuse(path, "Lockstep cannot enforce minProperties above 1 and the number required")


def _is_annotation(key: str, value: object) -> bool:
    if key == "format":
        return isinstance(value, str) and value not in _FORMATS
    if key == "uniqueItems":
        return value is False
    return key in _NOTES or (key.startswith("x-") and key != "x-guidance")


def _rewrite(schemas: dict[_Path, _Object], by_path: dict[_Path, object]) -> None:
    def follow(schema: object) -> object:
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            return by_path[_target(schema["$ref"]) or ()]
        return schema

    # All are worked out first, since one may look at a schema that another changes.
    changes, num_chars = [], 0
    for path, schema in schemas.items():
        for key in filter(schema.__contains__, _REWRITTEN):
            if (others := equivalent(key, schema, follow)) is None:
                raise _refuse_keyword(path, key)
            check_enforced_size(num_chars := num_chars + count_chars(others))
            changes.append((path, schema, key, others))
    for path, schema, key, others in changes:
        del schema[key]
        _also(path, schema, others)


def _also(path: _Path, schema: _Object, others: Sequence[object]) -> None:
    """What is there stays where it is, since a $ref may point to it."""
    if not isinstance(earlier := schema.get("allOf", []), list):
        raise _refuse(path, f"allOf must be a list of schemas, not {shown(earlier)}")
    if others:
        schema["allOf"] = [*earlier, *others]


def _tighten_exclusive_bounds(schemas: Collection[_Object]) -> None:
    """llguidance lets a whole exclusive bound through if the other one is less than 1 away."""
    bounds = (schema.get(key) for schema in schemas for key in _LOWER_BOUNDS | _UPPER_BOUNDS)
    if not any(isinstance(bound, float) and not bound.is_integer() for bound in bounds):
        return
    for schema in schemas:
        for key, plain, sign in _EXCLUSIVE_BOUNDS:
            bound = schema.get(plain) if schema.get(key) is True else schema.get(key)  # draft 4
            if isinstance(bound, int | float) and bound is not False and bound % 1 == 0:
                schema[key] = bound + sign * max(1e-9, math.ulp(bound))


def _holds_huge_number(value: object) -> bool:
    pending = [value]
    while pending:
        match pending.pop():
            case list() as items:
                pending += items
            case dict() as items:
                pending += items.values()
            case int() | float() as number if abs(number) > _MAX_EXACT:
                return True
    return False


def _inner(schema: _Object) -> Iterator[tuple[_Path, object]]:
    for key, value in schema.items():
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            yield from (((key, name), item) for name, item in value.items())
        elif key in _SCHEMAS and isinstance(value, list):
            yield from (((key, str(index)), item) for index, item in enumerate(value))
        elif key in _SCHEMAS:
            yield (key,), value


def _target(reference: object) -> _Path | None:
    start, *steps = unquote(str(reference)).split("/")
    return tuple(s.replace("~1", "/").replace("~0", "~") for s in steps) if start == "#" else None


def _is_tagged_union(branches: object, schemas: dict[_Path, _Object]) -> bool:
    """Whether they are objects that all require one property, each with other strings in it."""
    if not (isinstance(branches, list) and branches and all(isinstance(b, dict) for b in branches)):
        return False
    paths = [_target(branch.get("$ref")) for branch in branches]
    if len(set(paths)) < len(paths) or not all(path in schemas for path in paths):
        return False
    objects = [schemas[path] for path in paths if path is not None]
    if any(schema.get("type") != "object" for schema in objects):
        return False
    for name in set.intersection(*({*map(str, s.get("required", []))} for s in objects)):
        tags = [_tags(schema, name) for schema in objects]
        if all(tags) and len(set().union(*tags)) == sum(map(len, tags)):
            return True
    return False


def _tags(schema: _Object, name: str) -> set[str]:
    match schema.get("properties"):
        case dict() as properties if isinstance(tag := properties.get(name), dict):
            values = [tag["const"]] if "const" in tag else tag.get("enum")
            if isinstance(values, list) and all(isinstance(value, str) for value in values):
                return set(values)
    return set()


def _refuse_keyword(path: _Path, key: str) -> RequestError:
    return _refuse(path, f"Lockstep cannot enforce the keyword {shown(key)}")


def _refuse(path: _Path, why: str) -> RequestError:
    where = json.dumps("/".join(["#", *path])[-200:], ensure_ascii=False)
    return RequestError(f"in the schema at {where}, {why}")
