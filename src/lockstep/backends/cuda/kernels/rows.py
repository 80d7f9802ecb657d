"""Kernels that take a row at a time: looking rows up, moving columns, norms, sums and gates."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.kernels.elementary import activate, divide, inverse_rms, row_sum
from lockstep.backends.cuda.kernels.launching import await_inputs, launch

_AT_ONCE = 1024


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
) -> None:
    """Copies rows of `table` to `out`."""
    tile_rows, tile_columns = row_tile(min(out.shape[1], 1024))
    launch(
        _look_up,
        (triton.cdiv(num_rows, tile_rows), triton.cdiv(out.shape[1], tile_columns)),
        *(table, indices, out, num_rows),
        *(scale, indices.stride(0), out.shape[1], tile_rows, tile_columns),
    )


@triton.jit(do_not_specialize=["num_rows"])
def _look_up(
    table: tl.tensor, indices: tl.tensor, out: tl.tensor, num_rows: tl.tensor,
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
    tl.store(out + rows.to(tl.int64) * width + columns, x, inside)


def take(x: Tensor, columns: Tensor, out: Tensor, num_rows: int) -> None:
    """Copies columns of `x` to `out`. `columns` is [those of `x` and those of `out`, count]."""
    count = columns.shape[1]
    grid = (triton.cdiv(num_rows * count, _AT_ONCE),)
    launch(_take, grid, x, columns, out, num_rows, x.stride(0), out.stride(0), count, _AT_ONCE)


@triton.jit(do_not_specialize=["num_rows"])
def _take(
    x: tl.tensor, columns: tl.tensor, out: tl.tensor, num_rows: tl.tensor,
    stride: tl.constexpr, out_stride: tl.constexpr, count: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    places = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    rows, columns = places // count, columns + places % count
    values = tl.load(x + rows * stride + tl.load(columns), rows < num_rows)
    out += rows * out_stride + tl.load(columns + count)
    tl.store(out, values.to(out.dtype.element_ty), rows < num_rows)


def add_runs(x: Tensor, out: Tensor, num_rows: int) -> None:
    """Adds up the runs of `x` that are as wide as `out`. Neither view has any padding."""
    size = out.shape[1]
    sizes = x.stride(0), out.stride(0), size, x.shape[1] // size, _AT_ONCE
    launch(_add_runs, (triton.cdiv(num_rows * size, _AT_ONCE),), x, out, num_rows, *sizes)


@triton.jit(do_not_specialize=["num_rows"])
def _add_runs(
    x: tl.tensor, out: tl.tensor, num_rows: tl.tensor, stride: tl.constexpr,
    out_stride: tl.constexpr, size: tl.constexpr, num_runs: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    places = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)
    rows, columns = places // size, places % size
    sums = tl.zeros((tile,), tl.float32)
    for run in tl.static_range(num_runs):
        sums += tl.load(x + rows * stride + run * size + columns, rows < num_rows, 0.0)
    tl.store(out + rows * out_stride + columns, sums.to(out.dtype.element_ty), rows < num_rows)


def match(keys: Tensor, queries: Tensor, size: int, out: Tensor, num_rows: int) -> None:
    """See `ops.Match`. `out` has no padding."""
    (tile_rows, _), num_runs = row_tile(size), out.shape[1]
    sizes = keys.stride(0), out.stride(0), size, num_runs, tile_rows
    grid = (triton.cdiv(num_rows * num_runs, tile_rows),)
    launch(_match, grid, keys, queries, out, num_rows, *sizes)


@triton.jit(do_not_specialize=["num_rows"])
def _match(
    keys: tl.tensor, queries: tl.tensor, out: tl.tensor, num_rows: tl.tensor,
    stride: tl.constexpr, out_stride: tl.constexpr, size: tl.constexpr,
    num_runs: tl.constexpr, tile_rows: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    items = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]
    rows, runs = (items // num_runs).to(tl.int64), items % num_runs
    starts = rows * stride + runs * size
    dots = row_sum(keys + starts, rows < num_rows, size, factors=queries + starts)
    scores = divide(dots, tl.sqrt_rn(tl.full((), size, tl.float32)))
    roots = tl.sqrt_rn(tl.maximum(tl.abs(scores), 1e-6))
    roots = tl.where(scores > 0, roots, tl.where(scores < 0, -roots, scores))
    tl.store(out + rows * out_stride + runs, roots, rows < num_rows)


def normalize(
    x: Tensor,
    gains: Tensor,
    bias: Tensor | None,
    epsilon: float,
    residual: Tensor | None,
    out: Tensor,
    num_rows: int,
    num_runs: int = 1,  # in each row, that are normalised apart
    run: int | None = None,  # their size, if each has gains of its own
    exact: bool = False,  # it sums as the CPU does, which takes longer
) -> None:
    """Applies a layer norm if there is a bias, and otherwise an RMS norm."""
    run = run or len(gains)
    tile_rows, tile_columns = row_tile(run)
    num_rows *= num_runs
    launch(
        _normalize,
        (triton.cdiv(num_rows, tile_rows),),
        *(x, gains, bias, residual, out, num_rows),
        *(epsilon, run, x.stride(0), num_runs, len(gains) > run, tile_rows, tile_columns),
        exact,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _normalize(
    x: tl.tensor, gains: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor,
    num_rows: tl.tensor,
    epsilon: tl.constexpr, width: tl.constexpr, stride: tl.constexpr, num_runs: tl.constexpr,
    has_own_gains: tl.constexpr, tile_rows: tl.constexpr, tile_columns: tl.constexpr,
    exact: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)[:, None]
    columns, is_row = tl.arange(0, tile_columns)[None, :], rows < num_rows
    starts = (rows // num_runs).to(tl.int64) * stride + rows % num_runs * width
    offsets, inside = starts + columns, is_row & (columns < width)
    row, mean = tl.load(x + offsets, inside, 0.0), 0.0
    if bias is not None:
        total = row_sum(x + starts, is_row, width) if exact else tl.sum(row, 1, keep_dims=True)
        mean = divide(total, width)
        row = tl.where(inside, row - mean, 0.0)
    if exact:
        row *= inverse_rms(x + starts, is_row, width, epsilon, mean)
    else:
        row *= 1.0 / tl.sqrt_rn(tl.sum(row * row, 1, keep_dims=True) / width + epsilon)
    if has_own_gains:
        gains += rows % num_runs * width
    gain = tl.load(gains + columns, columns < width, 0.0)
    if bias is None:
        row *= gain
    else:
        row = tl.fma(row, gain, tl.load(bias + columns, columns < width, 0.0))
    if residual is not None:
        row += tl.load(residual + offsets, inside, 0.0)
    tl.store(out + offsets, row.to(out.dtype.element_ty), inside)


def scale(
    x: Tensor, factor: float, residual: Tensor | None, out: Tensor, num_rows: int,
    gates: Tensor | None = None, activation: str = "identity", gate_run: int = 1,
) -> None:  # fmt: skip
    """Writes `x * factor * activation(gates) + residual`. A gate serves `gate_run` columns."""
    width = out.shape[1]
    grid = (triton.cdiv(num_rows * width, _AT_ONCE),)
    gate_layout = (0, 0) if gates is None else (gates.stride(0), gates.shape[1])
    settings = factor, activation, *gate_layout, gate_run, width, _AT_ONCE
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
