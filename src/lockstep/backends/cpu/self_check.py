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
from lockstep.engine.plan import Segment
from lockstep.engine.request import Sampling

_WIDTH = 64
_BLOCKS_DEPTH = 512  # AMX uses its tiles a second time
_NUM_LEVEL_ROWS = 64  # q4 is expanded
_NUM_LEVEL_COLUMNS = 18  # both halves of a panel
_NUM_TOKENS = 15

_log = logging.getLogger("lockstep")


def best_sound_isa(
    wanted: str, formats: frozenset[_native.Format], kv_format: _native.Format
) -> str:
    """Returns that one, or else the best before it that gives the reference's bits."""
    for isa in reversed(_native.available_isas(wanted)[1:]):
        if _outcome(isa, formats, kv_format) == _outcome("scalar", formats, kv_format):
            return isa
        _log.warning("the %s kernels differ from the reference here, so they are not used", isa)
    return "scalar"


def _scattered(num_rows: int, width: int) -> NDArray[np.int64]:
    """Uses integers alone, so that the values are the same everywhere."""
    steps = np.arange(num_rows * width).reshape(num_rows, width)
    return steps * steps * 7919 % 65521


def _floats(num_rows: int, width: int) -> NDArray[np.float32]:
    return (_scattered(num_rows, width) - 32760).astype(np.float32) / np.float32(2**17)


def _matrix(runtime: _native.Runtime, name: str, num_columns: int, depth: int) -> _native.Matrix:
    format, stored = _native.Format[name], _native.Format.f32
    rows: NDArray[np.generic]
    if format.is_gguf:
        # Any bytes make blocks, so long as no scale has the top bit of its exponent.
        halves = _scattered(num_columns, _native.Matrix.gguf_row_bytes(format, depth) // 2)
        mask = 0x7F7F if name.endswith("fp4") else 0xBFFF
        rows, stored = (halves & mask).astype("<u2").view(np.uint8), format
    elif name.startswith("bf16"):
        bits = _floats(num_columns, depth).view(np.uint32) >> 16
        rows, stored = np.asarray(bits, np.uint16), _native.Format.bf16
    elif name == "f16":
        rows, stored = _floats(num_columns, depth).astype(np.float16), format
    else:
        rows = _floats(num_columns, depth)
    size = _native.Matrix.packed_bytes(format, num_columns, depth)
    packed = _native.Matrix(format, num_columns, depth, _native.allocate(size))
    packed.fill(runtime, rows, stored, np.arange(num_columns, dtype=np.int32))
    return packed


@functools.cache
def _outcome(isa: str, formats: frozenset[_native.Format], kv_format: _native.Format) -> str:
    runtime = _native.Runtime(isa, 1)
    sums = array("f", _multiply_levels(runtime, formats))
    return repr(_run_model(runtime, kv_format)) + sums.tobytes().hex()


def _multiply_levels(runtime: _native.Runtime, formats: frozenset[_native.Format]) -> list[float]:
    """Multiplies in the quantised formats, on many tiles, on one, and on a single row."""
    rows = _floats(_NUM_LEVEL_ROWS, _BLOCKS_DEPTH)
    sums = []
    for format in _native.Format:
        if format in formats and not format.holds_floats:
            matrix = _matrix(runtime, format.name, _NUM_LEVEL_COLUMNS, _BLOCKS_DEPTH)
            for height in (_NUM_LEVEL_ROWS, 5, 1):
                sums += matrix.multiply(runtime, rows[:height])
    return sums


def _run_model(runtime: _native.Runtime, kv_format: _native.Format) -> object:
    """Runs the float formats, a norm, attention and the sampler, on tall tiles and single rows."""
    activations = _native.Activation

    def matrix(name: str, num_columns: int) -> _native.Matrix:
        return _matrix(runtime, name, num_columns, _WIDTH)

    layers = [_native.CacheLayer(group=0, num_heads=1, head_size=16)]
    program = _native.Program(runtime, layers, kv_format, num_pages=1)
    embedded, normed, qkv, mixed, gated, summed, picked = (
        program.add_buffer(width) for width in (64, 64, 96, 64, 64, 64, 64)
    )
    ones, no_bias = np.ones(_WIDTH, np.float32), np.zeros(0, np.float32)
    rotary = _native.RotaryLayer(num_heads=4, head_size=16, cache_layer=0)
    rotary.rope = _native.Rope([1.0, 0.1], 1.0, [])
    attention = _native.AttentionLayer(num_heads=4, cache_layer=0, scale=0.25)
    attention.window = _NUM_TOKENS - 4
    program.add_embedding(matrix("f32", 32), 0, 32, 1.0, None, embedded)
    program.add_norm(embedded, ones, ones, 1e-5, True, None, normed)
    program.add_linear(normed, _native.Linear(matrix("bf16x2", 96), no_bias), None, qkv)
    program.add_rotary(qkv, rotary)
    program.add_attention(qkv, attention, mixed)
    up = _native.Linear(matrix("q8", 128), no_bias, activations.silu, gated=True)
    program.add_linear(mixed, up, None, gated)
    down = _native.Linear(matrix("bf16", 64), ones, activations.gelu)
    program.add_linear(gated, down, normed, summed)
    program.add_selection(summed, picked)
    program.set_head(picked, _native.Linear(matrix("f16", 32), no_bias), 32)

    tokens = array("i", range(_NUM_TOKENS + 1))
    sampler = native_options(Sampling(temperature=1, top_p=0.9))
    end = _NUM_TOKENS
    prompt = Segment(tokens, [[0]], 0, end, 0, range(1, end + 1), num_score_alternatives=2)
    answer = Segment(tokens, [[0]], end, end + 1, num_stored=end)
    return program.step([prompt], [None], []) + program.step([answer], [sampler], [])
