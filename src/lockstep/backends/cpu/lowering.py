"""Lowers a graph to a native program, by one table from op to kernel."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lockstep import _native
from lockstep.backends.ngrams import NgramTable
from lockstep.backends.stored import StoredWeights
from lockstep.engine.plan import Segment
from lockstep.graph import ops
from lockstep.graph.buffers import assign_buffers
from lockstep.graph.graph import Graph
from lockstep.graph.memory import layers_of, place_states, recurrent_layers
from lockstep.graph.weights import Matrix


class Weights(Protocol):
    stored: StoredWeights

    def pieces(self, matrix: Matrix) -> list[Matrix]: ...
    def table(self, matrix: Matrix) -> _native.Matrix: ...
    def __getitem__(self, matrix: Matrix) -> _native.Matrix: ...


def cache_layers(graph: Graph) -> list[_native.CacheLayer]:
    # No later step reads an encoder's keys, so all of its layers take the same place.
    layers = list(layers_of(graph).values())[: None if graph.is_causal else 1]
    return [
        _native.CacheLayer(x.group, x.num_heads, x.head_size, x.has_values, x.pool) for x in layers
    ]


def state_sizes(graph: Graph) -> dict[ops.Op, int]:
    """Returns how many floats each recurrent layer takes of a slot."""
    return {
        op: _native.Scan.state_floats(_scan_shape(op))
        if isinstance(op, ops.Scan)
        else _native.Convolution.state_floats(op.width, op.reach)
        for op in recurrent_layers(graph)
    }


class Lowering:
    def __init__(
        self, graph: Graph, weights: Weights, program: _native.Program, num_states: int
    ) -> None:
        """Adds the graph's ops to an empty program. With no `num_states`, that has them already."""
        self.products: list[Matrix] = []  # the matrices that it multiplies by, in order
        self._weights, self._stored, self.program = weights, weights.stored, program
        self._layers = {op: index * graph.is_causal for index, op in enumerate(layers_of(graph))}
        self._buffers = assign_buffers(graph, attrgetter("width"), program.add_buffer)
        sizes = state_sizes(graph)
        self._offsets = place_states(sizes)
        if sizes and num_states:
            program.add_states(num_states, sum(sizes.values()))
        self._body, self.gives_vectors = graph.body, graph.pool is not None
        self._handed_over = graph.last.hidden if isinstance(graph.last, ops.Head) else graph.last.x
        self._tables: list[NgramTable] = []
        for op in graph.ops:
            KERNELS[type(op)](self, op)

    def feed(self, segments: Sequence[Segment]) -> None:
        """Gives the first rank's program the rows that the host looks up for its next step."""
        for index, table in enumerate(self._tables):
            rows = table.read((x.tokens, x.start, x.stop) for x in segments)
            self.program.set_input(index, rows.ravel())
        if images := [rows for x in segments for rows in x.image_rows]:
            self.program.set_image_rows(np.concatenate(images).ravel())

    def read_hidden(self) -> NDArray[np.float32]:
        """Returns a copy of the last step's hidden states, or of its pooled vectors."""
        assert self._handed_over
        return self.program.read_buffer(self._buffers[self._handed_over])

    def embed(self, op: ops.Embed) -> None:
        table = self._weights.table(op.table), op.table.columns.start, op.table.num_outputs
        positions, types = (self._weights.table(x) if x else None for x in (op.positions, op.types))
        self.program.add_embedding(*table, op.scale, positions, self._buffers[op], types)

    def embed_ngrams(self, op: ops.EmbedNgrams) -> None:
        self._tables.append(self._stored.ngrams(op))
        self.program.add_input(self._buffers[op])

    def input(self, op: ops.Hidden | ops.Input) -> None:
        self.program.add_input(self._buffers[op])

    def image_rows(self, op: ops.ImageRows) -> None:
        self.program.add_image_rows(self._buffers[op], op.part, op.filler_id)

    def merge(self, op: ops.Merge) -> None:
        self.program.add_merge(self._buffers[op.x], op.side, self._buffers[op])

    def combine(self, op: ops.Combine) -> None:
        how, values = _native.Combination[op.how], self._stored.vector(op.vector).tolist()
        self.program.add_combination(self._buffers[op.x], how, values, self._buffers[op])

    def stored(self, op: ops.Stored) -> None:
        self._layers[op] = op.layer
        self.program.stay_at_stored_keys()

    def norm(self, op: ops.Norm) -> None:
        gains = self._stored.vector(op.gains)
        bias = self._stored.vector(op.bias) if op.bias else np.zeros_like(gains)
        settings = gains, bias, op.epsilon, op.bias is not None
        self.program.add_norm(self._buffers[op.x], *settings, *self._ending(op), op.run or 0)

    def scale(self, op: ops.Scale) -> None:
        factor = self._stored.scalar(op.factor)
        self.program.add_scale(self._buffers[op.x], factor, *self._ending(op))

    def take(self, op: ops.Take) -> None:
        sources = [self._buffers[x] for x in op.sources]
        pieces = [_native.Piece(sources[i], x.start, x.step, len(x)) for i, x in op.pieces]
        self.program.add_take(pieces, self._buffers[op])

    def sum(self, op: ops.Sum) -> None:
        self.program.add_sum(self._buffers[op.x], self._buffers[op])

    def match(self, op: ops.Match) -> None:
        self.program.add_match(*(self._buffers[x] for x in (op.keys, op.queries, op)))

    def gate(self, op: ops.Gate) -> None:
        inputs = self._buffers[op.x], self._buffers[op.gates]
        self.program.add_gate(*inputs, _native.Activation[op.activation], *self._ending(op))

    def linear(self, op: ops.Linear) -> None:
        residual, output = self._ending(op)
        for linear in self._linears(op.matrix, op.activation):
            self.program.add_linear(self._buffers[op.x], linear, residual, output)
            if op.matrix.gated:  # any second piece has the values, which multiply the gates
                residual = output

    def head_linear(self, op: ops.HeadLinear) -> None:
        linears = [self._linears(matrix)[0] for matrix in op.stack]
        x, output = self._buffers[op.x], self._buffers[op]
        self.program.add_head_linears(x, linears, op.heads.start, output)

    def experts(self, op: ops.Experts) -> None:
        mlps = [
            (self._linears(up, op.activation), self._linears(down)[0])
            for up, down in zip(op.ups, op.downs, strict=True)
        ]
        inputs = self._buffers[op.x], self._buffers[op.scores]
        columns = _columns(op.ups[0].columns), _columns(op.downs[0].columns)
        routing = _native.Routing(op.num_active, op.renormalizes)
        routing.gains = self._stored.vector(op.gains).tolist() if op.gains else []
        routing.biases = self._stored.vector(op.biases).tolist() if op.biases else []
        routing.epsilon = op.epsilon
        self.program.add_mixture(*inputs, mlps, routing, *columns, *self._ending(op))

    def rotate_and_store(self, op: ops.RotateAndStore) -> None:
        layer = _native.RotaryLayer(len(op.heads), op.head_size, self._layers.get(op))
        if rope := op.rope:
            own = _native.Rope(rope.frequencies, rope.amplitude, rope.long_frequencies)
            own.query_growth, own.growth_period = rope.query_growth, rope.growth_period
            own.delay, own.axes = rope.delay, rope.axes
            layer.rope = own
        layer.gains, layer.epsilon = [self._stored.vector(x).tolist() for x in op.gains], op.epsilon
        self.program.add_rotary(self._buffers[op], layer, is_selected=op not in self._body)

    def index(self, op: ops.Index) -> None:
        layer = self._layers[op.cache]
        self.program.add_index(self._buffers[op.queries], layer, self._buffers[op])

    def attend(self, op: ops.Attend) -> None:
        layer = _native.AttentionLayer(len(op.heads), self._layers[op.cache], op.scale)
        layer.first_column, layer.is_causal = op.columns.start, op.is_causal
        layer.sees_spans = op.sees_images
        if op.memory.window:
            layer.window = op.memory.window
        if op.sinks:
            layer.sinks = self._stored.vector(op.sinks)[op.heads].tolist()
        selection = None
        if index := op.selection:
            selection = self._buffers[index]
            layer.num_selected, layer.pool = index.num_selected, index.memory.pool
        queries, output = self._buffers[op.queries], self._buffers[op]
        self.program.add_attention(queries, layer, output, op not in self._body, selection)

    def convolve(self, op: ops.Convolve) -> None:
        taps, activation = self._stored.convolution(op), _native.Activation[op.activation]
        layer = _native.Convolution(taps, op.width, op.dilation, activation, self._offsets[op])
        self.program.add_convolution(self._buffers[op.x], layer, self._buffers[op])

    def scan(self, op: ops.Scan) -> None:
        rates, biases = (self._stored.vector(x).tolist() for x in (op.rates, op.biases))
        skips = self._stored.vector(op.skips).tolist() if op.skips else []
        layer = _native.Scan(_scan_shape(op), rates, biases, skips, self._offsets[op])
        inputs = self._buffers[op.x], self._buffers[op.gates]
        self.program.add_scan(*inputs, layer, self._buffers[op])

    def gather(self, op: ops.Gather) -> None:
        self.program.add_gather(self._buffers[op], _columns(op.own))

    def select(self, op: ops.Select) -> None:
        self.program.add_selection(self._buffers[op.x], self._buffers[op])

    def pool(self, op: ops.Pool) -> None:
        self.program.add_pooling(self._buffers[op.x], _native.Pooling[op.mode], self._buffers[op])

    def head(self, op: ops.Head) -> None:
        (linear,) = self._linears(op.matrix, op.activation)
        self.program.set_head(self._buffers[op.x], linear, op.width, op.cap or 1)

    def _ending(
        self, op: ops.Norm | ops.Scale | ops.Gate | ops.Linear | ops.Experts
    ) -> tuple[int | None, int]:
        """Returns the buffers of the residual and of the output."""
        return self._buffers[op.residual] if op.residual else None, self._buffers[op]

    def _linears(self, matrix: Matrix, activation_name: str = "identity") -> list[_native.Linear]:
        """Returns a product for each piece. If gates and values are apart, there are two."""
        pieces, activation = self._weights.pieces(matrix), _native.Activation[activation_name]
        self.products += pieces
        linears: list[_native.Linear] = []
        column = matrix.columns.start
        for piece in pieces:
            weights = self._weights[piece], self._stored.bias(piece)
            if matrix.gated and linears:
                linear = _native.Linear(
                    *weights, activation.beside_gate, multiplies_residual=True, first_column=column
                )
            else:
                linear = _native.Linear(*weights, activation, piece.gated, first_column=column)
            linears.append(linear)
            column += 0 if matrix.gated else piece.num_kept
        return linears


KERNELS: dict[type[ops.Op], Callable[[Lowering, Any], None]] = {
    ops.Embed: Lowering.embed,
    ops.EmbedNgrams: Lowering.embed_ngrams,
    ops.Hidden: Lowering.input,
    ops.Input: Lowering.input,
    ops.ImageRows: Lowering.image_rows,
    ops.Merge: Lowering.merge,
    ops.Combine: Lowering.combine,
    ops.Stored: Lowering.stored,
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
    ops.Pool: Lowering.pool,
    ops.Output: lambda *_: None,
}


def _scan_shape(op: ops.Scan) -> _native.ScanShape:
    return _native.ScanShape(*op.shape, _columns(op.heads))


def _columns(own: range) -> _native.Columns:
    return _native.Columns(own.start, own.stop)
