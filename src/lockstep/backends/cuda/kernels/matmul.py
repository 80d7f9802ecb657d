"""Products with weights, and what follows them: bias, activation, gate and residual.

An output is one chain along the depth, or a fixed number of chains that are added in order. The
weights are the first operand, so a lone row meets the same instruction as a full batch.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.kernels.launching import (
    arrives_last,
    await_inputs,
    dot,
    launch,
    prefetch,
    settled,
)

# So many gates alternate with their values, which puts each pair in one thread's registers.
GATE_RUN = 8
_GATE_RUN, _STEP = tl.constexpr(GATE_RUN), tl.constexpr(tiles.DEPTH_STEP)


@dataclass(frozen=True)
class Weights:
    """Outputs and depth are padded with zeros to whole tiles. A dense matrix is one expert."""

    # [experts, outputs, depth]. In MXFP4, a byte holds two neighbours, the first in its low half.
    values: Tensor
    # [experts, pairs of steps, outputs]. Four make a word, the least that can be fetched ahead.
    exponents: Tensor | None
    bias: Tensor | None  # [experts, outputs]
    width: int  # of this rank's result
    gated: bool
    num_splits: int


class Scratch(NamedTuple):
    """Where programs that share an output leave their parts, and count themselves."""

    partials: Tensor
    counters: Tensor


class Routes(NamedTuple):
    """A pick is a token's row times the number of active experts, plus its place among them."""

    counts: Tensor  # [experts]
    picks: Tensor  # [experts, most rows]
    picks_per_input: int


