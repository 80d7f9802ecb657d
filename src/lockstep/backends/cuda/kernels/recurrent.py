"""Recurrent layers: the short convolution, and the scan token by token.

`directory` says where in `words` the runs' `StateTask`s are, and how many: see `batch.py`.
`states` is [slots, floats], and a layer's state starts at `offset` in each slot.
"""

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda.batch import STATE_WORDS
from lockstep.backends.cuda.kernels.elementary import (
    LANES,
    activate,
    exponential,
    fold,
    inverse_rms,
    softplus,
)
from lockstep.backends.cuda.kernels.launching import await_inputs, launch
from lockstep.engine.memory.states import MAX_UNCOMMITTED
from lockstep.graph.ops import ScanHeads

_CHANNELS = 1024  # that one program convolves
_COLUMNS = 32  # of a head's matrix, that one program keeps in its registers
_MOST_RUN_PROGRAMS = 256  # they take further runs in turn
_STATE_WORDS = tl.constexpr(STATE_WORDS)
_PREPARED_HEADS = 16  # by one program
_DECAY_FLOATS = tl.constexpr(16)  # one or two, and padding that aligns the next token


def count_convolution_floats(width: int, reach: int) -> int:
    """Its state is a ring of the last inputs by position, with room for draft tokens."""
    return (reach + MAX_UNCOMMITTED) * width


