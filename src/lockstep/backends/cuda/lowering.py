"""Lowers a graph to launches over fixed buffers, by one table from op to kernel."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.backends.cuda.batch import DIRECTORY_WORDS
from lockstep.backends.cuda.buffers import Buffers, Reader
from lockstep.backends.cuda.kernels import (
    attention,
    experts,
    indexer,
    levels,
    matmul,
    recurrent,
    rope,
    rows,
)
from lockstep.backends.cuda.products import Launch, Products
from lockstep.backends.cuda.team import Team
from lockstep.backends.cuda.weights import FLOAT_TYPES, DeviceWeights, padded
from lockstep.backends.ngrams import NgramTable
from lockstep.graph import ops
from lockstep.graph.buffers import assign_buffers, owner_of
from lockstep.graph.graph import Graph, ancestors, changed
from lockstep.graph.memory import place_states, recurrent_layers
from lockstep.graph.weights import Matrix, Vector

_PRODUCTS = ops.Linear, ops.Experts, ops.Head


class _Shape(NamedTuple):
    max_rows: int
    width: int
    dtype: torch.dtype


def state_sizes(graph: Graph) -> dict[ops.Op, int]:
    """Returns how many floats each recurrent layer takes of a slot."""
    return {
        op: recurrent.count_scan_floats(op.shape, len(op.heads))
        if isinstance(op, ops.Scan)
        else recurrent.count_convolution_floats(op.width, op.reach)
        for op in recurrent_layers(graph)
    }


class Lowering:
    """No launch may refer to this, a cycle that would keep the device's memory taken."""

    def __init__(self, graph: Graph, weights: DeviceWeights, buffers: Buffers, team: Team) -> None:
        self.body: list[Launch] = []  # for all of a step's rows
        self.tail: list[Launch] = []  # for some of the rows whose logits are read
        self.tables: list[tuple[NgramTable, Tensor]] = []  # and where a step's rows of each go
        self._weights, self._shared, self._team = weights, buffers, team
        self._device, self._input_type = buffers.device, FLOAT_TYPES[weights.input_format]
        self._angles: dict[ops.Rope, Tensor] = {}  # for the current stage's rows
        self._scratch: dict[tuple[object, ...], tuple[Tensor, ...]] = {}

        self._products, self._is_exact = Products(weights, buffers.device), weights.is_exact

        graph = graph if weights.is_exact else _round_shared_inputs(graph)
        self._offsets = place_states(state_sizes(graph))
        self._selecting = {op.selection: op for op in graph.all(ops.Attend)}
        self._index_queries = {op.queries for op in graph.all(ops.Index)}
        body = set(ancestors(op.x for op in graph.all(ops.Select)))
        narrow = _only_multiplied(graph)

        def shape_of(op: ops.Op) -> _Shape:
            max_rows = buffers.max_rows if op in body else buffers.max_read_rows
            return _Shape(max_rows, op.width, self._input_type if op in narrow else torch.float32)

        self._buffers = assign_buffers(graph, shape_of, self._allocate)
        self._buffers[graph.head] = self._allocate(shape_of(graph.head))
        self.logits = self._own(graph.head, range(graph.head.width))
        for is_body, stage in groupby(graph.ops, body.__contains__):
            self._add = (self.body if is_body else self.tail).append
            self._angles.clear()
            for op in stage:
                KERNELS[type(op)](self, op)

    def embed(self, op: ops.Embed) -> None:
        out = self._buffers[op]
        self._look_up(op.table, self._shared.token_ids, out, op.scale)
        if op.positions:
            self._look_up(op.positions, self._shared.positions, added := torch.zeros_like(out), 1.0)
            self._add(lambda n: rows.scale(added, 1.0, out, out, n))

    def embed_ngrams(self, op: ops.EmbedNgrams) -> None:
        given = self._device.zeros(self._shared.max_rows, op.width)
        self.tables.append((NgramTable(op, self._weights.stored.tensors), given))
        self._copy(given, [range(op.width)], self._buffers[op], [range(op.width)])

    def norm(self, op: ops.Norm) -> None:
        x, residual, out = self._buffers[op.x], self._residual(op), self._buffers[op]
        gains, bias = self._upload(op.gains), op.bias and self._upload(op.bias)
        runs = op.width // (op.run or op.gains.size), op.run, self._is_exact
        self._add(lambda n: rows.normalize(x, gains, bias, op.epsilon, residual, out, n, *runs))

    def scale(self, op: ops.Scale) -> None:
        x, residual, out = self._buffers[op.x], self._residual(op), self._buffers[op]
        factor = self._weights.stored.scalar(op.factor)
        self._add(lambda n: rows.scale(x, factor, residual, out, n))

    def take(self, op: ops.Take) -> None:
        ends = accumulate(len(columns) for _, columns in op.pieces)
        moves = [
            (i, x, range(end - len(x), end)) for (i, x), end in zip(op.pieces, ends, strict=True)
        ]
        for index, source in enumerate(op.sources):
            sources, targets = zip(*(move[1:] for move in moves if move[0] == index), strict=True)
            self._copy(self._buffers[source], [*sources], self._buffers[op], [*targets])

    def sum(self, op: ops.Sum) -> None:
        x, out = self._own(op.x, range(op.x.width)), self._own(op, range(op.width))
        self._add(lambda n: rows.add_runs(x, out, n))

    def match(self, op: ops.Match) -> None:
        keys, queries = self._buffers[op.keys], self._buffers[op.queries]
        out = self._own(op, range(op.width))
        self._add(lambda n: rows.match(keys, queries, op.size, out, n))

    def gate(self, op: ops.Gate) -> None:
        x, residual, out = self._buffers[op.x], self._residual(op), self._buffers[op]
        gates, run = self._own(op.gates, range(op.gates.width)), op.width // op.gates.width
        self._add(lambda n: rows.scale(x, 1.0, residual, out, n, gates, op.activation, run))

    def linear(self, op: ops.Linear) -> None:
        x, own = self._buffers[op.x], op.matrix.columns
        residual, out = op.residual and self._own(op.residual, own), self._own(op, own)
        self._multiply(x, (op.matrix,), out, op.activation, residual)

    def head_linear(self, op: ops.HeadLinear) -> None:
        """Each head is an expert that every token picks."""
        count, max_rows = len(op.stack), self._shared.max_rows
        depth, size = op.stack[0].num_inputs, op.stack[0].width
        if (key := (count, depth, size)) not in self._scratch:
            picks = np.arange(max_rows * count, dtype=np.int32).reshape(max_rows, count)
            self._scratch[key] = (
                self._device.zeros(count, dtype=torch.int32),
                self._device.copy_of(picks.T.copy()),
                self._device.copy_of(picks % count),
                self._allocate(_Shape(max_rows * count, depth, self._input_type)),
                self._allocate(_Shape(max_rows * count, size, torch.float32)),
            )
        counts, by_head, heads, x, results = self._scratch[key]
        routes = matmul.Routes(counts, by_head, 1, heads)

        def padded_heads(size: int) -> list[range]:
            return [range(i * padded(size), i * padded(size) + size) for i in range(count)]

        own = range(op.heads.start * depth, op.heads.stop * depth)
        self._copy(self._buffers[op.x], [own], x.view(max_rows, -1), padded_heads(depth))
        self._add(counts.fill_)
        self._multiply(x, op.stack, results, routes=routes, picks_per_row=count)
        self._copy(results.view(max_rows, -1), padded_heads(size), self._buffers[op], [op.columns])

    def head(self, op: ops.Head) -> None:
        out = self._own(op, own := op.matrix.columns)
        self._multiply(self._buffers[op.x], (op.matrix,), out, op.activation)
        if cap := op.cap:
            self._add(lambda n: out[:n].mul_(cap))
        self._gather(self._buffers[op], own, op.width)

    def experts(self, op: ops.Experts) -> None:
        x, scores, count = self._buffers[op.x], self._buffers[op.scores], op.num_active
        counts, picks, picked, shares, inner, results = self._experts_scratch(op)
        by_row, by_pick = (matmul.Routes(counts, picks, x, picked) for x in (count, 1))
        vectors = op.gains and self._upload(op.gains), op.biases and self._upload(op.biases)
        routing = scores, by_row, shares, op.renormalizes
        self._add(lambda n: experts.route(*routing, n, *vectors, op.epsilon))

        own = op.ups[0].columns
        gated = inner[:, own.start : own.stop]
        self._multiply(x, op.ups, gated, op.activation, routes=by_row, picks_per_row=count)
        self._gather(inner, own, op.ups[0].width, rows_per_token=count)

        own = op.downs[0].columns
        parts, out = results[:, own.start : own.stop], self._own(op, own)
        residual = op.residual and self._own(op.residual, own)
        self._multiply(inner, op.downs, parts, routes=by_pick, picks_per_row=count)
        self._add(lambda n: experts.combine(parts, shares, residual, out, counts, n))

    def rotate_and_store(self, op: ops.RotateAndStore) -> None:
        shared, qkv, memory = self._shared, self._buffers[op], op.memory
        gains = torch.stack([self._upload(x) for x in op.gains]) if op.gains else None
        angles, slots = (
            op.rope and self._angles_for(op.rope),
            shared.slots[memory.group if memory else 0],
        )
        queries, growth = self._queries_of(op), None
        if op.rope and op.rope.query_growth:
            growth = shared.positions, op.rope.query_growth, op.rope.growth_period

        def launch(n: int) -> None:  # the cache is allocated last of all
            tensors = angles, slots, queries, memory and shared.pages_of(memory)
            rope.rotate_and_store(qkv, gains, op.epsilon, *tensors, op.head_size, n, growth)

        self._add(launch)

    def index(self, op: ops.Index) -> None:
        shared, out = self._shared, self._own(op, range(op.width))
        queries, directory = (
            self._queries_of(op.queries),
            shared.directory(Reader.of(self._selecting[op])),
        )
        batch = shared.words, directory[DIRECTORY_WORDS - 1 :], shared.positions, shared.row_runs

        def launch(n: int) -> None:
            keys, is_exact = shared.pages_of(op.memory), shared.form.name == "chains"
            indexer.choose(queries, keys, *batch, shared.index_scores, out, n, is_exact)

        self._add(launch)

    def attend(self, op: ops.Attend) -> None:
        shared, memory = self._shared, op.memory
        sinks = op.sinks and self._upload(op.sinks)[op.heads.start : op.heads.stop].clone()
        directory, out = shared.directory(Reader.of(op)), self._own(op, op.columns)
        queries, index = self._queries_of(op.queries), op.selection
        selection = (self._buffers[index], index.memory.pool) if index else (None, 1)

        def launch(n: int) -> None:
            tensors = (
                shared.form,
                queries,
                shared.pages_of(memory),
                sinks,
                shared.words,
                directory,
                out,
            )
            attention.attend(
                *tensors, shared.partials, op.scale, memory.window, memory.head_size, n, *selection
            )

        self._add(launch)

    def convolve(self, op: ops.Convolve) -> None:
        shared, offset = self._shared, self._offsets[op]
        taps = self._device.copy_of(self._weights.stored.convolution(op))
        layer = self._buffers[op.x], taps.view(-1, op.width), op.activation, self._buffers[op]
        tasks = shared.words, shared.state_directory, shared.row_runs
        self._add(
            lambda n: recurrent.convolve(*layer, *tasks, shared.states, offset, n, op.dilation)
        )

    def scan(self, op: ops.Scan) -> None:
        shared, offset = self._shared, self._offsets[op]
        settings = torch.stack([self._upload(x) for x in (op.rates, op.biases, op.skips) if x])
        inputs = self._buffers[op.x], self._buffers[op.gates], settings, op.shape, op.heads
        if (
            key := ("scan", len(op.heads), size := recurrent.count_token_floats(op.shape))
        ) not in self._scratch:
            self._scratch[key] = (self._device.zeros(shared.max_rows, len(op.heads), size),)
        rest = self._scratch[key][0], self._buffers[op], shared.words, shared.state_directory
        self._add(lambda n: recurrent.scan(*inputs, *rest, shared.states, offset, n))

    def gather(self, op: ops.Gather) -> None:
        self._gather(self._buffers[op], op.own, op.width)

    def select(self, op: ops.Select) -> None:
        x, indices, out = self._buffers[op.x], self._shared.read_rows, self._buffers[op]
        self._add(lambda n: rows.look_up(x, indices, out, n))

    def _multiply(self, *arguments: Any, **options: Any) -> None:
        for launch in self._products.plan(*arguments, **options):
            self._add(launch)

    def _look_up(self, matrix: Matrix, indices: Tensor, out: Tensor, scale: float) -> None:
        (table,) = self._weights[matrix]
        if isinstance(table, levels.Levels):
            self._add(lambda n: levels.look_up(table, indices, out, n, scale))
        else:
            self._add(lambda n: rows.look_up(table.values, indices, out, n, scale))

    def _allocate(self, shape: _Shape) -> Tensor:
        """Returns rows that are padded with zeros, which nothing writes."""
        return self._device.zeros(shape.max_rows, padded(shape.width), dtype=shape.dtype)

    def _own(self, op: ops.Op, columns: range) -> Tensor:
        return self._buffers[op][:, columns.start : columns.stop]

    def _copy(self, x: Tensor, sources: list[range], out: Tensor, targets: list[range]) -> None:
        lists = [np.concatenate(runs, dtype=np.int32) for runs in (sources, targets)]
        columns = self._device.copy_of(np.stack(lists))
        self._add(lambda n: rows.take(x, columns, out, n))

    def _queries_of(self, op: ops.Op) -> Tensor:
        """Returns where the rotated queries go. An indexer's are needed beside attention's."""
        assert isinstance(op, ops.RotateAndStore)
        if (
            key := ("queries", len(op.heads), op.head_size, op in self._index_queries)
        ) not in self._scratch:
            self._scratch[key] = (self._shared.new_queries(len(op.heads), op.head_size),)
        return self._scratch[key][0]

    def _residual(self, op: ops.Norm | ops.Scale | ops.Gate) -> Tensor | None:
        return op.residual and self._buffers[op.residual]

    def _upload(self, vector: Vector) -> Tensor:
        return self._device.copy_of(self._weights.stored.vector(vector))

    def _gather(self, buffer: Tensor, own: range, width: int, rows_per_token: int = 1) -> None:
        if len(own) < width:
            gather = self._team.plan_gather(own, len(buffer), buffer.dtype)
            self._add(lambda n: gather(buffer[: n * rows_per_token]))

    def _angles_for(self, settings: ops.Rope) -> Tensor | None:
        """Computes them once a step, before the first layer that needs them."""
        if settings not in self._angles and settings.frequencies:
            out = self._device.zeros(self._shared.max_rows, 2, len(settings.frequencies))
            self._angles[settings] = out
            if settings.long_frequencies:  # every row gets both sets, and then takes its own
                both, indices = self._device.zeros(2, *out.shape), self._shared.angle_rows
                self._compute_angles(settings.frequencies, settings, both[0])
                self._compute_angles(settings.long_frequencies, settings, both[1])
                flat = out.flatten(1)
                self._add(lambda n: rows.look_up(both, indices, flat, n))
            else:
                self._compute_angles(settings.frequencies, settings, out)
        return self._angles.get(settings)

    def _compute_angles(
        self, frequencies: Sequence[float], settings: ops.Rope, out: Tensor
    ) -> None:
        given = self._shared.positions, self._device.copy_of(np.array(frequencies, np.float32))
        self._add(lambda n: rope.compute_angles(*given, settings.amplitude, out, n, settings.delay))

    def _experts_scratch(self, op: ops.Experts) -> tuple[Tensor, ...]:
        """Returns the routes, the shares and the two products' results, which like layers share."""
        num_experts, inner_width, max_rows = len(op.ups), op.ups[0].width, self._shared.max_rows
        if (key := (num_experts, op.num_active, inner_width, op.width)) not in self._scratch:
            zeros, max_picks = self._device.zeros, max_rows * op.num_active
            self._scratch[key] = (
                zeros(num_experts, dtype=torch.int32),
                zeros(num_experts, max_rows, dtype=torch.int32),
                zeros(max_picks, dtype=torch.int32),
                zeros(max_rows, op.num_active),
                self._allocate(_Shape(max_picks, inner_width, self._input_type)),
                self._allocate(_Shape(max_picks, op.width, torch.float32)),
            )
        return self._scratch[key]


