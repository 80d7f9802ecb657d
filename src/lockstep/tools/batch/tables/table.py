"""What a table is, in any kind of file."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple, Protocol

import msgspec

from lockstep.base.checks import shown
from lockstep.base.errors import LockstepError

# Text, or the JSON of any other value, so that a number keeps its digits.
Cell = str | msgspec.Raw
NULL = msgspec.Raw(b"null")


class Row(NamedTuple):
    number: int  # of its first line, from 1; in Parquet, of the row
    cells: dict[str, Cell]  # it may lack some of the table's columns


class Table(Protocol):
    columns: list[str]

    def rows(self, wanted: Collection[str]) -> Iterator[Row]:
        """Reads the file from its start. Columns that are not wanted may be left out."""


def text_of(cell: Cell) -> str:
    if isinstance(cell, str):
        return cell
    return "" if cell == NULL else bytes(cell).decode()


def check_distinct(name: object, columns: list[str]) -> None:
    for column, count in Counter(columns).items():
        if count > 1:
            raise LockstepError(f"{name} has {count} columns named {shown(column)}; rename them")
