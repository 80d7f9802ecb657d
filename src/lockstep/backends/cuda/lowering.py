"""Lowers a graph to launches over fixed buffers, by one table from op to kernel."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lockstep.backends.cuda.buffers import Buffers, Reader
from lockstep.backends.cuda.kernels import attention, experts, matmul, recurrent, rope, rows
from lockstep.backends.cuda.team import Team
from lockstep.backends.cuda.weights import FLOAT_TYPES, DeviceWeights, padded
from lockstep.graph import ops
from lockstep.graph.buffers import assign_buffers, owner_of
from lockstep.graph.graph import Graph, ancestors, changed, rewired
from lockstep.graph.memory import recurrent_layers
from lockstep.graph.weights import Vector

Launch = Callable[[int], object]  # takes the number of rows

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
        else recurrent.count_convolution_floats(op.width, op.taps.num_taps)
        for op in recurrent_layers(graph)
    }


class Lowering:
    """No launch may refer to this, a cycle that would keep the device's memory taken."""

    def __init__(self, graph: Graph, weights: DeviceWeights, buffers: Buffers, team: Team) -> None:
        self.body: list[Launch] = []  # for all of a step's rows
        self.tail: list[Launch] = []  # for some of the rows whose logits are read
        self._weights, self._shared, self._team = weights, buffers, team
        self._device, self._input_type = buffers.device, FLOAT_TYPES[weights.input_format]
        self._angles: dict[ops.Rope, Tensor] = {}  # for the current stage's rows
        self._scratch: dict[tuple[int, ...], tuple[Tensor, ...]] = {}

        graph = _round_shared_inputs(graph)
        sizes = state_sizes(graph)
        self._offsets = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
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
        table, ids, out = self._weights[op.table].values, self._shared.token_ids, self._buffers[op]
        added = None
        if op.positions:
            added = self._weights[op.positions].values, self._shared.positions
        self._add(lambda n: rows.look_up(table, ids, out, n, op.scale, added))

    def norm(self, op: ops.Norm) -> None:
        x, residual, out = self._buffers[op.x], self._residual(op), self._buffers[op]
        gains, bias = self._upload(op.gains), op.bias and self._upload(op.bias)
        num_runs = op.width // op.gains.size
        self._add(lambda n: rows.normalize(x, gains, bias, op.epsilon, residual, out, n, num_runs))

    def scale(self, op: ops.Scale) -> None:
        x, residual, out = self._buffers[op.x], self._residual(op), self._buffers[op]
        factor = self._weights.stored.scalar(op.factor)
        self._add(lambda n: rows.scale(x, factor, residual, out, n))

    def split(self, op: ops.Split) -> None:
        x, out = self._own(op.x, op.columns), self._own(op, range(op.width))
        self._add(lambda n: torch.mul(x[:n], 1, out=out[:n]))  # `copy_` might not be a kernel

    def gate(self, op: ops.Gate) -> None:
        x, residual, out = self._buffers[op.x], self._residual(op), self._buffers[op]
        gates, run = self._own(op.gates, range(op.gates.width)), op.width // op.gates.width
        self._add(lambda n: rows.scale(x, 1.0, residual, out, n, gates, op.activation, run))

    def linear(self, op: ops.Linear) -> None:
        x, weights, own = self._buffers[op.x], self._weights[op.matrix], op.matrix.columns
        residual, out = op.residual and self._own(op.residual, own), self._own(op, own)
        self._add(lambda n: matmul.multiply(x, weights, out, n, op.activation, residual))

    def head(self, op: ops.Head) -> None:
        x, weights, own = self._buffers[op.x], self._weights[op.matrix], op.matrix.columns
        out = self._own(op, own)
        self._add(lambda n: matmul.multiply(x, weights, out, n, op.activation))
        if cap := op.cap:
            self._add(lambda n: out[:n].mul_(cap))
        self._gather(self._buffers[op], own, op.width)

    def experts(self, op: ops.Experts) -> None:
        x, scores, count = self._buffers[op.x], self._buffers[op.scores], op.num_active
        counts, picks, shares, inner, results = self._experts_scratch(op)
        by_row, by_pick = matmul.Routes(counts, picks, count), matmul.Routes(counts, picks, 1)
        vectors = op.gains and self._upload(op.gains), op.biases and self._upload(op.biases)
        self._add(lambda n: experts.route(scores, by_row, shares, op.renormalizes, n, *vectors))

        ups, own = self._weights[op.ups], op.ups[0].columns
        gated = inner[:, own.start : own.stop]
        self._add(lambda n: matmul.multiply(x, ups, gated, n * count, op.activation, routes=by_row))
        self._gather(inner, own, op.ups[0].width, rows_per_token=count)

        downs, own = self._weights[op.downs], op.downs[0].columns
        parts, out = results[:, own.start : own.stop], self._own(op, own)
        residual = op.residual and self._own(op.residual, own)
        self._add(lambda n: matmul.multiply(inner, downs, parts, n * count, routes=by_pick))
        self._add(lambda n: experts.combine(parts, shares, residual, out, counts, n))

    def rotate_and_store(self, op: ops.RotateAndStore) -> None:
        shared, qkv, memory = self._shared, self._buffers[op], op.memory
        gains = torch.stack([self._upload(x) for x in op.gains]) if op.gains else None
        angles, slots = (
            op.rope and self._angles_for(op.rope),
            shared.slots[memory.group if memory else 0],
        )
        queries = shared.queries[len(op.heads), op.head_size]

        def launch(n: int) -> None:  # the cache is allocated last of all
            tensors = angles, slots, queries, memory and shared.pages_of(memory)
            rope.rotate_and_store(qkv, gains, op.epsilon, *tensors, op.head_size, n)

        self._add(launch)

    def attend(self, op: ops.Attend) -> None:
        shared, memory = self._shared, op.memory
        sinks = op.sinks and self._upload(op.sinks)[op.heads.start : op.heads.stop].clone()
        directory, out = shared.directory(Reader(memory, len(op.heads))), self._own(op, op.columns)
        queries = shared.queries[len(op.heads), memory.head_size]

        def launch(n: int) -> None:
            tensors = queries, shared.pages_of(memory), sinks, shared.words, directory, out
            attention.attend(
                *tensors, shared.partials, op.scale, memory.window, memory.head_size, n
            )

        self._add(launch)

    def convolve(self, op: ops.Convolve) -> None:
        shared, offset, taps = self._shared, self._offsets[op], self._upload(op.taps)
        layer = self._buffers[op.x], taps.view(-1, op.width), op.activation, self._buffers[op]
        tasks = shared.words, shared.state_directory, shared.row_runs
        self._add(lambda n: recurrent.convolve(*layer, *tasks, shared.states, offset, n))

    def scan(self, op: ops.Scan) -> None:
        shared, offset = self._shared, self._offsets[op]
        settings = torch.stack([self._upload(op.rates), self._upload(op.biases)])
        inputs = self._buffers[op.x], self._buffers[op.gates], settings, op.shape, op.heads
        rest = self._buffers[op], shared.words, shared.state_directory
        self._add(lambda n: recurrent.scan(*inputs, *rest, shared.states, offset, n))

    def gather(self, op: ops.Gather) -> None:
        self._gather(self._buffers[op], op.own, op.width)

    def select(self, op: ops.Select) -> None:
        x, indices, out = self._buffers[op.x], self._shared.read_rows, self._buffers[op]
        self._add(lambda n: rows.look_up(x, indices, out, n))

    def _allocate(self, shape: _Shape) -> Tensor:
        """Returns rows that are padded with zeros, which nothing writes."""
        return self._device.zeros(shape.max_rows, padded(shape.width), dtype=shape.dtype)

    def _own(self, op: ops.Op, columns: range) -> Tensor:
        return self._buffers[op][:, columns.start : columns.stop]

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
                self._compute_angles(settings.frequencies, settings.amplitude, both[0])
                self._compute_angles(settings.long_frequencies, settings.amplitude, both[1])
                flat = out.flatten(1)
                self._add(lambda n: rows.look_up(both, indices, flat, n))
            else:
                self._compute_angles(settings.frequencies, settings.amplitude, out)
        return self._angles.get(settings)

    def _compute_angles(self, frequencies: Sequence[float], amplitude: float, out: Tensor) -> None:
        given = self._shared.positions, self._device.copy_of(np.array(frequencies, np.float32))
        self._add(lambda n: rope.compute_angles(*given, amplitude, out, n))

    def _experts_scratch(self, op: ops.Experts) -> tuple[Tensor, ...]:
        """Returns the routes, the shares and the two products' results, which like layers share."""
        num_experts, inner_width, max_rows = len(op.ups), op.ups[0].width, self._shared.max_rows
        if (key := (num_experts, op.num_active, inner_width, op.width)) not in self._scratch:
            zeros, max_picks = self._device.zeros, max_rows * op.num_active
            self._scratch[key] = (
                zeros(num_experts, dtype=torch.int32),
                zeros(num_experts, max_rows, dtype=torch.int32),
                zeros(max_rows, op.num_active),
                self._allocate(_Shape(max_picks, inner_width, self._input_type)),
                self._allocate(_Shape(max_picks, op.width, torch.float32)),
            )
        return self._scratch[key]


