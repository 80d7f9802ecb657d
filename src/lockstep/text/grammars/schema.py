"""Narrows a JSON schema to what llguidance enforces exactly, or says what stands in the way."""

import json
import math
import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from lockstep.base.checks import shown
from lockstep.base.errors import RequestError
from lockstep.text.grammars.grammar import Schema, check_enforced_size, count_chars
from lockstep.text.grammars.patterns import check_regex
from lockstep.text.grammars.references import Path, References
from lockstep.text.grammars.rewrites import Object, equivalent
from lockstep.text.grammars.strings import (
    FORMATS,
    UNWRITABLE,
    has_posix_class,
    in_rust_syntax,
    without_look_ahead,
)
from lockstep.text.grammars.unions import check_branching, expose_branches

_LOWER_BOUNDS, _UPPER_BOUNDS = {"minimum", "exclusiveMinimum"}, {"maximum", "exclusiveMaximum"}
_EXCLUSIVE = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_REWRITTEN = {"not", "propertyNames", "uniqueItems"}
# These only lead to other schemas.
CONTAINERS = {"properties", "additionalProperties", "items", "prefixItems", "additionalItems"}
CONTAINERS |= {"anyOf"}
_ENFORCED = CONTAINERS | _LOWER_BOUNDS | _UPPER_BOUNDS | _COUNTS | _REWRITTEN
_ENFORCED |= {"type", "const", "enum", "multipleOf", "pattern", "format"}
_ENFORCED |= {"required", "patternProperties", "allOf", "oneOf", "$ref"}
_REFUSED = {"if", "contains", "dependencies", "dependentRequired", "dependentSchemas"}
_REFUSED |= {"unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"}
_REFUSED |= {"x-guidance"}  # llguidance's own options
# Any other keyword is an annotation. `then`, `else` and `min`/`maxContains` do nothing alone.
KEYWORDS = _ENFORCED | _REFUSED
_DRAFT_3_KEYWORDS = {"disallow", "divisibleBy", "extends"}
_INTEGER_FORMAT = re.compile(r"(u?)int(8|16|32|64)")  # OpenAPI's
# llguidance reads every number as a double.
_MAX_EXACT = 2**53 - 1


class Fault(NamedTuple):
    """A keyword that cannot be enforced."""

    path: Path
    schema: Object
    key: str
    cause: str


class _UnenforceableError(Exception):
    """Raised with the reason why the current keyword cannot be enforced."""


def narrow_schema(root: Schema, is_strict: bool) -> Object:
    """Returns the schema for llguidance, or raises RequestError with the keyword and its place."""
    narrowing = Narrowing(root, is_strict)
    for path, _, _, cause in narrowing.faults[:1]:
        where = json.dumps("/".join(["#", *path])[-200:], ensure_ascii=False)
        raise RequestError(f"in the schema at {where}, {cause}")
    expose_branches(narrowing.copies, narrowing.targets)
    check_branching(narrowing.copies, narrowing.targets)
    _tighten_exclusive_bounds(narrowing.copies)
    definitions = {
        reference.removeprefix("#/$defs/"): target
        for reference, target in narrowing.targets.items()
        if reference != "#"
    }
    return narrowing.targets["#"] | {"$defs": definitions}


