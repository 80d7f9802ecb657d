"""Attention with the CPU's bits, as `attend` and `attend_levels` in csrc/kernels/reference.cpp.

    chains   For a cache of floats. A score is a chain of fused multiply-adds along the head, and an
             output is one along the keys, so both run on the plain cores.
    levels   For a q8 cache. Both products are integer sums, on the tensor cores.

It takes the tasks and the arguments of `attention.py`'s kernel.
"""

import numpy as np
import triton
import triton.language as tl

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.batch import PAGE_SIZE, TASK_WORDS
from lockstep.backends.cuda.kernels.elementary import (
    LANES,
    ROUNDING_SHIFT,
    chain,
    exponential,
    fold,
    halves,
    rough_power_of_two,
)
from lockstep.backends.cuda.kernels.launching import await_inputs
from lockstep.backends.cuda.kernels.rope import QUERY_SCALE_BYTES, SCALE_BYTES, floats_at
from lockstep.backends.cuda.kernels.softmax import (
    FLOOR,
    empty,
    end_task,
    find_pages,
    locate,
    merge,
    read_four,
)

_PAGE_SIZE, _TASK_WORDS = tl.constexpr(PAGE_SIZE), tl.constexpr(TASK_WORDS)


def scale_of(scale: float, form: tiles.AttentionForm) -> float:
    """With levels, scores count in powers of two."""
    return float(np.float32(scale) * np.float32(1.442695 if form.name == "levels" else 1))


