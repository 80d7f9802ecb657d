"""Records the forward pass as launches over fixed buffers, each reused once its value is dead."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep.backends.cuda.buffers import Buffers
from lockstep.backends.cuda.kernels import attention, experts, matmul, rope, rows
from lockstep.backends.cuda.team import Team
from lockstep.backends.cuda.weights import FLOAT_TYPES, DeviceWeights, expert_stacks, padded
from lockstep.models.forward import forward
from lockstep.models.rope import Rope
from lockstep.models.spec import Attention, Matrix, Mixture, ModelSpec, Norm

Op = Callable[[int], None]  # takes the number of rows


def record(
    spec: ModelSpec, weights: DeviceWeights, buffers: Buffers, team: Team
) -> tuple[list[Op], list[Op], Tensor]:
    """The ops for all of a step's rows, those for some rows that are read, and the logits."""
    recorder = _Recorder(spec, weights, buffers, team)
    forward(spec, recorder)
    recorder.assign_buffers()
    ops, count = recorder.ops, recorder.num_body_ops
    return ops[:count], ops[count:], recorder.logits.own(range(spec.head.num_outputs))


@dataclass(eq=False)
class _Value:
    width: int
    dtype: torch.dtype
    max_rows: int
    first_use: int  # indices into the ops
    last_use: int | None  # None if it has to last
    buffer: Tensor = None  # padded with columns of zeros, which nothing writes

    def own(self, columns: range) -> Tensor:
        return self.buffer[:, columns.start : columns.stop]


