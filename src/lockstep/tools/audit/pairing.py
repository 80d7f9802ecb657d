"""Pairs each request with its record, whatever their order. The records are indexed on disk."""

import contextlib
import itertools
import json
import sqlite3
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from lockstep.base.errors import LockstepError, one_line
from lockstep.tools.batch.input import Input
from lockstep.tools.batch.lines import Line, read_lines

_DUPLICATE = "duplicate_custom_id"
_ENTRIES = "SELECT number, id, text FROM records"
_MAX_RECORD_BYTES = 999_000_000  # what SQLite takes


class Entry(NamedTuple):
    """A line of the log."""

    number: int
    custom_id: str | None
    text: bytes


class Pair(NamedTuple):
    line: Line | None
    entry: Entry | None
    is_torn: bool = False  # the writer was stopped in the middle of one of them

    @property
    def num_bytes(self) -> int:
        return len(self.line.body if self.line else b"") + len(
            self.entry.text if self.entry else b""
        )


class _Error(msgspec.Struct):
    code: object = None


class _Head(msgspec.Struct):
    custom_id: str | None = None
    error: _Error | None = None


class Pairs:
    """The requests, each paired with its record. They can be iterated several times."""

    def __init__(self, requests: Input, log: Input, max_line_bytes: int) -> None:
        self._requests, self._max_line_bytes = requests, max_line_bytes
        self._torn: Entry | None = None
        self._index = sqlite3.connect("")  # SQLite unlinks its file as soon as it is open
        with _using_index():
            self._index.executescript(
                "PRAGMA journal_mode = OFF;"
                "CREATE TABLE records (number INTEGER PRIMARY KEY, id, is_duplicate, text);"
                "CREATE TABLE unpaired (id, is_duplicate, number INTEGER PRIMARY KEY);"
                "CREATE INDEX by_id ON unpaired (id, is_duplicate);"
            )
            self._index.executemany("INSERT INTO records VALUES (?, ?, ?, ?)", self._scan(log))

    def entries(self, where: str = "") -> Iterator[Entry]:
        with _using_index():
            yield from map(Entry._make, self._index.execute(f"{_ENTRIES} {where}"))

    def __iter__(self) -> Iterator[Pair]:
        """Yields the pairs in the order of the requests, and then the records that are left."""
        with _using_index():
            self._index.execute(
                "REPLACE INTO unpaired SELECT id, is_duplicate, number FROM records"
            )
        torn = self._torn
        lines = itertools.chain(read_lines(self._requests, self._max_line_bytes), [None])
        for line, following in itertools.pairwise(lines):
            assert line is not None
            if (entry := self._take(line)) is not None or following is not None:
                yield Pair(line, entry)
            else:
                is_broken = line.problem is not None and line.problem.code == "invalid_json_line"
                yield Pair(line, torn, torn is not None or (is_broken and not line.is_ended))
                torn = None
        for entry in self.entries("WHERE number IN (SELECT number FROM unpaired)"):
            yield Pair(None, entry)
        if torn is not None:
            yield Pair(None, torn, is_torn=True)

    def close(self) -> None:
        self._index.close()

    def _scan(self, log: Input) -> Iterator[tuple[int, str | None, bool, bytes]]:
        for number, data, is_ended in log.texts(_MAX_RECORD_BYTES):
            text = data or b""
            try:
                head = msgspec.json.decode(text, type=_Head)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                head = _Head()
                if not is_ended and _breaks_off(text):
                    self._torn = Entry(number, None, b"")
                    return
            is_duplicate = head.error is not None and head.error.code == _DUPLICATE
            yield number, head.custom_id, is_duplicate, text

    def _take(self, line: Line) -> Entry | None:
        is_duplicate = line.problem is not None and line.problem.code == _DUPLICATE
        with _using_index():
            first = "SELECT min(number) FROM unpaired WHERE id IS ? AND is_duplicate = ?"
            query = f"{_ENTRIES} WHERE number = ({first})"
            row = self._index.execute(query, (line.custom_id, is_duplicate)).fetchone()
            if row is None:
                return None
            self._index.execute("DELETE FROM unpaired WHERE number = ?", row[:1])
        return Entry(*row)


def _breaks_off(text: bytes) -> bool:
    """Returns whether the JSON is cut short, even for a lenient parser."""
    try:
        json.JSONDecoder(strict=False).raw_decode(text.decode(errors="replace"))
    except (ValueError, RecursionError) as error:
        return bool(text) and isinstance(error, json.JSONDecodeError)
    return False


@contextlib.contextmanager
def _using_index() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise LockstepError(f"cannot keep a temporary file: {one_line(error)}") from None
