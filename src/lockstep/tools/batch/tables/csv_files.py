"""Reads and writes CSV, with the delimiter that the header shows."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import BinaryIO

from lockstep.base.checks import shown
from lockstep.base.errors import LockstepError
from lockstep.base.text_files import not_text
from lockstep.tools.batch.input import Input
from lockstep.tools.batch.tables.table import Row, Table, check_distinct, text_of

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, a comma is text
_EXCELS_HINT = re.compile(r"sep=.\s*")
# How a cell begins that a spreadsheet would compute. A plain negative number is harmless.
_FORMULA = re.compile(r"(?!-[0-9]+(\.[0-9]+)?\Z)([\t\r]|\s*[=+\-@＝＋－＠])")


class CsvTable:
    def __init__(self, file: Input, max_bytes: int, needed: Collection[str]) -> None:
        """The `needed` columns decide between delimiters, if the header holds several."""
        self._file, self._max_chars = file, max_bytes
        csv.field_size_limit(max(max_bytes, csv.field_size_limit()))
        self.has_bom = file.open_text().encoding != "utf-8"
        self._delimiter = self._find_delimiter(needed)
        # Spaces after a delimiter are a cell's own, unless the header has them too.
        later = [name for name in self._header(self._delimiter, False)[1:] if name]
        self._skips_spaces = bool(later) and all(name.startswith(" ") for name in later)
        self.columns = self._header(self._delimiter, self._skips_spaces)
        while self.columns and not self.columns[-1]:  # spreadsheets save unused columns
            self.columns.pop()
        check_distinct(file.path, self.columns)

    @property
    def delimiter(self) -> str:
        return "," if self._delimiter == _NO_DELIMITER else self._delimiter

    def rows(self, wanted: Collection[str]) -> Iterator[Row]:
        width, records = len(self.columns), self._records(self._delimiter, self._skips_spaces)
        for number, cells in itertools.islice(records, 1, None):
            if any(cells[width:]):
                raise LockstepError(
                    f"line {number} of {self._file.path} has {len(cells)} cells, and the header "
                    f"has {width}; put quotes around a cell that holds {self.delimiter!r}"
                )
            yield Row(number, dict(zip(self.columns, cells, strict=False)))

    def _find_delimiter(self, needed: Collection[str]) -> str:
        headers = {}
        for delimiter in _DELIMITERS:
            with contextlib.suppress(_QuotingError):  # as a wrong delimiter gives
                if len(header := self._header(delimiter)) > 1:
                    headers[delimiter] = header
        fitting = [x for x, header in headers.items() if set(needed) <= set(header)]
        if len(fitting) > 1:
            raise LockstepError(
                f"the columns of {self._file.path} could be parted by {fitting[0]!r} or by "
                f"{fitting[1]!r}; put quotes around the names that hold either"
            )
        if fitting or not headers:
            return next(iter(fitting), _NO_DELIMITER)
        with contextlib.suppress(_QuotingError):
            if set(needed) <= set(self._header(_NO_DELIMITER)):
                return _NO_DELIMITER
        return max(headers, key=lambda x: len(headers[x]))  # to name the columns in the error

    def _header(self, delimiter: str, skips_spaces: bool = True) -> list[str]:
        return next((names for _, names in self._records(delimiter, skips_spaces)), [])

    def _records(self, delimiter: str, skips_spaces: bool) -> Iterator[tuple[int, list[str]]]:
        """Yields the records that are not empty, each with the number of its first line."""
        reader = csv.reader(
            self._lines(), delimiter=delimiter, skipinitialspace=skips_spaces, strict=True
        )
        number = 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            cause = str(error).replace(f"'{delimiter}' expected after '\"'", "text follows a quote")
            raise _QuotingError(
                f"the row on line {number} of {self._file.path} is not valid CSV ({cause}); "
                'a cell that begins with " must end with it, and doubles any inside'
            ) from None

    def _lines(self) -> Iterator[str]:
        text = self._file.open_text()
        try:
            for number in itertools.count(1):
                if not (line := text.readline(self._max_chars + 1)):
                    return
                if len(line) > self._max_chars:
                    raise LockstepError(
                        f"line {number} of {self._file.path} has more than {self._max_chars} "
                        f"characters (--max-body-size), and begins {shown(line)}"
                    )
                yield "\n" if number == 1 and _EXCELS_HINT.fullmatch(line) else line
        except UnicodeDecodeError as error:
            raise LockstepError(not_text(self._file.path, error)) from None


class _QuotingError(LockstepError):
    pass


def write_csv(
    file: BinaryIO, table: Table, column: str, answers: Iterable[str | None], delimiter: str
) -> None:
    # Without the mark, Excel does not read the file as UTF-8.
    has_bom = isinstance(table, CsvTable) and table.has_bom
    text = io.TextIOWrapper(file, "utf-8-sig" if has_bom else "utf-8", newline="")
    writer = csv.writer(text, delimiter=delimiter)
    try:
        writer.writerow([*table.columns, column])
        for row, answer in zip(table.rows(table.columns), answers, strict=False):
            cells = [text_of(row.cells.get(name, "")) for name in table.columns]
            writer.writerow([*cells, f"'{answer}" if _FORMULA.match(answer or "") else answer])
    finally:
        text.detach()
