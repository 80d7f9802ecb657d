"""Causal attention over pages, by one recurrence for prefill, decoding and the checking of drafts.

Tiles and splits of keys lie at fixed positions. Each split starts from an empty softmax, and splits
are merged left to right. A tile or a split that a query cannot see leaves its state as it was.

Three kernels share a step's tasks, which `batch.py` lists:

    decode    a few queries against one split, so it needs only one set of sums
    prefill   many queries against any number of splits, which it merges as it goes
    merge     joins the results that the other two left for single splits
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.batch import PAGE_SIZE, TASK_WORDS
from lockstep.backends.cuda.kernels.launching import await_inputs, dot, launch, settled

_MOST_VALUE_DIMS = 128  # two tiles of sums any wider would not fit the registers
_MOST_DECODE_PROGRAMS = 256  # for each lane; they take further tasks in turn
_LOG2_E = 1 / math.log(2)

_PAGE_SIZE, _TASK_WORDS = tl.constexpr(PAGE_SIZE), tl.constexpr(TASK_WORDS)
# A tile is a power of two wide, so a head of latent attention takes two.
_MOST_KEY_DIMS, _LAST_KEY_DIMS = tl.constexpr(512), tl.constexpr(64)
_FLOOR = tl.constexpr(-1e30)  # the maximum of no scores; finite, so that it can be subtracted
_TO_BASE_2 = tl.constexpr(_LOG2_E)
# A partial result is its sums, then its best score and its total, and padding that aligns the next.
_PARTIAL_EXTRA = tl.constexpr(16)
_PARTS_AT_ONCE = tl.constexpr(8)  # the merge has so many loads in flight


def count_lanes(num_kv_heads: int, head_size: int) -> tuple[int, int]:
    """Returns how many programs share each task, and the floats in a partial result of each."""
    value_dims = _count_value_dims(head_size)
    return num_kv_heads * triton.cdiv(head_size, value_dims), value_dims + _PARTIAL_EXTRA.value


def _count_value_dims(head_size: int) -> int:
    return min(max(16, int(triton.next_power_of_2(head_size))), _MOST_VALUE_DIMS)


def attend(
    queries: Tensor,
    cache: Tensor,
    sinks: Tensor | None,
    words: Tensor,
    directory: Tensor,
    out: Tensor,
    partials: Tensor,
    scale: float,
    window: int | None,
    head_size: int,
    num_rows: int,
    selection: Tensor | None = None,
    pool: int = 1,
) -> None:
    """Runs the tasks that `directory` points to in `words`. `scale` must be positive.

    `cache` is one layer's: [pages, keys and values, KV heads, tokens, padded head size]. No page
    that lies wholly outside a task's keys is read, and nor is its number. If the cache has no
    values, the keys stand in for them. With a `selection`, keys count through a row's pools in it.
    """
    _, num_heads, padded_size = queries.shape
    num_kv_heads = cache.shape[2]
    group = num_heads // num_kv_heads
    num_lanes, _ = count_lanes(num_kv_heads, head_size)
    decode, prefill = tiles.choose_query_tiles(cache.element_size())
    sizes = {
        "out_stride": out.stride(0),
        "num_kv_heads": num_kv_heads,
        "group": group,
        "head_size": head_size,
        "value_dims": _count_value_dims(head_size),
    }

    def run(tile: tiles.QueryTile, entry: Tensor, num_programs: int, merges: bool) -> None:
        launch(
            _attend,
            (num_lanes, num_programs),
            *(queries, cache, sinks, words, entry, out, partials, selection),
            **sizes,
            scale=scale * _LOG2_E,
            window=window,
            padded_size=padded_size,
            page_stride=cache.stride(0),
            values_offset=cache.stride(1) if cache.shape[1] == 2 else 0,
            selection_stride=0 if selection is None else selection.stride(0),
            pool=pool,
            tile_queries=tile.queries,
            tile_keys=tiles.count_tile_keys(padded_size, cache.element_size()),
            split_keys=tiles.KEYS_PER_SPLIT,
            merges=merges,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )

    num_programs = max(min(num_rows, _MOST_DECODE_PROGRAMS), decode.num_programs // num_lanes)
    run(decode, directory, num_programs, merges=False)
    if num_rows * group > decode.queries:  # or the step has no such task
        num_tiles = triton.cdiv(num_rows * group, prefill.queries)
        run(prefill, directory[2:], max(num_tiles, prefill.num_programs // num_lanes), merges=True)
    launch(
        _merge_parts,
        (num_lanes, min(num_rows * triton.cdiv(group, tiles.MERGED_QUERIES), num_programs)),
        *(sinks, words, directory[4:], out, partials),
        **sizes,
        tile_queries=tiles.MERGED_QUERIES,
    )


@triton.jit(do_not_specialize_on_alignment=["entry"])
def _attend(
    queries: tl.tensor, cache: tl.tensor, sinks: tl.tensor, words: tl.tensor, entry: tl.tensor,
    out: tl.tensor, partials: tl.tensor, selection: tl.tensor,
    out_stride: tl.constexpr, num_kv_heads: tl.constexpr, group: tl.constexpr,
    head_size: tl.constexpr, value_dims: tl.constexpr, scale: tl.constexpr, window: tl.constexpr,
    padded_size: tl.constexpr, page_stride: tl.constexpr, values_offset: tl.constexpr,
    tile_queries: tl.constexpr, tile_keys: tl.constexpr, split_keys: tl.constexpr,
    merges: tl.constexpr, selection_stride: tl.constexpr, pool: tl.constexpr,
) -> None:  # fmt: skip
    """This is the prefill kernel if it `merges`, and otherwise the decoding kernel."""
    await_inputs()
    kv_head = tl.program_id(0) % num_kv_heads
    own, own_keys = tl.arange(0, tile_queries), tl.arange(0, tile_keys)
    dims = tl.arange(0, min(triton.next_power_of_2(padded_size), _MOST_KEY_DIMS))[None, :]
    last_dims = _MOST_KEY_DIMS + tl.arange(0, _LAST_KEY_DIMS)[None, :]
    out_dims = (tl.program_id(0) // num_kv_heads * value_dims + tl.arange(0, value_dims))[None, :]
    in_page = kv_head * (_PAGE_SIZE * padded_size)
    if selection is None:
        in_page += own_keys % _PAGE_SIZE * padded_size

    # What the compiler would move out of this loop, it would have to spill.
    tasks, num_tasks = words + tl.load(entry), tl.load(entry + 1)
    for index in tl.range(tl.program_id(1), num_tasks, tl.num_programs(1), disable_licm=True):
        task = tasks + index * _TASK_WORDS
        first_query, num_queries, first_partial, num_parts = _read_four(task)
        first_position, first_page, first_key, end_key = _read_four(task + 4)
        rows, heads = _locate(first_query + own, num_kv_heads, group)
        starts = (rows * (num_kv_heads * group) + heads).to(tl.int64) * padded_size
        is_query = own < num_queries
        q = tl.load(queries + starts[:, None] + dims, is_query[:, None] & (dims < padded_size), 0.0)
        if padded_size > _MOST_KEY_DIMS:
            is_last = is_query[:, None] & (last_dims < padded_size)
            last_q = tl.load(queries + starts[:, None] + last_dims, is_last, 0.0)
        chosen = selection
        if selection is not None:
            chosen += (first_query // group).to(tl.int64) * selection_stride
        last_position = first_position + (first_query % group + num_queries - 1) // group

        if merges:
            merged = _empty(tile_queries, value_dims)
        best, total, sums = _empty(tile_queries, value_dims)
        first_tile, table = first_key // tile_keys * tile_keys, words + first_page
        pages = _find_pages(table, first_tile + own_keys, first_key, end_key, chosen, pool)
        for tile in range(first_tile, end_key, tile_keys):
            if selection is None:
                stored = cache + (pages.to(tl.int64) * page_stride + in_page)[:, None]
            else:
                slots = in_page + pages % _PAGE_SIZE * padded_size
                stored = cache + ((pages // _PAGE_SIZE).to(tl.int64) * page_stride + slots)[:, None]
            # Read a turn ahead, or page numbers would take half of the pipeline's stages.
            pages = _find_pages(
                table, tile + tile_keys + own_keys, first_key, end_key, chosen, pool
            )
            k = tl.load(stored + dims, dims < padded_size, 0.0)
            v = tl.load(stored + values_offset + out_dims, out_dims < padded_size, 0.0)
            scores = dot(q, tl.trans(k), tl.full((tile_queries, tile_keys), 0.0, tl.float32))
            if padded_size > _MOST_KEY_DIMS:
                last_k = tl.load(stored + last_dims, last_dims < padded_size, 0.0)
                scores = dot(last_q, tl.trans(last_k), scores)
            if values_offset == 0:  # a weight of zero would not silence a NaN
                v = tl.where(tl.abs(v) < float("inf"), v, tl.zeros_like(v))

            needs_mask = tile + tile_keys - 1 > first_position
            if window is not None:
                needs_mask |= tile <= last_position - window
            if needs_mask:
                positions = first_position + (first_query % group + own) // group
                distances = (positions - tile)[:, None] - own_keys[None, :]
                is_seen = distances >= 0
                if window is not None:
                    is_seen &= distances < window
                scores = tl.where(is_seen, scores, -float("inf"))

            new_best = tl.maximum(best, tl.max(scores, 1) * scale)
            kept = tl.exp2(best - new_best)
            weights = tl.exp2(tl.fma(scores, scale, -new_best[:, None]))
            best, total = new_best, tl.fma(total, kept, _sum_exactly(weights))
            sums = settled(dot(weights.to(v.dtype), v, sums * kept[:, None]))
            if merges:  # noqa: SIM102, since this is decided as it compiles
                if (tile + tile_keys) % split_keys == 0:
                    merged = _merge(merged, best, total, sums)
                    best, total, sums = _empty(tile_queries, value_dims)
        if merges:
            best, total, sums = _merge(merged, best, total, sums)

        if num_parts == 1:
            _finish(
                best, total, sums, sinks, out, first_query, num_queries,
                out_stride, num_kv_heads, group, head_size,
            )  # fmt: skip
        else:
            at = _partial_at(partials, first_partial + own * num_parts, value_dims)
            tl.store(at[:, None] + tl.arange(0, value_dims)[None, :], sums, is_query[:, None])
            tl.store(at + value_dims, best, is_query)
            tl.store(at + value_dims + 1, total, is_query)


@triton.jit(do_not_specialize_on_alignment=["entry"])
def _merge_parts(
    sinks: tl.tensor, words: tl.tensor, entry: tl.tensor, out: tl.tensor, partials: tl.tensor,
    out_stride: tl.constexpr, num_kv_heads: tl.constexpr, group: tl.constexpr,
    head_size: tl.constexpr, value_dims: tl.constexpr, tile_queries: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    own, dims = tl.arange(0, tile_queries), tl.arange(0, value_dims)[None, :]
    tasks, num_tasks = words + tl.load(entry), tl.load(entry + 1)
    for index in range(tl.program_id(1), num_tasks, tl.num_programs(1)):
        first_query, num_queries, first_partial, num_parts = _read_four(tasks + index * _TASK_WORDS)
        merged = _empty(tile_queries, value_dims)
        for first_part in range(0, num_parts, _PARTS_AT_ONCE):
            for offset in tl.static_range(_PARTS_AT_ONCE):
                part = first_part + offset
                at = _partial_at(partials, first_partial + own * num_parts + part, value_dims)
                exists = (own < num_queries) & (part < num_parts)
                merged = _merge(
                    merged,
                    tl.load(at + value_dims, exists, _FLOOR),
                    tl.load(at + value_dims + 1, exists, 0.0),
                    tl.load(at[:, None] + dims, exists[:, None], 0.0),
                )
        best, total, sums = merged
        _finish(
            best, total, sums, sinks, out, first_query, num_queries,
            out_stride, num_kv_heads, group, head_size,
        )  # fmt: skip


@triton.jit
def _read_four(words: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)


@triton.jit
def _locate(
    queries: tl.tensor, num_kv_heads: tl.constexpr, group: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row and the head of each of this lane's queries."""
    return queries // group, tl.program_id(0) % num_kv_heads * group + queries % group


