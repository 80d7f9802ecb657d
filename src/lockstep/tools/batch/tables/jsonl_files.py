"""Reads and writes tables that have a JSON object on each line."""

from collections.abc import Collection, Iterable, Iterator
from typing import BinaryIO

import msgspec

from lockstep.base.errors import LockstepError, one_line
from lockstep.server.errors import ApiError
from lockstep.server.wire import on_one_line
from lockstep.tools.batch.input import Input
from lockstep.tools.batch.lines import read_fields
from lockstep.tools.batch.tables.table import Cell, Row, Table


class JsonlTable:
    def __init__(self, file: Input, max_bytes: int) -> None:
        self._file, self._max_bytes = file, max_bytes
        self.columns = list({name: None for row in self.rows(()) for name in row.cells})

    def rows(self, wanted: Collection[str]) -> Iterator[Row]:
        for number, text, _ in self._file.texts(self._max_bytes):
            try:
                fields = read_fields(text, self._max_bytes)
                yield Row(number, {name: _cell(value) for name, value in fields.items()})
            except (ApiError, msgspec.DecodeError, UnicodeDecodeError) as error:
                cause = error.message if isinstance(error, ApiError) else one_line(error)
                raise LockstepError(f"on line {number} of {self._file.path}, {cause}") from None


def _cell(value: msgspec.Raw) -> Cell:
    is_text = bytes(value).decode().startswith('"')  # which also checks a list's text
    return msgspec.json.decode(value, type=str) if is_text else value


def write_jsonl(file: BinaryIO, table: Table, column: str, answers: Iterable[str | None]) -> None:
    for row, answer in zip(table.rows(table.columns), answers, strict=False):
        file.write(on_one_line(msgspec.json.encode({**row.cells, column: answer})) + b"\n")
