"""The sampler's arithmetic on single tokens.

Whatever is combined over a row is an integer: a key, of which the greatest is taken, or a mass,
which is summed. So no layout, launch order or order of atomic additions can change a bit.
"""

import triton
import triton.language as tl

from lockstep.backends.cuda.sampling.layout import (
    BLOCK_BESTS,
    ID_BITS,
    MASSES,
    MIN_P,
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
def weight_of(logits: tl.tensor, best: tl.tensor, coldness: tl.tensor) -> tl.tensor:
    log_weights = (logits - best) * coldness
    return tl.where(log_weights < -64.0, 0.0, tl.exp(log_weights))


@triton.jit
def mass_of(weights: tl.tensor) -> tl.tensor:
    return (weights * UNIT_MASS).to(tl.int64)


@triton.jit
def survives(
    keys: tl.tensor, weights: tl.tensor, cutoff: tl.tensor, record: tl.tensor
) -> tl.tensor:
    """Returns which tokens pass top-k, top-p and min-p."""
    return (keys >= cutoff) & (weights > 0) & (weights >= float_at(record + MIN_P))


@triton.jit
def typical_key(
    keys: tl.tensor, best: tl.tensor, coldness: tl.tensor, mean_log_weight: tl.tensor
) -> tl.tensor:
    return key_of(-tl.abs((value_of(keys) - best) * coldness - mean_log_weight), id_of(keys))


@triton.jit
def whole_row(
    summary: tl.tensor, coldness: tl.tensor, max_blocks: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the best key, each block's scale, and the total weight, or 0 for no distribution."""
    blocks = tl.arange(0, max_blocks)
    bests = tl.load(summary + BLOCK_BESTS * max_blocks + blocks)
    masses = tl.load(summary + MASSES * max_blocks + blocks)
    best = tl.max(bests)
    scales = weight_of(value_of(bests), value_of(best), coldness)
    is_sound = (tl.min(masses) >= 0) & (tl.abs(value_of(best)) < float("inf"))
    scales = tl.where(is_sound, scales, 0.0)
    total = tl.sum((masses.to(tl.float64) * scales.to(tl.float64)).to(tl.int64))
    return best, scales, total.to(tl.float64) / UNIT_MASS


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def noise_of(ids: tl.tensor, record: tl.tensor, last_token: tl.tensor) -> tl.tensor:
    """Returns exponential noise, from the random bits of csrc/kernels/elementary.h."""
    key = (tl.load(record + SUBJECT) ^ last_token).to(tl.uint64) + 0x9E3779B97F4A7C15
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
    key = (key ^ key >> 27) * 0x94D049BB133111EB
    key ^= key >> 31
    bits = _scramble(_scramble(ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    # -log(1 - u). Winners have a small u, of which 1 - u would keep few digits.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    return tl.where(u < 1 / 16, series, -tl.log(rest))
