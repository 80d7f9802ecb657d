"""`lockstep batch --ray`: the lines are a dataset, and each replica is an actor that maps it.

Only this process reads the input and writes the output, so no node needs to see them.
"""

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from lockstep.base.errors import LockstepError
from lockstep.integrations.ray.cluster import connect
from lockstep.integrations.ray.placing import place, read_for_ray
from lockstep.tools.batch.answering import MAX_QUEUED, Answerer, open_answerer
from lockstep.tools.batch.job import Answers, Job
from lockstep.tools.batch.lines import Line, Problem
from lockstep.tools.batch.records import read_record

# A block ends only with its longest answer, so a replica works on many small ones at a time.
_BLOCK_LINES = 16
_BLOCKS_PER_REPLICA = 2 * MAX_QUEUED // _BLOCK_LINES
_START_SECONDS = 3600  # for all replicas, which may have to download the model
# A dummy first line, whose record gives the replicas' fingerprint and other settings.
_PROBE = Line(0, "", problem=Problem("", "", None, 0))


class BatchReplica:
    """A Ray Data actor that answers blocks of lines. It returns errors, which Ray would wrap."""

    def __init__(self, job: Job) -> None:
        self._stack = contextlib.ExitStack()  # the engine's process ends with the actor's
        self._answerer: Answerer | LockstepError
        try:
            self._answerer = self._stack.enter_context(open_answerer(job))
        except LockstepError as error:
            self._answerer = error

    def __call__(self, block: Any) -> Any:
        lines = [msgspec.msgpack.decode(x, type=Line) for x in block["line"].to_pylist()]
        try:
            if isinstance(self._answerer, LockstepError):
                raise self._answerer
            futures = list(map(self._answerer.submit, lines))
            return _table(record=[x.result() for x in futures], failure=[None] * len(lines))
        except LockstepError as error:
            return _table(record=[None], failure=[str(error).encode(errors="backslashreplace")])


@contextlib.contextmanager
def run_on_ray(job: Job, lines: Iterator[Line]) -> Iterator[Answers]:
    address = job.settings.ray
    assert address is not None
    blueprint = read_for_ray(job.model, job.options)
    with connect(address):
        placed, num_cpus = place(blueprint, address, job.settings.replicas)
        files: dict[str, Any] = {
            name: str(Path(path).expanduser().absolute())
            for name in ("chat_template", "modalities")
            if (path := getattr(placed.options, name)) is not None
        }
        options = replace(placed.options, **files)
        job = replace(
            job, model=placed.name, options=options, num_engines=placed.memory_share.num_engines
        )
        with contextlib.closing(_records(job, lines, num_cpus)) as records:
            yield Answers(read_record(next(records)).lockstep, records)


def _records(job: Job, lines: Iterator[Line], num_cpus: int) -> Generator[bytes, None, None]:
    import ray.data
    from ray.exceptions import RayError

    _configure(ray.data.DataContext.get_current())
    try:
        # They wait in the object store, which spills to disk.
        blocks: Any = [ray.put(x) for part in (iter([_PROBE]), lines) for x in _blocks(part)]
        replicas = ray.data.ActorPoolStrategy(
            size=job.settings.replicas,
            max_tasks_in_flight_per_actor=_BLOCKS_PER_REPLICA,
            max_concurrent_calls_per_actor=_BLOCKS_PER_REPLICA,
            enable_true_multi_threading=True,
        )
        answers: Any = ray.data.from_arrow_refs(blocks).map_batches(
            BatchReplica,
            fn_constructor_args=[job],
            batch_size=None,
            batch_format="pyarrow",
            compute=replicas,
            num_cpus=num_cpus,
        )
        # With any prefetching, a block that is done would be held until the next one is.
        for block in answers.iter_batches(
            batch_size=None, batch_format="pyarrow", prefetch_batches=0
        ):
            for row in block.to_pylist():
                if row["failure"] is not None:
                    raise LockstepError(f"on a replica, {row['failure'].decode()}")
                yield row["record"]
    except RayError as error:
        cause = str(error).strip().rpartition("\n")[2]  # the rest is a traceback
        raise LockstepError(f"Ray failed: {cause}") from None


def _configure(context: Any) -> None:
    context.execution_options.preserve_order = True
    context.wait_for_min_actors_s = _START_SECONDS  # or one actor takes all of a small batch
    context.execution_no_progress_timeout_s = -1  # a block may take hours; steps have a timeout
    context.enable_progress_bars = context.print_on_execution_start = False
    for handler in logging.getLogger("ray.data").handlers:
        if isinstance(handler, logging.StreamHandler):  # the others write Ray's own log files
            handler.setLevel(logging.CRITICAL)


def _blocks(lines: Iterator[Line]) -> Iterator[Any]:
    while block := list(map(msgspec.msgpack.encode, itertools.islice(lines, _BLOCK_LINES))):
        yield _table(line=block)


def _table(**columns: list[Any]) -> Any:
    import pyarrow

    return pyarrow.table({k: pyarrow.array(x, pyarrow.large_binary()) for k, x in columns.items()})