def count_scan_floats(shape: ScanHeads, num_heads: int) -> int:
    """Each strip of columns has its matrix, and then a ring of the updates not committed to it."""
    rows = _count_rows(shape)
    strip = rows * _COLUMNS + MAX_UNCOMMITTED * (rows + _COLUMNS + int(_DECAY_FLOATS.value))
    return num_heads * -(-shape.value_size // _COLUMNS) * strip


def count_token_floats(shape: ScanHeads) -> int:
    """Returns what a token gives a head, beside its values: query, key, decay and strength."""
    return 2 * _count_rows(shape) + int(_DECAY_FLOATS.value)


def _count_rows(shape: ScanHeads) -> int:
    return shape.key_size + -shape.key_size % int(LANES.value)


def convolve(
    x: Tensor, taps: Tensor, activation: str, out: Tensor, words: Tensor, directory: Tensor,
    row_tasks: Tensor, states: Tensor, offset: int, num_rows: int, dilation: int = 1,
) -> None:  # fmt: skip
    """`taps` is [bias and taps, channels]. `row_tasks` has each row's run, or -1."""
    reach, width = (len(taps) - 2) * dilation, taps.shape[1]
    sizes = x.stride(0), states.stride(0), width, reach, reach + MAX_UNCOMMITTED, _CHANNELS
    num_tiles = triton.cdiv(width, _CHANNELS)
    tensors = x, words, directory, states[:, offset:]
    rest = taps, out, row_tasks, row_tasks.stride(0), activation, dilation
    launch(_convolve, (num_rows, num_tiles), *tensors, *sizes, *rest)
    launch(_keep_inputs, (min(num_rows, _MOST_RUN_PROGRAMS), num_tiles), *tensors, *sizes)


@triton.jit(do_not_specialize_on_alignment=["directory", "states", "row_tasks"])
def _convolve(
    x: tl.tensor, words: tl.tensor, directory: tl.tensor, states: tl.tensor,
    stride: tl.constexpr, slot_floats: tl.constexpr, width: tl.constexpr, reach: tl.constexpr,
    ring_size: tl.constexpr, tile: tl.constexpr, taps: tl.tensor, out: tl.tensor,
    row_tasks: tl.tensor, task_stride: tl.constexpr, activation: tl.constexpr,
    dilation: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row, channels = tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    index, inside = tl.load(row_tasks + row * task_stride), channels < width
    if index >= 0:
        task = words + tl.load(directory) + index * _STATE_WORDS
        first_row, start = tl.load(task), tl.load(task + 1)
        ring = states + tl.load(task + 3).to(tl.int64) * slot_floats
        sums = tl.load(taps + channels, inside, 0.0)
        for tap in tl.static_range(reach // dilation + 1):
            position = start + row - first_row - reach + tap * dilation
            value = _input_at(
                x, ring, position, first_row, start, channels, stride, width, ring_size
            )
            sums = tl.fma(value, tl.load(taps + (1 + tap) * width + channels, inside, 0.0), sums)
        tl.store(out + row.to(tl.int64) * stride + channels, activate(sums, activation), inside)


@triton.jit(do_not_specialize_on_alignment=["directory", "states"])
def _keep_inputs(
    x: tl.tensor, words: tl.tensor, directory: tl.tensor, states: tl.tensor,
    stride: tl.constexpr, slot_floats: tl.constexpr, width: tl.constexpr, reach: tl.constexpr,
    ring_size: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    """Fills the snapshots' rings, and last the run's own, which loses inputs that they need."""
    await_inputs()
    channels = tl.program_id(1) * tile + tl.arange(0, tile)
    for index in range(tl.program_id(0), tl.load(directory + 1), tl.num_programs(0)):
        task = words + tl.load(directory) + index * _STATE_WORDS
        first_row, start, stop = tl.load(task), tl.load(task + 1), tl.load(task + 2)
        own, saves = tl.load(task + 3), words + tl.load(task + 5)
        ring = states + own.to(tl.int64) * slot_floats
        for save in range(tl.load(task + 6)):
            end, slot = tl.load(saves + 2 * save), tl.load(saves + 2 * save + 1)
            target = states + slot.to(tl.int64) * slot_floats + channels
            for position in range(tl.maximum(end - reach, 0), tl.where(slot == own, stop, end)):
                value = _input_at(
                    x, ring, position, first_row, start, channels, stride, width, ring_size
                )
                tl.store(target + position % ring_size * width, value, channels < width)


@triton.jit
def _input_at(
    x: tl.tensor, ring: tl.tensor, position: tl.tensor, first_row: tl.tensor, start: tl.tensor,
    channels: tl.tensor, stride: tl.constexpr, width: tl.constexpr, ring_size: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row = x + (first_row + position - start).to(tl.int64) * stride
    kept = ring + tl.maximum(position, 0) % ring_size * width
    is_new, inside = position >= start, channels < width
    new = tl.load(row + channels, inside & is_new, 0.0)
    old = tl.load(kept + channels, inside & (position >= 0) & (position < start), 0.0)
    return tl.where(is_new, new, old)


def scan(
    qkv: Tensor, gates: Tensor, settings: Tensor, shape: ScanHeads, heads: range, tokens: Tensor,
    out: Tensor, words: Tensor, directory: Tensor, states: Tensor, offset: int, num_rows: int,
) -> None:  # fmt: skip
    """`settings` is [rates and biases, value heads], and for Mamba-2 has the skips too.

    All that does not depend on the state is worked out first, for all tokens at once. It goes to
    `tokens`, which is [rows, own heads, `count_token_floats`].
    """
    is_mamba, height, size = len(settings) == 3, _count_rows(shape), np.float32(shape.key_size)
    # An L2 norm is an RMS norm over the root of the size. Queries are divided by that root again.
    norms = float(np.float32(1e-6) / size), float(1 / size), float(1 / np.sqrt(size))
    launch(
        _prepare,
        (triton.cdiv(num_rows * len(heads), _PREPARED_HEADS),),
        *(qkv, gates, settings, tokens, num_rows, qkv.stride(0), gates.stride(0)),
        *(heads.start, len(heads), *shape, height, *norms, is_mamba, _PREPARED_HEADS),
    )
    first_value = 0 if is_mamba else 2 * shape.num_keys * shape.key_size
    launch(
        _scan,
        (len(heads) * triton.cdiv(shape.value_size, _COLUMNS), min(num_rows, _MOST_RUN_PROGRAMS)),
        *(qkv[:, first_value:], tokens, settings[2] if is_mamba else None, out, words, directory),
        *(states[:, offset:], qkv.stride(0), out.stride(0), states.stride(0), heads.start),
        *(len(heads), shape.value_size, height, _COLUMNS, MAX_UNCOMMITTED),
        num_warps=4,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _prepare(
    qkv: tl.tensor, gates: tl.tensor, settings: tl.tensor, tokens: tl.tensor, num_rows: tl.tensor,
    stride: tl.constexpr, gates_stride: tl.constexpr, first_head: tl.constexpr,
    num_heads: tl.constexpr, num_keys: tl.constexpr, num_values: tl.constexpr,
    key_size: tl.constexpr, value_size: tl.constexpr, is_tiled: tl.constexpr, height: tl.constexpr,
    epsilon: tl.constexpr, query_gain: tl.constexpr, key_gain: tl.constexpr,
    is_mamba: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    items = (tl.program_id(0) * tile + tl.arange(0, tile)[:, None]).to(tl.int64)
    rows, heads = items // num_heads, first_head + items % num_heads
    is_row, dims = rows < num_rows, tl.arange(0, triton.next_power_of_2(height))[None, :]
    key_heads = heads % num_keys if is_tiled else heads // (num_values // num_keys)
    first = (
        qkv + rows * stride + key_heads * key_size + (num_values * value_size if is_mamba else 0)
    )
    second, gates = first + num_keys * key_size, gates + rows * gates_stride + heads
    inside = is_row & (dims < key_size)
    a, b = tl.load(first + dims, inside, 0.0), tl.load(second + dims, inside, 0.0)
    step = tl.load(gates + (0 if is_mamba else num_values), is_row, 0.0)
    step = softplus(step + tl.load(settings + num_values + heads))
    if is_mamba:
        q, k, strength = b, a, step
    else:
        q = a * inverse_rms(first, is_row, key_size, epsilon) * query_gain
        k = b * inverse_rms(second, is_row, key_size, epsilon) * key_gain
        strength = activate(tl.load(gates, is_row, 0.0), "sigmoid")
    tokens += items * (2 * height + _DECAY_FLOATS)
    tl.store(tokens + dims, q, is_row & (dims < height))
    tl.store(tokens + height + dims, k, is_row & (dims < height))
    tl.store(tokens + 2 * height, exponential(tl.load(settings + heads) * step), is_row)
    tl.store(tokens + 2 * height + 1, strength, is_row)


@triton.jit(do_not_specialize_on_alignment=["values", "skips", "directory", "states"])
def _scan(
    values: tl.tensor, tokens: tl.tensor, skips: tl.tensor, out: tl.tensor, words: tl.tensor,
    directory: tl.tensor, states: tl.tensor,
    stride: tl.constexpr, out_stride: tl.constexpr, slot_floats: tl.constexpr,
    first_head: tl.constexpr, num_heads: tl.constexpr, value_size: tl.constexpr,
    height: tl.constexpr, tile_columns: tl.constexpr, ring_size: tl.constexpr,
) -> None:  # fmt: skip
    """The matrix is a tuple of bands, each [columns, 16 rows], so a sum over it is 16 chains."""
    await_inputs()
    strips_per_head: tl.constexpr = (value_size + tile_columns - 1) // tile_columns
    update_floats: tl.constexpr = height + tile_columns + _DECAY_FLOATS
    own_head = tl.program_id(0) // strips_per_head
    lanes, strip = tl.arange(0, LANES)[None, :], tl.arange(0, tile_columns)[:, None]
    columns = tl.program_id(0) % strips_per_head * tile_columns + strip
    is_column, cells = columns < value_size, strip * LANES + lanes
    columns += (first_head + own_head) * value_size
    states += tl.program_id(0) * (height * tile_columns + ring_size * update_floats)

    for index in range(tl.program_id(1), tl.load(directory + 1), tl.num_programs(1)):
        task = words + tl.load(directory) + index * _STATE_WORDS
        first_row, start, stop = tl.load(task), tl.load(task + 1), tl.load(task + 2)
        own = states + tl.load(task + 3).to(tl.int64) * slot_floats
        first, saves, num_saves = tl.load(task + 4), words + tl.load(task + 5), tl.load(task + 6)
        ring, is_begun = own + height * tile_columns, (cells >= 0) & (first > 0)
        matrix: tl.tuple = ()
        for top in tl.static_range(0, height, LANES):
            matrix += (tl.load(own + top * tile_columns + cells, is_begun, 0.0),)
        # Up to each save, of which the commit is the last, and then on through the draft tokens.
        for save in range(num_saves + 1):
            is_saved = save < num_saves
            # Read again, since Triton drops a carried value that only bounds inner loops.
            begin = tl.load(saves + 2 * save - 2, save > 0, first)
            end = tl.load(saves + 2 * save, is_saved, stop)
            for position in range(begin, tl.minimum(end, start)):
                kept = ring + position % ring_size * update_floats
                change, decay = (
                    tl.load(kept + height + strip),
                    tl.load(kept + height + tile_columns),
                )
                matrix = _write(matrix, kept + lanes, change, decay)
            tl.debug_barrier()  # the ring is read, and may be written again
            for position in range(tl.maximum(begin, start), end):
                row = (first_row + position - start).to(tl.int64)
                token = tokens + (row * num_heads + own_head) * (2 * height + _DECAY_FLOATS)
                keys, decay = token + height + lanes, tl.load(token + 2 * height)
                v = tl.load(values + row * stride + columns, is_column, 0.0)
                change = v - _recall(matrix, keys) * decay if skips is None else v
                change *= tl.load(token + 2 * height + 1)
                matrix = _write(matrix, keys, change, decay)
                result = _recall(matrix, token + lanes)
                if skips is not None:
                    result += tl.load(skips + first_head + own_head) * v
                tl.store(out + row * out_stride + columns, result, is_column)
                if not is_saved:
                    kept = ring + position % ring_size * update_floats
                    for top in tl.static_range(0, height, LANES):
                        tl.store(kept + top + lanes, tl.load(keys + top))
                    tl.store(kept + height + strip, change)
                    tl.store(kept + height + tile_columns, decay)
            if is_saved:
                slot = states + tl.load(saves + 2 * save + 1).to(tl.int64) * slot_floats
                for band in tl.static_range(len(matrix)):
                    tl.store(slot + band * LANES * tile_columns + cells, matrix[band])


@triton.jit
def _recall(matrix: tl.tuple, factors: tl.tensor) -> tl.tensor:
    chains = tl.zeros_like(matrix[0])
    for band in tl.static_range(len(matrix)):
        chains = tl.fma(matrix[band], tl.load(factors + band * LANES), chains)
    return fold(chains)


@triton.jit
def _write(matrix: tl.tuple, keys: tl.tensor, change: tl.tensor, decay: tl.tensor) -> tl.tuple:
    bands: tl.tuple = ()
    for band in tl.static_range(len(matrix)):
        bands += (tl.fma(tl.load(keys + band * LANES), change, matrix[band] * decay),)
    return bands
