"""Puts matrices on the device that the CPU has quantised, so that both hold the same weights."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep import _native
from lockstep.backends.cuda.device import Device
from lockstep.backends.cuda.kernels.levels import BLOCK, Encoding, Levels
from lockstep.backends.cuda.kernels.matmul import GATE_RUN
from lockstep.backends.stored import StoredWeights
from lockstep.graph.weights import Matrix

_PANEL_GATES = _native.PANEL_COLUMNS // 2


class HostWeights(Protocol):
    """A model's matrices, as the CPU multiplies them."""

    stored: StoredWeights

    def pieces(self, matrix: Matrix) -> list[Matrix]: ...
    def format_of(self, piece: Matrix) -> _native.Format: ...
    def unpack(self, piece: Matrix, depth: int) -> dict[str, NDArray[np.generic]]: ...


def count_bytes(format: _native.Format, num_outputs: int, depth: int) -> int:
    num_weights = num_outputs * (depth + -depth % BLOCK)
    scale_bytes = 4 * (1 + format.has_minimum) * num_weights // format.run
    return num_weights // (2 if format.table else 1) + scale_bytes


def load_levels(stack: Sequence[Matrix], host: HostWeights, device: Device) -> Levels:
    first, format = stack[0], host.format_of(stack[0])
    order = np.arange(host.stored.count_columns(first))
    if first.gated:  # the card alternates shorter runs of gates and values
        order = order.reshape(-1, 2, _PANEL_GATES // GATE_RUN, GATE_RUN).swapaxes(1, 2).ravel()
    columns = device.copy_of(order)
    tensors: dict[str, torch.Tensor] = {}
    for index, matrix in enumerate(stack):
        arrays = host.unpack(matrix, first.num_inputs + -first.num_inputs % BLOCK)
        for name, array in arrays.items():
            own = device.copy_of(array)
            if name not in tensors:
                tensors[name] = device.zeros(len(stack), *own.shape, dtype=own.dtype)
            if first.gated and not name.startswith("input"):
                own = own.index_select(0 if name == "values" else -1, columns)
            tensors[name][index] = own
    return Levels(
        bias=tensors.pop("bias", None),
        depth=first.num_inputs,
        width=len(first.columns),
        gated=first.gated,
        encoding=Encoding(format.run, format.has_binary_scales, tuple(format.table)),
        **tensors,
    )
