"""What every form of attention shares: its tasks, its pages, and the merging of splits.

A softmax's state is the best score, the total weight and the weighted sums. `form` is one of
`tiles.AttentionForm`'s names. The tensor cores' scores count in powers of two.
"""

import math

import triton
import triton.language as tl

from lockstep.backends.cuda.batch import PAGE_SIZE, TASK_WORDS
from lockstep.backends.cuda.kernels.elementary import GROUP, divide, exponential, hadamard
from lockstep.backends.cuda.kernels.launching import await_inputs

LOG2_E = tl.constexpr(1 / math.log(2))
FLOOR = tl.constexpr(-1e30)  # the maximum of no scores; finite, so that it can be subtracted
# A partial result is its sums, then its best score and its total, and padding that aligns the next.
PARTIAL_EXTRA = tl.constexpr(16)
_PAGE_SIZE, _TASK_WORDS = tl.constexpr(PAGE_SIZE), tl.constexpr(TASK_WORDS)
_PARTS_AT_ONCE = tl.constexpr(8)  # the merge has so many loads in flight


@triton.jit(do_not_specialize_on_alignment=["entry"])
def merge_parts(
    sinks: tl.tensor, words: tl.tensor, entry: tl.tensor, out: tl.tensor, partials: tl.tensor,
    out_stride: tl.constexpr, num_kv_heads: tl.constexpr, group: tl.constexpr,
    head_size: tl.constexpr, value_dims: tl.constexpr, form: tl.constexpr,
    tile_queries: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    own, dims = tl.arange(0, tile_queries), tl.arange(0, value_dims)[None, :]
    tasks, num_tasks = words + tl.load(entry), tl.load(entry + 1)
    for index in range(tl.program_id(1), num_tasks, tl.num_programs(1)):
        first_query, num_queries, first_partial, num_parts = read_four(tasks + index * _TASK_WORDS)
        merged = empty(tile_queries, value_dims)
        for first_part in range(0, num_parts, _PARTS_AT_ONCE):
            for offset in tl.static_range(_PARTS_AT_ONCE):
                part = first_part + offset
                at = _partial_at(partials, first_partial + own * num_parts + part, value_dims)
                exists = (own < num_queries) & (part < num_parts)
                best, total = (
                    tl.load(at + value_dims, exists, FLOOR),
                    tl.load(at + value_dims + 1, exists, 0.0),
                )
                merged = merge(
                    merged, (best, total, tl.load(at[:, None] + dims, exists[:, None], 0.0)), form
                )
        _finish(
            merged, sinks, out, first_query, num_queries,
            out_stride, num_kv_heads, group, head_size, form,
        )  # fmt: skip


@triton.jit
def read_four(words: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(words), tl.load(words + 1), tl.load(words + 2), tl.load(words + 3)


@triton.jit
def locate(
    queries: tl.tensor, num_kv_heads: tl.constexpr, group: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the row and the head of each of this lane's queries."""
    return queries // group, tl.program_id(0) % num_kv_heads * group + queries % group


@triton.jit
def find_pages(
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
    return partials + own * (value_dims + PARTIAL_EXTRA)


@triton.jit
def empty(
    num_queries: tl.constexpr, num_dims: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the state of a softmax over no keys: best score, total weight and weighted sums."""
    return (
        tl.full((num_queries,), FLOOR, tl.float32),
        tl.full((num_queries,), 0.0, tl.float32),
        tl.full((num_queries, num_dims), 0.0, tl.float32),
    )


@triton.jit
def merge(state: tl.tuple, later: tl.tuple, form: tl.constexpr) -> tl.tuple:
    best = tl.maximum(state[0], later[0])
    if form == "tensor cores":
        kept, added = tl.exp2(state[0] - best), tl.exp2(later[0] - best)
    else:
        kept, added = exponential(state[0] - best), exponential(later[0] - best)
    sums = tl.fma(later[2], added[:, None], state[2] * kept[:, None])
    return best, tl.fma(later[1], added, state[1] * kept), sums


@triton.jit
def end_task(
    state: tl.tuple, task: tl.tensor, sinks: tl.tensor, out: tl.tensor, partials: tl.tensor,
    out_stride: tl.constexpr, num_kv_heads: tl.constexpr, group: tl.constexpr,
    head_size: tl.constexpr, form: tl.constexpr,
) -> None:  # fmt: skip
    """Stores a task's result or, if it had one split of several, its state."""
    first_query, num_queries, first_partial, num_parts = task
    best, total, sums = state
    if num_parts == 1:
        _finish(
            state, sinks, out, first_query, num_queries,
            out_stride, num_kv_heads, group, head_size, form,
        )  # fmt: skip
    else:
        own = tl.arange(0, sums.shape[0])
        at = _partial_at(partials, first_partial + own * num_parts, sums.shape[1])
        is_query = own < num_queries
        tl.store(at[:, None] + tl.arange(0, sums.shape[1])[None, :], sums, is_query[:, None])
        tl.store(at + sums.shape[1], best, is_query)
        tl.store(at + sums.shape[1] + 1, total, is_query)


@triton.jit
def _finish(
    state: tl.tuple, sinks: tl.tensor, out: tl.tensor, first_query: tl.tensor,
    num_queries: tl.tensor,
    out_stride: tl.constexpr, num_kv_heads: tl.constexpr, group: tl.constexpr,
    head_size: tl.constexpr, form: tl.constexpr,
) -> None:  # fmt: skip
    """Divides the sums by the softmax's denominator, and stores them."""
    best, total, sums = state
    own = tl.arange(0, sums.shape[0])
    rows, heads = locate(first_query + own, num_kv_heads, group)
    dims = tl.program_id(0) // num_kv_heads * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
    if sinks is not None:  # one extra logit for each head
        if form == "tensor cores":
            total += tl.exp2(tl.load(sinks + heads) * LOG2_E - best)
        else:  # with levels, a whole weight is 255
            total += exponential(tl.load(sinks + heads) - best) * (
                255.0 if form == "levels" else 1.0
            )
    if form == "levels":  # the sums are rotated, and doing that again multiplies them by 64
        sums, total = hadamard(sums), total * GROUP
    tl.store(
        out + (rows.to(tl.int64) * out_stride + heads * head_size)[:, None] + dims,
        (sums * divide(1.0, total)[:, None]).to(out.dtype.element_ty),
        (own < num_queries)[:, None] & (dims < head_size),
    )
