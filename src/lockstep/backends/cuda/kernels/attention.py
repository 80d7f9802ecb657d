"""Causal attention over pages, by one recurrence for prompts, decoding and the checking of drafts.

Tiles and splits of keys lie at fixed positions. Each split starts from nothing, and splits are
merged left to right, whether one program does them all or each has its own. A tile or a split that
a query cannot see leaves its state exactly as it was.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.batch import PAGE_SIZE, TASK_WORDS
from lockstep.backends.cuda.kernels.launching import (
    arrives_last,
    await_inputs,
    dot,
    launch,
    settled,
)
from lockstep.backends.cuda.kernels.matmul import Scratch

_MOST_VALUE_DIMS = 128  # two tiles of sums any wider would not fit the registers
_MOST_PROGRAMS = 1024  # for each KV head; they take further tasks in turn
_LOG2_E = 1 / math.log(2)

_PAGE_SIZE, _TASK_WORDS = tl.constexpr(PAGE_SIZE), tl.constexpr(TASK_WORDS)
_FLOOR = tl.constexpr(-1e30)  # the maximum of no scores; finite, so that it can be subtracted
_TO_BASE_2 = tl.constexpr(_LOG2_E)


def count_lanes(num_kv_heads: int, head_size: int) -> tuple[int, int]:
    """The programs that do each task, and the floats that each leaves for a query in a split."""
    value_dims = min(max(16, triton.next_power_of_2(head_size)), _MOST_VALUE_DIMS)
    return num_kv_heads * triton.cdiv(head_size, value_dims), value_dims + 16


def attend(
    queries: Tensor,
    cache: Tensor,
    sinks: Tensor | None,
    words: Tensor,
    directory: Tensor,
    positions: Tensor,
    out: Tensor,
    scratch: Scratch,
    scale: float,
    window: int | None,
    head_size: int,
    num_rows: int,
) -> None:
    """`directory` says where in `words` the tasks are, and how many: see `batch.py`."""
    _, num_heads, padded_size = queries.shape
    num_kv_heads = cache.shape[2]
    num_lanes, partial_floats = count_lanes(num_kv_heads, head_size)
    launch(
        _attend,
        (num_lanes, min(num_rows + tiles.ATTENTION_PROGRAMS // num_lanes, _MOST_PROGRAMS)),
        *(queries, cache, sinks, words, directory, positions, out, *scratch),
        scale=scale * _LOG2_E,
        window=window,
        position_stride=positions.stride(0),
        out_stride=out.stride(0),
        num_kv_heads=num_kv_heads,
        group=num_heads // num_kv_heads,
        head_size=head_size,
        padded_size=padded_size,
        num_lanes=num_lanes,
        key_dims=triton.next_power_of_2(padded_size),
        value_dims=partial_floats - 16,
        tile_queries=tiles.QUERY_TILE,
        tile_keys=tiles.count_tile_keys(padded_size, cache.element_size()),
        split_keys=tiles.KEYS_PER_SPLIT,
        num_warps=4,
        num_stages=tiles.ATTENTION_STAGES if cache.element_size() == 2 else 1,
    )


@triton.jit(do_not_specialize_on_alignment=["directory"])
def _attend(
    queries: tl.tensor, cache: tl.tensor, sinks: tl.tensor, words: tl.tensor, directory: tl.tensor,
    positions: tl.tensor, out: tl.tensor, partials: tl.tensor, counters: tl.tensor,
    scale: tl.constexpr, window: tl.constexpr, position_stride: tl.constexpr,
    out_stride: tl.constexpr, num_kv_heads: tl.constexpr, group: tl.constexpr,
    head_size: tl.constexpr, padded_size: tl.constexpr, num_lanes: tl.constexpr,
    key_dims: tl.constexpr, value_dims: tl.constexpr, tile_queries: tl.constexpr,
    tile_keys: tl.constexpr, split_keys: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    lane = tl.program_id(0)
    kv_head, first_dim = lane % num_kv_heads, lane // num_kv_heads * value_dims
    own, dims = tl.arange(0, tile_queries), tl.arange(0, key_dims)[None, :]
    out_dims = first_dim + tl.arange(0, value_dims)[None, :]
    head_page: tl.constexpr = _PAGE_SIZE * padded_size
    partial_floats: tl.constexpr = value_dims + 16

    # What the compiler would move out of this loop, it would have to spill.
    num_tasks = tl.load(directory + 1)
    for index in tl.range(tl.program_id(1), num_tasks, tl.num_programs(1), disable_licm=True):
        task = words + tl.load(directory) + index * _TASK_WORDS
        first_query, num_queries = tl.load(task), tl.load(task + 1)
        pages, first_key, end_key = words + tl.load(task + 2), tl.load(task + 3), tl.load(task + 4)
        is_query = own < num_queries
        rows = (first_query + own) // group
        heads = kv_head * group + (first_query + own) % group
        position = tl.load(positions + rows * position_stride, is_query, -1)[:, None]
        starts = (rows * (num_kv_heads * group) + heads).to(tl.int64) * padded_size
        q = tl.load(queries + starts[:, None] + dims, is_query[:, None] & (dims < padded_size), 0.0)

        best, total, sums = _nothing(tile_queries, value_dims)
        for split in range(first_key // split_keys * split_keys, end_key, split_keys):
            split_best, split_total, split_sums = _nothing(tile_queries, value_dims)
            first_tile = tl.maximum(split, first_key // tile_keys * tile_keys)
            for tile in range(first_tile, tl.minimum(split + split_keys, end_key), tile_keys):
                keys = tile + tl.arange(0, tile_keys)
                # Past the end, any page will do: those keys are masked, and all values are finite.
                page = tl.load(pages + tl.minimum(keys, end_key - 1) // _PAGE_SIZE).to(tl.int64)
                offsets = (page * (2 * num_kv_heads) + kv_head) * head_page
                stored = cache + (offsets + keys % _PAGE_SIZE * padded_size)[:, None]
                k = tl.load(stored + dims, dims < padded_size, 0.0)
                scores = dot(q, tl.trans(k), tl.full((tile_queries, tile_keys), 0.0, tl.float32))
                is_seen = keys[None, :] <= position
                if window is not None:
                    is_seen &= keys[None, :] > position - window
                scores = tl.where(is_seen, scores * scale, -float("inf"))
                new_best = tl.maximum(split_best, tl.max(scores, 1))
                kept, weights = tl.exp2(split_best - new_best), tl.exp2(scores - new_best[:, None])
                v = tl.load(
                    stored + num_kv_heads * head_page + out_dims, out_dims < padded_size, 0.0
                )
                split_best, split_total = new_best, split_total * kept + tl.sum(weights, 1)
                split_sums = settled(dot(weights.to(v.dtype), v, split_sums * kept[:, None]))
            best, total, sums = _merge(best, total, sums, split_best, split_total, split_sums)

        first_partial, part, num_parts = tl.load(task + 5), tl.load(task + 6), tl.load(task + 7)
        is_done = num_parts == 1
        if num_parts > 1:
            # A partial is its sums, then its best score and its total.
            left = partials + ((first_partial + own) * num_lanes + lane) * partial_floats
            part_floats = num_queries * (num_lanes * partial_floats)
            at, sum_dims = left + part * part_floats, tl.arange(0, value_dims)[None, :]
            tl.store(at[:, None] + sum_dims, sums, is_query[:, None])
            tl.store(at + value_dims, best, is_query)
            tl.store(at + value_dims + 1, total, is_query)
            is_done = arrives_last(counters + first_partial * num_lanes + lane, num_parts)
            best, total, sums = _nothing(tile_queries, value_dims)
            for other in range(tl.where(is_done, num_parts, 0)):
                at = left + other * part_floats
                best, total, sums = _merge(
                    best, total, sums,
                    tl.load(at + value_dims, is_query, _FLOOR, cache_modifier=".cg"),
                    tl.load(at + value_dims + 1, is_query, 0.0, cache_modifier=".cg"),
                    tl.load(at[:, None] + sum_dims, is_query[:, None], 0.0, cache_modifier=".cg"),
                )  # fmt: skip
        if sinks is not None:
            total += tl.exp2(tl.load(sinks + heads) * _TO_BASE_2 - best)
        tl.store(
            out + (rows.to(tl.int64) * out_stride + heads * head_size)[:, None] + out_dims,
            (sums * (1.0 / total)[:, None]).to(out.dtype.element_ty),
            is_query[:, None] & (out_dims < head_size) & is_done,
        )


@triton.jit
def _nothing(
    num_queries: tl.constexpr, num_dims: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return (
        tl.full((num_queries,), _FLOOR, tl.float32),
        tl.full((num_queries,), 0.0, tl.float32),
        tl.full((num_queries, num_dims), 0.0, tl.float32),
    )


@triton.jit
def _merge(
    best: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    next_best: tl.tensor,
    next_total: tl.tensor,
    next_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    new_best = tl.maximum(best, next_best)
    kept, added = tl.exp2(best - new_best), tl.exp2(next_best - new_best)
    sums = sums * kept[:, None] + next_sums * added[:, None]
    return new_best, total * kept + next_total * added, sums