KERNELS: dict[type[ops.Op], Callable[[Lowering, Any], None]] = {
    ops.Embed: Lowering.embed,
    ops.Norm: Lowering.norm,
    ops.Scale: Lowering.scale,
    ops.Split: Lowering.split,
    ops.Gate: Lowering.gate,
    ops.Linear: Lowering.linear,
    ops.Experts: Lowering.experts,
    ops.RotateAndStore: Lowering.rotate_and_store,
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
        for name, x in vars(op).items():
            if isinstance(x, ops.Op) and not (
                passes_on or (isinstance(op, _PRODUCTS) and name == "x")
            ):
                wide.add(owner_of(x))
    return set(map(owner_of, graph.ops)) - wide


def _round_shared_inputs(graph: Graph) -> Graph:
    """Gives a product its own copy of an input that is also needed in fp32, as a residual is."""
    narrow, copy_of = _only_multiplied(graph), functools.cache(lambda x: ops.Scale(x, 1.0))
    new: dict[ops.Op, ops.Op] = {}
    for op in graph.ops:
        new[op] = rewired(op, new)
        if isinstance(op, _PRODUCTS) and owner_of(op.x) not in narrow:
            new[op] = changed(new[op], x=copy_of(new[op.x]))
    return graph.with_head(new[graph.head])
