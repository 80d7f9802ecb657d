"""Gives Triton's interpreter bf16, a true fused multiply-add, and one product for every tile.

Its own product is NumPy's, whose order of summing depends on the shape. For tensor cores this one
sums 64 terms at a time in fp64, and then rounds. For the plain cores it is a chain, as on an H100.
 Whether an H100's bits depend on the tile is for
test_forward_kernels.py to find out there. Importing this module is all it takes.
"""

import functools

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from lockstep.backends.cuda import tiles
from support import gpu

_cast = InterpreterBuilder.cast_impl


def _floats(handle):
    if handle.dtype.scalar == tl.bfloat16:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _fused(a, b, c):
    """The product is exact in fp64. Rounding the sum to odd makes the second rounding harmless."""
    product = a.astype(np.float64) * b
    total = product + c
    moved = total - product
    error, bits = (product - (total - moved)) + (c - moved), total.view(np.int64)
    is_inexact = np.abs(error) > 0
    bits = (bits - (is_inexact & ((error > 0) != (total > 0)))) | is_inexact
    return bits.view(np.float64).astype(np.float32)


def _fma(_, a, b, c):
    assert c.dtype.scalar == tl.float32
    return TensorHandle(_fused(a.data, b.data, c.data), tl.float32)


def _dot(_, a, b, sums, precision, *rest):
    if sums.dtype.scalar == tl.int32:
        dots = a.data.astype(np.float64) @ b.data.astype(np.float64)
        return TensorHandle(sums.data + dots.astype(np.int32), tl.int32)
    if a.dtype.scalar == tl.float32 and precision.name == "IEEE":
        return TensorHandle(_chain(a.data, b.data, sums.data), tl.float32)
    a, b, sums = _floats(a).astype(np.float64), _floats(b).astype(np.float64), sums.data
    for start in range(0, len(b), tiles.DEPTH_STEP):
        step = slice(start, start + tiles.DEPTH_STEP)
        sums = (a[:, step] @ b[step] + sums).astype(np.float32)
    return TensorHandle(sums, tl.float32)


def _chain(a, b, sums):
    """Rounding twice is wrong only from a tie, or to a denormal, which few chains meet."""
    totals, rounded = a.T[:, :, None].astype(np.float64) * b[:, None], sums
    for total in totals:
        total += rounded
        rounded = total.astype(np.float32)
    is_tie = totals.view(np.int64) & (1 << 29) - 1 == 1 << 28
    rows, columns = (is_tie | (np.abs(totals) < 2.0**-126) & (totals != 0)).any(0).nonzero()
    careful = sums[rows, columns]
    for step in range(len(b) * bool(len(rows))):
        careful = _fused(a[rows, step], b[step, columns], careful)
    rounded[rows, columns] = careful
    return rounded


def _convert(builder, source, kind):
    if kind.scalar == tl.bfloat16:
        rounded = torch.from_numpy(np.array(_floats(source))).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(_floats(source), tl.float32)
    return _cast(builder, source, kind)


def _remember_types():
    """Caches types, since building them for each value is half of the interpreter's time."""
    block_types, tensors = {}, {}
    build_block_type, build_tensor = tl.block_type.__init__, tl.tensor.__init__

    def block_type(self, element, shape):
        if (key := (element.name, *map(int, shape))) not in block_types:
            build_block_type(self, element, shape)
            block_types[key] = self.__dict__
        self.__dict__ = block_types[key]

    def tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(self, None, type)
            tensors[type.name] = self.__dict__
        self.__dict__ = tensors[type.name] | {"handle": handle}

    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor
    numpy_type = functools.cache(interpreter._get_np_dtype)
    by_hand = interpreter._get_np_dtype
    interpreter._get_np_dtype = lambda kind: (
        by_hand(kind) if kind.scalar.is_ptr() else numpy_type(kind.scalar)
    )


def _remember_broadcasts():
    """Caches checks of pairs of shapes, which are a quarter of the time that is left."""
    check, known = TritonSemantic.broadcast_impl_value, {}

    def spread(x, kind, shape):
        if x.type.name == kind.name:
            return x
        values = np.empty(shape, x.handle.data.dtype)
        values[...] = x.handle.data
        return tl.tensor(TensorHandle(values, x.handle.dtype.scalar), kind)

    def broadcast(semantic, a, b):
        if forms := known.get(key := (a.type.name, b.type.name)):
            return spread(a, *forms[0]), spread(b, *forms[1])
        pair = check(semantic, a, b)
        known[key] = [(x.type, x.handle.data.shape) for x in pair]
        return pair

    TritonSemantic.broadcast_impl_value = broadcast


if gpu.INTERPRETED:
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.create_fma = _fma
    InterpreterBuilder.cast_impl = _convert
    _remember_types()
    _remember_broadcasts()
    # It runs programs one by one, the idle ones too, so it gets few of them and wide ones.
    for name in ("DECODE", "PREFILL", "FLOAT32_QUERIES", "CHAINS_PREFILL", "LEVELS_PREFILL"):
        setattr(tiles, name, getattr(tiles, name)._replace(num_programs=4))
    tiles.MULTIPROCESSORS = 1
