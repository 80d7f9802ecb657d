"""Recurrent layers: the short convolution, and the scan token by token.

`directory` says where in `words` the runs' `StateTask`s are, and how many: see `batch.py`.
`states` is [slots, floats], and a layer's state starts at `offset` in each slot.
"""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda.batch import STATE_WORDS
from lockstep.backends.cuda.kernels.launching import await_inputs, launch
from lockstep.backends.cuda.kernels.matmul import activate
from lockstep.engine.memory.states import MAX_UNCOMMITTED
from lockstep.graph.ops import ScanHeads

_CHANNELS = 1024  # that one program convolves
_COLUMNS = 32  # of a head's matrix, that one program keeps in its registers
_MOST_RUN_PROGRAMS = 256  # they take further runs in turn
_STATE_WORDS = tl.constexpr(STATE_WORDS)
_DECAY_FLOATS = tl.constexpr(16)  # one, and padding that aligns the next token


def count_convolution_floats(width: int, reach: int) -> int:
    """Its state is a ring of the last inputs by position, with room for draft tokens."""
    return (reach + MAX_UNCOMMITTED) * width


def count_scan_floats(shape: ScanHeads, num_heads: int) -> int:
    """Each strip of columns has its matrix, and then a ring of the updates not committed to it."""
    rows = int(triton.next_power_of_2(shape.key_size))
    strip = rows * _COLUMNS + MAX_UNCOMMITTED * (rows + _COLUMNS + int(_DECAY_FLOATS.value))
    return num_heads * -(-shape.value_size // _COLUMNS) * strip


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
    qkv: Tensor, gates: Tensor, settings: Tensor, shape: ScanHeads, heads: range, out: Tensor,
    words: Tensor, directory: Tensor, states: Tensor, offset: int, num_rows: int,
) -> None:  # fmt: skip
    """`settings` is [rates and biases, value heads], and for Mamba-2 has the skips too."""
    num_strips = len(heads) * triton.cdiv(shape.value_size, _COLUMNS)
    launch(
        _scan,
        (num_strips, min(num_rows, _MOST_RUN_PROGRAMS)),
        *(qkv, gates, settings, out, words, directory, states[:, offset:]),
        *(qkv.stride(0), gates.stride(0), out.stride(0), states.stride(0), heads.start, *shape),
        *(shape.key_size**-0.5, triton.next_power_of_2(shape.key_size), _COLUMNS, MAX_UNCOMMITTED),
        len(settings) == 3,
        num_warps=2,
    )


@triton.jit(do_not_specialize_on_alignment=["directory", "states"])
def _scan(
    qkv: tl.tensor, gates: tl.tensor, settings: tl.tensor, out: tl.tensor, words: tl.tensor,
    directory: tl.tensor, states: tl.tensor,
    stride: tl.constexpr, gates_stride: tl.constexpr, out_stride: tl.constexpr,
    slot_floats: tl.constexpr, first_head: tl.constexpr, num_keys: tl.constexpr,
    num_values: tl.constexpr, key_size: tl.constexpr, value_size: tl.constexpr,
    is_tiled: tl.constexpr, scale: tl.constexpr, tile_rows: tl.constexpr,
    tile_columns: tl.constexpr, ring_size: tl.constexpr, is_mamba: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    strips_per_head: tl.constexpr = (value_size + tile_columns - 1) // tile_columns
    update_floats: tl.constexpr = tile_rows + tile_columns + _DECAY_FLOATS
    keys_width: tl.constexpr = num_keys * key_size
    head = first_head + tl.program_id(0) // strips_per_head
    key_head = head % num_keys if is_tiled else head // (num_values // num_keys)
    dims, lanes = tl.arange(0, tile_rows)[:, None], tl.arange(0, tile_columns)[None, :]
    columns = tl.program_id(0) % strips_per_head * tile_columns + lanes
    cells = dims * tile_columns + lanes
    states += tl.program_id(0) * (tile_rows * tile_columns + ring_size * update_floats)
    rate, bias = tl.load(settings + head), tl.load(settings + num_values + head)

    for index in range(tl.program_id(1), tl.load(directory + 1), tl.num_programs(1)):
        task = words + tl.load(directory) + index * _STATE_WORDS
        first_row, start, stop = tl.load(task), tl.load(task + 1), tl.load(task + 2)
        own = states + tl.load(task + 3).to(tl.int64) * slot_floats
        first, saves, num_saves = tl.load(task + 4), words + tl.load(task + 5), tl.load(task + 6)
        ring = own + tile_rows * tile_columns
        matrix = tl.load(own + cells, (cells >= 0) & (first > 0), 0.0)
        # Up to each save, of which the commit is the last, and then on through the draft tokens.
        for save in range(num_saves + 1):
            is_saved = save < num_saves
            # Read again, since Triton drops a carried value that only bounds inner loops.
            begin = tl.load(saves + 2 * save - 2, save > 0, first)
            end = tl.load(saves + 2 * save, is_saved, stop)
            for position in range(begin, tl.minimum(end, start)):
                kept = ring + position % ring_size * update_floats
                decayed = matrix * tl.load(kept + tile_rows + tile_columns)
                matrix = tl.fma(tl.load(kept + dims), tl.load(kept + tile_rows + lanes), decayed)
            tl.debug_barrier()  # the ring is read, and may be written again
            for position in range(tl.maximum(begin, start), end):
                row = (first_row + position - start).to(tl.int64)
                x, by = qkv + row * stride, gates + row * gates_stride + head
                if is_mamba:
                    v = tl.load(x + head * value_size + columns, columns < value_size, 0.0)
                    x += num_values * value_size + key_head * key_size
                    k = tl.load(x + dims, dims < key_size, 0.0)
                    q = tl.load(x + keys_width + dims, dims < key_size, 0.0)
                    step = _softplus(tl.load(by) + bias)
                    decay, change = tl.exp(rate * step), v * step
                else:
                    values = x + 2 * keys_width + head * value_size
                    v = tl.load(values + columns, columns < value_size, 0.0)
                    x += key_head * key_size
                    q = _unit(tl.load(x + dims, dims < key_size, 0.0)) * scale
                    k = _unit(tl.load(x + keys_width + dims, dims < key_size, 0.0))
                    decay = tl.exp(rate * _softplus(tl.load(by + num_values) + bias))
                    known = tl.sum(matrix * k, 0, keep_dims=True) * decay
                    change = (v - known) * activate(tl.load(by), "sigmoid")
                matrix = tl.fma(k, change, matrix * decay)
                result = tl.sum(matrix * q, 0, keep_dims=True)
                if is_mamba:
                    result += v * tl.load(settings + 2 * num_values + head)
                target = out + row * out_stride + head * value_size + columns
                tl.store(target, result, columns < value_size)
                if not is_saved:
                    kept = ring + position % ring_size * update_floats
                    tl.store(kept + dims, k)
                    tl.store(kept + tile_rows + lanes, change)
                    tl.store(kept + tile_rows + tile_columns, decay)
            if is_saved:
                tl.store(
                    states + tl.load(saves + 2 * save + 1).to(tl.int64) * slot_floats + cells,
                    matrix,
                )


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * (1.0 / tl.sqrt_rn(tl.sum(x * x) + 1e-6))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Below -8, the logarithm would lose all the digits of e^x."""
    return tl.where(x < -8.0, tl.exp(x), tl.maximum(x, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(x))))
