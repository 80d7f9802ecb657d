"""A quantised matrix in safetensors, whichever program wrote it.

Its levels go to the integer kernels as they are if one of GGUF's types can hold them. Otherwise
they are widened to floats, which each back end narrows in its own way.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lockstep.base.errors import ModelError
from lockstep.checkpoint.tensors import BLOCKS, Tensor

Bytes = NDArray[np.uint8]

_UNIT = 32  # weights that share a scale in GGUF's types
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_FP4_BLOCKS = {"nvfp4": (16, "f8_e4m3"), "mxfp4": (32, "u8")}


@dataclass(frozen=True)
class Quantized:
    """A weight is `factor * scale * (level - zero)`. Slicing it gives some rows as a `Tensor`."""

    stored: Tensor  # whose bytes the levels are in
    shape: tuple[int, int]
    kind: Literal["int4", "int8", "fp4", "fp8"]
    read_levels: Callable[[slice], Bytes]  # of some rows, in order; integers are unsigned
    scales: Tensor  # one for each block
    block: tuple[int, int]  # its rows and inputs
    read_zeros: Callable[[], Bytes] | None = None  # for each block, unless it is the middle level
    groups: NDArray[np.int32] | None = None  # each input's block, if they are not in order
    factor: float = 1.0
    may_keep_levels: bool = True

    @property
    def name(self) -> str:
        return self.stored.name

    @cached_property
    def dtype(self) -> str:
        """Returns the type of its slices."""
        depth, (_, size) = self.shape[1], self.block
        if not self.may_keep_levels or self.groups is not None or self.kind == "fp8":
            return "f32"
        if self.kind == "fp4":
            fitting = (x for x, own in _FP4_BLOCKS.items() if own == (size, self.scales.dtype))
            return next((x for x in fitting if depth % BLOCKS[x.upper()][0] == 0), "f32")
        if depth % _UNIT or size % _UNIT:
            return "f32"
        is_symmetric = not self.read_zeros or (self.read_zeros() == self._middle).all()
        if self.kind == "int4":
            return "q4_0" if is_symmetric else "q4_1"
        return "q8_0" if is_symmetric else "f32"

    @property
    def is_widened(self) -> bool:
        return self.dtype == "f32"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Tensor:
        levels = np.ascontiguousarray(self.read_levels(rows))
        blocks = np.arange(len(self))[rows] // self.block[0]
        stored_scales = replace(self.scales, array=self.scales.array[blocks])
        scales = stored_scales.to_floats()
        if self.is_widened:
            floats = self._finite(self._widen(levels, scales, blocks))
            return Tensor("f32", floats, self.stored.mapping, self.name, is_widened=True)
        if self.kind == "fp4":
            self._finite(scales * self.factor)
            if scales.min() < 0:
                raise ModelError(f"the weights are damaged: {self.scales.name} is negative")
            header = stored_scales.array
        else:
            fields = [scales, -scales * self._zeros(blocks)] if self.dtype == "q4_1" else [scales]
            units = np.arange(0, self.shape[1], _UNIT) // self.block[1]
            with np.errstate(over="ignore"):
                halves = self._finite(np.stack(fields, -1).astype("<f2"))
            header = np.ascontiguousarray(halves[:, units]).reshape(len(blocks), -1).view(np.uint8)
        return Tensor(self.dtype, levels, self.stored.mapping, self.name, header, self.factor)

    def release(self) -> None:
        self.stored.release()

    @property
    def _middle(self) -> int:
        return 8 if self.kind == "int4" else 128

    def _zeros(self, blocks: NDArray[np.int64]) -> Bytes:
        if self.read_zeros:
            return self.read_zeros()[blocks]
        return np.full((len(blocks), self.scales.array.shape[1]), self._middle, np.uint8)

    def _widen(
        self, levels: Bytes, scales: NDArray[np.float32], blocks: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        depth = self.shape[1]

        def spread(x: NDArray[np.generic]) -> NDArray[np.generic]:
            if self.groups is not None:
                return x.take(self.groups, 1)
            return x if x.shape[1] == 1 else x.repeat(self.block[1], 1)[:, :depth]

        levels = unpack(levels, 4 if self.kind.endswith("4") else 8)[:, :depth]
        if self.kind == "fp8":
            values = Tensor(self.stored.dtype, levels, self.stored.mapping, "").to_floats()
        elif self.kind == "fp4":
            values = _FP4[levels]
        else:
            values = np.subtract(levels, spread(self._zeros(blocks)), dtype=np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            np.multiply(values, spread(scales * np.float32(self.factor)), out=values)
        return values

    def _finite(self, values: NDArray[Any]) -> NDArray[Any]:
        if not np.isfinite(values).all():
            raise ModelError(f"the weights are damaged: {self.name} holds NaN or infinity")
        return values


def unpack(rows: Bytes, bits: int) -> Bytes:
    """Returns a byte for each level. A stored byte has the first of two in its low half."""
    return rows if bits == 8 else np.stack([rows & 15, rows >> 4], -1).reshape(len(rows), -1)
