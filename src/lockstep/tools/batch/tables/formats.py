"""Chooses the reader for a table by its contents, and the writer by the output's name."""

import functools
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import BinaryIO

from lockstep.base.errors import LockstepError
from lockstep.tools.batch.input import Input
from lockstep.tools.batch.tables.csv_files import CsvTable, write_csv
from lockstep.tools.batch.tables.jsonl_files import JsonlTable, write_jsonl
from lockstep.tools.batch.tables.table import Table

# Writes the table with one more column, whose name and cells it is given.
Writer = Callable[[BinaryIO, Table, str, Iterable[str | None]], None]

_JSONL_SUFFIXES = (".jsonl", ".ndjson")
_OBJECT = re.compile(rb"[\xef\xbb\xbf\xfe\xff\0\s]*{")  # in any encoding


def read_table(file: Input, max_bytes: int, needed: Collection[str]) -> Table:
    if file.is_parquet:
        from lockstep.tools.batch.tables.parquet_files import ParquetTable

        return ParquetTable(file)
    if file.path.suffix.lower() in _JSONL_SUFFIXES or _OBJECT.match(file.start):
        return JsonlTable(file, max_bytes)
    return CsvTable(file, max_bytes, needed)


def writer_for(target: Path, source: Path, table: Table) -> Writer:
    match target.suffix.lower():
        case ".csv" if isinstance(table, CsvTable) and source.suffix.lower() != ".tsv":
            return functools.partial(write_csv, delimiter=table.delimiter)
        case ".csv":
            return functools.partial(write_csv, delimiter=",")
        case ".tsv":
            return functools.partial(write_csv, delimiter="\t")
        case ".parquet":
            from lockstep.tools.batch.tables.parquet_files import write_parquet

            return write_parquet
        case suffix if suffix in _JSONL_SUFFIXES:
            return write_jsonl
    raise LockstepError(f"the output's name must end in .csv, .tsv, .jsonl or .parquet: {target}")
