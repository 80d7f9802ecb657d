"""From a layer's queries, keys and values to what attention reads: head norms, RoPE, the cache."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda.batch import PAGE_SIZE
from lockstep.backends.cuda.kernels.elementary import (
    divide,
    hadamard,
    inverse_rms,
    larger,
    largest_magnitude,
    logarithm,
    nearest_levels,
    quantize,
    rough_power_of_two,
    sine_and_cosine,
    smaller,
)
from lockstep.backends.cuda.kernels.launching import await_inputs, launch
from lockstep.backends.cuda.kernels.rows import row_tile

# In a q8 cache, a page's head has its keys' levels and then their scales, and likewise its values'
# levels and the logarithms of their scales. A query's scale follows its levels.
SCALE_BYTES, QUERY_SCALE_BYTES = tl.constexpr(4), tl.constexpr(16)
_PAGE_SIZE = tl.constexpr(PAGE_SIZE)


def compute_angles(
    positions: Tensor,
    frequencies: Tensor,
    amplitude: float,
    out: Tensor,
    num_rows: int,
    delay: int = 0,
) -> None:
    """Writes a step's angles for all layers. `out` is [rows, cosines and sines, pairs]."""
    num_pairs, tile = len(frequencies), 256
    grid = (triton.cdiv(num_rows * num_pairs, tile),)
    settings = amplitude, delay, positions.stride(0), num_pairs, tile
    launch(_compute_angles, grid, positions, frequencies, out, num_rows, *settings)


