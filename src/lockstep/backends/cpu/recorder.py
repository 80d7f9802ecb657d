"""Records the forward pass into a native program, reusing each buffer once its value is dead."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lockstep import _native
from lockstep.backends.cpu.weights import PackedWeights
from lockstep.models.forward import forward
from lockstep.models.spec import Matrix, ModelSpec, Norm


def attention_shape(spec: ModelSpec) -> _native.AttentionShape:
    return _native.AttentionShape(
        len(spec.layers), spec.num_heads, spec.num_kv_heads, spec.head_size
    )


def record(
    spec: ModelSpec,
    weights: PackedWeights,
    runtime: _native.Runtime,
    kv_format: _native.Format,
    num_pages: int,
) -> tuple[_native.Program, list[Matrix]]:
    """The program, and the matrices that it multiplies, in order."""
    frequencies, amplitude = (spec.rope.frequencies, spec.rope.amplitude) if spec.rope else ((), 1)
    program = _native.Program(
        runtime, attention_shape(spec), frequencies, amplitude, kv_format, num_pages
    )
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
        self._weights = weights
        self._program = program
        self._ops: list[tuple[_Value, list[_Value], Callable[[int], None]]] = []
        self._head: tuple[_Value, Matrix]
        self.products: list[Matrix] = []

    def embed(self, tokens: Matrix, positions: Matrix | None) -> _Value:
        tables = self._weights[tokens], None if positions is None else self._weights[positions]
        return self._add(
            tokens.num_inputs, [], lambda out: self._program.add_embedding(*tables, out)
        )

    def normalize(self, x: _Value, norm: Norm) -> _Value:
        weight = self._weights.vector(f"{norm.module}.weight", x.width)
        bias = np.zeros_like(weight)
        if norm.centered:
            bias = self._weights.vector(f"{norm.module}.bias", x.width)
        settings = weight, bias, norm.epsilon, norm.centered
        return self._add(x.width, [x], lambda out: self._program.add_norm(x.buffer, *settings, out))

    def linear(
        self,
        x: _Value,
        matrix: Matrix,
        activation: str = "identity",
        residual: _Value | None = None,
    ) -> _Value:
        pieces = self._weights.pieces(matrix)
        if matrix.gated and len(pieces) == 2:
            assert residual is None
            gates = self._multiply(x, pieces[:1], activation, None)
            return self._multiply(x, pieces[1:], "identity", gates, multiplies_residual=True)
        return self._multiply(x, pieces, activation, residual)

    def attend(self, qkv: _Value, layer: int, scale: float) -> _Value:
        width = self._spec.num_heads * self._spec.head_size
        return self._add(
            width, [qkv], lambda out: self._program.add_attention(qkv.buffer, layer, scale, out)
        )

    def select(self, x: _Value) -> _Value:
        return self._add(x.width, [x], lambda out: self._program.add_selection(x.buffer, out))

    def head(self, x: _Value, matrix: Matrix) -> None:
        x.last_use = len(self._ops)
        self._head = x, matrix
        self.products.append(matrix)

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
        x, matrix = self._head
        self._program.set_head(x.buffer, self._weights[matrix])

    def _multiply(
        self,
        x: _Value,
        pieces: list[Matrix],
        activation: str,
        residual: _Value | None,
        multiplies_residual: bool = False,
    ) -> _Value:
        self.products += pieces
        widths = [piece.num_outputs // (2 if piece.gated else 1) for piece in pieces]

        def emit(output: int) -> None:
            for index, piece in enumerate(pieces):
                self._program.add_linear(
                    x.buffer,
                    self._weights[piece],
                    self._weights.bias(piece),
                    _native.Activation[activation],
                    piece.gated,
                    None if residual is None else residual.buffer,
                    output,
                    multiplies_residual,
                    first_column=sum(widths[:index]),
                )

        return self._add(sum(widths), [x] if residual is None else [x, residual], emit)

    def _add(self, width: int, inputs: list[_Value], emit: Callable[[int], None]) -> _Value:
        for value in inputs:
            value.last_use = len(self._ops)
        output = _Value(width)
        self._ops.append((output, inputs, emit))
        return output
