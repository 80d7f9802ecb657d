"""Finds a request's unknown fields, and refuses those that are typos or other engines' names."""

import functools
import logging
import re
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lockstep.server.bodies import refuse_unsupported
from lockstep.server.errors import invalid
from lockstep.server.synonyms import OPTIONS, TOOL_TYPES, UNRELATED, WRAPPERS, Synonyms

MAX_LOGGED_NAMES = 1000
# Searching for typos is slow, so only this many names of a request are searched and logged.
_MAX_UNKNOWN_NAMES = 64
_MAX_NAME_CHARS = 64

_log = logging.getLogger("lockstep.server")


@dataclass(frozen=True, eq=False)
class Fields:
    """The fields that one object of a request may have."""

    names: Collection[str] = ()
    # These are accepted but never suggested: they have no effect, or the dialect refuses them.
    passed: Collection[str] = ()
    objects: Mapping[str, "Fields"] = field(default_factory=dict)
    lists: Mapping[str, "Fields"] = field(default_factory=dict)  # the fields of each item
    synonyms: Synonyms = OPTIONS
    types: Collection[str] = ()  # if given, items of other types are not checked

    @functools.cached_property
    def paths(self) -> dict[str, str]:
        """Maps each spelling, in this object or one inside it, to the field that is meant."""
        paths = {_fold(name): name for name in self.names}
        for outer, inner in self.objects.items():
            for name in inner.names:
                paths.setdefault(_fold(name), f"{outer}.{name}")
                paths.setdefault(_fold(outer + name), f"{outer}.{name}")
        own = dict(paths)
        for ours, theirs in self.synonyms.groups:
            if path := next(filter(None, (own.get(_fold(x)) for x in ours.split())), None):
                paths = dict.fromkeys(map(_fold, theirs.split()), path) | paths
        return paths

    @functools.cached_property
    def typo_targets(self) -> dict[str, str]:
        """Returns `paths` without short synonyms, which are one letter from too many words."""
        return {
            spelling: path
            for spelling, path in self.paths.items()
            if len(spelling) > 6 or _fold(path).endswith(spelling)
        }


_Root = tuple[Fields, str, Mapping[str, Any]]  # as the last three fields of _UnknownField


class _UnknownField(NamedTuple):
    place: str  # of its object, such as "tools[2]."
    name: str
    value: object
    root: Fields  # the fields of the body, or of the list item that it is in
    root_place: str
    root_values: Mapping[str, Any]

    def repeats(self, path: str) -> bool:
        """Returns whether the field at `path` is there too, with the same value."""
        found: Any = self.root_values
        for name in path.split("."):
            found = found.get(name) if isinstance(found, dict) else None
        return bool(found == self.value)


class FieldChecker:
    """Checks requests for unknown fields, and logs each name once. It is thread-safe."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def check(self, fields: Fields, values: Mapping[str, Any]) -> None:
        unknown: dict[str, None] = {}
        for unknown_field in _unknown_fields(fields, values, "", (fields, "", values)):
            place, name, value, root, root_place, _ = unknown_field
            if value in root.synonyms.features.get(name, ()):
                continue
            path, spelling = place + name[:_MAX_NAME_CHARS], _fold(name)
            if right := root.paths.get(spelling):
                if unknown_field.repeats(right):
                    continue
                raise invalid(f"`{path}` is not supported; here it is `{root_place}{right}`", path)
            if name in root.synonyms.features:
                refuse_unsupported({path: value}, {path: ()})
            if len(unknown) < _MAX_UNKNOWN_NAMES:
                label = re.sub(r"\[\d+\]", "[]", place) + name[:_MAX_NAME_CHARS]
                if label not in unknown and (right := _nearest(spelling, root.typo_targets)):
                    message = f"there is no field {name!r}; did you mean `{root_place}{right}`?"
                    raise invalid(message, path)
                unknown[label] = None
        for label in unknown:
            self.log_once(label)

    def log_once(self, label: str) -> None:
        with self._lock:
            if label in self._logged or len(self._logged) == MAX_LOGGED_NAMES:
                return
            self._logged.add(label)
            _log.warning("a request has the field %a, which Lockstep does not know", label)
            if len(self._logged) == MAX_LOGGED_NAMES:
                _log.warning("no more unknown fields will be logged")


def _unknown_fields(
    fields: Fields, values: Mapping[str, Any], place: str, root: _Root
) -> Iterator[_UnknownField]:
    """Yields the unknown fields. It skips values of a wrong type, which their readers refuse."""
    for name, value in values.items():
        if name in fields.objects and isinstance(value, dict):
            yield from _unknown_fields(fields.objects[name], value, f"{place}{name}.", root)
        elif name in fields.lists and isinstance(value, list):
            inner = fields.lists[name]
            for index, item in enumerate(value):
                own = f"{place}{name}[{index}]."
                if isinstance(item, dict) and _has_own_type(inner, item, own):
                    yield from _unknown_fields(inner, item, own, (inner, own, item))
        elif name in fields.names or name in fields.passed or not isinstance(name, str):
            continue
        elif not place and isinstance(value, dict) and _fold(name) in WRAPPERS:
            yield from _unknown_fields(Fields(), value, f"{name}.", root)
        elif value not in (None, "", [], {}):
            yield _UnknownField(place, name, value, *root)


def _has_own_type(fields: Fields, item: Mapping[str, Any], place: str) -> bool:
    kind = item.get("type")
    if not (fields.types and isinstance(kind, str)) or kind in fields.types:
        return True
    right = _nearest(_fold(kind), {x: x for x in fields.types} | TOOL_TYPES)
    # Of the built-in tools, only a search for tools has parameters, and it has no name.
    if right := right or ("function" if item.keys() >= {"name", "parameters"} else None):
        raise invalid(f"{place}type is {kind!r}; did you mean `{right}`?", f"{place}type")
    return False


def _fold(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.lower()) if len(name) <= _MAX_NAME_CHARS else ""


def _nearest(spelling: str, meanings: Mapping[str, str]) -> str | None:
    """Returns the meaning of a near name: one typo away from 4 letters, or two from 9."""
    if spelling in UNRELATED:
        return None
    for num_typos, min_length in [(1, 4), (2, 9)]:
        for known, meaning in meanings.items():
            if len(known) >= min_length and _is_near(spelling, known, num_typos):
                return meaning
    return None


def _is_near(one: str, other: str, num_typos: int) -> bool:
    """Returns whether so many insertions, deletions, changes or swaps turn one into the other."""
    if one == other or num_typos == 0 or abs(len(one) - len(other)) > num_typos:
        return one == other
    while one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[:2][::-1]:
        rests.append((one[2:], other[2:]))
    return any(_is_near(*rest, num_typos - 1) for rest in rests)
