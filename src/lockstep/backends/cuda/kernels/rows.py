"""Kernels that take a row at a time: looking rows up, norms, scales and gates."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.kernels.launching import await_inputs, launch
from lockstep.backends.cuda.kernels.matmul import activate

_SCALED_AT_ONCE = 1024


def row_tile(width: int) -> tuple[int, int]:
    """Returns a tile's rows and columns. They shape a row's sums, so only the width decides."""
    columns = triton.next_power_of_2(width)
    return max(1, tiles.ROW_TILE_FLOATS // columns), columns


def look_up(
    table: Tensor,
    indices: Tensor,
    out: Tensor,
    num_rows: int,
    scale: float | None = None,
    added: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Copies rows of `table` to `out`. `added` is a second table, as wide, and its indices."""
    tile_rows, tile_columns = row_tile(min(out.shape[1], 1024))
    launch(
        _look_up,
        (triton.cdiv(num_rows, tile_rows), triton.cdiv(out.shape[1], tile_columns)),
        *(table, indices, *(added or (None, None)), out, num_rows),
        *(scale, indices.stride(0), out.shape[1], tile_rows, tile_columns),
    )


@triton.jit(do_not_specialize=["num_rows"])
def _look_up(
    table: tl.tensor, indices: tl.tensor, second_table: tl.tensor, second_indices: tl.tensor,
    out: tl.tensor, num_rows: tl.tensor,
    scale: tl.constexpr, index_stride: tl.constexpr, width: tl.constexpr, tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)[None, :]
    inside = (rows < num_rows) & (columns < width)
    sources = tl.load(indices + rows * index_stride, rows < num_rows, 0).to(tl.int64)
    x = tl.load(table + sources * width + columns, inside)
    if scale is not None:
        x = x.to(tl.float32) * scale
    if second_table is not None:
        sources = tl.load(second_indices + rows * index_stride, rows < num_rows, 0).to(tl.int64)
        x += tl.load(second_table + sources * width + columns, inside).to(tl.float32)
    tl.store(out + rows.to(tl.int64) * width + columns, x, inside)


def normalize(
    x: Tensor,
    gains: Tensor,
    bias: Tensor | None,
    epsilon: float,
    residual: Tensor | None,
    out: Tensor,
    num_rows: int,
    num_runs: int = 1,  # in each row, that are normalised apart
) -> None:
    """Applies a layer norm if there is a bias, and otherwise an RMS norm."""
    tile_rows, tile_columns = row_tile(len(gains))
    num_rows *= num_runs
    launch(
        _normalize,
        (triton.cdiv(num_rows, tile_rows),),
        *(x, gains, bias, residual, out, num_rows),
        *(epsilon, len(gains), x.stride(0), num_runs, tile_rows, tile_columns),
        num_warps=8,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _normalize(
    x: tl.tensor, gains: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor,
    num_rows: tl.tensor,
    epsilon: tl.constexpr, width: tl.constexpr, stride: tl.constexpr, num_runs: tl.constexpr,
    tile_rows: tl.constexpr, tile_columns: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns = tl.arange(0, tile_columns)[None, :]
    offsets = (rows // num_runs).to(tl.int64) * stride + rows % num_runs * width + columns
    inside = (rows < num_rows) & (columns < width)
    row = tl.load(x + offsets, inside, 0.0)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row, 1, keep_dims=True) / width, 0.0)
    row *= inverse_rms(row, width, epsilon)
    row *= tl.load(gains + columns, columns < width, 0.0)
    if bias is not None:
        row += tl.load(bias + columns, columns < width, 0.0)
    if residual is not None:
        row += tl.load(residual + offsets, inside, 0.0)
    tl.store(out + offsets, row.to(out.dtype.element_ty), inside)


@triton.jit
def inverse_rms(rows: tl.tensor, width: tl.constexpr, epsilon: tl.constexpr) -> tl.tensor:
    return 1.0 / tl.sqrt_rn(tl.sum(rows * rows, 1, keep_dims=True) / width + epsilon)


def scale(
    x: Tensor, factor: float, residual: Tensor | None, out: Tensor, num_rows: int,
    gates: Tensor | None = None, activation: str = "identity", gate_run: int = 1,
) -> None:  # fmt: skip
    """Writes `x * factor * activation(gates) + residual`. A gate serves `gate_run` columns."""
    width = out.shape[1]
    grid = (triton.cdiv(num_rows * width, _SCALED_AT_ONCE),)
    gate_layout = (0, 0) if gates is None else (gates.stride(0), gates.shape[1])
    settings = factor, activation, *gate_layout, gate_run, width, _SCALED_AT_ONCE
    launch(_scale, grid, x, gates, residual, out, num_rows, *settings)


@triton.jit(do_not_specialize=["num_rows"])
def _scale(
    x: tl.tensor, gates: tl.tensor, residual: tl.tensor, out: tl.tensor, num_rows: tl.tensor,
    factor: tl.constexpr, activation: tl.constexpr, gates_stride: tl.constexpr,
    num_gates: tl.constexpr, gate_run: tl.constexpr, width: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    places = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    inside = places < num_rows.to(tl.int64) * width
    scaled = tl.load(x + places, inside, 0.0) * factor
    if gates is not None:
        columns = places % width // gate_run
        gates += places // width * gates_stride + columns
        scaled *= activate(tl.load(gates, inside & (columns < num_gates), 0.0), activation)
    if residual is not None:
        scaled += tl.load(residual + places, inside, 0.0)
    tl.store(out + places, scaled.to(out.dtype.element_ty), inside)
