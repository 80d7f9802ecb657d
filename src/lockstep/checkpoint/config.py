"""Typed access to a model's JSON file or GGUF metadata. A null counts as an absent key."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import ModelError

MAX_DIMENSION = 2**24

Item = TypeVar("Item")

_check = Checker(ModelError)


class Config:
    """Each getter raises ModelError for a wrong value, or for a missing one with no default."""

    def __init__(self, filename: str, values: Mapping[str, Any]) -> None:
        self.filename = filename
        self.values = {key: value for key, value in values.items() if value is not None}
        self._nulls = values.keys() - self.values.keys()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def with_defaults(self, **defaults: object) -> "Config":
        """Here a null is not absent: it turns a default off."""
        return Config(self.filename, defaults | dict.fromkeys(self._nulls) | self.values)

    def with_values(self, **values: object) -> "Config":
        return Config(self.filename, dict.fromkeys(self._nulls) | self.values | values)

    def size(self, key: str, default: int | None = None, limit: int = MAX_DIMENSION) -> int:
        return _check.integer(*self._field(key, default), 1, limit)

    def count(self, key: str, default: int) -> int:
        return _check.integer(*self._field(key, default), 0, MAX_DIMENSION)

    def positive(self, key: str, default: float | None = None) -> float:
        return _check.number(*self._field(key, default), 0, 1e15, above_low=True)

    def flag(self, key: str, default: bool) -> bool:
        return _check.flag(*self._field(key, default))

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        return _check.choice(*self._field(key, default), choices)

    def choices(self, key: str, choices: Collection[str], count: int) -> list[str]:
        name, values = self._list(key, count)
        return [_check.choice(f"each of {name}", value, choices) for value in values]

    def positives(self, key: str, count: int) -> list[float]:
        """None of them is 0 even in fp32."""
        name, values = self._list(key, count)
        return [_check.number(f"each of {name}", x, 1e-15, 1e15) for x in values]

    def nonzeros(self, key: str, default: list[bool]) -> list[bool]:
        """Returns which numbers of a list as long as the default are not 0."""
        if key not in self:
            return default
        name, values = self._list(key, len(default))
        return [_check.number(f"each of {name}", x, 0, 1e15) > 0 for x in values]

    def require(self, key: str, value: float | str | None) -> None:
        """For a setting of which only that value is built."""
        if key in self and (field := self._field(key, None))[1] != value:
            raise _check.refuse(field[0], "left out" if value is None else str(value), field[1])

    def refuse_null(self, key: str) -> None:
        """For a key whose null could mean either its default or the opposite."""
        if key in self._nulls:
            raise ModelError(f"{key} in {self.filename} is null; give it a value or leave it out")

    def text(self, key: str, default: str | None = None) -> str:
        return _check.text(*self._field(key, default))

    def array(
        self, key: str, item_type: type[Item], default: list[Item] | None = None
    ) -> list[Item]:
        name, value = self._field(key, default)
        if not isinstance(value, list) or not set(map(type, value)) <= {item_type}:
            raise _check.refuse(name, f"a list of {item_type.__name__}", value)
        return value

    def token_ids(self, key: str) -> list[int]:
        """From one id or a list of them. Some files say -1 for none."""
        name, value = self._field(key, [])
        ids = value if isinstance(value, list) else [value]
        return [_check.integer(name, id, 0) for id in ids if id != -1]

    def section(self, key: str) -> "Config":
        name, value = self._field(key, {})
        if not isinstance(value, dict):
            raise _check.refuse(name, "an object", value)
        return Config(self.filename, value)

    def _list(self, key: str, count: int) -> tuple[str, list[object]]:
        name, value = self._field(key, None)
        if not isinstance(value, list) or len(value) != count:
            raise _check.refuse(name, f"a list of {count}", value)
        return name, value

    def _field(self, key: str, default: object) -> tuple[str, object]:
        value = self.values.get(key, default)
        if value is None:
            raise ModelError(f"{self.filename} lacks {key}")
        is_plain = key.isprintable() and len(key) <= 100  # in some files, any token is a key
        return f"{key if is_plain else shown(key)} in {self.filename}", value
