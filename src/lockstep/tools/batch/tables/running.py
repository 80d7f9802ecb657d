"""Answers a table as a batch, whose records lie beside the output, and then writes the output."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import LockstepError, OptionError, RequestError
from lockstep.tools.batch.input import open_input
from lockstep.tools.batch.job import Answers, Job, Runner
from lockstep.tools.batch.lines import Line
from lockstep.tools.batch.output import create_like, open_output
from lockstep.tools.batch.records import Record, read_record
from lockstep.tools.batch.running import Summary, answer_lines, run_here
from lockstep.tools.batch.tables.formats import read_table, writer_for
from lockstep.tools.batch.tables.question import Question

_CHUNK_BYTES = 1 << 20

_check = Checker(OptionError)


def records_beside(target: Path) -> Path:
    return target.parent / f"{target.name}.records"


def run_table(
    model: str,
    source: Path,
    target: Path,
    question: Question,
    flags: Mapping[str, Any],
    run: Runner = run_here,
    column: str = "answer",
) -> Summary:
    """Takes `flags` as `run_batch` does. A bad table is refused before the model is loaded."""
    max_bytes = Job.parse(model, flags, None).settings.max_body_size
    with open_input(source) as file:
        table = read_table(file, max_bytes, question.columns)
        write = writer_for(target, source, table)
        if table.columns:
            question.check_columns(table, source)
        if not (table.columns and (total := sum(1 for _ in table.rows(question.columns)))):
            raise LockstepError(f"{source} has no rows")
        if _check.text("--answer-column", column) in table.columns:
            raise LockstepError(f"{source} has a column {shown(column)}; give --answer-column NAME")
        if target.exists() and not records_beside(target).exists():
            raise LockstepError(f"{target} exists, and no run began it; name another output")
        with Path(os.devnull).open("wb") as nowhere:  # a cell may not fit the output's format
            write(nowhere, table, column, itertools.repeat(None))

        with open_output(records_beside(target), source) as output:
            name = f"{source} (with this prompt and these options)"
            run = functools.partial(_run_after_probe, run, question.probe())
            summary = answer_lines(model, question.lines(table), total, name, output, flags, run)

            def fill(new: BinaryIO) -> None:
                write(new, table, column, map(_answer_in, output.records()))
                file.check_unchanged()

            if not output.is_worthless:
                _publish(target, source, fill)
    return summary


@contextlib.contextmanager
def _run_after_probe(
    run: Runner, probe: Line, job: Job, lines: Iterator[Line]
) -> Iterator[Answers]:
    """Refuses a bad schema or the like at once, where each of a million rows would fail in turn."""
    with run(job, itertools.chain([probe], lines)) as answers:
        if (error := read_record(next(answers.records)).error) is not None:
            raise RequestError(error.message)
        yield answers


def _answer_in(record: Record) -> str | None:
    if record.response is None or record.error is not None:
        return None
    text: str | None = msgspec.json.decode(record.response.body)["choices"][0]["message"]["content"]
    return text


def _publish(target: Path, source: Path, fill: Callable[[BinaryIO], None]) -> None:
    """Makes the output appear whole. It replaces an earlier one only if that loses nothing."""
    temporary = records_beside(target).with_suffix(".records-tmp")
    temporary.unlink(missing_ok=True)  # a kill may have left it
    try:
        with create_like(source, temporary) as new:
            fill(new)
            new.flush()
            os.fsync(new)
        if target.exists() and not _begins_with(temporary, target):
            raise LockstepError(
                f"{target} differs from the new table, and is left as it is; move it away, and "
                "give the command again, which keeps the answers"
            )
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _begins_with(path: Path, start: Path) -> bool:
    with path.open("rb") as whole, start.open("rb") as part:
        chunks = iter(lambda: part.read(_CHUNK_BYTES), b"")
        return all(chunk == whole.read(len(chunk)) for chunk in chunks)
