"""Tries an instruction set's kernels against the scalar reference, on a model of a few kilobytes.

The tests do so in depth, but not on the user's CPU, hypervisor and compiler.
"""

import functools
import logging
from array import array

import numpy as np
from numpy.typing import NDArray

from lockstep import _native
from lockstep.backends.cpu.sampler import native_options
from lockstep.engine.request import Sampling

_WIDTH = 64
_NUM_TOKENS = 13  # more than the tallest tile

_log = logging.getLogger("lockstep")


def best_sound_isa(wanted: str) -> str:
    """That one, or else the best before it that gives the reference's bits."""
    available = _native.available_isas()
    for isa in available[available.index(wanted) : 0 : -1]:
        if _outcome(isa) == _outcome("scalar"):
            return isa
        _log.warning("the %s kernels differ from the reference here, so they are not used", isa)
    return "scalar"


def _weights(num_rows: int, stored: str) -> NDArray[np.generic]:
    """Scattered values from integers alone, so that they are the same everywhere."""
    steps = np.arange(num_rows * _WIDTH).reshape(num_rows, _WIDTH)
    floats: NDArray[np.float32] = (steps * steps * 7919 % 2003 - 1001).astype(
        np.float32
    ) / np.float32(4096)
    if stored == "bf16":
        return np.asarray(floats.view(np.uint32) >> 16, np.uint16)
    return floats.astype(np.float16) if stored == "f16" else floats


@functools.cache
def _outcome(isa: str) -> str:
    """Every weight format, a norm, attention and the sampler, on tall tiles and single rows."""
    runtime = _native.Runtime(isa, 1)
    formats, activations = _native.Format, _native.Activation

    def matrix(name: str, num_columns: int) -> _native.Matrix:
        stored = {"q8": "f32", "bf16x2": "bf16"}.get(name, name)
        size = _native.Matrix.packed_bytes(formats[name], num_columns, _WIDTH)
        packed = _native.Matrix(formats[name], num_columns, _WIDTH, _native.allocate(size))
        columns = np.arange(num_columns, dtype=np.int32)
        packed.fill(runtime, _weights(num_columns, stored), formats[stored], columns)
        return packed

    shape = _native.AttentionShape(num_layers=1, num_heads=4, num_kv_heads=1, head_size=16)
    program = _native.Program(runtime, shape, [1.0, 0.1], 1.0, formats.f16, num_pages=1)
    embedded, normed, qkv, mixed, gated, summed, picked = (
        program.add_buffer(width) for width in (64, 64, 96, 64, 64, 64, 64)
    )
    ones, no_bias = np.ones(_WIDTH, np.float32), np.zeros(0, np.float32)
    program.add_embedding(matrix("f32", 32), None, embedded)
    program.add_norm(embedded, ones, ones, 1e-5, True, normed)
    program.add_linear(
        normed, matrix("bf16x2", 96), no_bias, activations.identity, False, None, qkv
    )
    program.add_attention(qkv, 0, 0.25, mixed)
    program.add_linear(mixed, matrix("q8", 128), no_bias, activations.silu, True, None, gated)
    program.add_linear(gated, matrix("bf16", 64), ones, activations.gelu, False, normed, summed)
    program.add_selection(summed, picked)
    program.set_head(picked, matrix("f16", 32))

    tokens = array("i", range(_NUM_TOKENS + 1))
    sampler = native_options(Sampling(temperature=1, top_p=0.9))
    prompt = tokens, [0], 0, _NUM_TOKENS, 0, 1, _NUM_TOKENS + 1, 2, 0, None
    answer = tokens, [0], _NUM_TOKENS, _NUM_TOKENS + 1, _NUM_TOKENS, 0, 0, 0, 0, sampler
    return repr(program.step([prompt], []) + program.step([answer], []))