@triton.jit(do_not_specialize_on_alignment=["entry"])
def attend(
    queries: tl.tensor, cache: tl.tensor, sinks: tl.tensor, words: tl.tensor, entry: tl.tensor,
    out: tl.tensor, partials: tl.tensor, selection: tl.tensor,
    out_stride: tl.constexpr, num_kv_heads: tl.constexpr, group: tl.constexpr,
    head_size: tl.constexpr, value_dims: tl.constexpr, scale: tl.constexpr, window: tl.constexpr,
    padded_size: tl.constexpr, page_stride: tl.constexpr, values_offset: tl.constexpr,
    tile_queries: tl.constexpr, tile_keys: tl.constexpr, split_keys: tl.constexpr,
    merges: tl.constexpr, selection_stride: tl.constexpr, pool: tl.constexpr, form: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    has_levels: tl.constexpr = form == "levels"
    own = tl.arange(0, tile_queries)
    out_dims = (tl.program_id(0) // num_kv_heads * value_dims + tl.arange(0, value_dims))[None, :]
    cache += tl.program_id(0) % num_kv_heads * _PAGE_SIZE * (padded_size + SCALE_BYTES * has_levels)
    tasks, num_tasks = words + tl.load(entry), tl.load(entry + 1)
    for index in tl.range(tl.program_id(1), num_tasks, tl.num_programs(1), disable_licm=True):
        task = read_four(tasks + index * _TASK_WORDS)
        first_position, first_page, first_key, end_key = read_four(tasks + index * _TASK_WORDS + 4)
        # A place past the task's queries repeats the last of them, and is not stored.
        numbers = task[0] + tl.minimum(own, task[1] - 1)
        rows, heads = locate(numbers, num_kv_heads, group)
        starts = (rows * (num_kv_heads * group) + heads).to(tl.int64)[:, None]
        q = queries + starts * (padded_size + QUERY_SCALE_BYTES * has_levels)
        positions = (first_position + rows - task[0] // group)[:, None]
        chosen = selection
        if selection is not None:
            chosen += (task[0] // group).to(tl.int64) * selection_stride

        state = empty(tile_queries, value_dims)
        for split in range(first_key // split_keys, tl.cdiv(end_key, split_keys)):
            begin = tl.maximum(first_key, split * split_keys)
            keys = words + first_page, begin, tl.minimum(end_key, (split + 1) * split_keys)
            if has_levels:
                later = _split_of_levels(
                    q, positions, cache, keys, out_dims,
                    scale, window, padded_size, page_stride, values_offset, tile_keys,
                )  # fmt: skip
            else:
                later = _split_of_chains(
                    q, positions, cache, keys, out_dims, chosen, pool,
                    scale, window, padded_size, page_stride, values_offset, tile_keys,
                )  # fmt: skip
            state = merge(state, later, form) if merges else later
        end_task(
            state, task, sinks, out, partials, out_stride, num_kv_heads, group, head_size, form
        )


@triton.jit
def _is_seen(positions: tl.tensor, keys: tl.tensor, window: tl.constexpr) -> tl.tensor:
    is_seen = keys[None, :] <= positions
    if window is not None:
        is_seen &= keys[None, :] > positions - window
    return is_seen


@triton.jit
def _add_by_lanes(totals: tl.tensor, weights: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """Adds each key's weight times its factor to the total of its lane, from left to right."""
    if weights.shape[1] == LANES:
        return tl.fma(weights, factors, totals)
    else:  # noqa: RET505, since Triton compiles what follows a return
        left, right = halves(weights)
        left_factors, right_factors = halves(factors)
        return _add_by_lanes(_add_by_lanes(totals, left, left_factors), right, right_factors)


@triton.jit
def chain_scores(q: tl.tensor, k: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """Takes the starts of the queries and of the keys, as columns of pointers."""
    step: tl.constexpr = 32 if size % 32 == 0 else 16
    scores = tl.zeros((q.shape[0], k.shape[0]), tl.float32)
    for first in range(0, size, step):
        dims = first + tl.arange(0, step)[None, :]
        scores = chain(tl.load(q + dims), tl.trans(tl.load(k + dims)), scores)
    return scores


@triton.jit
def _split_of_chains(
    q: tl.tensor, positions: tl.tensor, cache: tl.tensor, keys: tl.tuple, out_dims: tl.tensor,
    chosen: tl.tensor, pool: tl.constexpr, scale: tl.constexpr, window: tl.constexpr,
    size: tl.constexpr, page_stride: tl.constexpr, values_offset: tl.constexpr,
    tile_keys: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Every weight is relative to the split's best score, so the keys are scored twice."""
    table, begin, end = keys
    best, _, sums = empty(q.shape[0], out_dims.shape[1])
    totals = tl.zeros((q.shape[0], LANES), tl.float32)
    for turn in tl.static_range(2):
        for tile in range(begin // tile_keys, tl.cdiv(end, tile_keys)):
            own = tile * tile_keys + tl.arange(0, tile_keys)
            slots = find_pages(table, own, begin, end, chosen, pool)
            if chosen is None:
                slots = slots.to(tl.int64) * _PAGE_SIZE + own % _PAGE_SIZE
            k = (
                cache
                + ((slots // _PAGE_SIZE).to(tl.int64) * page_stride + slots % _PAGE_SIZE * size)[
                    :, None
                ]
            )
            scores = chain_scores(q, k, size) * scale
            scores = tl.where(_is_seen(positions, own, window), scores, -float("inf"))
            if turn == 0:
                best = tl.maximum(best, tl.max(scores, 1))
            else:
                weights = exponential(scores - best[:, None])
                totals = _add_by_lanes(totals, weights, tl.full(weights.shape, 1.0, tl.float32))
                v = tl.load(k + values_offset + out_dims, out_dims < size, 0.0)
                if values_offset == 0:  # a weight of zero would not silence a NaN
                    v = tl.where(tl.abs(v) < float("inf"), v, tl.zeros_like(v))
                sums = chain(weights, v, sums)
    return best, tl.reshape(fold(totals), best.shape), sums


@triton.jit
def _split_of_levels(
    q: tl.tensor, positions: tl.tensor, cache: tl.tensor, keys: tl.tuple, out_dims: tl.tensor,
    scale: tl.constexpr, window: tl.constexpr, size: tl.constexpr, page_stride: tl.constexpr,
    values_offset: tl.constexpr, tile_keys: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A value's scale joins its score, and the best of a tile's keys gets the weight 255."""
    table, begin, end = keys
    dims, own = tl.arange(0, triton.next_power_of_2(size))[None, :], tl.arange(0, tile_keys)
    levels, query_scales = tl.load(q + dims, dims < size, 0), tl.load(floats_at(q + size)) * scale
    best, _, sums = empty(q.shape[0], out_dims.shape[1])
    totals = tl.zeros((q.shape[0], LANES), tl.float32)
    first_tile = begin // tile_keys * tile_keys
    pages = find_pages(table, first_tile + own, begin, end, None, 1)
    for tile in range(first_tile, end, tile_keys):
        head = cache + pages.to(tl.int64) * page_stride
        # Read a turn ahead, or page numbers would take half of the pipeline's stages.
        pages = find_pages(table, tile + tile_keys + own, begin, end, None, 1)
        stored = (head + own % _PAGE_SIZE * size)[:, None]
        scales = head + _PAGE_SIZE * size + own % _PAGE_SIZE * SCALE_BYTES
        k = tl.load(stored + dims, dims < size, 0)
        v = tl.load(stored + values_offset + out_dims, out_dims < size, 0)
        logs = tl.load(floats_at(scales + values_offset))[None, :]
        dots = tl.dot(levels, tl.trans(k), out_dtype=tl.int32).to(tl.float32)
        scores = tl.fma(dots * query_scales, tl.load(floats_at(scales))[None, :], logs)

        is_seen = _is_seen(positions, tile + own, window)
        tile_best = tl.max(tl.where(is_seen, scores, FLOOR), 1)
        weights = tl.where(is_seen, rough_power_of_two(scores - tile_best[:, None]), 0.0)
        inverses = tl.where(is_seen, rough_power_of_two(-logs), 0.0)
        tile_totals = _add_by_lanes(tl.zeros_like(totals), weights, inverses)
        # Triton multiplies no unsigned bytes. In fp16 these integers and their sums are exact too.
        rounded = (tl.fma(weights, 255.0, ROUNDING_SHIFT) - ROUNDING_SHIFT).to(tl.float16)
        tile_sums = tl.dot(rounded, v.to(tl.float16))

        new_best = tl.maximum(best, tile_best)
        kept = rough_power_of_two(best - new_best)[:, None]
        added = rough_power_of_two(tile_best - new_best)[:, None]
        totals, sums = (
            tl.fma(tile_totals, added, totals * kept),
            tl.fma(tile_sums, added, sums * kept),
        )
        best = new_best
    return best * 0.6931472, tl.reshape(fold(totals), best.shape) * 255.0, sums
