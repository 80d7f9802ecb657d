"""Packs each LoRA adapter when a step first needs it, on every rank, and drops it after its end."""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from lockstep import _native
from lockstep.backends.cpu.lowering import Lowering
from lockstep.backends.cpu.team import Team
from lockstep.backends.cpu.weights import PackedWeights
from lockstep.engine.adapter import Adapter, Factors
from lockstep.engine.plan import Segment
from lockstep.graph.adapting import adaptable_products
from lockstep.graph.graph import Graph
from lockstep.graph.weights import Matrix

Floats = NDArray[np.float32]

_PANEL = _native.PANEL_COLUMNS
_HALF = _PANEL // 2


class _Layout(NamedTuple):
    """The fields of `LowRank` in csrc/ops/adapters.h, with a row for each of a matrix's columns."""

    a: Floats
    b: Floats
    depth: int
    first_inputs: list[int]


class PackedAdapters:
    def __init__(
        self,
        graph: Graph,
        weights: PackedWeights,
        lowering: Lowering,
        runtime: _native.Runtime,
        team: Team,
        *,
        rounds: bool,
    ) -> None:
        """With `rounds` they are kept as bf16, which halves what a step reads of them."""
        self._graph, self._weights, self._lowering = graph, weights, lowering
        self._runtime, self._team = runtime, team
        self._format = _native.Format["bf16" if rounds else "f32"]
        self._counter = itertools.count(1)
        self._numbers: weakref.WeakKeyDictionary[Adapter, int] = weakref.WeakKeyDictionary()
        self._ended: list[int] = []
        self._packed: dict[int, dict[int, _native.LowRank]] = {}  # they hold the memory

    def prepare(self, segments: Sequence[Segment]) -> list[int]:
        """On the first rank, before a step. Returns each segment's adapter's number, or 0."""
        while self._ended:
            self._lead(self._ended.pop(), None)
        return [self._number(x.adapter) if x.adapter else 0 for x in segments]

    def follow(self) -> None:
        """On each other rank, when the first has called it away from the steps."""
        assert self._team.group
        message = self._team.group.broadcast(b"")
        self._set(*msgspec.msgpack.decode(message, type=tuple[int, Adapter | None]))

    def _number(self, adapter: Adapter) -> int:
        if (number := self._numbers.get(adapter)) is None:
            self._lead(number := next(self._counter), adapter)
            self._numbers[adapter] = number
            weakref.finalize(adapter, self._ended.append, number)
        return number

    def _lead(self, number: int, adapter: Adapter | None) -> None:
        if group := self._team.group:
            group.broadcast(b"")
            group.broadcast(msgspec.msgpack.encode((number, adapter)))
        self._set(number, adapter)

    def _set(self, number: int, adapter: Adapter | None) -> None:
        if adapter is None:
            self._lowering.program.remove_adapter(number)
            del self._packed[number]
        else:
            packed = self._pack(adapter)
            self._lowering.program.add_adapter(number, packed)
            self._packed[number] = packed

    def _pack(self, adapter: Adapter) -> dict[int, _native.LowRank]:
        laid_out = {
            piece: factors
            for op in adaptable_products(self._graph)
            for piece, outputs in self._pieces(op.matrix)
            if (factors := _lay_out(op.matrix, outputs, adapter.modules))
        }
        sizes = (self._size(rows) for x in laid_out.values() for rows in (x.a, x.b))
        # One allocation for all, since only whole 2 MiB runs become huge pages.
        free = _native.allocate(max(1, sum(sizes)))

        def packed(rows: Floats) -> _native.Matrix:
            nonlocal free
            storage, free = np.split(free, [self._size(rows)])
            matrix = _native.Matrix(self._format, len(rows), rows.shape[1], storage)
            source = rows if self._format is _native.Format.f32 else _to_bfloats(rows)
            matrix.fill(self._runtime, source, self._format, np.arange(len(rows), dtype=np.int32))
            return matrix

        low_ranks = {
            piece: _native.LowRank(packed(x.a), packed(x.b), x.depth, x.first_inputs)
            for piece, x in laid_out.items()
        }
        return {i: low_ranks[x] for i, x in enumerate(self._lowering.products) if x in low_ranks}

    def _size(self, rows: Floats) -> int:
        return _native.Matrix.packed_bytes(self._format, *rows.shape)

    def _pieces(self, matrix: Matrix) -> Iterator[tuple[Matrix, NDArray[np.int32]]]:
        """Yields each piece, with the matrix's output that each column computes, or -1."""
        start, stored = 0, self._weights.stored
        for piece in self._weights.pieces(matrix):
            whole = Matrix(tuple(part._replace(kept=()) for part in piece.parts), piece.num_inputs)
            columns = stored.columns_of(piece)
            outputs = np.full(_round_up(stored.count_columns(piece), _PANEL), -1, np.int32)
            outputs[columns[columns >= 0]] = start + whole.output_order()[columns >= 0]
            yield piece, outputs
            start += piece.num_outputs


def _lay_out(
    matrix: Matrix, outputs: NDArray[np.int32], factors: dict[str, Factors]
) -> _Layout | None:
    """Sets the modules' A side by side. Each output has zeros in B for all but its own module's."""
    ranks = {x.module: factors[x.module].rank for x in matrix.modules if x.module in factors}
    if not ranks:
        return None
    firsts = dict(zip(ranks, itertools.accumulate(ranks.values(), initial=0), strict=False))
    width = _round_up(sum(ranks.values()), _HALF)
    a = np.zeros((width, _round_up(matrix.num_inputs, _native.GROUP_SIZE)), np.float32)
    # A last row serves the outputs of -1.
    b = np.zeros((matrix.num_outputs + 1, width), np.float32)
    begins, ends, start = np.full(len(b), width), np.zeros(len(b), int), 0
    for part in matrix.modules:
        if own := factors.get(part.module):
            span, order = slice(first := firsts[part.module], first + own.rank), part.output_order()
            rows = start + order[order >= 0]
            a[span, : matrix.num_inputs] = np.frombuffer(own.a, np.float32).reshape(own.rank, -1)
            b[rows, span] = np.frombuffer(own.b, np.float32).reshape(-1, own.rank)[order >= 0]
            begins[rows], ends[rows] = span.start, span.stop
        start += part.num_outputs

    # Half a panel keeps only the steps of its own modules, which are nearly always one.
    halves = outputs.reshape(-1, _HALF)
    begins, ends = begins[halves].min(axis=1), ends[halves].max(axis=1)
    depth = _round_up(max(1, int((ends - begins).max())), 2)
    begins = np.minimum(begins, width - depth)
    steps = np.lib.stride_tricks.sliding_window_view(b, depth, axis=1)[halves, begins[:, None]]
    return _Layout(
        a.reshape(-1, _HALF, 2, a.shape[1] // 2).swapaxes(1, 2).reshape(2 * width, -1),
        steps.reshape(-1, _PANEL, depth).swapaxes(0, 1).reshape(_PANEL, -1),
        depth,
        begins.tolist(),
    )


def _round_up(count: int, unit: int) -> int:
    return count + -count % unit


def _to_bfloats(values: Floats) -> NDArray[np.uint16]:
    """Rounds to the nearest, and ties to even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
