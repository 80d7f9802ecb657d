"""Keeps many lines under way, and gives their records back in order."""

import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from lockstep.tools.batch.lines import Line

# The limit for lines that are under way, and for records that wait behind one of them.
MAX_HELD_BYTES = 64 << 20

Asked = TypeVar("Asked")
Answered = TypeVar("Answered")


def _size_of(held: Line | bytes) -> int:
    return len(held.body) + len(held.custom_id or "") if isinstance(held, Line) else len(held)


def in_order(
    lines: Iterator[Asked],
    submit: Callable[[Asked], Future[Answered]],
    max_unfinished: int,
    size_of: Callable[[Any], int] = _size_of,
) -> Iterator[Answered]:
    """Yields results in order. A long answer delays the yielding of later ones, not their work."""
    finished: queue.SimpleQueue[Future[Answered]] = queue.SimpleQueue()
    unfinished: dict[Future[Answered], tuple[int, int]] = {}  # each with its index and size
    records: dict[int, Answered] = {}
    num_submitted = num_given = num_bytes = 0
    while True:
        has_room = len(unfinished) < max_unfinished and num_bytes < MAX_HELD_BYTES
        if has_room and finished.empty() and (line := next(lines, None)) is not None:
            future = submit(line)
            unfinished[future] = num_submitted, size_of(line)
            num_submitted += 1
            num_bytes += size_of(line)
            future.add_done_callback(finished.put)
            continue
        if not unfinished:
            return
        index, size = unfinished.pop(future := finished.get())
        records[index] = future.result()
        num_bytes += size_of(records[index]) - size
        while num_given in records:
            num_bytes -= size_of(records[num_given])
            yield records.pop(num_given)
            num_given += 1
