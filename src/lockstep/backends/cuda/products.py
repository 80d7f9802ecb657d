"""Plans the launches of a product, with floats on the tensor cores or with the CPU's bits."""

from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.backends.cuda.device import Device
from lockstep.backends.cuda.kernels import exact_matmul, matmul
from lockstep.backends.cuda.kernels.levels import BLOCK, Levels, Rounded
from lockstep.backends.cuda.weights import DeviceWeights, Stack, padded

Launch = Callable[[int], object]  # takes the number of rows


class Products:
    def __init__(self, weights: DeviceWeights, device: Device) -> None:
        self._weights, self._device = weights, device
        self._rounded: dict[tuple[int, ...], Rounded] = {}

    def plan(
        self,
        x: Tensor,
        stack: Stack,
        out: Tensor,
        activation: str = "identity",
        residual: Tensor | None = None,
        routes: matmul.Routes | None = None,
        picks_per_row: int = 1,
    ) -> list[Launch]:
        """Returns a launch for each piece. If gates and values are apart, there are two."""
        launches, column = [], 0
        for index, piece in enumerate(self._weights[stack]):
            own = slice(column, column + piece.width)
            column += 0 if stack[0].gated else piece.width
            ending = activation, None if residual is None else residual[:, own], routes
            if multiplies := stack[0].gated and index > 0:
                ending = _BESIDE_GATE.get(activation, "identity"), out, routes
            launches.append(
                self._launch_of(x, piece, out[:, own], ending, multiplies, picks_per_row)
            )
        return launches

    def _launch_of(
        self,
        x: Tensor,
        weights: matmul.Weights | Levels,
        out: Tensor,
        ending: tuple[str, Tensor | None, matmul.Routes | None],
        multiplies: bool,
        count: int,
    ) -> Launch:
        if isinstance(weights, matmul.Weights) and not self._weights.is_exact:
            return lambda n: matmul.multiply(x, weights, out, n * count, *ending)
        rounded = self._room_for(x, weights, out) if isinstance(weights, Levels) else None
        return lambda n: exact_matmul.multiply(
            x, weights, rounded, out, n * count, *ending, multiplies
        )

    def _room_for(self, x: Tensor, weights: Levels, out: Tensor) -> Rounded:
        """Products run one after the other, so like ones share it."""
        num_rows = len(x if weights.input_scales is None else out)
        depth, run = padded(weights.depth, BLOCK), weights.encoding.run
        if (key := (num_rows, depth, run)) not in self._rounded:
            levels = self._device.zeros(num_rows, depth, dtype=torch.int8)
            self._rounded[key] = Rounded(
                levels, *(self._device.zeros(depth // run, num_rows) for _ in range(2))
            )
        return self._rounded[key]


_BESIDE_GATE = {"capped_silu": "capped_plus_one"}
