"""Checks single values, with messages that name the field, its limits and the value given."""

import contextlib
import datetime
import numbers
import reprlib
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass
from typing import cast

from lockstep.base.errors import LockstepError

MAX_COUNT = 2**31 - 1


def shown(value: object) -> str:
    """Returns a value as a message shows it: quoted, escaped and short."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge integer"
    return reprlib.repr(value)


@dataclass(frozen=True)
class Checker:
    """Each method returns its value as a plain Python type, or raises `error`."""

    error: type[LockstepError]

    def refuse(self, name: str, wanted: str, value: object) -> LockstepError:
        return self.error(f"{name} must be {wanted}, not {shown(value)}")

    def integer(self, name: str, value: object, low: int, high: int = MAX_COUNT) -> int:
        # Asking the abstract class is slow, and lists of ids and stop strings ask for each item.
        is_integer = isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool)
        if is_integer and low <= (number := int(value)) <= high:  # type: ignore[call-overload]
            return int(number)
        raise self.refuse(name, f"an integer from {low} to {high}", value)

    def number(
        self, name: str, value: object, low: float, high: float, *, above_low: bool = False
    ) -> float:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if is_number and low <= value <= high and not (above_low and value == low):  # type: ignore[operator]
            return float(value)  # type: ignore[arg-type]
        span = f"above {low:g} and at most" if above_low else f"from {low:g} to"
        raise self.refuse(name, f"a number {span} {high:g}", value)

    def flag(self, name: str, value: object) -> bool:
        if isinstance(value, bool):
            return value
        raise self.refuse(name, "true or false", value)

    def choice(self, name: str, value: object, choices: Collection[str]) -> str:
        if isinstance(value, str) and value in choices:
            return value
        raise self.refuse(name, "one of " + ", ".join(choices), value)

    def items(self, name: str, value: object) -> Collection[object]:
        """Accepts a list, a tuple, an array or the like, but not a set, whose order varies."""
        is_list = isinstance(value, Collection) and getattr(value, "ndim", 1) > 0
        if is_list and not isinstance(value, str | bytes | bytearray | Mapping | Set):
            # An array's or a tensor's own elements are not plain numbers.
            return cast(Collection[object], value.tolist() if hasattr(value, "tolist") else value)
        raise self.refuse(name, "a list", value)

    def date(self, name: str, value: object) -> datetime.date:
        if isinstance(value, datetime.date):
            return datetime.date(value.year, value.month, value.day)
        with contextlib.suppress(TypeError, ValueError):
            return datetime.date.fromisoformat(cast(str, value))
        raise self.refuse(name, "a day as YYYY-MM-DD", value)

    def text(self, name: str, value: object) -> str:
        if not isinstance(value, str):
            raise self.refuse(name, "a string", value)
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.error(
                f"{name} is not valid Unicode: character {error.start} is a lone surrogate"
            ) from None
        return value
