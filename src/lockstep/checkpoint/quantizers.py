"""Finds a quantised matrix among the tensors, as each of the usual programs lays it out.

FP8, int8            weight, and weight_scale or weight_scale_inv
ModelOpt's NVFP4     weight, weight_scale and weight_scale_2
compressed-tensors   weight_packed, weight_scale, and any zero point, order or global scale
GPTQ and AWQ         qweight, qzeros, scales, and in GPTQ g_idx
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lockstep.base.errors import ModelError
from lockstep.checkpoint.quantized import Bytes, Quantized, unpack
from lockstep.checkpoint.tensors import FLOATS, Tensor, Tensors

_LEVEL_TYPES = "F8_E4M3", "F8_E5M2", "I8", "U8"
_SCALE_TYPES = *FLOATS, "F8_E4M3", "F8_E8M0", "U8"
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of eight neighbouring outputs


def is_quantized(tensors: Tensors, name: str) -> bool:
    if entry := tensors.entry(name):
        return entry.dtype in _LEVEL_TYPES
    return f"{name}_packed" in tensors or f"{name.removesuffix('weight')}qweight" in tensors


def read_quantized(
    tensors: Tensors, name: str, shape: tuple[int, int], expert: tuple[int, int] | None = None
) -> Quantized:
    """`name` is the matrix's as floats. `expert` is its index in a stack, and the stack's size."""
    reader = _Reader(tensors, name, shape, expert)
    if name in tensors:
        return reader.scaled()
    if f"{name}_packed" in tensors:
        return reader.packed()
    return reader.by_inputs()


class _Reader:
    def __init__(
        self, tensors: Tensors, name: str, shape: tuple[int, int], expert: tuple[int, int] | None
    ) -> None:
        self._tensors, self._name, self._shape, self._expert = tensors, name, shape, expert

    def scaled(self) -> Quantized:
        name, (num_rows, depth) = self._name, self._shape
        stored = self._get(name, *_LEVEL_TYPES)
        self._check(stored, (num_rows, depth // 2 if stored.dtype == "u8" else depth))
        scales = f"{name}_scale_inv" if f"{name}_scale_inv" in self._tensors else f"{name}_scale"
        whole = self._with_scales(stored, self._get(scales, *_SCALE_TYPES))
        if stored.dtype == "u8":
            return replace(whole, kind="fp4", factor=self._scalar(f"{name}_scale_2"))
        if stored.dtype == "i8":
            whole = replace(whole, kind="int8", read_levels=lambda x: _unsigned(stored.array[x]))
            return self._with_points(whole, 8)
        return whole

    def packed(self) -> Quantized:
        name, (num_rows, depth) = self._name, self._shape
        stored = self._get(f"{name}_packed", "I32", "U8")
        whole = self._with_scales(stored, self._get(f"{name}_scale", *_SCALE_TYPES))
        if f"{name}_shape" in self._tensors:
            given = self._get(f"{name}_shape", "I32", "I64")
            self._check(given, self._shape, tuple(given.array.ravel().tolist()))
        if stored.dtype == "u8":
            self._check(stored, (num_rows, depth // 2))
            divisor = 1.0 if whole.scales.dtype == "u8" else self._scalar(f"{name}_global_scale")
            return replace(whole, kind="fp4", factor=float(np.float32(1 / divisor)))
        bits = 4 if stored.array.shape == (num_rows, -(-depth // 8)) else 8
        self._check(stored, (num_rows, -(-depth * bits // 32)))
        whole = self._with_points(replace(whole, kind="int4" if bits == 4 else "int8"), bits)
        return self._in_order(whole, f"{name}_g_idx")

    def by_inputs(self) -> Quantized:
        """GPTQ and AWQ have a row of words for some inputs, and a row of scales for each group."""
        start, (num_rows, depth) = self._name.removesuffix("weight"), self._shape
        scheme, stored = self._tensors.scheme, self._get(f"{start}qweight", "I32")
        is_awq, words = scheme.method == "awq", stored.array.view("<u4")
        if not is_awq and scheme.method != "gptq":
            raise ModelError(f"{stored.name} needs a quantization_config for GPTQ or AWQ")
        bits = 4 if is_awq or words.shape[:1] == (depth // 8,) else 8
        per_word = 32 // bits
        self._check(stored, (depth, num_rows / 8) if is_awq else (depth / per_word, num_rows))
        if depth % per_word:
            raise ModelError(f"the rows of {stored.name} are not whole words")
        whole = self._with_scales(stored, self._get(f"{start}scales", *FLOATS).transposed())
        zeros = self._get(f"{start}qzeros", "I32")
        self._check(zeros, (whole.scales.array.shape[1], num_rows / per_word))

        def read_zeros() -> Bytes:
            ones = (0x11111111 if bits == 4 else 0x01010101) * scheme.lowers_zeros
            own = unpack((zeros.array.view("<u4") + np.uint32(ones)).view(np.uint8), bits)
            return (own.reshape(-1, 8)[:, _AWQ_PLACES].reshape(own.shape) if is_awq else own).T

        self._pass_over_zeros(f"{start}bias")
        levels = partial(_awq_rows, words) if is_awq else lambda rows: _as_bytes(words[:, rows].T)
        # Some programs fill a symmetric matrix's zero points with another value than they should.
        is_symmetric = scheme.is_symmetric and zeros.array.min() == zeros.array.max()
        whole = replace(whole, read_levels=levels, read_zeros=None if is_symmetric else read_zeros)
        return self._in_order(replace(whole, kind="int4" if bits == 4 else "int8"), f"{start}g_idx")

    def _with_scales(self, stored: Tensor, scales: Tensor) -> Quantized:
        """Works the size of a block out from the number of scales."""
        array = scales.array
        if array.ndim != 2:  # one for all, one for each row, or ModelOpt's [rows, 1, inputs, 1]
            array = array.reshape(array.shape[0] if array.size > 1 else 1, -1 if array.size else 0)

        def block_size(size: int, count: int) -> int:
            named = [x for x in self._tensors.scheme.block_sizes if -(-size // x) == count]
            if not named and (not count or size % count):
                raise ModelError(
                    f"{scales.name} has shape {scales.array.shape}, "
                    f"which does not cut a matrix of {self._shape} into blocks"
                )
            return named[0] if named else size // count

        block_rows, block_inputs = map(block_size, self._shape, array.shape)
        return Quantized(
            stored, self._shape, "fp8", lambda rows: _as_bytes(stored.array[rows]),
            replace(scales, array=array), (block_rows, block_inputs),
        )  # fmt: skip

    def _with_points(self, whole: Quantized, bits: int) -> Quantized:
        """compressed-tensors packs its zero points along the rows, and once did not pack them."""
        if (name := f"{self._name}_zero_point") not in self._tensors:
            return whole
        points, (count, num_groups) = self._get(name, "I8", "I32"), whole.scales.array.shape
        if points.dtype == "i8":
            self._check(points, (count * num_groups,), (points.array.size,))
            zeros = points.array.reshape(count, num_groups)
            return replace(whole, read_zeros=lambda: zeros.view(np.uint8) + (1 << bits - 1))
        self._check(points, (-(-count * bits // 32), num_groups))
        return replace(whole, read_zeros=lambda: unpack(_as_bytes(points.array.T), bits).T[:count])

    def _in_order(self, whole: Quantized, name: str) -> Quantized:
        """With activation order, a tensor says which group each input is in."""
        if name not in self._tensors:
            return whole
        self._check(stored := self._get(name, "I32"), self._shape[1:])
        groups = stored.array
        if groups.min() < 0 or groups.max() >= whole.scales.array.shape[1]:
            raise ModelError(f"the weights are damaged: {stored.name} names a group with no scale")
        is_plain = (groups == np.arange(len(groups)) // whole.block[1]).all()
        return whole if is_plain else replace(whole, groups=groups)

    def _pass_over_zeros(self, name: str) -> None:
        """AutoGPTQ saves a bias of zeros for a product that has none."""
        found, unused = self._tensors.find(name), self._tensors.unused
        if found in unused and self._tensors.get_raw(name, FLOATS).to_floats().any():
            unused.add(found)

    def _scalar(self, name: str) -> float:
        self._check(stored := self._get(name, *FLOATS), (1,), (stored.array.size,))
        if not 1e-30 < (value := stored.to_floats().item()) < 1e30:
            raise ModelError(f"the weights are damaged: {stored.name} is {value:g}")
        return float(value)

    def _get(self, name: str, *dtypes: str) -> Tensor:
        tensor = self._tensors.get_raw(name, dtypes)
        if self._expert is None or tensor.array.size == 1:
            return tensor
        index, count = self._expert
        self._check(tensor, (count, *tensor.array.shape[1:]))
        return replace(tensor, array=tensor.array[index, ...])

    def _check(
        self, tensor: Tensor, shape: tuple[float, ...], actual: tuple[int, ...] | None = None
    ) -> None:
        if (actual := actual or tensor.array.shape) != shape:
            implied = ", ".join(f"{size:g}" for size in shape)
            raise ModelError(
                f"{tensor.name} has shape {actual}, but config.json implies ({implied})"
            )


def _as_bytes(rows: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(rows).view(np.uint8)


def _unsigned(levels: NDArray[np.int8]) -> Bytes:
    return levels.view(np.uint8) ^ np.uint8(128)


def _awq_rows(words: NDArray[np.uint32], rows: slice) -> Bytes:
    """A word has one input of eight outputs. This transposes each square of eight such words."""
    start, stop, _ = rows.indices(8 * words.shape[1])
    squares = words[:, start // 8 : -(-stop // 8)].reshape(len(words) // 8, 8, -1).copy()
    for step, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        pairs = squares.reshape(len(squares), -1, 2, step, squares.shape[-1])
        swapped = (pairs[:, :, 0] >> 4 * step ^ pairs[:, :, 1]) & mask
        pairs[:, :, 0] ^= swapped << 4 * step
        pairs[:, :, 1] ^= swapped
    by_output = squares[:, _AWQ_PLACES].T.reshape(-1, len(squares))
    return _as_bytes(by_output[start % 8 :][: stop - start])
