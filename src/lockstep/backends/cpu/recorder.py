"""Records the forward pass into a native program, reusing each buffer once its value is dead."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lockstep import _native
from lockstep.backends.cpu.weights import PackedWeights
from lockstep.models.forward import forward
from lockstep.models.spec import Matrix, ModelSpec, Norm


def record(spec: ModelSpec, weights: PackedWeights, program: _native.Program) -> None:
    recorder = _Recorder(spec, weights, program)
    forward(spec, recorder)
    recorder.emit()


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
        def emit(output: int) -> None:
            self._program.add_linear(
                x.buffer,
                self._weights[matrix],
                self._weights.bias(matrix),
                _native.Activation[activation],
                matrix.gated,
                None if residual is None else residual.buffer,
                output,
            )

        width = matrix.num_outputs // 2 if matrix.gated else matrix.num_outputs
        return self._add(width, [x] if residual is None else [x, residual], emit)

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

    def _add(self, width: int, inputs: list[_Value], emit: Callable[[int], None]) -> _Value:
        for value in inputs:
            value.last_use = len(self._ops)
        output = _Value(width)
        self._ops.append((output, inputs, emit))
        return output
