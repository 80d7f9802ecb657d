"""Checks and rewrites the unions of a narrowed schema, following its $refs."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

from lockstep.text.grammars.grammar import GrammarLimitError
from lockstep.text.grammars.rewrites import Object

# The limits on the parser's items, in library.py, leave room for this many.
MAX_WAYS = 2000
_MAX_PLACES = 2000  # that are checked, since recursive unions can combine in very many ways
_TYPES = ["null", "boolean", "number", "string", "array", "object"]


def expose_branches(schemas: Collection[Object], targets: Mapping[str, Object]) -> None:
    """Rewrites each oneOf of $refs, so that llguidance sees that its branches are exclusive."""
    for schema in schemas:
        branches = schema.get("oneOf", [])
        if "anyOf" not in schema and _is_tagged_union(branches, targets):
            schema["anyOf"] = schema.pop("oneOf")
        elif len(branches) > 1 and any(isinstance(b, dict) and "$ref" in b for b in branches):
            schema.setdefault("type", _TYPES)  # to apply this, it writes the branches out


def check_branching(schemas: Collection[Object], targets: Mapping[str, Object]) -> None:
    """Refuses a schema that would pass the parser's limits in the middle of an answer."""
    counter = _Counter(targets)
    try:
        for schema in schemas:
            counter.count_ways(schema)
            counter.check_together([schema])
    except RecursionError:
        raise GrammarLimitError("the schema is too complex: its $refs go too deep") from None


class _Counter:
    def __init__(self, targets: Mapping[str, Object]) -> None:
        self._targets = targets
        self._known: dict[int, int] = {}
        self._seen: set[frozenset[int]] = set()

    def count_ways(self, schema: object) -> int:
        """Returns in how many ways a value can start, as the parser counts them."""
        if not isinstance(schema, dict):
            return 0
        if id(schema) not in self._known:
            self._known[id(schema)] = 0  # for a $ref that leads back here
            union = [*schema.get("anyOf", []), *schema.get("oneOf", [])]
            others = [*union, *schema.get("allOf", []), self._targets.get(schema.get("$ref", ""))]
            own = _own_ways(schema) * max(1, len(union))
            self._known[id(schema)] = _checked(own + sum(map(self.count_ways, others)))
        return self._known[id(schema)]

    def check_together(self, alive: list[object]) -> None:
        """Checks the sum over branches that begin alike, which the parser follows together."""
        branches = _branches(alive, self._targets)
        if (
            len(branches) < 2
            or len(self._seen) >= _MAX_PLACES
            or (key := frozenset(branches)) in self._seen
        ):
            return
        self._seen.add(key)
        _checked(sum(max(_own_ways(x), 1 if "items" in x else 0) for x in branches.values()))
        parts: defaultdict[object, list[object]] = defaultdict(list)
        for branch in branches.values():
            parts["items"] += [branch.get("items"), *branch.get("prefixItems", [])[:1]]
            properties = branch.get("properties", {})
            first = next(iter(properties), "")
            tags = _tags(branch, first) if first in branch.get("required", []) else ()
            for name, inner in properties.items():
                parts[name, tuple(sorted(tags))].append(inner)
        for together in parts.values():
            self.check_together(together)


def _branches(schemas: list[object], targets: Mapping[str, Object]) -> dict[int, Object]:
    """Returns the schemas and all that their unions and $refs lead to, by id."""
    found: dict[int, Object] = {}
    pending = list(schemas)
    while pending:
        if isinstance(schema := pending.pop(), dict) and id(schema) not in found:
            found[id(schema)] = schema
            pending += [x for key in ("anyOf", "oneOf", "allOf") for x in schema.get(key, [])]
            pending.append(targets.get(schema.get("$ref", "")))
    return found


def _own_ways(schema: Object) -> int:
    required = set(map(str, schema.get("required", [])))
    runs = [0]  # of optional properties
    for name, inner in schema.get("properties", {}).items():
        if name in required:
            runs.append(0)
        elif inner is not False:
            runs[-1] += 1
    if schema.get("minProperties") and not required:  # each is tried as the one that is there
        return runs[0] ** 2 // 2
    _checked(2 * max(runs))
    if isinstance(values := schema.get("enum"), list):
        return sum(1 for value in values if isinstance(value, list | dict))
    if runs[0] or not required:
        return 2 * runs[0]
    first = next(iter(schema.get("properties", {})), "")
    return 1 if _tags(schema, first) else 4  # a tag soon rules the other branches out


def _checked(num_ways: int) -> int:
    if num_ways > MAX_WAYS:
        raise GrammarLimitError(
            f"at one place, the schema has more than {MAX_WAYS // 2} optional properties "
            f"({math.isqrt(2 * MAX_WAYS)} with minProperties) or too many objects to choose from"
        )
    return num_ways


def _is_tagged_union(branches: list[object], targets: Mapping[str, Object]) -> bool:
    """Returns whether they are objects that one required string property tells apart."""
    names = {branch.get("$ref") if isinstance(branch, dict) else None for branch in branches}
    objects = [targets[name] for name in names if name is not None]
    if not branches or len(objects) < len(branches):
        return False
    if any(schema.get("type") != "object" for schema in objects):
        return False
    for name in set.intersection(*({*map(str, s.get("required", []))} for s in objects)):
        tags = [_tags(schema, name) for schema in objects]
        if all(tags) and len(set().union(*tags)) == sum(map(len, tags)):
            return True
    return False


def _tags(schema: Object, name: str) -> set[str]:
    if isinstance(tag := schema.get("properties", {}).get(name), dict):
        values = [tag["const"]] if "const" in tag else tag.get("enum")
        if isinstance(values, list) and all(isinstance(value, str) for value in values):
            return set(values)
    return set()
