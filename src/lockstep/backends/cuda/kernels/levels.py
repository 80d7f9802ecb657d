"""Quantised weights on the device: their layout, their rows as a table, and their rounded inputs.

    values     [experts, outputs, depth] signed bytes. With a table, [experts, outputs, depth / 2]:
               a byte has the code of one weight in its low half, and of the weight a `piece` later
               in its high half
    scales     [experts, runs, outputs], and likewise any minimums

The depth is padded with zeros to whole blocks. `_native.Matrix.unpack` writes this layout.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.kernels.elementary import GROUP, hadamard, quantize
from lockstep.backends.cuda.kernels.launching import IS_COMPILED, await_inputs, launch
from lockstep.backends.cuda.kernels.matmul import Routes

BLOCK = 128  # rotated inputs that share a scale
UNIT = 32  # likewise, for GGUF's formats
_BLOCK = tl.constexpr(BLOCK)


class Encoding(NamedTuple):
    run: int  # weights that share a scale
    has_binary_scales: bool = False  # its inputs' scales are powers of two
    table: tuple[int, ...] = ()  # what each code of 4 bits stands for

    @property
    def is_rotated(self) -> bool:
        return self.run == BLOCK

    @property
    def unit(self) -> int:
        """Returns how many inputs share a scale."""
        return max(self.run, UNIT)

    @property
    def piece(self) -> int:
        """Returns how many weights are multiplied at a time."""
        return min(self.unit, BLOCK // 2) if self.table else self.unit

    @property
    def table_words(self) -> tuple[int, ...] | None:
        data = bytes(value & 255 for value in self.table)
        return (
            tuple(int.from_bytes(data[i : i + 4], "little") for i in range(0, len(data), 4)) or None
        )


@dataclass(frozen=True)
class Levels:
    """A stack of matrices. Each of the last four may be None."""

    values: Tensor
    scales: Tensor
    bias: Tensor | None  # [experts, outputs]
    depth: int
    width: int  # of this rank's result
    gated: bool
    encoding: Encoding
    minimums: Tensor | None = None
    input_centres: Tensor | None = None  # [experts, depth]
    input_scales: Tensor | None = None
    output_scales: Tensor | None = None  # [experts, outputs]


class Rounded(NamedTuple):
    """Room for a product's inputs."""

    levels: Tensor  # [rows, depth]
    scales: Tensor  # [units, rows]
    totals: Tensor  # [runs, rows]: the scale times the sum of the levels, for the minimums


def round_inputs(
    x: Tensor, weights: Levels, rounded: Rounded, num_rows: int, routes: Routes | None
) -> int:
    """Rounds the inputs of `num_rows` results. Returns how many results share each rounded row."""
    encoding, shared = weights.encoding, routes.picks_per_input if routes else 1
    # If each expert scales its inputs in its own way, each pick gets a row.
    experts = routes.experts if routes and weights.input_scales is not None else None
    num_rows //= shared if experts is None else 1
    num_units, tile = (
        rounded.levels.shape[1] // encoding.unit,
        tiles.ROUNDED_FLOATS // encoding.unit,
    )
    launch(
        _round_inputs,
        (triton.cdiv(num_rows * num_units, tile),),
        *(x, weights.input_centres, weights.input_scales, experts, rounded.levels, rounded.scales),
        *(None if weights.minimums is None else rounded.totals, num_rows),
        *(
            x.stride(0),
            weights.depth,
            num_units,
            len(rounded.levels),
            1 if experts is None else shared,
        ),
        *(encoding.unit, encoding.run, encoding.has_binary_scales, tile),
    )
    return shared if experts is None else 1