class _Recorder:
    """No op may refer to it, a cycle that would keep the device's memory taken."""

    def __init__(
        self, spec: ModelSpec, weights: DeviceWeights, buffers: Buffers, team: Team
    ) -> None:
        self._spec, self._weights, self._buffers, self._team = spec, weights, buffers, team
        self._stored, self._device = weights.stored, buffers.device
        self._input_type = FLOAT_TYPES[weights.input_format]
        self._max_rows = buffers.max_rows
        self._values: list[_Value] = []
        self._angles: dict[Rope, Tensor] = {}
        self._routing: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}
        self._num_layers = 0
        self.ops: list[Op] = []
        self.num_body_ops = 0
        self.logits: _Value

    def embed(self, tokens: Matrix, scale: float, positions: Matrix | None) -> _Value:
        table, ids = self._weights[tokens].values, self._buffers.token_ids
        added = (self._weights[positions].values, self._buffers.positions) if positions else None
        out = self._new(tokens.num_inputs)
        self._add(lambda n: rows.look_up(table, ids, out.buffer, n, scale, added))
        return out

    def normalize(self, x: _Value, norm: Norm, residual: _Value | None = None) -> _Value:
        gains, bias = self._device.copy_of(self._stored.gains(norm, x.width)), None
        if norm.centered:
            bias = self._device.copy_of(self._stored.vector(f"{norm.module}.bias", x.width))
        out = self._new(x.width, is_multiplied=residual is None)

        def op(n: int) -> None:
            added = residual and residual.buffer
            rows.normalize(x.buffer, gains, bias, norm.epsilon, added, out.buffer, n)

        self._add(op, x, residual)
        return out

    def linear(
        self,
        x: _Value,
        matrix: Matrix,
        activation: str = "identity",
        residual: _Value | None = None,
    ) -> _Value:
        weights = self._weights[matrix]
        own = range(matrix.num_kept) if matrix.by_heads else matrix.columns
        out = self._new(len(own) if matrix.by_heads else matrix.width, activation != "identity")

        def op(n: int) -> None:
            added = residual and residual.own(own)
            matmul.multiply(x.buffer, weights, out.own(own), n, activation, added)

        self._add(op, x, residual)
        return self._gather(out, own)

    def mix(self, x: _Value, mixture: Mixture, activation: str, residual: _Value) -> _Value:
        scores, count = self.linear(x, mixture.router), mixture.num_active
        counts, picks, shares = self._routing_for(len(mixture.experts), count)
        by_row, by_pick = matmul.Routes(counts, picks, count), matmul.Routes(counts, picks, 1)
        self._add(
            lambda n: experts.route(scores.buffer, by_row, shares, mixture.renormalizes, n), scores
        )

        def multiply(
            x: _Value, stack: tuple[Matrix, ...], routes: matmul.Routes, by: str
        ) -> _Value:
            weights, own = self._weights[stack], stack[0].columns
            out = self._new(stack[0].width, by != "identity", count)
            self._add(
                lambda n: matmul.multiply(
                    x.buffer, weights, out.own(own), n * count, by, routes=routes
                ),
                x,
            )
            return out

        ups, downs = expert_stacks(mixture)
        inner = self._gather(multiply(x, ups, by_row, activation), ups[0].columns, count)
        results, own = multiply(inner, downs, by_pick, "identity"), downs[0].columns
        out = self._new(x.width)

        def combine(n: int) -> None:
            experts.combine(results.own(own), shares, residual.own(own), out.own(own), counts, n)

        self._add(combine, results, residual)
        return self._gather(out, own)

    def attend(self, qkv: _Value, settings: Attention) -> _Value:
        buffers, layer, size = self._buffers, self._num_layers, self._spec.head_size
        self._num_layers += 1
        heads, _ = self._spec.own_heads
        own = range(heads.start * size, heads.stop * size)
        angles = settings.rope and self._angles_for(settings.rope)
        gains, epsilon, sinks = None, 0.0, None
        if norms := settings.head_norms:
            gains = self._device.copy_of(np.stack([self._stored.gains(x, size) for x in norms]))
            epsilon = norms[0].epsilon
        if settings.sinks:
            sinks = self._stored.vector(settings.sinks, self._spec.num_heads)[heads]
            sinks = self._device.copy_of(sinks)
        queries, slots = buffers.queries, buffers.slots
        directory = buffers.directory(window := settings.window)
        out = self._new(self._spec.num_heads * size, is_multiplied=True)

        def op(n: int) -> None:
            cache = buffers.cache[layer]
            rope.rotate_and_store(
                qkv.buffer, gains, epsilon, angles, slots, queries, cache, size, n
            )
            tensors = queries, cache, sinks, buffers.words, directory, out.own(own)
            attention.attend(*tensors, buffers.partials, settings.scale, window, size, n)

        self._add(op, qkv)
        return self._gather(out, own)

    def select(self, x: _Value) -> _Value:
        self.num_body_ops = self.num_body_ops or len(self.ops)
        self._max_rows, indices = self._buffers.max_read_rows, self._buffers.read_rows
        out = self._new(x.width, x.dtype != torch.float32)
        self._add(lambda n: rows.look_up(x.buffer, indices, out.buffer, n))
        x.last_use = None  # its rows may be read in several slices
        return out

    def head(self, x: _Value, matrix: Matrix) -> None:
        self.logits = self.linear(x, matrix)

    def assign_buffers(self) -> None:
        holders: defaultdict[object, list[_Value]] = defaultdict(list)
        for value in self._values:
            alike = holders[value.width, value.dtype, value.max_rows]
            dead = [x for x in alike if x.last_use is not None and x.last_use < value.first_use]
            if dead:
                alike.remove(dead[0])
                value.buffer = dead[0].buffer
            else:
                shape = value.max_rows, padded(value.width)
                value.buffer = self._device.zeros(*shape, dtype=value.dtype)
            alike.append(value)

    def _new(self, width: int, is_multiplied: bool = False, rows_per_token: int = 1) -> _Value:
        """The result of the next op."""
        dtype, now = self._input_type if is_multiplied else torch.float32, len(self.ops)
        self._values.append(_Value(width, dtype, self._max_rows * rows_per_token, now, now))
        return self._values[-1]

    def _add(self, op: Op, *inputs: _Value | None) -> None:
        for value in filter(None, inputs):
            value.last_use = len(self.ops)
        self.ops.append(op)

    def _gather(self, value: _Value, own: range, rows_per_token: int = 1) -> _Value:
        """Completes it in place, if other ranks compute some of it."""
        if len(own) < value.width:
            gather = self._team.plan_gather(own, value.max_rows, value.dtype)
            self._add(lambda n: gather(value.buffer[: n * rows_per_token]), value)
        return value

    def _angles_for(self, settings: Rope) -> Tensor | None:
        if settings not in self._angles and settings.frequencies:
            out = self._device.zeros(self._max_rows, 2, len(settings.frequencies))
            self._angles[settings] = out
            if settings.long_frequencies:  # every row gets both sets, and then takes its own
                both, indices = self._device.zeros(2, *out.shape), self._buffers.angle_rows
                self._compute_angles(settings.frequencies, settings.amplitude, both[0])
                self._compute_angles(settings.long_frequencies, settings.amplitude, both[1])
                flat = out.flatten(1)
                self._add(lambda n: rows.look_up(both, indices, flat, n))
            else:
                self._compute_angles(settings.frequencies, settings.amplitude, out)
        return self._angles.get(settings)

    def _compute_angles(self, frequencies: Sequence[float], amplitude: float, out: Tensor) -> None:
        given = self._buffers.positions, self._device.copy_of(np.array(frequencies, np.float32))
        self._add(lambda n: rope.compute_angles(*given, amplitude, out, n))

    def _routing_for(self, num_experts: int, num_active: int) -> tuple[Tensor, Tensor, Tensor]:
        if (key := (num_experts, num_active)) not in self._routing:
            zeros, max_rows = self._device.zeros, self._buffers.max_rows
            self._routing[key] = (
                zeros(num_experts, dtype=torch.int32),
                zeros(num_experts, max_rows, dtype=torch.int32),
                zeros(max_rows, num_active),
            )
        return self._routing[key]
