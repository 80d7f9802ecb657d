"""Typed access to a model's JSON file or GGUF metadata. A null counts as an absent key."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from lockstep.checks import Checker
from lockstep.errors import ModelError

MAX_DIMENSION = 2**24

Item = TypeVar("Item")

_check = Checker(ModelError)


class Config:
    """Each getter raises ModelError for a wrong value, or for a missing one with no default."""

    def __init__(self, filename: str, values: Mapping[str, Any]) -> None:
        self.filename = filename
        self.values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def size(self, key: str, default: int | None = None, limit: int = MAX_DIMENSION) -> int:
        return _check.integer(*self._field(key, default), 1, limit)

    def positive(self, key: str, default: float | None = None) -> float:
        return _check.number(*self._field(key, default), 0, 1e15, above_low=True)

    def flag(self, key: str, default: bool) -> bool:
        return _check.flag(*self._field(key, default))

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        return _check.choice(*self._field(key, default), choices)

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

    def _field(self, key: str, default: object) -> tuple[str, object]:
        value = self.values.get(key, default)
        if value is None:
            raise ModelError(f"{self.filename} lacks {key}")
        return f"{key} in {self.filename}", value