@triton.jit(do_not_specialize=["num_rows"])
def _round_inputs(
    x: tl.tensor, centres: tl.tensor, factors: tl.tensor, experts: tl.tensor, levels: tl.tensor,
    scales: tl.tensor, totals: tl.tensor, num_rows: tl.tensor,
    stride: tl.constexpr, depth: tl.constexpr, num_units: tl.constexpr, max_rows: tl.constexpr,
    rows_per_input: tl.constexpr, unit: tl.constexpr, run: tl.constexpr, is_binary: tl.constexpr,
    tile: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    items = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    rows, units = (items // num_units).to(tl.int64), items % num_units
    places, is_row = units * unit + tl.arange(0, unit)[None, :], rows < num_rows
    inside = is_row & (places < depth)
    values = tl.load(x + rows // rows_per_input * stride + places, inside, 0.0)
    own = places if experts is None else tl.load(experts + rows, is_row, 0) * depth + places
    if centres is not None:
        values -= tl.load(centres + own, inside, 0.0)
    if factors is not None:
        values *= tl.load(factors + own, inside, 0.0)
    if unit == _BLOCK:
        values = hadamard(values)
    rounded, scale = quantize(values, unit == _BLOCK, is_binary)
    tl.store(levels + rows * (num_units * unit) + places, rounded, is_row)
    tl.store(scales + units * max_rows + rows, scale, is_row)
    if totals is not None:
        sums = tl.sum(tl.reshape(rounded.to(tl.int32), (tile, unit // run, run)), 2)
        runs = units * (unit // run) + tl.arange(0, unit // run)[None, :]
        tl.store(totals + runs * max_rows + rows, scale * sums.to(tl.float32), is_row)


@triton.constexpr_function
def look_up_code(table: tuple[int, ...]) -> str:
    """Returns the PTX for four bytes of codes. `prmt` picks among 8 bytes by 3 bits of a code."""
    a, b, c, d = table

    def four(result: str) -> str:
        both = f"prmt.b32 a, {a}, {b}, s; prmt.b32 b, {c}, {d}, s;"
        return f"{both} prmt.b32 {result}, a, b, m; shr.u32 s, s, 16; shr.u32 m, m, 16;"

    return (
        "{ .reg .b32 s, m, a, b, x, y; and.b32 s, $2, 0x77777777; shr.u32 m, $2, 1; "
        f"and.b32 m, m, 0x44444444; or.b32 m, m, 0x32103210; {four('x')} {four('y')} "
        "prmt.b32 $0, x, y, 0x6420; prmt.b32 $1, x, y, 0x7531; }"
    )


@triton.jit
def decode(codes: tl.tensor, table: tl.constexpr) -> tl.tuple:
    """Returns the weights of the bytes' low halves, and those of their high halves."""
    if IS_COMPILED:
        kinds: tl.constexpr = tl.int8, tl.int8
        return tl.inline_asm_elementwise(look_up_code(table), "=r,=r,r", [codes], kinds, True, 4)
    else:  # noqa: RET505, since Triton compiles what follows a return
        return _entries(codes & 15, table), _entries(codes >> 4 & 15, table)


@triton.jit
def _entries(codes: tl.tensor, table: tl.constexpr) -> tl.tensor:
    words = tl.full(codes.shape, table[0], tl.uint32)
    for i in tl.static_range(1, 4):
        words = tl.where(codes >> 2 == i, tl.full(codes.shape, table[i], tl.uint32), words)
    return (words >> 8 * (codes & 3).to(tl.uint32)).to(tl.int8)


def look_up(table: Levels, indices: Tensor, out: Tensor, num_rows: int, scale: float) -> None:
    """Writes the weights of those outputs, times `scale`."""
    encoding, tile = table.encoding, tiles.ROUNDED_FLOATS // GROUP.value
    launch(
        _look_up,
        (triton.cdiv(num_rows * out.shape[1], tiles.ROUNDED_FLOATS),),
        *(table.values, table.scales, table.minimums, table.input_scales, table.output_scales),
        *(indices, out, num_rows, scale, indices.stride(0), out.shape[1], table.depth),
        *(*table.values.shape[1:], encoding.run, encoding.piece, encoding.table_words, tile),
    )


@triton.jit(do_not_specialize=["num_rows"])
def _look_up(
    values: tl.tensor, scales: tl.tensor, minimums: tl.tensor, input_scales: tl.tensor,
    output_scales: tl.tensor, indices: tl.tensor, out: tl.tensor, num_rows: tl.tensor,
    scale: tl.constexpr, index_stride: tl.constexpr, stride: tl.constexpr, depth: tl.constexpr,
    num_outputs: tl.constexpr, row_bytes: tl.constexpr, run: tl.constexpr, piece: tl.constexpr,
    table: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    places = (tl.program_id(0) * tile + tl.arange(0, tile)[:, None]).to(tl.int64) * GROUP
    rows, steps = places // stride, places % stride + tl.arange(0, GROUP)[None, :]
    outputs = tl.load(indices + rows * index_stride, rows < num_rows, 0).to(tl.int64)
    values += outputs * row_bytes
    if table is None:
        levels = tl.load(values + steps)
    else:
        codes = tl.load(values + steps // (2 * piece) * piece + steps % piece)
        levels = _entries(tl.where(steps // piece % 2 == 0, codes, codes >> 4) & 15, table)
    runs = steps // run * num_outputs + outputs
    # The rotation is its own inverse, but for a factor of 64.
    x = levels.to(tl.float32) * (tl.load(scales + runs) * (1 / GROUP if run == _BLOCK else 1.0))
    if minimums is not None:
        x += tl.load(minimums + runs)
    if run == _BLOCK:
        x = hadamard(x)
    if input_scales is not None:
        x *= tl.load(input_scales + steps, steps < depth, 0.0)
    if output_scales is not None:
        x *= tl.load(output_scales + outputs)
    tl.store(out + rows * stride + steps, x * scale, (rows < num_rows) & (steps < depth))