def multiply(
    x: Tensor,
    weights: Weights,
    out: Tensor,
    num_rows: int,
    scratch: Scratch,
    activation: str = "identity",
    residual: Tensor | None = None,
    routes: Routes | None = None,
) -> None:
    """With `routes`, the rows are picks. `x` is padded with zeros to the weights' depth."""
    num_experts, num_outputs, _ = weights.values.shape
    table = tiles.EXPERTS if routes else tiles.SPLIT if weights.num_splits > 1 else tiles.WHOLE
    if weights.values.element_size() == 4:
        table = tiles.FLOAT32
    tile = tiles.choose(table, num_rows // num_experts)
    num_row_tiles = min(num_rows, triton.cdiv(num_rows, tile.rows) + num_experts - 1)
    num_column_tiles = triton.cdiv(weights.width * (1 + weights.gated), tile.columns)
    spreads = tile.spreads_splits and weights.num_splits > 1
    depth = weights.values.shape[2] * (1 if weights.exponents is None else 2)
    is_plain = weights.values.element_size() == 2 and not routes
    starts_early = is_plain and tile.rows <= 64 and depth >= tiles.EARLY_STEPS * tiles.DEPTH_STEP
    counts, picks, picks_per_input = routes or (None, None, 1)
    launch(
        _multiply,
        (num_row_tiles * num_column_tiles, weights.num_splits if spreads else 1),
        *(x, weights.values, weights.exponents, weights.bias, residual, out),
        *(scratch if spreads else (None, None)),
        *(counts, picks, num_rows, num_row_tiles),
        x_stride=x.stride(0),
        out_stride=out.stride(0),
        picks_stride=0 if picks is None else picks.stride(0),
        picks_per_input=picks_per_input,
        num_experts=num_experts,
        num_outputs=num_outputs,
        depth=depth,
        width=weights.width,
        gated=weights.gated,
        activation=activation,
        num_splits=weights.num_splits,
        num_column_tiles=num_column_tiles,
        tile_columns=tile.columns,
        tile_rows=tile.rows,
        together=tiles.ROW_TILES_TOGETHER,
        early_steps=tiles.EARLY_STEPS * starts_early,
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


@triton.jit(do_not_specialize=["num_rows", "num_row_tiles"])
def _multiply(
    x: tl.tensor, values: tl.tensor, exponents: tl.tensor, bias: tl.tensor, residual: tl.tensor,
    out: tl.tensor, partials: tl.tensor, counters: tl.tensor, counts: tl.tensor, picks: tl.tensor,
    num_rows: tl.tensor, num_row_tiles: tl.tensor,
    x_stride: tl.constexpr, out_stride: tl.constexpr, picks_stride: tl.constexpr,
    picks_per_input: tl.constexpr, num_experts: tl.constexpr, num_outputs: tl.constexpr,
    depth: tl.constexpr, width: tl.constexpr, gated: tl.constexpr, activation: tl.constexpr,
    num_splits: tl.constexpr, num_column_tiles: tl.constexpr, tile_columns: tl.constexpr,
    tile_rows: tl.constexpr, together: tl.constexpr, early_steps: tl.constexpr,
) -> None:  # fmt: skip
    band = tl.program_id(0) // (together * num_column_tiles)
    place = tl.program_id(0) % (together * num_column_tiles)
    band_height = tl.minimum(together, num_row_tiles - band * together)
    row_tile, column_tile = band * together + place % band_height, place // band_height
    columns = column_tile * tile_columns + tl.arange(0, tile_columns)
    run: tl.constexpr = depth // num_splits
    if early_steps:  # weights wait for no one, and the kernel before may leave the memory idle
        starts = tl.program_id(1) * run + tl.arange(0, early_steps) * _STEP
        prefetch(values + columns.to(tl.int64)[:, None] * depth + starts[None, :])
    await_inputs()
    if counts is None:
        rows = row_tile * tile_rows + tl.arange(0, tile_rows)
        is_row = rows < num_rows
        first_output = tl.full((), 0, tl.int64)
    else:
        expert, first, count = _find_expert(counts, row_tile, num_experts, tile_rows)
        if expert >= num_experts:
            return
        members = first + tl.arange(0, tile_rows)
        is_row = members < count
        rows = tl.load(picks + expert * picks_stride + members, is_row, 0)
        first_output = expert.to(tl.int64) * num_outputs
    x += (rows // picks_per_input).to(tl.int64)[None, :] * x_stride
    if exponents is None:
        values += (first_output + columns)[:, None] * depth
    else:
        values += (first_output + columns)[:, None] * (depth // 2)
        exponents += first_output * ((depth + _STEP) // (2 * _STEP)) + columns

    is_done = True
    if num_splits == 1:
        sums = _chain(x, is_row, values, exponents, 0, run, num_outputs)
    elif partials is None:
        sums = tl.zeros((tile_columns, tile_rows), tl.float32)
        for split in range(num_splits):
            sums += _chain(x, is_row, values, exponents, split * run, run, num_outputs)
    else:
        own = _chain(x, is_row, values, exponents, tl.program_id(1) * run, run, num_outputs)
        partials += rows[None, :] * (num_splits * num_outputs) + columns[:, None]
        tl.store(partials + tl.program_id(1) * num_outputs, own, is_row[None, :])
        is_done = arrives_last(counters + tl.program_id(0), num_splits)
        sums = tl.zeros((tile_columns, tile_rows), tl.float32)
        for split in tl.static_range(num_splits):
            is_read = is_row[None, :] & is_done
            sums += tl.load(partials + split * num_outputs, is_read, 0.0, cache_modifier=".cg")

    if bias is not None:
        sums += tl.load(bias + first_output + columns)[:, None]
    if gated:
        runs = tl.reshape(sums, (tile_columns // (2 * _GATE_RUN), 2, _GATE_RUN, tile_rows))
        gates, gated_values = tl.split(tl.permute(runs, (0, 2, 3, 1)))
        if activation == "capped_silu":
            gated_values = tl.clamp(gated_values, -7.0, 7.0, tl.PropagateNan.ALL) + 1.0
        results = _activate(gates, activation) * gated_values
        results = tl.reshape(results, (tile_columns // 2, tile_rows))
        targets = column_tile * (tile_columns // 2) + tl.arange(0, tile_columns // 2)
    else:
        results, targets = _activate(sums, activation), columns
    offsets = rows.to(tl.int64)[None, :] * out_stride + targets[:, None]
    is_stored = is_row[None, :] & (targets < width)[:, None] & is_done
    if residual is not None:
        results += tl.load(residual + offsets, is_stored, 0.0)
    tl.store(out + offsets, results.to(out.dtype.element_ty), is_stored)


@triton.jit
def _find_expert(
    counts: tl.tensor, row_tile: tl.tensor, num_experts: tl.constexpr, tile_rows: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Whose tile that is, where among its picks the tile starts, and how many it has."""
    experts = tl.arange(0, triton.next_power_of_2(num_experts))
    sizes = tl.load(counts + experts, experts < num_experts, 0)
    num_tiles = (sizes + (tile_rows - 1)) // tile_rows
    is_before = tl.cumsum(num_tiles, 0) <= row_tile
    expert = tl.sum(is_before.to(tl.int32))
    first = (row_tile - tl.sum(tl.where(is_before, num_tiles, 0))) * tile_rows
    return expert, first, tl.sum(tl.where(experts == expert, sizes, 0))


@triton.jit
def _chain(
    x: tl.tensor,
    is_row: tl.tensor,
    values: tl.tensor,
    exponents: tl.tensor,
    start: tl.tensor,
    length: tl.constexpr,
    num_outputs: tl.constexpr,
) -> tl.tensor:
    sums = tl.full((values.shape[0], x.shape[1]), 0.0, tl.float32)
    x += start + tl.arange(0, _STEP)[:, None]
    if exponents is None:
        values += start + tl.arange(0, _STEP)[None, :]
        for k in range(0, length, _STEP):
            weights = tl.load(values + k)
            sums = dot(weights, tl.load(x + k, is_row[None, :], 0.0).to(weights.dtype), sums)
    else:
        values += start // 2 + tl.arange(0, _STEP // 2)[None, :]
        for k in range(0, length // _STEP):
            step = start // _STEP + k
            pair = tl.load(exponents + step // 2 * num_outputs) >> step % 2 * 16
            weights = _widen(tl.load(values + k * (_STEP // 2)), pair)
            inputs = tl.load(x + k * _STEP, is_row[None, :], 0.0)
            sums = settled(dot(weights.to(inputs.dtype), inputs, sums))
    return sums


@triton.jit
def _widen(packed: tl.tensor, pair: tl.tensor) -> tl.tensor:
    """A step's two blocks. A code's bits, in their places in an fp16, are its value / 2 ** 14."""
    codes = tl.interleave(packed & 15, packed >> 4).to(tl.uint16)
    halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True)
    exponents = pair[:, None] >> (tl.arange(0, _STEP) // 32 * 8)[None, :] & 255
    return halves.to(tl.float32) * ((exponents << 23).to(tl.float32, bitcast=True) * 16384.0)


@triton.jit
def _activate(x: tl.tensor, name: tl.constexpr) -> tl.tensor:
    if name == "relu":
        x = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    elif name == "silu":
        x = x / (1.0 + tl.exp(-x))
    elif name == "gelu":
        x = x * (0.5 + 0.5 * tl.erf(x * 0.7071067811865476))
    elif name == "gelu_tanh":  # (1 + tanh u) / 2 is the logistic function of 2u
        x = x / (1.0 + tl.exp(x * (x * x * -0.07135482 - 1.5957692)))
    elif name == "quick_gelu" or name == "capped_silu":
        if name == "capped_silu":
            x = tl.minimum(x, 7.0, tl.PropagateNan.ALL)
        x = x / (1.0 + tl.exp(x * -1.702))
    else:
        tl.static_assert(name == "identity")
    return x
