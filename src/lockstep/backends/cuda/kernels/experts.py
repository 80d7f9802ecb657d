"""What comes before and after the experts' products: each token's picks, and their weighted sum."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda.kernels.elementary import divide, exponential
from lockstep.backends.cuda.kernels.launching import await_inputs, launch
from lockstep.backends.cuda.kernels.matmul import Routes
from lockstep.backends.cuda.kernels.rows import row_tile

_ROUTED_ROWS = 4


def route(
    scores: Tensor,
    routes: Routes,
    shares: Tensor,
    renormalizes: bool,
    num_rows: int,
    gains: Tensor | None = None,
    biases: Tensor | None = None,
    epsilon: float = 0.0,
) -> None:
    """Picks each token's experts, and writes their weights to `shares`. See `ops.Experts`.

    Ties go to the lowest expert. Any score that is not finite makes the token's shares NaN.
    The order of an expert's picks is left to chance: no row of a product depends on its place.
    """
    num_experts, num_active = len(routes.counts), shares.shape[1]
    launch(
        _route,
        (triton.cdiv(num_rows, _ROUTED_ROWS),),
        *(scores, gains, biases, routes.counts, routes.picks, routes.experts, shares, num_rows),
        *(scores.stride(0), routes.picks.stride(0), num_experts, num_active, renormalizes),
        epsilon,
        _ROUTED_ROWS,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _route(
    scores: tl.tensor, gains: tl.tensor, biases: tl.tensor, counts: tl.tensor, picks: tl.tensor,
    picked: tl.tensor, shares: tl.tensor, num_rows: tl.tensor,
    stride: tl.constexpr, picks_stride: tl.constexpr, num_experts: tl.constexpr,
    num_active: tl.constexpr, renormalizes: tl.constexpr, epsilon: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]
    experts = tl.arange(0, triton.next_power_of_2(num_experts))[None, :]
    inside = (rows < num_rows) & (experts < num_experts)
    given = tl.load(scores + rows * stride + experts, inside, 0.0)
    is_finite = tl.abs(given) < float("inf")
    left = tl.where(experts < num_experts, tl.where(is_finite, given, 0.0), -float("inf"))
    if biases is None:
        best = tl.max(left, 1, keep_dims=True)
        weights = exponential(left - best)
    else:
        weights, left = given, left + tl.load(biases + experts, experts < num_experts, 0.0)
    # The total grows one weight at a time, in the CPU's order. It starts as zero or NaN.
    total = tl.sum(given - given, 1, keep_dims=True)
    places = tl.full(left.shape, -1, tl.int32)
    for place in range(num_active):
        is_best = experts == tl.argmax(left, 1, keep_dims=True)
        places, left = tl.where(is_best, place, places), tl.where(is_best, -float("inf"), left)
        if renormalizes:
            total += tl.sum(tl.where(is_best, weights, 0.0), 1, keep_dims=True)
    if biases is not None:
        total += epsilon if renormalizes else 1.0
    elif not renormalizes:
        for expert in range(num_experts):
            total += exponential(tl.load(scores + rows * stride + expert, rows < num_rows) - best)
    weights = divide(weights, total)
    if gains is not None:
        weights *= tl.load(gains + experts, experts < num_experts, 0.0)
    is_picked, own_picks = inside & (places >= 0), rows * num_active + places
    tl.store(shares + own_picks, weights, is_picked)
    if picked is not None:
        tl.store(picked + own_picks, experts, is_picked)
    experts = tl.broadcast_to(experts, places.shape)
    members = tl.atomic_add(counts + experts, 1, is_picked, sem="relaxed")
    tl.store(picks + experts * picks_stride + members, own_picks, is_picked)


def combine(
    results: Tensor,
    shares: Tensor,
    residual: Tensor | None,
    out: Tensor,
    counts: Tensor,
    num_rows: int,
) -> None:
    """Adds a token's results, its best expert's first. Clears `counts` for the next layer."""
    width = out.shape[1]
    tile_rows, tile_columns = row_tile(min(width, 1024))
    launch(
        _combine,
        (triton.cdiv(num_rows, tile_rows), triton.cdiv(width, tile_columns)),
        *(results, shares, residual, out, counts, num_rows),
        *(width, out.stride(0), len(counts), shares.shape[1], tile_rows, tile_columns),
    )


@triton.jit(do_not_specialize=["num_rows"])
def _combine(
    results: tl.tensor, shares: tl.tensor, residual: tl.tensor, out: tl.tensor, counts: tl.tensor,
    num_rows: tl.tensor,
    width: tl.constexpr, stride: tl.constexpr, num_experts: tl.constexpr, num_active: tl.constexpr,
    tile_rows: tl.constexpr, tile_columns: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    rows = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]).to(tl.int64)
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    inside = (rows < num_rows) & (columns < width)
    sums = tl.full((tile_rows, tile_columns), 0.0, tl.float32)
    for place in range(num_active):
        picks = rows * num_active + place
        share = tl.load(shares + picks, rows < num_rows, 0.0)
        sums += share * tl.load(results + picks * stride + columns, inside, 0.0)
    if residual is not None:
        sums += tl.load(residual + rows * stride + columns, inside, 0.0)
    tl.store(out + rows * stride + columns, sums, inside)
    experts = tl.arange(0, triton.next_power_of_2(num_experts))
    tl.store(counts + experts, 0, (experts < num_experts) & (tl.program_id(0) == 0))