class Narrowing:
    """A copy of the subschemas that an answer can reach, without annotations.

    It keeps the order of keys, which is that of an answer's properties.
    """

    def __init__(self, root: Schema, is_strict: bool) -> None:
        self.faults: list[Fault] = []
        self.originals: list[Object] = []
        self.copies: list[Object] = []
        self.targets: dict[str, Object] = {}  # by the $ref in the copies
        self._is_strict = is_strict
        self._references = References(root)
        self._keywords = KEYWORDS | _DRAFT_3_KEYWORDS if self._references.draft == 3 else KEYWORDS
        self._names: dict[Path, str] = {}
        self._pending: list[tuple[Path, Object, Object]] = []
        self._num_chars = 0
        self._define((), root)
        while self._pending:
            self._fill(*self._pending.pop())

    def _count(self, num_chars: int) -> None:
        self._num_chars += num_chars
        check_enforced_size(self._num_chars)

    def _define(self, path: Path, schema: Schema) -> str:
        if path not in self._names:
            # The last step is for llguidance's messages.
            label = re.sub(r"\W", "_", "".join(path[-1:])[:30], flags=re.ASCII)
            name = self._names[path] = f"#/$defs/{label}-{len(self._names)}" if path else "#"
            whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
            self.targets[name] = self._copy(path, whole)
        return self._names[path]

    def _copy(self, path: Path, schema: object) -> Any:
        """Returns a copy that is filled in later, so that a deep schema needs no recursion."""
        self._count(3)  # each is at least "{},"
        if isinstance(schema, dict):
            self._pending.append((path, schema, {}))
            return self._pending[-1][2]
        return schema

    def _copy_each(self, path: Path, schemas: object) -> list[object]:
        if not isinstance(schemas, list):
            raise _UnenforceableError(f"{path[-1]} must be a list of schemas, not {shown(schemas)}")
        return [self._copy((*path, str(index)), item) for index, item in enumerate(schemas)]

    def _copy_named(self, path: Path, schemas: object) -> Object:
        if not isinstance(schemas, dict):
            raise _UnenforceableError(f"{path[-1]} must be an object, not {shown(schemas)}")
        self._count(sum(map(len, schemas)))
        return {name: self._copy((*path, name), item) for name, item in schemas.items()}

    def _fill(self, path: Path, schema: Object, copy: Object) -> None:
        self.originals.append(schema)
        self.copies.append(copy)
        also: list[object] = []
        for key, value in schema.items():
            if key in self._keywords:
                try:
                    copy |= self._narrowed(path, schema, key, value, also)
                except _UnenforceableError as error:
                    self.faults.append(Fault(path, schema, key, str(error)))
        if also:
            copy["allOf"] = [*copy.get("allOf", []), *also]

    def _narrowed(
        self, path: Path, schema: Object, key: str, value: Any, also: list[object]
    ) -> Object:
        """Returns what stands for one keyword. What has to hold beside that is added to `also`."""
        here, has_tuple = (*path, key), isinstance(schema.get("items"), list)
        match key:
            case "allOf" | "anyOf" | "oneOf" | "prefixItems":
                return {key: self._copy_each(here, value)}
            # llguidance loses the older form of a tuple if other keywords stand in between.
            case "items" if has_tuple and "prefixItems" not in schema:
                rest = self._copy((*path, "additionalItems"), schema.get("additionalItems", True))
                return {"prefixItems": self._copy_each(here, value), "items": rest}
            case "additionalItems":
                return {}
            case "items" if has_tuple:
                raise _UnenforceableError("items must be one schema if there are prefixItems")
            case "items" | "additionalProperties":
                return {key: self._copy(here, value)}
            case "properties":
                return {key: self._copy_named(here, value)}
            case "patternProperties":
                by_pattern: Object = {}
                for pattern, inner in self._copy_named(here, value).items():
                    by_pattern[in_rust_syntax(_checked(pattern))] = inner
                return {key: by_pattern}
            case "$ref":
                target = self._references.resolve(path, value)
                if isinstance(target, str):
                    raise _UnenforceableError(target)
                return {key: self._define(*target)}
            case "pattern" if isinstance(value, str):
                self._count(len(value))
                first, *others = map(in_rust_syntax, without_look_ahead(_checked(value)))
                also += [{key: other} for other in others]
                return {key: first}
            case "format":
                also += self._format(schema, value)
                return {}
            case _ if key in _REWRITTEN:
                same = equivalent(key, schema, lambda inner: self._follow(path, inner))
                if same is not None:
                    also += [self._copy(here, other) for other in same]
                    return {}
            case _ if key in _ENFORCED:
                self._count(count_chars(value))
                return _narrowed_value(schema, key, value)
        raise _UnenforceableError(f"Lockstep cannot enforce the keyword {shown(key)}")

    def _format(self, schema: Object, name: object) -> list[Object]:
        if not isinstance(name, str):
            raise _UnenforceableError(f"format must be a string, not {shown(name)}")
        types = schema.get("type", "string")
        may_be_string = types == "string" or (isinstance(types, list) and "string" in types)
        if may_be_string and name in FORMATS:
            return [FORMATS[name]]
        if may_be_string and self._is_strict:
            raise _UnenforceableError(f"Lockstep cannot enforce the format {shown(name)}")
        if self._is_strict and (sized := _INTEGER_FORMAT.fullmatch(name)):
            count = 2 ** int(sized[2])
            least = 0 if sized[1] else -count // 2
            most = least + count - 1
            return [{"minimum": max(least, -_MAX_EXACT), "maximum": min(most, _MAX_EXACT)}]
        return []

    def _follow(self, path: Path, schema: object) -> object:
        """Returns a schema without annotations, or the one that a lone $ref stands for."""
        schema = self._without_annotations(schema)
        if isinstance(schema, dict) and schema.keys() == {"$ref"}:
            target = self._references.resolve(path, schema["$ref"])
            return schema if isinstance(target, str) else self._without_annotations(target[1])
        return schema

    def _without_annotations(self, schema: object) -> object:
        if not isinstance(schema, dict):
            return schema
        kept = {key: schema[key] for key in sorted(self._keywords) if key in schema}
        if not self._is_strict and str(kept.get("format")) not in FORMATS:
            kept.pop("format", None)
        return kept


