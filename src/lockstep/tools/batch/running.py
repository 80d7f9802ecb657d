"""Answers an input file, or those of its lines that the output still lacks."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.base.errors import FingerprintError, LockstepError
from lockstep.base.progress import progress_bar
from lockstep.tools.batch.answering import MAX_QUEUED, open_answerer
from lockstep.tools.batch.input import Input, open_input
from lockstep.tools.batch.job import Answers, Job, Runner
from lockstep.tools.batch.lines import Line, Problem, count_lines, read_lines
from lockstep.tools.batch.ordering import in_order
from lockstep.tools.batch.output import Output, open_output

_FOR_A_TABLE = "to answer a table's rows, give --prompt"


class Summary(NamedTuple):
    num_records: int
    num_earlier: int  # those that were there at the start
    num_errors: int
    num_cut_short: int
    first_error: Problem | None


@contextlib.contextmanager
def run_here(job: Job, lines: Iterator[Line]) -> Iterator[Answers]:
    with open_answerer(job) as answerer:
        yield Answers(answerer.origin, in_order(lines, answerer.submit, MAX_QUEUED))


def run_batch(
    model: str, source: Path, target: Path, flags: Mapping[str, Any], run: Runner = run_here
) -> Summary:
    """Runs a batch. `flags` are engine options and server settings. The model is loaded last."""
    max_bytes = Job.parse(model, flags, None).settings.max_body_size
    with open_input(source) as file:
        if file.is_parquet:
            raise LockstepError(f"{source} is a Parquet file; {_FOR_A_TABLE}")
        total = count_lines(file, max_bytes)
        _check_has_request(file, max_bytes)
        with open_output(target, source) as output:
            lines = read_lines(file, max_bytes)
            summary = answer_lines(model, lines, total, str(source), output, flags, run)
            file.check_unchanged()  # a short file was read to its end long ago
    return summary


def answer_lines(
    model: str,
    lines: Iterator[Line],
    total: int,
    input_name: str,
    output: Output,
    flags: Mapping[str, Any],
    run: Runner,
) -> Summary:
    lines = output.skip_answered(lines, input_name)
    num_earlier = output.num_records
    job = Job.parse(model, flags, output.origin)
    with contextlib.ExitStack() as stack:
        try:
            origin, records = stack.enter_context(run(job, lines))
        except FingerprintError as error:
            if "expect_fingerprint" in flags:
                raise
            raise FingerprintError(f"cannot go on with {output.path}: {error}") from None
        output.begin(origin)
        with progress_bar("Answering", total, num_earlier) as advance:
            for record in records:
                output.append(record)
                advance(1)
    counts = output.num_records, num_earlier, output.num_errors, output.num_cut_short
    return Summary(*counts, output.first_error)


def _check_has_request(file: Input, max_bytes: int) -> None:
    first = None
    for line in read_lines(file, max_bytes):
        if line.problem is None:
            return
        first = first or line.problem
    cause = (
        "it is empty" if first is None else f"on line {first.line}, {first.message}; {_FOR_A_TABLE}"
    )
    raise LockstepError(f"{file.path} has no request: {cause}")
