"""Chooses the pools of tokens that sparse attention sees; see `ops.Index`."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda.batch import PAGE_SIZE
from lockstep.backends.cuda.kernels.elementary import add_down
from lockstep.backends.cuda.kernels.exact_attention import chain_scores
from lockstep.backends.cuda.kernels.launching import await_inputs, dot, launch

_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_SCORED, _COUNTED = tl.constexpr(32), tl.constexpr(512)  # pools at a time


def choose(
    queries: Tensor, cache: Tensor, words: Tensor, tables: Tensor, positions: Tensor,
    row_runs: Tensor, scores: Tensor, out: Tensor, num_rows: int, exact: bool = False,
) -> None:  # fmt: skip
    """`tables` says where in `words` the runs' page tables are listed. `out` has no padding.

    `scores` has a row of scratch for each program, and a program takes whole rows in turn.
    """
    _, num_heads, size = queries.shape
    launch(
        _choose,
        (min(num_rows, len(scores)),),
        *(queries, cache, words, tables, positions, row_runs, scores, out, num_rows),
        *(positions.stride(0), cache.stride(0), scores.stride(0), out.stride(0), num_heads, size),
        *(max(16, triton.next_power_of_2(num_heads)), triton.next_power_of_2(size)),
        *(PAGE_SIZE // cache.shape[3], out.shape[1] - 1, exact),
    )


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["tables"])
def _choose(
    queries: tl.tensor, cache: tl.tensor, words: tl.tensor, tables: tl.tensor, positions: tl.tensor,
    row_runs: tl.tensor, scores: tl.tensor, out: tl.tensor, num_rows: tl.tensor,
    row_stride: tl.constexpr, page_stride: tl.constexpr, scores_stride: tl.constexpr,
    out_stride: tl.constexpr, num_heads: tl.constexpr, size: tl.constexpr,
    tile_heads: tl.constexpr, tile_dims: tl.constexpr, pool: tl.constexpr, count: tl.constexpr,
    exact: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    heads, dims = tl.arange(0, tile_heads)[:, None], tl.arange(0, tile_dims)[None, :]
    scores += tl.program_id(0) * scores_stride
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        num_pools = (tl.load(positions + row * row_stride) + 1) // pool
        chosen = out + row * out_stride
        if num_pools <= count:  # as for a row of padding
            for first in range(0, count + 1, _COUNTED):
                every = first + tl.arange(0, _COUNTED)
                tl.store(chosen + every, every.to(tl.float32), every <= count)
        else:
            table = words + tl.load(words + tl.load(tables) + tl.load(row_runs + row * row_stride))
            own = queries + (row * num_heads + heads % num_heads) * size
            q = tl.load(own + dims, (heads < num_heads) & (dims < size), 0.0)
            for first in range(0, num_pools, _SCORED):
                pools = first + tl.arange(0, _SCORED)
                starts = tl.minimum(pools, num_pools - 1) * pool
                keys = tl.load(table + starts // _PAGE_SIZE).to(tl.int64) * page_stride
                keys += starts % _PAGE_SIZE // pool * size
                if exact:
                    dots = chain_scores(own, cache + keys[:, None], size)
                    sums = add_down(tl.where((dots > 0) & (heads < num_heads), dots, 0.0))
                else:
                    k = tl.load(cache + keys[:, None] + dims, dims < size, 0.0)
                    dots = dot(q, tl.trans(k), tl.zeros((tile_heads, _SCORED), tl.float32))
                    sums = tl.sum(tl.where(dots > 0, dots, 0.0), 0)
                # No score is negative, so its bits sort as it does.
                tl.store(scores + pools, sums.to(tl.int32, bitcast=True), pools < num_pools)
            tl.debug_barrier()
            _keep_best(scores, num_pools, chosen, count)
            tl.store(chosen + count, num_pools.to(tl.float32))
            tl.debug_barrier()  # the scores are read, and may be written again


@triton.jit
def _keep_best(
    scores: tl.tensor, num_pools: tl.tensor, chosen: tl.tensor, count: tl.constexpr
) -> None:
    """Finds the least score that is kept, four bits at a time, and then lists the pools."""
    digits, lanes = tl.arange(0, 16).to(tl.int64), tl.arange(0, _COUNTED)
    least, num_better = tl.zeros((), tl.int64), tl.zeros((), tl.int32)
    for turn in range(8):
        bounds = least + (digits + 1 << 28 - 4 * turn)
        counts = tl.zeros((16,), tl.int32)  # of the scores that are at least each bound
        for first in range(0, num_pools, _COUNTED):
            some = tl.load(scores + first + lanes, first + lanes < num_pools, -1)
            counts += tl.sum((some[None, :] >= bounds[:, None]).to(tl.int32), 1)
        least = tl.max(tl.where(counts >= count, bounds, least))
        num_better = tl.max(tl.where(counts < count, counts, 0))
    num_kept, num_claimed = tl.zeros((), tl.int32), num_better
    for first in range(0, num_pools, _COUNTED):
        pools = first + lanes
        some = tl.load(scores + pools, pools < num_pools, -1)
        is_tie = (some == least).to(tl.int32)
        is_kept = (some > least) | ((some == least) & (num_claimed + tl.cumsum(is_tie, 0) <= count))
        places = num_kept + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        tl.store(chosen + places, pools.to(tl.float32), is_kept)
        num_kept, num_claimed = (
            num_kept + tl.sum(is_kept.to(tl.int32)),
            num_claimed + tl.sum(is_tie),
        )
