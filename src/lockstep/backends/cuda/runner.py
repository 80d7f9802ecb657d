"""A rank's forward pass. All ranks obey the same orders, and no order waits for the device."""

from collections.abc import Callable
from functools import partial

import msgspec
import numpy as np
from torch import Tensor

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.batch import Run, select_runs
from lockstep.backends.cuda.buffers import MAX_RUNS, Buffers, pad_rows
from lockstep.backends.cuda.kernels.launching import IS_INTERPRETED
from lockstep.backends.cuda.kernels.pages import copy_pages
from lockstep.backends.cuda.lowering import Lowering
from lockstep.backends.cuda.products import Launch
from lockstep.backends.cuda.team import Team
from lockstep.backends.cuda.weights import DeviceWeights
from lockstep.backends.ngrams import Span
from lockstep.base.progress import progress_bar
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Attend


class CopyPages(msgspec.Struct, tag=True):
    pairs: list[tuple[int, int]]
    of_states: bool = False  # the pairs are slots


class Compute(msgspec.Struct, tag=True):
    """Runs the body of the model, which ends with the last layer that keeps anything."""

    runs: list[Run]
    takes_picks: bool = False  # each run's one token is what the first rank has just picked


class Read(msgspec.Struct, tag=True):
    """Runs the rest of the model, to the logits, for some of the rows that were computed last."""

    rows: list[int]


Order = CopyPages | Compute | Read


class Runner:
    def __init__(self, graph: Graph, weights: DeviceWeights, buffers: Buffers, team: Team) -> None:
        self._buffers, self._team, self._device = buffers, team, buffers.device
        lowered = Lowering(graph, weights, buffers, team)
        self._body, self._tail, self.logits = (
            _Stage(lowered.body),
            _Stage(lowered.tail),
            lowered.logits,
        )
        self._attends_late = any(op not in graph.body for op in graph.all(Attend))
        self._tables = lowered.tables
        self._runs: list[Run] = []  # that were computed last
        team.take_gather_buffers()

    def warm_up(self) -> None:
        """Compiles every kernel and captures every graph, on rows that are all padding."""
        buffers = self._buffers
        if not IS_INTERPRETED:
            self._device.upload(buffers.layout.pack([], buffers.max_rows), buffers.words)
            copy_pages(buffers.cache, buffers.page_pairs, 0)
            if len(buffers.states):
                copy_pages(buffers.states[None], buffers.page_pairs, 0)
            stages = {self._body: buffers.max_rows, self._tail: buffers.max_read_rows}
            sizes = [
                (x, size) for x, most in stages.items() for size in tiles.GRAPH_ROWS if size <= most
            ]
            with progress_bar("Compiling kernels", len(sizes)) as advance:
                self._body.run(buffers.max_rows)
                for stage, num_rows in sizes:
                    stage.capture(num_rows, self._device.capture)
                    advance(1)
            self._device.wait()

    def obey(self, order: Order, picks: Tensor | None = None) -> None:
        buffers = self._buffers
        match order:
            case CopyPages(pairs, of_states):
                pool = buffers.states[None] if of_states else buffers.cache
                for start in range(0, len(pairs), MAX_RUNS):
                    some = np.array(pairs[start : start + MAX_RUNS], np.int32)
                    self._device.upload(some.reshape(-1), buffers.page_pairs)
                    copy_pages(pool, buffers.page_pairs, len(some))
            case Compute(runs, takes_picks):
                num_rows = pad_rows(sum(len(run.token_ids) for run in runs))
                if num_rows > buffers.max_rows:  # the kernels would write past their buffers
                    raise ValueError(f"a step of {num_rows} rows is over {buffers.max_rows}")
                self._device.upload(buffers.layout.pack(runs, num_rows), buffers.words)
                for table, target in self._tables:
                    self._device.upload(table.read(map(_span_of, runs)), target)
                if takes_picks:
                    buffers.token_ids[: len(runs)] = self._team.broadcast(picks, len(runs))
                self._body.run(num_rows)
                self._runs = runs
            case Read(rows):
                indices = np.zeros(pad_rows(len(rows)), np.int32)
                indices[: len(rows)] = rows
                self._device.upload(indices, buffers.read_rows)
                if self._attends_late:
                    words = buffers.layout.pack(select_runs(self._runs, rows), len(indices))
                    self._device.upload(words, buffers.words)
                self._tail.run(len(indices))


def _span_of(run: Run) -> Span:
    token_ids = [*run.earlier_ids, *run.token_ids]
    return token_ids, len(run.earlier_ids), len(token_ids)


class _Stage:
    def __init__(self, launches: list[Launch]) -> None:
        # First, to be freed first: launches hold the team, and NCCL's end waits for its graphs'.
        self._graphs: dict[int, Callable[[], None]] = {}
        self._launches = launches

    def capture(
        self, num_rows: int, capture: Callable[[Callable[[], None]], Callable[[], None]]
    ) -> None:
        self.run(num_rows)
        self._graphs[num_rows] = capture(partial(self.run, num_rows))

    def run(self, num_rows: int) -> None:
        if replay := self._graphs.get(num_rows):
            replay()
        else:
            for launch in self._launches:
                launch(num_rows)