def _checked(pattern: str) -> str:
    try:
        check_regex(pattern)
    except RequestError as error:
        raise _UnenforceableError(str(error)) from None
    if has_posix_class(pattern):
        raise _UnenforceableError(f"a schema's pattern has no POSIX classes: {shown(pattern)}")
    return pattern


def _narrowed_value(schema: Object, key: str, value: object) -> Object:
    """Checks and returns a keyword that holds no schema. llguidance checks its value's type."""
    if key in _EXCLUSIVE and isinstance(value, bool):  # as in draft 4
        if not value or _EXCLUSIVE[key] not in schema:
            return {}
        value = schema[_EXCLUSIVE[key]]
    if key in _LOWER_BOUNDS and isinstance(value, int | float):
        value = max(value, -_MAX_EXACT)
    if key in _UPPER_BOUNDS and isinstance(value, int | float):
        value = min(value, _MAX_EXACT)
    if key == "required" and not isinstance(value, list):
        raise _UnenforceableError(f"required must be a list of names, not {shown(value)}")
    if key == "minProperties" and isinstance(value, int):
        required = schema.get("required")
        num_required = len(set(map(str, required))) if isinstance(required, list) else 0
        if value > max(1, num_required):  # a key may repeat
            raise _UnenforceableError(
                "Lockstep cannot enforce minProperties above 1 and the number required"
            )
    if key not in _COUNTS and key != "required":
        for scalar in _scalars(value):
            if isinstance(scalar, int | float) and abs(scalar) > _MAX_EXACT:
                raise _UnenforceableError(f"{key} has a number beyond ±{_MAX_EXACT}")
            if key in ("const", "enum") and isinstance(scalar, float) and _is_misread(scalar):
                raise _UnenforceableError(f"{key} has {scalar}, which cannot be written exactly")
            if isinstance(scalar, str) and (found := UNWRITABLE.search(scalar)):
                raise _UnenforceableError(
                    f"{key} has the control character U+{ord(found[0]):04X}, "
                    "which an answer's strings cannot hold"
                )
    return {key: value}


def _is_misread(number: float) -> bool:
    """Returns whether llguidance, which rounds digits and exponent apart, would misread it."""
    _, digits, exponent = Decimal(repr(number)).as_tuple()
    whole, power = float("".join(map(str, digits))), float(f"1e{abs(int(exponent))}")
    return abs(number) != (whole / power if int(exponent) < 0 else whole * power)


def _scalars(value: object) -> Iterator[object]:
    pending = [value]
    while pending:
        match pending.pop():
            case list() as items:
                pending += items
            case dict() as items:
                pending += items.values()
            case scalar:
                yield scalar


def _tighten_exclusive_bounds(schemas: Collection[Object]) -> None:
    """Moves whole exclusive bounds inwards: llguidance allows one if the other is within 1."""
    bounds = (schema.get(key) for schema in schemas for key in _LOWER_BOUNDS | _UPPER_BOUNDS)
    if not any(isinstance(bound, float) and not bound.is_integer() for bound in bounds):
        return
    for schema in schemas:
        for key, sign in [("exclusiveMinimum", 1), ("exclusiveMaximum", -1)]:
            if isinstance(bound := schema.get(key), int | float) and bound % 1 == 0:
                schema[key] = bound + sign * max(1e-9, math.ulp(bound))
