"""Products with weights, and what follows them: bias, activation, gate and residual.

Each output is one chain of tensor-core instructions along the whole depth. For 16-bit operands,
`mma.sync` and `wgmma` give that chain the same bits in any tile, so the batch may choose the tile.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.kernels import mxfp4
from lockstep.backends.cuda.kernels.elementary import activate, halves
from lockstep.backends.cuda.kernels.launching import await_inputs, dot, launch, prefetch, settled

# So many gates alternate with their values, which puts each pair in one thread's registers.
GATE_RUN = 8
_GATE_RUN = tl.constexpr(GATE_RUN)
_LINE = tl.constexpr(64)  # 16-bit weights in a line of the L2 cache
_MOST_STORED_COLUMNS = tl.constexpr(128)  # at a time, or a residual would not fit the registers
_MOST_EARLY_ROWS = 64  # with more, a product does not wait for memory


@dataclass(frozen=True)
class Weights:
    """A stack of matrices, whose depth is padded with zeros. A dense matrix is one expert."""

    values: Tensor  # [experts, outputs, depth], or MXFP4's codes: see `mxfp4.py`
    exponents: Tensor | None  # MXFP4's
    bias: Tensor | None  # [experts, outputs]
    width: int  # of this rank's result
    gated: bool


class Routes(NamedTuple):
    """A pick is a token's row times the number of active experts, plus its place among them."""

    counts: Tensor  # [experts]
    picks: Tensor  # [experts, most rows]
    picks_per_input: int
    experts: Tensor | None = None  # of each pick


NO_ROUTES = None, None, 1, None


