"""A rank's place among the processes that share a model. Without tensor parallelism it is alone."""

import contextlib
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import numpy as np

from lockstep import _native
from lockstep.base import machine
from lockstep.base.errors import BackendLostError, one_line

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Team:
    def __init__(self, rank: int = 0, size: int = 1, memory: int | None = None) -> None:
        """`memory` is the descriptor of `RankGroup.BYTES` that all ranks share."""
        self.rank, self.size = rank, size
        self.group: _native.RankGroup | None = None
        self.why_lost: str | None = None
        self._cpus: set[int] | None = None
        self._pinned_thread: int | None = None
        if memory is not None:
            shared = np.frombuffer(mmap.mmap(memory, _native.RankGroup.BYTES), np.uint8)
            self.group = _native.RankGroup(shared, rank, size)
        # With fewer ranks than nodes, pinning would leave cores idle. Then any thread may read any
        # page, so all nodes should hold as many.
        nodes = machine.numa_nodes()
        _native.interleave_memory([*nodes] if len(nodes) > size else [])
        if 1 < len(nodes) <= size:
            self._cpus = [*nodes.values()][rank * len(nodes) // size]

    def share_of(self, num_threads: int) -> int:
        return max(1, num_threads // self.size)

    def collect(self, value: int) -> list[int]:
        """Returns each rank's value, once all have given theirs."""
        return self.group.collect(value) if self.group else [value]

    def abandon(self, why: str) -> None:
        """Stops whoever waits for the others, with an error. Any thread may call it."""
        self.why_lost = self.why_lost or why
        if self.group:
            self.group.abandon()

    def lead(
        self, step: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Runs a step. A failure ends the team, as the ranks are then at different places in it."""
        if self.group is None:
            return step(*args, **kwargs)
        if self._cpus and self._pinned_thread != threading.get_ident():
            self._pinned_thread = threading.get_ident()
            os.sched_setaffinity(0, self._cpus)
        try:
            return step(*args, **kwargs)
        except Exception as error:
            self.abandon(f"a step failed: {one_line(error)}")
            raise BackendLostError(self.why_lost) from None

    @contextlib.contextmanager
    def on_own_node(self) -> Iterator[None]:
        """Pins this thread meanwhile, and those it starts for good, so that memory is local."""
        if self._cpus is None:
            yield
            return
        before = os.sched_getaffinity(0)
        os.sched_setaffinity(0, self._cpus)
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)
