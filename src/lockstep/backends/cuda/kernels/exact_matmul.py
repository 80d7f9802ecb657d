"""Products with the CPU's bits, as csrc/kernels/reference_matmul.h defines them.

With quantised weights, each run is an integer sum on the tensor cores, and the runs join one chain
of fused multiply-adds. With floats, as a router has, every step joins that chain.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.kernels.elementary import chain
from lockstep.backends.cuda.kernels.launching import await_inputs, launch
from lockstep.backends.cuda.kernels.levels import Levels, Rounded, decode, round_inputs
from lockstep.backends.cuda.kernels.matmul import (
    NO_ROUTES,
    Routes,
    Weights,
    activate_tile,
    count_row_tiles,
    find_expert,
    place_tile,
    store_tile,
)


def multiply(
    x: Tensor,
    weights: Levels | Weights,
    rounded: Rounded | None,
    out: Tensor,
    num_rows: int,
    activation: str = "identity",
    residual: Tensor | None = None,
    routes: Routes | None = None,
    multiplies_residual: bool = False,
) -> None:
    """Is as `matmul.multiply`. Quantised weights need `rounded`."""
    num_experts, num_outputs, row_size = weights.values.shape
    counts, picks, picks_per_input, _ = routes or NO_ROUTES
    integers: tuple[Any, ...] = (None,) * 5
    if isinstance(weights, Levels) and rounded:
        picks_per_input = round_inputs(x, weights, rounded, num_rows, routes)
        x, encoding = rounded.levels, weights.encoding
        integers = rounded.scales, rounded.totals, weights.scales, weights.minimums
        integers += (weights.output_scales,)
        sizes = len(x), encoding.run, encoding.unit, encoding.piece, encoding.table_words
        tile = tiles.choose(tiles.LEVELS, num_rows // num_experts, num_outputs)
        if encoding.run < 32:  # a step's runs are unrolled, and many take long to compile
            tile = tile._replace(step=min(tile.step, 128))
    else:
        tile = tiles.choose(tiles.CHAINS, num_rows // num_experts, num_outputs)
        sizes = 0, 0, 0, 0, None
    step = tile.step if x.shape[1] % tile.step == 0 else tile.step // 2
    stage_bytes = step * (
        tile.rows * x.element_size() + tile.columns * weights.values.element_size()
    )
    num_stages = tiles.fit_stages(tile.num_stages, stage_bytes)
    num_row_tiles = count_row_tiles(num_rows, tile.rows, num_experts)
    launch(
        _multiply,
        (num_row_tiles * triton.cdiv(num_outputs, tile.columns),),
        *(x, weights.values, *integers, weights.bias, residual, out, counts, picks),
        *(
            num_rows,
            num_row_tiles,
            x.stride(0),
            out.stride(0),
            0 if picks is None else picks.stride(0),
        ),
        *(picks_per_input, num_experts, num_outputs, row_size, x.shape[1], weights.width),
        *(weights.gated, activation, multiplies_residual, *sizes),
        # Decoded weights are in registers, where a `wgmma`'s first operand is not safe.
        weights_first=tile.rows >= 64 and sizes[-1] is None and sizes[1] >= 32,
        tile_rows=tile.rows,
        tile_columns=tile.columns,
        step=step,
        together=tiles.ROW_TILES_TOGETHER,
        stages=num_stages,
        num_warps=tile.num_warps,
        num_stages=num_stages,
    )


@triton.jit(do_not_specialize=["num_rows", "num_row_tiles"])
def _multiply(
    x: tl.tensor, values: tl.tensor, x_scales: tl.tensor, x_totals: tl.tensor, scales: tl.tensor,
    minimums: tl.tensor, output_scales: tl.tensor, bias: tl.tensor, residual: tl.tensor,
    out: tl.tensor, counts: tl.tensor, picks: tl.tensor, num_rows: tl.tensor,
    num_row_tiles: tl.tensor,
    x_stride: tl.constexpr, out_stride: tl.constexpr, picks_stride: tl.constexpr,
    picks_per_input: tl.constexpr, num_experts: tl.constexpr, num_outputs: tl.constexpr,
    row_size: tl.constexpr, depth: tl.constexpr, width: tl.constexpr, gated: tl.constexpr,
    activation: tl.constexpr, multiplies: tl.constexpr, max_rows: tl.constexpr, run: tl.constexpr,
    unit: tl.constexpr, piece: tl.constexpr, table: tl.constexpr, weights_first: tl.constexpr,
    tile_rows: tl.constexpr, tile_columns: tl.constexpr, step: tl.constexpr,
    together: tl.constexpr, stages: tl.constexpr,
) -> None:  # fmt: skip
    row_tile, column_tile = place_tile(num_row_tiles, num_outputs, tile_columns, together)
    await_inputs()
    if counts is None:
        expert = 0
        rows = row_tile * tile_rows + tl.arange(0, tile_rows)
        is_row = rows < num_rows
    else:
        expert, first, count = find_expert(counts, row_tile, num_experts, tile_rows)
        if expert >= num_experts:
            return
        members = first + tl.arange(0, tile_rows)
        is_row = members < count
        rows = tl.load(picks + expert * picks_stride + members, is_row, 0)
    # What lies past the edges reads the first row or column, and is not stored.
    inputs = tl.where(is_row, rows, 0) // picks_per_input
    columns = (column_tile * tile_columns + tl.arange(0, tile_columns)) % num_outputs
    outputs = expert * num_outputs + columns
    x += inputs.to(tl.int64)[:, None] * x_stride
    values += outputs.to(tl.int64)[:, None] * row_size

    if scales is None:
        sums = tl.zeros((tile_rows, tile_columns), tl.float32)
        for k in range(0, depth, step):
            places = k + tl.arange(0, step)[None, :]
            sums = chain(tl.load(x + places), tl.trans(tl.load(values + places)), sums)
    else:
        runs = tl.cast(expert, tl.int64) * (depth // run * num_outputs) + columns
        by_row = inputs[None, :] if weights_first else inputs[:, None]
        by_column = runs[:, None] if weights_first else runs[None, :]
        scaling = x_scales, x_totals, scales, minimums, by_row, by_column
        sums = tl.zeros((by_row + by_column).shape, tl.float32)
        for k in tl.range(0, depth, step, num_stages=stages):
            for offset in tl.static_range(0, step, piece if table is None else 2 * piece):
                sums = _add_pieces(
                    sums, x, values, k + offset, scaling,
                    max_rows, num_outputs, run, unit, piece, table, weights_first,
                )  # fmt: skip
        if weights_first:
            sums = tl.trans(sums)
    if output_scales is not None:
        sums *= tl.load(output_scales + outputs)[None, :]
    if bias is not None:  # Triton would make a plain sum the start of a short product's chain
        sums = tl.fma(tl.load(bias + outputs)[None, :], 1.0, sums)
    results = activate_tile(sums, gated, activation, exact=True)
    starts, first_column = rows.to(tl.int64)[:, None] * out_stride, column_tile * results.shape[1]
    store_tile(results, residual, out, starts, is_row, first_column, width, multiplies)


@triton.jit
def _add_pieces(
    sums: tl.tensor, x: tl.tensor, values: tl.tensor, k: tl.tensor, scaling: tl.tuple,
    max_rows: tl.constexpr, num_outputs: tl.constexpr, run: tl.constexpr, unit: tl.constexpr,
    piece: tl.constexpr, table: tl.constexpr, weights_first: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Adds the runs of one piece from step `k` on or, with a table, of the two that share bytes."""
    places = tl.arange(0, piece)[None, :]
    if table is None:
        pieces = (tl.load(values + k + places),)
    else:
        pieces = decode(tl.load(values + k // 2 + places), table)
    dots = tl.zeros(sums.shape, tl.int32)
    for index in tl.static_range(len(pieces)):
        inputs = tl.load(x + k + index * piece + places)
        for first in tl.static_range(0, piece, min(run, piece)):
            # No integer product is shorter than 32, so a shorter run's neighbour is made zero.
            own = tl.where(places // run == first // run, inputs, 0) if run < piece else inputs
            if weights_first:
                dots = tl.dot(pieces[index], tl.trans(own), dots, out_dtype=tl.int32)
            else:
                dots = tl.dot(own, tl.trans(pieces[index]), dots, out_dtype=tl.int32)
            if run <= piece or index == 1:
                at = k + index * piece + first
                sums = _add_run(sums, dots, at // run, at // unit, scaling, max_rows, num_outputs)
                dots = tl.zeros(sums.shape, tl.int32)
    return sums


@triton.jit
def _add_run(
    sums: tl.tensor, dots: tl.tensor, run: tl.tensor, unit: tl.tensor, scaling: tl.tuple,
    max_rows: tl.constexpr, num_outputs: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x_scales, x_totals, scales, minimums, by_row, by_column = scaling
    by_column += run * num_outputs
    both = tl.load(scales + by_column) * tl.load(x_scales + unit * max_rows + by_row)
    sums = tl.fma(dots.to(tl.float32), both, sums)
    if minimums is not None:
        totals = tl.load(x_totals + run * max_rows + by_row)
        sums = tl.fma(tl.load(minimums + by_column), totals, sums)
    return sums
