"""Reads and writes Parquet, some rows at a time. Only this module needs pyarrow."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any, BinaryIO

import msgspec

from lockstep.base.checks import shown
from lockstep.base.errors import LockstepError, one_line
from lockstep.tools.batch.input import Input
from lockstep.tools.batch.tables.table import NULL, Cell, Row, Table, check_distinct

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:
    raise LockstepError(
        "Parquet needs pyarrow; install Lockstep with its [parquet] extra"
    ) from None

_BATCH_ROWS = 1024
_BUFFER_BYTES = 1 << 20  # without it, a whole row group is read at once


class ParquetTable:
    def __init__(self, file: Input) -> None:
        self._path = file.path
        file.check_unchanged()  # pyarrow reads it directly, so this takes the first checksums
        with _naming(f"cannot read {self._path}"):
            self._file = pq.ParquetFile(file.file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            self.schema = self._file.schema_arrow
        self.columns: list[str] = self.schema.names
        check_distinct(self._path, self.columns)

    def batches(self, wanted: Collection[str]) -> Iterator[Any]:
        with _naming(f"cannot read {self._path}"):
            yield from self._file.iter_batches(_BATCH_ROWS, columns=[*wanted], use_threads=False)

    def rows(self, wanted: Collection[str]) -> Iterator[Row]:
        numbers = itertools.count(1)
        for batch in self.batches(wanted):
            columns = []
            for name in wanted:
                with _naming(f"the column {shown(name)} of {self._path} has no form as text"):
                    columns.append(_cells(batch[name]))
            for cells in zip(*columns, strict=True):
                yield Row(next(numbers), dict(zip(wanted, cells, strict=True)))


def _cells(array: Any) -> list[Cell]:
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    kind = array.type
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        return [msgspec.Raw(msgspec.json.encode(x, enc_hook=str)) for x in array.to_pylist()]
    # Arrow's own text keeps nanoseconds, and gives a float32 no more digits than it has.
    texts = array.cast(pa.large_string()).to_pylist()
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        texts = [x if x in (None, "nan", "inf", "-inf") else msgspec.Raw(x) for x in texts]
    return [NULL if x is None else x for x in texts]


def write_parquet(file: BinaryIO, table: Table, column: str, answers: Iterable[str | None]) -> None:
    if isinstance(table, ParquetTable):
        schema, batches = table.schema, table.batches(table.columns)
    else:
        schema = _schema_of(table)
        batches = (pa.RecordBatch.from_pydict(x, schema) for x in _chunks(table))
    wider, answers = schema.append(pa.field(column, pa.string())), iter(answers)
    with _naming("cannot write the table as Parquet"), pq.ParquetWriter(file, wider) as writer:
        for batch in batches:
            own = pa.array(list(itertools.islice(answers, len(batch))), pa.string())
            writer.write_batch(pa.RecordBatch.from_arrays([*batch.columns, own], schema=wider))


def _schema_of(table: Table) -> Any:
    """Returns types that hold every row's values."""
    schemas = {name: pa.schema([(name, pa.null())]) for name in table.columns}
    for chunk in _chunks(table):
        for name, values in chunk.items():
            with _naming(f"the column {shown(name)} fits no one type of Parquet"):
                both = [schemas[name], pa.schema([(name, pa.array(values).type)])]
                schemas[name] = pa.unify_schemas(both, promote_options="permissive")
    return pa.schema([schema.field(0) for schema in schemas.values()])


def _chunks(table: Table) -> Iterator[dict[str, list[Any]]]:
    rows = table.rows(table.columns)
    while some := list(itertools.islice(rows, _BATCH_ROWS)):
        with _naming("a cell has no form in Parquet"):
            chunk = {x: [_value(row.cells.get(x, NULL)) for row in some] for x in table.columns}
        yield chunk


def _value(cell: Cell) -> object:
    return cell if isinstance(cell, str) else msgspec.json.decode(cell)


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, OverflowError, ValueError) as error:
        raise LockstepError(f"{what}: {one_line(error)}") from None
