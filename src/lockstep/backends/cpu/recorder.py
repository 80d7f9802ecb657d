"""Records the forward pass into a native program, reusing each buffer once its value is dead."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lockstep import _native
from lockstep.backends.cpu.weights import PackedWeights
from lockstep.models.forward import forward
from lockstep.models.spec import Attention, Matrix, Mixture, ModelSpec, Norm


def attention_shape(spec: ModelSpec) -> _native.AttentionShape:
    heads, kv_heads = spec.own_heads
    return _native.AttentionShape(len(spec.layers), len(heads), len(kv_heads), spec.head_size)


def record(
    spec: ModelSpec,
    weights: PackedWeights,
    runtime: _native.Runtime,
    kv_format: _native.Format,
    num_pages: int,
    group: _native.RankGroup | None,
) -> tuple[_native.Program, list[Matrix]]:
    """The program, and the matrices that it multiplies, in order."""
    program = _native.Program(runtime, attention_shape(spec), kv_format, num_pages, group)
    recorder = _Recorder(spec, weights, program)
    forward(spec, recorder)
    recorder.emit()
    return program, recorder.products


@dataclass(eq=False)
class _Value:
    width: int
    last_use: int = 0  # an index into the ops
    buffer: int = 0  # assigned just before the value's op is emitted


class _Recorder:
    def __init__(self, spec: ModelSpec, weights: PackedWeights, program: _native.Program) -> None:
        self._spec = spec
        self._weights, self._stored = weights, weights.stored
        self._program = program
        self._ops: list[tuple[_Value, list[_Value], Callable[[int], None]]] = []
        self._head: tuple[_Value, _native.Linear, int]
        self.products: list[Matrix] = []

    def embed(self, tokens: Matrix, scale: float, positions: Matrix | None) -> _Value:
        table = self._weights[tokens], tokens.columns.start, tokens.num_outputs, scale
        others = self._weights[positions] if positions else None
        return self._add(
            tokens.num_inputs, [], lambda out: self._program.add_embedding(*table, others, out)
        )

    def normalize(self, x: _Value, norm: Norm, residual: _Value | None = None) -> _Value:
        weight = self._stored.gains(norm, x.width)
        bias = np.zeros_like(weight)
        if norm.centered:
            bias = self._stored.vector(f"{norm.module}.bias", x.width)
        settings = weight, bias, norm.epsilon, norm.centered
        return self._add(
            x.width,
            [x, residual],
            lambda out: self._program.add_norm(x.buffer, *settings, _buffer_of(residual), out),
        )

    def linear(
        self,
        x: _Value,
        matrix: Matrix,
        activation: str = "identity",
        residual: _Value | None = None,
    ) -> _Value:
        width = matrix.num_kept if matrix.by_heads else matrix.width
        linears = self._linears(matrix, activation)
        if matrix.gated and len(linears) == 2:
            assert residual is None
            residual, linears = self._multiply(x, linears[:1], None, width), linears[1:]
        product = self._multiply(x, linears, residual, width)
        return product if matrix.by_heads else self._gather(product, matrix.columns)

    def mix(self, x: _Value, mixture: Mixture, activation: str, residual: _Value) -> _Value:
        scores = self.linear(x, mixture.router)
        mlps = [
            (self._linears(expert.up, activation), self._linears(expert.down)[0])
            for expert in mixture.experts
        ]
        inner, outer = (matrix.columns for matrix in mixture.experts[0].matrices)
        settings = mlps, mixture.num_active, mixture.renormalizes, _columns(inner), _columns(outer)
        mixed = self._add(
            x.width,
            [x, scores, residual],
            lambda out: self._program.add_mixture(
                x.buffer, scores.buffer, *settings, residual.buffer, out
            ),
        )
        return self._gather(mixed, outer)

    def attend(self, qkv: _Value, attention: Attention) -> _Value:
        num_heads, head_size = self._spec.num_heads, self._spec.head_size
        heads, _ = self._spec.own_heads
        columns = range(heads.start * head_size, heads.stop * head_size)
        settings = _native.AttentionLayer(attention.scale)
        settings.first_column = columns.start
        if rope := attention.rope:
            settings.set_rope(rope.frequencies, rope.amplitude)
            if rope.long_frequencies:
                settings.set_long_rope(rope.long_frequencies)
        if attention.window:
            settings.window = attention.window
        if attention.head_norms:
            settings.query_gains, settings.key_gains = (
                self._stored.gains(norm, head_size).tolist() for norm in attention.head_norms
            )
            settings.epsilon = attention.head_norms[0].epsilon
        if attention.sinks:
            settings.sinks = self._stored.vector(attention.sinks, num_heads)[heads].tolist()
        attended = self._add(
            num_heads * head_size,
            [qkv],
            lambda out: self._program.add_attention(qkv.buffer, settings, out),
        )
        return self._gather(attended, columns)

    def select(self, x: _Value) -> _Value:
        return self._add(x.width, [x], lambda out: self._program.add_selection(x.buffer, out))

    def head(self, x: _Value, matrix: Matrix) -> None:
        x.last_use = len(self._ops)
        self._head = x, self._linears(matrix)[0], matrix.num_outputs

    def emit(self) -> None:
        spare: defaultdict[int, list[int]] = defaultdict(list)
        for index, (output, inputs, emit_op) in enumerate(self._ops):
            buffers = spare[output.width]
            output.buffer = buffers.pop() if buffers else self._program.add_buffer(output.width)
            emit_op(output.buffer)
            for value in dict.fromkeys(inputs):
                if value.last_use == index:
                    spare[value.width].append(value.buffer)
        self._ops.clear()  # they refer to the recorder, a cycle that would keep the weights alive
        x, head, num_logits = self._head
        self._program.set_head(x.buffer, head, num_logits)

    def _linears(self, matrix: Matrix, activation_name: str = "identity") -> list[_native.Linear]:
        """One for each piece. If gates and values are apart, the second multiplies the first."""
        pieces, activation = self._weights.pieces(matrix), _native.Activation[activation_name]
        self.products += pieces
        linears: list[_native.Linear] = []
        column = 0 if matrix.by_heads else matrix.columns.start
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

    def _multiply(
        self, x: _Value, linears: list[_native.Linear], residual: _Value | None, width: int
    ) -> _Value:
        def emit(output: int) -> None:
            for linear in linears:
                self._program.add_linear(x.buffer, linear, _buffer_of(residual), output)

        return self._add(width, [x, residual], emit)

    def _gather(self, value: _Value, own: range) -> _Value:
        """Completes the last op's value in place, if other ranks compute some of it."""
        output, inputs, emit_op = self._ops[-1]

        def emit(buffer: int) -> None:
            emit_op(buffer)
            self._program.add_gather(buffer, _columns(own))

        if len(own) < value.width:
            self._ops[-1] = output, inputs, emit
        return value

    def _add(self, width: int, inputs: list[_Value | None], emit: Callable[[int], None]) -> _Value:
        given = [value for value in inputs if value is not None]
        for value in given:
            value.last_use = len(self._ops)
        output = _Value(width)
        self._ops.append((output, given, emit))
        return output


def _columns(own: range) -> _native.Columns:
    return _native.Columns(own.start, own.stop)


def _buffer_of(value: _Value | None) -> int | None:
    return None if value is None else value.buffer
