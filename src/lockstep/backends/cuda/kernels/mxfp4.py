"""MXFP4 weights: their layout on the device, and their widening to bf16.

    codes       [experts, outputs, depth / 8] words of 32 bits
    exponents   [experts, depth / 128, outputs] words, each of four blocks' exponents

Four threads share a row of a tensor core's first operand, and each holds two neighbours out of
every eight weights. A word has the eight codes of a block that one thread needs, with neighbours
16 bits apart. So they are widened two at a time, and never move between threads.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import target_info

from lockstep.backends.cuda.kernels.launching import IS_COMPILED

WORD_CODES = 8
LEAST_STEP = 128  # a word of exponents
_WORD_CODES, _LEAST_STEP = tl.constexpr(WORD_CODES), tl.constexpr(LEAST_STEP)
_BLOCK = tl.constexpr(32)
_TWO_TO_126 = tl.constexpr(0x7E807E80)  # twice, in bf16
_MULTIPLY = tl.constexpr("mul.rn.bf16x2 $0, $1, $2;")
_MULTIPLY_BY_FMA = tl.constexpr(
    "{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }"
)


def arrange(codes: Tensor) -> Tensor:
    """Returns the bytes of the words for `codes`, which is [rows, depth] with a code in a byte."""
    by_thread = codes.unflatten(1, (-1, 4, 4, 2)).permute(0, 1, 3, 4, 2).flatten(1)
    return by_thread[:, ::2] | by_thread[:, 1::2] << 4


@triton.jit
def load(
    codes: tl.tensor, exponents: tl.tensor, expert: tl.tensor, first_output: tl.tensor,
    start: tl.tensor, num_outputs: tl.constexpr, depth: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the tile of weights at that output and depth, as [columns, step] in bf16."""
    words = codes.load([first_output, start // _WORD_CODES])
    num_columns: tl.constexpr = words.shape[0]
    num_blocks: tl.constexpr = words.shape[1] // 4
    num_fours: tl.constexpr = (depth + _LEAST_STEP - 1) // _LEAST_STEP
    columns = first_output - expert * num_outputs + tl.arange(0, num_columns)[:, None]
    fours = start // _LEAST_STEP + tl.arange(0, num_blocks // 4)[None, :]
    exponents += (expert * num_fours + fours).to(tl.int64) * num_outputs + columns
    four = tl.load(exponents, (columns < num_outputs) & (fours < num_fours), 0)
    # From here on there are only loads and constants, or Triton would go through shared memory.
    scales = (tl.join(tl.join(four, four >> 16), tl.join(four >> 8, four >> 24)) & 255) * 0x00800080
    scales = tl.reshape(scales, (num_columns, num_blocks, 1))

    # Each code's sign goes to bit 15, and its exponent and mantissa to bits 8 to 6.
    words = tl.reshape(words, (num_columns, num_blocks, 4))
    first = _widen(words << 12, words << 6, scales)
    second = _widen(words << 8, words << 2, scales)
    third = _widen(words << 4, words >> 2, scales)
    fourth = _widen(words, words >> 6, scales)
    # [columns, blocks, threads, neighbours, 2, 2]
    joined = tl.join(tl.join(first, second), tl.join(third, fourth))
    return tl.reshape(tl.permute(joined, (0, 1, 5, 4, 2, 3)), (num_columns, num_blocks * _BLOCK))


@triton.jit
def _widen(signs: tl.tensor, sizes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Returns two weights for each word. Read as a bf16, a code is its value over 2 ** 126."""
    pairs = signs & -0x7FFF8000 | sizes & 0x01C001C0
    pairs = _multiply_pairs(
        _multiply_pairs(pairs, tl.full(pairs.shape, _TWO_TO_126, tl.int32)), scales
    )
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _multiply_pairs(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Multiplies words of two bf16 each. The products here are exact."""
    if IS_COMPILED:
        code: tl.constexpr = _MULTIPLY if target_info.cuda_capability_geq(9) else _MULTIPLY_BY_FMA
        pairs = tl.inline_asm_elementwise(code, "=r,r,r", [a, b], tl.int32, True, 1)
    else:
        low = (a << 16).to(tl.float32, bitcast=True) * (b << 16).to(tl.float32, bitcast=True)
        high = (a & -65536).to(tl.float32, bitcast=True) * (b & -65536).to(tl.float32, bitcast=True)
        pairs = low.to(tl.int32, bitcast=True) >> 16 & 65535 | high.to(tl.int32, bitcast=True)
    return pairs
