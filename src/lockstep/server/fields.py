"""Finds the fields of a request that nothing reads, and refuses those that were meant to count."""

import functools
import logging
import re
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lockstep.server.bodies import refuse_unbuilt
from lockstep.server.errors import invalid
from lockstep.server.synonyms import OPTIONS, TOOL_TYPES, UNRELATED, WRAPPERS, Synonyms

MAX_LOGGED_NAMES = 1000
# Of one request, that are logged and searched for typos, which is slow.
_MAX_UNKNOWN_NAMES = 64
_MAX_NAME_CHARS = 64

_log = logging.getLogger("lockstep.server")


@dataclass(frozen=True, eq=False)
class Fields:
    """What an object of a request may have."""

    names: Collection[str] = ()
    # Never suggested, since they have no effect, or since the dialect refuses them itself.
    passed: Collection[str] = ()
    objects: Mapping[str, "Fields"] = field(default_factory=dict)
    lists: Mapping[str, "Fields"] = field(default_factory=dict)  # the fields of each item
    synonyms: Synonyms = OPTIONS
    types: Collection[str] = ()  # if any, an item of another type has fields of its own

    @functools.cached_property
    def paths(self) -> dict[str, str]:
        """From each spelling, in this object or one inside it, to the field that is meant."""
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
        """Without short synonyms, which are one letter from too many words."""
        return {
            spelling: path
            for spelling, path in self.paths.items()
            if len(spelling) > 6 or _fold(path).endswith(spelling)
        }


_Root = tuple[Fields, str, Mapping[str, Any]]  # the last three fields of a stray


class _Stray(NamedTuple):
    place: str  # of its object, such as "tools[2]."
    name: str
    value: object
    root: Fields  # of the body, or of the list's item that it is in
    root_place: str
    root_values: Mapping[str, Any]

    def repeats(self, path: str) -> bool:
        """Whether the field that it stands for is there too, with the same value."""
        found: Any = self.root_values
        for name in path.split("."):
            found = found.get(name) if isinstance(found, dict) else None
        return bool(found == self.value)


class FieldChecker:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def check(self, fields: Fields, values: Mapping[str, Any]) -> None:
        unknown: dict[str, None] = {}
        for stray in _strays(fields, values, "", (fields, "", values)):
            place, name, value, root, root_place, _ = stray
            if value in root.synonyms.features.get(name, ()):
                continue
            path, spelling = place + name[:_MAX_NAME_CHARS], _fold(name)
            if right := root.paths.get(spelling):
                if stray.repeats(right):
                    continue
                raise invalid(f"`{path}` is not supported; here it is `{root_place}{right}`", path)
            if name in root.synonyms.features:
                refuse_unbuilt({path: value}, {path: ()})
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


def _strays(fields: Fields, values: Mapping[str, Any], place: str, root: _Root) -> Iterator[_Stray]:
    """Values of a wrong type are left to whatever reads them."""
    for name, value in values.items():
        if name in fields.objects and isinstance(value, dict):
            yield from _strays(fields.objects[name], value, f"{place}{name}.", root)
        elif name in fields.lists and isinstance(value, list):
            inner = fields.lists[name]
            for index, item in enumerate(value):
                own = f"{place}{name}[{index}]."
                if isinstance(item, dict) and _has_own_type(inner, item, own):
                    yield from _strays(inner, item, own, (inner, own, item))
        elif name in fields.names or name in fields.passed or not isinstance(name, str):
            continue
        elif not place and isinstance(value, dict) and _fold(name) in WRAPPERS:
            yield from _strays(Fields(), value, f"{name}.", root)
        elif value not in (None, "", [], {}):
            yield _Stray(place, name, value, *root)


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
    """Allows a name of four letters one typo, and a name of nine letters two."""
    if spelling in UNRELATED:
        return None
    for num_typos, min_length in [(1, 4), (2, 9)]:
        for known, meaning in meanings.items():
            if len(known) >= min_length and _is_near(spelling, known, num_typos):
                return meaning
    return None


def _is_near(one: str, other: str, num_typos: int) -> bool:
    """A typo adds, drops or changes a letter, or swaps two."""
    if one == other or num_typos == 0 or abs(len(one) - len(other)) > num_typos:
        return one == other
    while one[:1] == other[:1]:
        one, other = one[1:], other[1:]
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[:2][::-1]:
        rests.append((one[2:], other[2:]))
    return any(_is_near(*rest, num_typos - 1) for rest in rests)
