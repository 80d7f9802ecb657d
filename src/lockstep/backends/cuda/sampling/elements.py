"""The sampler's arithmetic on single tokens, which is that of csrc/sampler/sampler.cpp.

Weights are summed in the CPU's order. All else that is combined over a row is an integer: a key, of
which the greatest is taken, or a mass. So no order of launches or of atomics can change a bit.
"""

import triton
import triton.language as tl

from lockstep.backends.cuda.kernels.elementary import divide, exponential
from lockstep.backends.cuda.sampling.layout import (
    BLOCK_BESTS,
    ID_BITS,
    SUBJECT,
)

UNIT_MASS = tl.constexpr(2.0**40)
_LAST_ID = tl.constexpr((1 << ID_BITS.value) - 1)


@triton.jit
def double_at(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float64, bitcast=True)


@triton.jit
def float_at(word: tl.tensor) -> tl.tensor:
    return double_at(word).to(tl.float32)


@triton.jit
def address_at(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.pointer_type(tl.int32))


@triton.jit
def key_of(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True)
    ranks = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # -0.0 ties with 0.0
    return ranks.to(tl.int64) << ID_BITS | (ids ^ _LAST_ID)


@triton.jit
def value_of(keys: tl.tensor) -> tl.tensor:
    ranks = (keys >> ID_BITS).to(tl.int32)
    size = tl.abs(ranks).to(tl.float32, bitcast=True)
    return tl.where(ranks < 0, -size, size)


@triton.jit
def id_of(keys: tl.tensor) -> tl.tensor:
    return (keys & _LAST_ID).to(tl.int32) ^ _LAST_ID


@triton.jit
def log_weight_of(logits: tl.tensor, best: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return divide(logits - best, temperature)


@triton.jit
def weight_of(logits: tl.tensor, best: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return exponential(log_weight_of(logits, best, temperature))


@triton.jit
def mass_of(weights: tl.tensor) -> tl.tensor:
    return (weights * UNIT_MASS).to(tl.int64)


@triton.jit
def survives(keys: tl.tensor, weights: tl.tensor, cutoffs: tl.tuple) -> tl.tensor:
    """Returns which tokens pass top-k, top-p and min-p."""
    cutoff, nucleus_cutoff, min_p = cutoffs
    in_nucleus = key_of(weights, id_of(keys)) >= nucleus_cutoff
    return (keys >= cutoff) & in_nucleus & (weights > 0) & (weights >= min_p)


@triton.jit
def typical_key(
    keys: tl.tensor, best: tl.tensor, temperature: tl.tensor, mean_log_weight: tl.tensor
) -> tl.tensor:
    distances = log_weight_of(value_of(keys), best, temperature) - mean_log_weight
    return key_of(-tl.abs(distances), id_of(keys))


@triton.jit
def best_of(summary: tl.tensor, max_blocks: tl.constexpr) -> tl.tensor:
    """Returns the row's best key. Its value is finite if the row is a distribution."""
    return tl.max(tl.load(summary + BLOCK_BESTS * max_blocks + tl.arange(0, max_blocks)))


@triton.jit
def is_distribution(best: tl.tensor) -> tl.tensor:
    return tl.abs(value_of(best)) < float("inf")


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def random_bits(ids: tl.tensor, record: tl.tensor, last_token: tl.tensor) -> tl.tensor:
    """Returns those of csrc/kernels/elementary.h."""
    key = (tl.load(record + SUBJECT) ^ last_token).to(tl.uint64) + 0x9E3779B97F4A7C15
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    key ^= key >> 31
    return _scramble(_scramble(ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
