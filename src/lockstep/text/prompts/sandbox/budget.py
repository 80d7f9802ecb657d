"""What one rendering may spend. It is counted and not timed, so a refusal repeats anywhere."""

import math
from collections.abc import Collection, Iterator, Mapping, Sized
from contextvars import ContextVar

from jinja2 import Undefined
from jinja2.runtime import TemplateReference
from jinja2.utils import Namespace

from lockstep.base.errors import RequestError

# A size is in characters, with so many more for each value.
VALUE_SIZE = 16
MAX_INTEGER_BITS = 1024
# Of calls to macros, blocks and loops. Python's own limit depends on who renders.
_MAX_DEPTH = 100
# Honest templates go deeper than this only through a tool's schema.
_SHALLOW_DEPTH = 2
_SCALARS = frozenset([int, bool, float, type(None)])


class OverrunError(RequestError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the chat template was stopped: {cause}")


class Budget:
    __slots__ = ("_characters", "_held", "_room", "_steps", "_values")

    def __init__(self, values: Mapping[str, object]) -> None:
        self._values: Mapping[str, object] | None = values
        self._steps: float = 2**19  # of the interpreter
        self._characters: float = 2**26  # that native code reads or copies
        self._room: float = 2**21  # for what is printed or stored, and any one value beside it
        self._held: list[float] = []  # of the room, by each call that is under way

    def step(self, count: int) -> None:
        self._steps -= count
        while self._steps < 0:
            self._extend("it takes too many steps")

    def scan(self, size: float) -> None:
        self._characters -= size
        while self._characters < 0:
            self._extend("it works through too much text")

    def check_room(self, size: float) -> None:
        while size > self._room:
            self._extend("it needs too much memory")

    def make(self, size: float) -> None:
        """For a value that may soon be dropped again. A deep call may hold it until it returns."""
        if size > self._room:
            self.check_room(size)
        self._characters -= size  # as `scan`, to spare the commonest charge a call
        if self._characters < 0:
            self.scan(0)
        if len(self._held) > _SHALLOW_DEPTH:
            self._held[-1] += size
            self._room -= size

    def keep(self, size: int) -> None:
        if size > self._room:
            self.check_room(size)
        self._room -= size

    def enter_call(self) -> None:
        if len(self._held) == _MAX_DEPTH:
            raise OverrunError(f"its recursion goes more than {_MAX_DEPTH} calls deep")
        self._held.append(0)

    def leave_call(self) -> None:
        self._room += self._held.pop()

    def measure(self, value: object, indent: int = 0, *, may_print: bool = True) -> int:
        """Its size with all that it holds, as often as it holds it, and each level indented.

        Whatever may become text comes through here, so this also refuses what must not.
        """
        if type(value) is str:
            return len(value)
        if type(value) in _SCALARS:
            return VALUE_SIZE + indent
        size, depth, level = 0, 0, [value]
        while level:
            depth += 1
            size += len(level) * (VALUE_SIZE + depth * indent)
            below: list[object] = []
            for each in level:
                if isinstance(each, str | bytes):
                    size += len(each)
                elif parts := _parts_of(each):
                    self.step(len(parts))
                    below += parts
                    self.check_room(size + len(below) * VALUE_SIZE)
                elif may_print and _has_address(each):
                    raise TypeError(f"a {type(each).__name__} object cannot be made into text")
            level = below
        return size

    def _extend(self, cause: str) -> None:
        """Once, by what the input is worth, so that most renderings never measure theirs.

        Honest templates are quadratic: they look ahead from each message, or add each to a string.
        """
        if (values := self._values) is None:
            raise OverrunError(cause)
        self._values = None
        unlimited = Budget({})
        unlimited._steps = unlimited._room = math.inf
        size = unlimited.measure(values, may_print=False)
        count = sum(len(x) for x in map(values.get, ("messages", "tools")) if isinstance(x, list))
        self._steps += 16 * size + 48 * count**2
        self._characters += (64 + 8 * count) * size
        self._room += 32 * size


def shallow_size(value: object) -> int:
    """Of what is new in a copy."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise OverrunError("it makes too large a number")
    return VALUE_SIZE * (len(value) if isinstance(value, Sized) else 1)


def _parts_of(value: object) -> Collection[object]:
    """What printing or comparing it would visit."""
    if isinstance(value, dict | Mapping):  # the first of each pair is the quicker test
        return [*value, *value.values()]
    if isinstance(value, list | Collection):
        return value
    if isinstance(value, Namespace):
        return [object.__getattribute__(value, "__dict__")]
    return ()


def _has_address(value: object) -> bool:
    """In what Python prints for it, which therefore differs from run to run."""
    if isinstance(value, Undefined):
        return False
    if isinstance(value, Iterator | TemplateReference):  # `%` can look up the second's blocks
        return True
    return callable(value) or type(value).__repr__ is object.__repr__


# Unset while a template is compiled, so Jinja cannot work out a costly constant then.
current: ContextVar[Budget] = ContextVar("budget")