def count_row_tiles(num_rows: int, tile_rows: int, num_experts: int) -> int:
    """Returns the most that the experts' rows can take."""
    return min(num_rows, -(-num_rows // tile_rows) + num_experts - 1)


def multiply(
    x: Tensor,
    weights: Weights,
    out: Tensor,
    num_rows: int,
    activation: str = "identity",
    residual: Tensor | None = None,
    routes: Routes | None = None,
) -> None:
    """Writes the first `num_rows` rows of `out`, which with `routes` are picks.

    `x` is padded with zeros to the weights' depth.
    """
    num_experts, num_outputs, row_size = weights.values.shape
    per_element = 1 if weights.exponents is None else mxfp4.WORD_CODES
    depth = row_size * per_element
    is_plain = x.element_size() == 2 and x.dtype == weights.values.dtype
    if is_plain:
        table = tiles.EXPERTS if routes else tiles.DENSE
    elif weights.exponents is not None and x.element_size() == 2:
        table = tiles.MXFP4 if tiles.CARD.capability == 90 else tiles.SMALL_MXFP4
    else:
        table = tiles.GENERAL
    tile = tiles.choose(table, num_rows // num_experts, num_outputs)
    step = min(tile.step, triton.next_power_of_2(depth))
    if weights.exponents is not None:
        step = max(step, mxfp4.LEAST_STEP)
    stage_bytes = step * tile.rows * x.element_size()
    stage_bytes += step // per_element * tile.columns * weights.values.element_size()
    num_row_tiles = count_row_tiles(num_rows, tile.rows, num_experts)
    num_column_tiles = triton.cdiv(num_outputs, tile.columns)
    starts_early = table is tiles.DENSE and num_rows <= _MOST_EARLY_ROWS
    counts, picks, picks_per_input, _ = routes or NO_ROUTES
    # TMA gives zeros for whatever a tile has beyond a descriptor's shape. It cannot gather rows.
    # On a card without it, Triton would load a descriptor's 16-bit values one at a time.
    inputs, values, has_tma = x, weights.values, tiles.CARD.capability >= 90
    if has_tma and not routes:
        inputs = TensorDescriptor(x, [num_rows, depth], x.stride(), [tile.rows, step])
    if has_tma or weights.exponents is not None:
        values = TensorDescriptor.from_tensor(
            values.flatten(0, 1), [tile.columns, step // per_element]
        )
    launch(
        _multiply,
        (num_row_tiles * num_column_tiles,),
        *(inputs, values, weights.values if starts_early else None, weights.exponents),
        *(weights.bias, residual, out, counts, picks, num_rows, num_row_tiles),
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
        weights_first=not is_plain,
        has_tma=has_tma,
        tile_rows=tile.rows,
        tile_columns=tile.columns,
        step=step,
        together=tiles.ROW_TILES_TOGETHER,
        early_depth=tiles.EARLY_DEPTH,
        num_warps=tile.num_warps,
        num_stages=tiles.fit_stages(tile.num_stages, stage_bytes),
    )


@triton.jit(do_not_specialize=["num_rows", "num_row_tiles"])
def _multiply(
    x: tl.tensor, values: tl.tensor, early_values: tl.tensor, exponents: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, out: tl.tensor, counts: tl.tensor, picks: tl.tensor, num_rows: tl.tensor,
    num_row_tiles: tl.tensor,
    x_stride: tl.constexpr, out_stride: tl.constexpr, picks_stride: tl.constexpr,
    picks_per_input: tl.constexpr, num_experts: tl.constexpr, num_outputs: tl.constexpr,
    depth: tl.constexpr, width: tl.constexpr, gated: tl.constexpr, activation: tl.constexpr,
    weights_first: tl.constexpr, has_tma: tl.constexpr, tile_rows: tl.constexpr,
    tile_columns: tl.constexpr, step: tl.constexpr, together: tl.constexpr,
    early_depth: tl.constexpr,
) -> None:  # fmt: skip
    row_tile, column_tile = place_tile(num_row_tiles, num_outputs, tile_columns, together)
    first_output = column_tile * tile_columns  # among those of all experts
    columns = first_output + tl.arange(0, tile_columns)
    if early_values is not None:  # the kernel before may leave the memory idle
        starts = tl.minimum(columns, num_outputs - 1).to(tl.int64) * depth
        lines = tl.minimum(tl.arange(0, early_depth // _LINE) * _LINE, depth - _LINE)
        prefetch(early_values + starts[:, None] + lines[None, :])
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
        first_output += expert * num_outputs
    if counts is not None or not has_tma:
        x += (rows // picks_per_input).to(tl.int64)[:, None] * x_stride
    if exponents is None and not has_tma:  # columns past the last are not stored
        values += (expert * num_outputs + columns % num_outputs).to(tl.int64)[:, None] * depth

    if weights_first:
        sums = tl.full((tile_columns, tile_rows), 0.0, tl.float32)
    else:
        sums = tl.full((tile_rows, tile_columns), 0.0, tl.float32)
    for k in range(0, depth, step):
        places = k + tl.arange(0, step)[None, :]
        if counts is None and has_tma:
            inputs = x.load([row_tile * tile_rows, k])
        else:
            inputs = tl.load(x + places, is_row[:, None] & (places < depth), 0.0)
        if exponents is not None:
            own = mxfp4.load(values, exponents, expert, first_output, k, num_outputs, depth)
            sums = settled(dot(own.to(inputs.dtype), tl.trans(inputs), sums))
        else:
            if has_tma:
                own = values.load([first_output, k])
            else:
                own = tl.load(values + places, places < depth, 0.0)
            if weights_first:
                sums = dot(own, tl.trans(inputs.to(own.dtype)), sums)
            else:
                sums = dot(inputs, tl.trans(own), sums)
    if weights_first:
        sums = tl.trans(sums)

    if bias is not None:
        sums += tl.load(bias + expert * num_outputs + columns, columns < num_outputs, 0.0)[None, :]
    results = activate_tile(sums, gated, activation, exact=False)
    starts = rows.to(tl.int64)[:, None] * out_stride
    store_tile(results, residual, out, starts, is_row, column_tile * results.shape[1], width, False)


@triton.jit
def place_tile(
    num_row_tiles: tl.tensor, num_outputs: tl.constexpr, tile_columns: tl.constexpr,
    together: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Returns this program's tile of rows and of columns."""
    band_tiles: tl.constexpr = together * ((num_outputs + tile_columns - 1) // tile_columns)
    band, place = tl.program_id(0) // band_tiles, tl.program_id(0) % band_tiles
    band_height = tl.minimum(together, num_row_tiles - band * together)
    return band * together + place % band_height, place // band_height


@triton.jit
def activate_tile(
    sums: tl.tensor, gated: tl.constexpr, activation: tl.constexpr, exact: tl.constexpr
) -> tl.tensor:
    if gated:
        runs = tl.reshape(sums, (sums.shape[0], sums.shape[1] // (2 * _GATE_RUN), 2, _GATE_RUN))
        gates, values = tl.split(tl.permute(runs, (0, 1, 3, 2)))
        if activation == "capped_silu":
            values = activate(values, "capped_plus_one")
        results = activate(gates, activation, exact) * values
        return tl.reshape(results, (sums.shape[0], sums.shape[1] // 2))
    else:  # noqa: RET505, since Triton compiles what follows a return
        return activate(sums, activation, exact)


@triton.jit
def store_tile(
    results: tl.tensor, residual: tl.tensor, out: tl.tensor, starts: tl.tensor, is_row: tl.tensor,
    first_column: tl.tensor, width: tl.constexpr, multiplies: tl.constexpr,
) -> None:  # fmt: skip
    """The residual is added, unless it `multiplies`."""
    if results.shape[1] > _MOST_STORED_COLUMNS:
        left, right = halves(results)
        middle = first_column + left.shape[1]
        store_tile(left, residual, out, starts, is_row, first_column, width, multiplies)
        store_tile(right, residual, out, starts, is_row, middle, width, multiplies)
    else:
        columns = first_column + tl.arange(0, results.shape[1])[None, :]
        is_stored = is_row[:, None] & (columns < width)
        if residual is not None:
            given = tl.load(residual + starts + columns, is_stored, 0.0)
            results = results * given if multiplies else results + given
        tl.store(out + starts + columns, results.to(out.dtype.element_ty), is_stored)


@triton.jit
def find_expert(
    counts: tl.tensor, row_tile: tl.tensor, num_experts: tl.constexpr, tile_rows: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the tile's expert, where among its picks the tile starts, and how many it has."""
    experts = tl.arange(0, triton.next_power_of_2(num_experts))
    sizes = tl.load(counts + experts, experts < num_experts, 0)
    num_tiles = (sizes + (tile_rows - 1)) // tile_rows
    is_before = tl.cumsum(num_tiles, 0) <= row_tile
    expert = tl.sum(is_before.to(tl.int32))
    first = (row_tile - tl.sum(tl.where(is_before, num_tiles, 0))) * tile_rows
    return expert, first, tl.sum(tl.where(experts == expert, sizes, 0))
