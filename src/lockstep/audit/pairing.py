"""Pairs each request with its record, whatever their order. The index of records is on disk."""

import codecs
import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import msgspec

from lockstep.batch.lines import Line, read_lines
from lockstep.errors import LockstepError, one_line

_DUPLICATE = "duplicate_custom_id"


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
    """Of the files as they are at the start, so that a server may go on recording in them."""

    def __init__(self, requests: BinaryIO, log: BinaryIO, max_line_bytes: int) -> None:
        self._requests, self._log, self._max_line_bytes = requests, log, max_line_bytes
        log_size = log.seek(0, os.SEEK_END)  # first, since a request is written before its record
        self._requests_size = requests.seek(0, os.SEEK_END)
        self._torn: Entry | None = None
        self._index = sqlite3.connect("")  # SQLite unlinks its file as soon as it is open
        with _using_index():
            self._index.executescript(
                "PRAGMA journal_mode = OFF;"
                "CREATE TABLE records (number INTEGER PRIMARY KEY, id, is_duplicate, start, size);"
                "CREATE INDEX by_id ON records (id, is_duplicate);"
            )
            self._index.executemany("INSERT INTO records VALUES (?,?,?,?,?)", self._scan(log_size))

    def entries(self) -> Iterator[Entry]:
        """Those that have no request so far."""
        with _using_index():
            for row in self._index.execute("SELECT number, id, start, size FROM records"):
                yield self._entry(*row)

    def __iter__(self) -> Iterator[Pair]:
        """In the order of the requests, and then the records that are left."""
        for line in read_lines(self._requests, self._max_line_bytes):
            if (end := self._requests.tell()) > self._requests_size:
                break
            is_last = end == self._requests_size
            if (entry := self._take(line)) is None and is_last and self._torn is not None:
                torn, self._torn = self._torn, None
                yield Pair(line, torn, is_torn=True)
            else:
                yield Pair(line, entry, entry is None and is_last and self._is_torn(line))
        for entry in self.entries():
            yield Pair(None, entry)
        if self._torn is not None:
            yield Pair(None, self._torn, is_torn=True)

    def close(self) -> None:
        self._index.close()

    def _scan(self, size: int) -> Iterator[tuple[int, str | None, bool, int, int]]:
        number = start = self._log.seek(0)
        while whole := self._log.readline(size - start):
            number += 1
            try:
                head = msgspec.json.decode(_stripped(whole), type=_Head)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                head = _Head()
                if not whole.endswith(b"\n") and _breaks_off(_stripped(whole)):
                    self._torn = Entry(number, None, b"")
                    return
            if _stripped(whole):
                is_duplicate = head.error is not None and head.error.code == _DUPLICATE
                yield number, head.custom_id, is_duplicate, start, len(whole)
            start += len(whole)

    def _take(self, line: Line) -> Entry | None:
        is_duplicate = line.problem is not None and line.problem.code == _DUPLICATE
        with _using_index():
            row = self._index.execute(
                "SELECT number, id, start, size FROM records WHERE id IS ? AND is_duplicate = ? "
                "ORDER BY number LIMIT 1",
                (line.custom_id, is_duplicate),
            ).fetchone()
            if row is None:
                return None
            self._index.execute("DELETE FROM records WHERE number = ?", row[:1])
        return self._entry(*row)

    def _entry(self, number: int, custom_id: str | None, start: int, size: int) -> Entry:
        self._log.seek(start)
        return Entry(number, custom_id, _stripped(self._log.read(size)))

    def _is_torn(self, last: Line) -> bool:
        if last.problem is None or last.problem.code != "invalid_json_line":
            return False
        return os.pread(self._requests.fileno(), 1, self._requests_size - 1) != b"\n"


def _breaks_off(text: bytes) -> bool:
    """Not if a laxer reader than ours finds a whole record there, which must then be checked."""
    try:
        json.JSONDecoder(strict=False).raw_decode(text.decode(errors="replace"))
    except (ValueError, RecursionError) as error:
        return bool(text) and isinstance(error, json.JSONDecodeError)
    return False


def _stripped(text: bytes) -> bytes:
    return text.removeprefix(codecs.BOM_UTF8).strip()


@contextlib.contextmanager
def _using_index() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise LockstepError(f"cannot keep a temporary file: {one_line(error)}") from None
