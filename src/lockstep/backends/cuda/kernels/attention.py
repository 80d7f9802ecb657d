"""Causal attention over pages, by one recurrence for prefill, decoding and the checking of drafts.

Tiles and splits of keys lie at fixed positions. Each split starts from an empty softmax, and splits
are merged left to right. A tile or a split that a query cannot see leaves its state as it was.

Three kernels share a step's tasks, which `batch.py` lists:

    decode    a few queries against one split, so it needs only one set of sums
    prefill   many queries against any number of splits, which it merges as it goes
    merge     joins the results that the other two left for single splits

The kernel here runs on the tensor cores. `exact_attention.py` has the forms with the CPU's bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.batch import PAGE_SIZE, TASK_WORDS
from lockstep.backends.cuda.kernels import exact_attention
from lockstep.backends.cuda.kernels.launching import await_inputs, dot, launch, settled
from lockstep.backends.cuda.kernels.softmax import (
    LOG2_E,
    PARTIAL_EXTRA,
    empty,
    end_task,
    find_pages,
    locate,
    merge,
    merge_parts,
    read_four,
)

_MOST_VALUE_DIMS = 128  # two tiles of sums any wider would not fit the registers
_MOST_DECODE_PROGRAMS = 256  # for each lane; they take further tasks in turn

_PAGE_SIZE, _TASK_WORDS = tl.constexpr(PAGE_SIZE), tl.constexpr(TASK_WORDS)
# A tile is a power of two wide, so a head of latent attention takes two.
_MOST_KEY_DIMS, _LAST_KEY_DIMS = tl.constexpr(512), tl.constexpr(64)


def count_lanes(num_kv_heads: int, head_size: int) -> int:
    """Returns how many programs share each task."""
    return num_kv_heads * -(-head_size // _MOST_VALUE_DIMS)


def count_partial_floats(num_kv_heads: int, head_size: int, form: tiles.AttentionForm) -> int:
    """Returns the size of one query's partial result, in all lanes."""
    value_dims = _count_value_dims(head_size, form)
    return count_lanes(num_kv_heads, head_size) * (value_dims + int(PARTIAL_EXTRA.value))


def _count_value_dims(head_size: int, form: tiles.AttentionForm) -> int:
    return min(max(form.padding, int(triton.next_power_of_2(head_size))), _MOST_VALUE_DIMS)


def attend(
    form: tiles.AttentionForm,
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
    num_kv_heads, padded_size = cache.shape[2], head_size + -head_size % form.padding
    group, num_lanes = queries.shape[1] // num_kv_heads, count_lanes(num_kv_heads, head_size)
    decode, prefill, is_exact = form.decode, form.prefill, form.name != "tensor cores"
    tile_keys = form.count_tile_keys(padded_size)
    scale = exact_attention.scale_of(scale, form) if is_exact else scale * LOG2_E.value
    sizes = {
        "out_stride": out.stride(0),
        "num_kv_heads": num_kv_heads,
        "group": group,
        "head_size": head_size,
        "value_dims": _count_value_dims(head_size, form),
        "form": form.name,
    }

    def run(tile: tiles.QueryTile, entry: Tensor, num_programs: int, merges: bool) -> None:
        launch(
            exact_attention.attend if is_exact else _attend,
            (num_lanes, num_programs),
            *(queries, cache, sinks, words, entry, out, partials, selection),
            **sizes,
            scale=scale,
            window=window,
            padded_size=padded_size,
            page_stride=cache.stride(0),
            values_offset=cache.stride(1) if cache.shape[1] == 2 else 0,
            selection_stride=0 if selection is None else selection.stride(0),
            pool=pool,
            tile_queries=tile.queries,
            tile_keys=tile_keys,
            split_keys=form.split_keys,
            merges=merges,
            num_warps=tile.num_warps,
            num_stages=form.fit_stages(tile, padded_size),
        )

    num_programs = max(min(num_rows, _MOST_DECODE_PROGRAMS), decode.num_programs // num_lanes)
    run(decode, directory, num_programs, merges=False)
    if num_rows * group > decode.queries:  # or the step has no such task
        num_tiles = triton.cdiv(num_rows * group, prefill.queries)
        run(prefill, directory[2:], max(num_tiles, prefill.num_programs // num_lanes), merges=True)
    launch(
        merge_parts,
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
    merges: tl.constexpr, selection_stride: tl.constexpr, pool: tl.constexpr, form: tl.constexpr,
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
        first_query, num_queries, first_partial, num_parts = read_four(task)
        first_position, first_page, first_key, end_key = read_four(task + 4)
        rows, heads = locate(first_query + own, num_kv_heads, group)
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
            merged = empty(tile_queries, value_dims)
        best, total, sums = empty(tile_queries, value_dims)
        first_tile, table = first_key // tile_keys * tile_keys, words + first_page
        pages = find_pages(table, first_tile + own_keys, first_key, end_key, chosen, pool)
        for tile in range(first_tile, end_key, tile_keys):
            if selection is None:
                stored = cache + (pages.to(tl.int64) * page_stride + in_page)[:, None]
            else:
                slots = in_page + pages % _PAGE_SIZE * padded_size
                stored = cache + ((pages // _PAGE_SIZE).to(tl.int64) * page_stride + slots)[:, None]
            # Read a turn ahead, or page numbers would take half of the pipeline's stages.
            pages = find_pages(table, tile + tile_keys + own_keys, first_key, end_key, chosen, pool)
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
                    merged = merge(merged, (best, total, sums), form)
                    best, total, sums = empty(tile_queries, value_dims)
        state = best, total, sums
        if merges:
            state = merge(merged, state, form)
        end_task(
            state, (first_query, num_queries, first_partial, num_parts), sinks, out, partials,
            out_stride, num_kv_heads, group, head_size, form,
        )  # fmt: skip


@triton.jit
def _sum_exactly(weights: tl.tensor) -> tl.tensor:
    """Sums each row as integers, since the order of a float sum would follow the tile's height.

    Adding 2 rounds a weight to a multiple of 2 ** -22, which is then its mantissa. The exponents'
    bits cancel, as any four of them add up to 2 ** 32.
    """
    units = tl.sum((weights + 2.0).to(tl.uint32, bitcast=True), 1)
    return units.to(tl.float32) * 2.384185791015625e-07