@triton.jit(do_not_specialize=["num_rows"])
def _compute_angles(
    positions: tl.tensor, frequencies: tl.tensor, out: tl.tensor, num_rows: tl.tensor,
    amplitude: tl.constexpr, delay: tl.constexpr, stride: tl.constexpr, num_pairs: tl.constexpr,
    tile: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    items = tl.program_id(0) * tile + tl.arange(0, tile)
    rows, pairs = items // num_pairs, items % num_pairs
    position = tl.load(positions + rows * stride, rows < num_rows, 0)
    # The angle is rounded to a float, as it was when these models were trained.
    angles = tl.maximum(position - delay, 0).to(tl.float32) * tl.load(frequencies + pairs)
    sines, cosines = sine_and_cosine(angles.to(tl.float64))
    out += rows * 2 * num_pairs + pairs
    tl.store(out, cosines.to(tl.float32) * amplitude, rows < num_rows)
    tl.store(out + num_pairs, sines.to(tl.float32) * amplitude, rows < num_rows)


def rotate_and_store(
    qkv: Tensor,
    gains: Tensor | None,
    epsilon: float,
    angles: Tensor | None,
    slots: Tensor,
    queries: Tensor,
    cache: Tensor | None,
    head_size: int,
    num_rows: int,
    growth: tuple[Tensor, float, int] | None = None,
) -> None:
    """Normalises and rotates the heads, and writes them to `queries` and `cache`.

    `gains` has a row for the queries, and may have one for the keys and one for the values. A row
    whose slot is negative is not stored, and without a cache `qkv` holds only queries.
    `queries` is [rows, heads, padded head size], and `cache` is one layer's:
    [pages, keys and values, KV heads, tokens, padded head size]. It may lack the values, and
    have a key only for each pool of tokens. `growth` is the rows' positions, and the two settings
    of `ops.Rope` by which queries grow.
    """
    _, num_heads, padded_size = queries.shape
    has_levels = queries.element_size() == 1
    padded_size -= QUERY_SCALE_BYTES.value * has_levels
    num_kv_heads, strides = (0, (0, 0)) if cache is None else (cache.shape[2], cache.stride()[:2])
    has_values = cache is not None and cache.shape[1] == 2
    pool = 1 if cache is None else PAGE_SIZE // cache.shape[3]
    tile_items, tile_size = row_tile(padded_size)
    tile_items = max(1, tile_items // 4)  # each loads five times its size
    launch(
        _rotate_and_store,
        (triton.cdiv(num_rows * (num_heads + num_kv_heads), tile_items),),
        *(qkv, gains, angles, slots, queries, cache, num_rows),
        *(epsilon, qkv.stride(0), slots.stride(0), 0 if angles is None else angles.shape[2]),
        *(num_heads, num_kv_heads, head_size, padded_size, queries.shape[2], *strides),
        *(gains is not None and len(gains) == 3, tile_items, tile_size),
        *(has_values, pool, *(growth or (None, 0.0, 1))),
    )


@triton.jit(do_not_specialize=["num_rows"])
def _rotate_and_store(
    qkv: tl.tensor, gains: tl.tensor, angles: tl.tensor, slots: tl.tensor, queries: tl.tensor,
    cache: tl.tensor, num_rows: tl.tensor,
    epsilon: tl.constexpr, stride: tl.constexpr, slot_stride: tl.constexpr, num_pairs: tl.constexpr,
    num_heads: tl.constexpr, num_kv_heads: tl.constexpr, head_size: tl.constexpr,
    padded_size: tl.constexpr, query_size: tl.constexpr, page_stride: tl.constexpr,
    values_offset: tl.constexpr,
    normalizes_values: tl.constexpr, tile_items: tl.constexpr, tile_size: tl.constexpr,
    has_values: tl.constexpr, pool: tl.constexpr, positions: tl.tensor, growth: tl.constexpr,
    period: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    items = tl.program_id(0) * tile_items + tl.arange(0, tile_items)[:, None]
    rows = (items // (num_heads + num_kv_heads)).to(tl.int64)
    heads = items % (num_heads + num_kv_heads)
    dims = tl.arange(0, tile_size)[None, :]
    inside, is_key = (rows < num_rows) & (dims < head_size), heads >= num_heads
    qkv += rows * stride + heads * head_size
    x = tl.load(qkv + dims, inside, 0.0)
    if gains is not None:
        gains += tl.where(is_key, head_size, 0)
        scale = inverse_rms(qkv, rows < num_rows, head_size, epsilon)
        x = x * scale * tl.load(gains + dims, inside, 0.0)
    if angles is not None:
        turns = inside & (dims < 2 * num_pairs)
        partners = (dims + num_pairs) % (2 * num_pairs)
        y = tl.load(qkv + partners, turns, 0.0)
        if gains is not None:
            y = y * scale * tl.load(gains + partners, turns, 0.0)
        angles += rows * (2 * num_pairs) + dims % num_pairs
        sines = tl.load(angles + num_pairs, turns, 0.0)
        x = x * tl.load(angles, turns, 1.0) + tl.where(dims < num_pairs, -y, y) * sines
    if positions is not None:
        periods = tl.load(positions + rows * slot_stride, rows < num_rows, 0) // period
        grown = tl.full((), growth, tl.float32) * logarithm((1 + periods).to(tl.float64))
        x *= tl.where(is_key, 1.0, (1 + grown).to(tl.float32))
    values = tl.zeros_like(x)
    if has_values:
        values = tl.load(qkv + num_kv_heads * head_size + dims, inside & is_key, 0.0)
    if normalizes_values:  # in a key's item, where `gains` points at the keys' row
        starts = qkv + num_kv_heads * head_size
        values *= inverse_rms(starts, (rows < num_rows) & is_key, head_size, epsilon)
        values *= tl.load(gains + head_size + dims, inside & is_key, 0.0)
    is_query, queries = (
        (rows < num_rows) & ~is_key,
        queries + (rows * num_heads + heads) * query_size,
    )
    if queries.dtype.element_ty == tl.int8:
        x = hadamard(x)
        levels, scale = quantize(x, is_rotated=True)
        tl.store(queries + dims, levels, is_query & (dims < padded_size))
        tl.store(floats_at(queries + padded_size), scale, is_query)
    else:
        tl.store(queries + dims, _narrowed(x, queries), is_query & inside)
    if cache is not None:
        slot = tl.load(slots + rows * slot_stride, (rows < num_rows) & is_key, -1).to(tl.int64)
        cache += slot // _PAGE_SIZE * page_stride
        is_stored, kv_heads = (slot >= 0) & (slot % pool == pool - 1), heads - num_heads
        if queries.dtype.element_ty == tl.int8:
            cache += kv_heads * (_PAGE_SIZE * (padded_size + SCALE_BYTES))
            _store_levels(
                x, values, cache, slot % _PAGE_SIZE, is_stored, padded_size, values_offset
            )
        else:
            x, values = _narrowed(x, cache), _narrowed(values, cache)
            # Attention gives unseen values a weight of zero, which would not silence a NaN. So the
            # key carries it instead, to those rows alone that see it.
            is_finite = tl.abs(values) < float("inf")
            cache += (kv_heads * _PAGE_SIZE + slot % _PAGE_SIZE) // pool * padded_size + dims
            tl.store(cache, tl.where(is_finite, x, float("nan")), inside & is_stored)
            if has_values:
                tl.store(
                    cache + values_offset, tl.where(is_finite, values, 0.0), inside & is_stored
                )


@triton.jit
def floats_at(pointers: tl.tensor) -> tl.tensor:
    return pointers.to(tl.pointer_type(tl.float32))


@triton.jit
def _narrowed(x: tl.tensor, target: tl.tensor) -> tl.tensor:
    """Rounds to the target's type. fp16 saturates, so that a large key never becomes infinite."""
    if target.dtype.element_ty == tl.float16:
        x = larger(smaller(x, 65504.0), -65504.0)
    return x.to(target.dtype.element_ty)


@triton.jit
def _store_levels(
    rotated_keys: tl.tensor, values: tl.tensor, head: tl.tensor, slot: tl.tensor,
    is_stored: tl.tensor, size: tl.constexpr, values_offset: tl.constexpr,
) -> None:  # fmt: skip
    """Rounds as `write_levels` in csrc/cache/kv_cache.cpp does."""
    dims, values = tl.arange(0, values.shape[1])[None, :], hadamard(values)
    keys, scale = quantize(rotated_keys)
    largest = largest_magnitude(values)
    exponent = divide(largest, 127.0).to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23 - 126.913
    log = larger(smaller(exponent, 24.0), -24.0)
    levels, scales = head + slot * size + dims, head + _PAGE_SIZE * size + slot * SCALE_BYTES
    tl.store(levels, keys, is_stored & (dims < size))
    own = nearest_levels(values, rough_power_of_two(-log))
    tl.store(levels + values_offset, own, is_stored & (dims < size))
    # Only a score can carry a fault onward.
    tl.store(floats_at(scales), tl.where(largest < float("inf"), scale, float("nan")), is_stored)
    tl.store(floats_at(scales + values_offset), log, is_stored)