@triton.jit
def _find_pages(
    table: tl.tensor, keys: tl.tensor, first_key: tl.tensor, end_key: tl.tensor,
    chosen: tl.tensor, pool: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns each key's page or, if pools are `chosen`, its slot among those of all pages.

    A key outside the task is masked, and stands for the nearest one.
    """
    inside = tl.minimum(tl.maximum(keys, first_key), end_key - 1)
    if chosen is not None:
        inside = tl.load(chosen + inside // pool).to(tl.int32) * pool + inside % pool
    found = tl.load(table + inside.to(tl.uint32) // _PAGE_SIZE)
    if chosen is not None:
        found = found * _PAGE_SIZE + inside % _PAGE_SIZE
    return found


@triton.jit
def _partial_at(partials: tl.tensor, indices: tl.tensor, value_dims: tl.constexpr) -> tl.tensor:
    own = (indices * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
    return partials + own * (value_dims + _PARTIAL_EXTRA)


@triton.jit
def _sum_exactly(weights: tl.tensor) -> tl.tensor:
    """Sums each row as integers, since the order of a float sum would follow the tile's height.

    Adding 2 rounds a weight to a multiple of 2 ** -22, which is then its mantissa. The exponents'
    bits cancel, as any four of them add up to 2 ** 32.
    """
    units = tl.sum((weights + 2.0).to(tl.uint32, bitcast=True), 1)
    return units.to(tl.float32) * 2.384185791015625e-07


@triton.jit
def _empty(
    num_queries: tl.constexpr, num_dims: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the state of a softmax over no keys: best score, total weight and weighted sums."""
    return (
        tl.full((num_queries,), _FLOOR, tl.float32),
        tl.full((num_queries,), 0.0, tl.float32),
        tl.full((num_queries, num_dims), 0.0, tl.float32),
    )


@triton.jit
def _merge(
    state: tl.tuple,
    next_best: tl.tensor,
    next_total: tl.tensor,
    next_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    best, total, sums = state
    new_best = tl.maximum(best, next_best)
    kept, added = tl.exp2(best - new_best), tl.exp2(next_best - new_best)
    sums = tl.fma(next_sums, added[:, None], sums * kept[:, None])
    return new_best, tl.fma(next_total, added, total * kept), sums


@triton.jit
def _finish(
    best: tl.tensor, total: tl.tensor, sums: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    first_query: tl.tensor, num_queries: tl.tensor,
    out_stride: tl.constexpr, num_kv_heads: tl.constexpr, group: tl.constexpr,
    head_size: tl.constexpr,
) -> None:  # fmt: skip
    """Divides the sums by the softmax's denominator, and stores them."""
    own = tl.arange(0, sums.shape[0])
    rows, heads = _locate(first_query + own, num_kv_heads, group)
    dims = tl.program_id(0) // num_kv_heads * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    if sinks is not None:  # one extra logit for each head
        total += tl.exp2(tl.load(sinks + heads) * _TO_BASE_2 - best)
    tl.store(
        out + (rows.to(tl.int64) * out_stride + heads * head_size)[:, None] + dims,
        (sums * (1.0 / total)[:, None]).to(out.dtype.element_ty),
        (own < num_queries)[:, None] & (dims < head_size),
    )