KERNELS: dict[type[ops.Op], Callable[[Lowering, Any], None]] = {
    ops.Embed: Lowering.embed,
    ops.EmbedNgrams: Lowering.embed_ngrams,
    ops.Norm: Lowering.norm,
    ops.Scale: Lowering.scale,
    ops.Take: Lowering.take,
    ops.Sum: Lowering.sum,
    ops.Match: Lowering.match,
    ops.Gate: Lowering.gate,
    ops.Linear: Lowering.linear,
    ops.HeadLinear: Lowering.head_linear,
    ops.Experts: Lowering.experts,
    ops.RotateAndStore: Lowering.rotate_and_store,
    ops.Index: Lowering.index,
    ops.Attend: Lowering.attend,
    ops.Convolve: Lowering.convolve,
    ops.Scan: Lowering.scan,
    ops.Gather: Lowering.gather,
    ops.Select: Lowering.select,
    ops.Head: Lowering.head,
}


def _only_multiplied(graph: Graph) -> set[ops.Op]:
    """Returns the results that only products read. They are written in the weights' type."""
    wide: set[ops.Op] = {graph.head}
    for op in reversed(graph.ops):
        passes_on = isinstance(op, ops.Gather) or (isinstance(op, ops.Select) and op not in wide)
        inputs = op.inputs[1:] if isinstance(op, _PRODUCTS) else op.inputs  # `x` is the first
        if not passes_on:
            wide.update(map(owner_of, inputs))
    return set(map(owner_of, graph.ops)) - wide


def _round_shared_inputs(graph: Graph) -> Graph:
    """Gives a product its own copy of an input that is also needed in fp32, as a residual is."""
    narrow, copy_of = _only_multiplied(graph), functools.cache(lambda x: ops.Scale(x, 1.0))
    new: dict[ops.Op, ops.Op] = {}
    for op in graph.ops:
        new[op] = op.rewired(new)
        if isinstance(op, _PRODUCTS) and owner_of(op.x) not in narrow:
            new[op] = changed(new[op], x=copy_of(new[op.x]))
    return graph.ending_in(new[graph.head])
