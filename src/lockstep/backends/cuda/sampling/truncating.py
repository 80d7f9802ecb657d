"""Finds where top-k, top-p and typical-p cut a row, without sorting.

Many programs list the tokens that have a chance to be kept, and one bisects the list's keys.
"""

import triton
import triton.language as tl

from lockstep.backends.cuda.sampling.blocks import drawn_summary, load_logits
from lockstep.backends.cuda.sampling.elements import (
    UNIT_MASS,
    best_of,
    double_at,
    float_at,
    id_of,
    is_distribution,
    key_of,
    log_weight_of,
    mass_of,
    survives,
    typical_key,
    value_of,
    weight_of,
)
from lockstep.backends.cuda.sampling.layout import (
    BLOCK,
    CUTOFF,
    EDITED,
    FLAGS,
    GROUP,
    GROUP_BESTS,
    ID_BITS,
    MEAN_LOG_WEIGHT,
    MIN_P,
    NO_KEY,
    NOTE_WORDS,
    NUCLEUS_CUTOFF,
    NUM_CANDIDATES,
    RECORD_WORDS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    TOP_P_EXCEEDS,
    TOP_P_MIN_TOKENS,
    TOTAL_MASS,
    TRUNCATED,
    TYPICAL_CUTOFF,
    TYPICAL_P,
)

_CHUNK = tl.constexpr(1024)
_BY_COUNT, _BY_MASS, _BY_TYPICAL_MASS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# A floor need not be exact: it takes this many of a logit's leading bits.
_FLOOR_BITS = tl.constexpr(16)


@triton.jit
def _floor_of_best(count: tl.tensor, summary: tl.tensor, max_blocks: tl.constexpr) -> tl.tensor:
    """Returns a key that the best `count` tokens reach, since the bests of so many groups do."""
    groups = tl.arange(0, max_blocks * (BLOCK // GROUP))
    shift: tl.constexpr = ID_BITS + 32 - _FLOOR_BITS
    leads = (tl.load(summary + GROUP_BESTS * max_blocks + groups) >> shift).to(tl.int32)
    step = tl.full([], 1, tl.int32) << _FLOOR_BITS - 1
    floor = -step
    for _ in range(_FLOOR_BITS):
        floor += tl.where(tl.sum((leads >= floor + step).to(tl.int32)) >= count, step, 0)
        step >>= 1
    return floor.to(tl.int64) << shift


@triton.jit
def list_candidates(
    records: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    copies: tl.tensor,
    own_summaries: tl.tensor,
    edited_summaries: tl.tensor,
    notes: tl.tensor,
    lists: tl.tensor,
    max_blocks: tl.constexpr,
    pitch: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    record, note = records + row * RECORD_WORDS, notes + row * NOTE_WORDS
    flags = tl.load(record + FLAGS)
    if flags & TRUNCATED == 0:
        return
    ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_edited = flags & EDITED != 0
    values = load_logits(logits + row * stride, copies + row * pitch, is_edited, ids, width)
    summary = drawn_summary(own_summaries, edited_summaries, row, flags, max_blocks)
    best, temperature = best_of(summary, max_blocks), float_at(record + TEMPERATURE)
    keys = key_of(values, ids)
    weights = tl.where(is_distribution(best), weight_of(values, value_of(best), temperature), 0.0)
    top_k = tl.load(record + TOP_K)
    if top_k > 0:
        listed = keys >= _floor_of_best(top_k, summary, max_blocks)
    else:
        tl.atomic_add(note + TOTAL_MASS, tl.sum(mass_of(weights)), sem="relaxed")
        # Tokens below this hold, all together, less than half of the mass that top-p drops anyway.
        groups = tl.load(
            summary + GROUP_BESTS * max_blocks + tl.arange(0, max_blocks * (BLOCK // GROUP))
        )
        least_mass = tl.sum(mass_of(weight_of(value_of(groups), value_of(best), temperature)))
        spare = (1 - double_at(record + TOP_P)) * least_mass * (1 / (2 * pitch * UNIT_MASS))
        listed = weights > spare.to(tl.float32)
        fewest = tl.load(record + TOP_P_MIN_TOKENS)
        if fewest > 1:
            listed |= keys >= _floor_of_best(fewest, summary, max_blocks)
        listed &= weights > float_at(record + MIN_P) * 0.999
    listed &= weights > 0
    count = tl.sum(listed.to(tl.int32))
    if count > 0:
        first = tl.atomic_add(note + NUM_CANDIDATES, count.to(tl.int64), sem="relaxed")
        places = first + tl.cumsum(listed.to(tl.int32), 0) - 1
        tl.store(lists + row * pitch + places, keys, listed)


@triton.jit
def _mass_needed(share: tl.tensor, total: tl.tensor, exceeds: tl.tensor) -> tl.tensor:
    exact = share * total.to(tl.float64)
    whole = exact.to(tl.int64)
    return tl.maximum(tl.where(exceeds | (whole.to(tl.float64) < exact), whole + 1, whole), 1)


@triton.jit
def _last_of_prefix(
    needed: tl.tensor,
    candidates: tl.tuple,
    cutoffs: tl.tuple,
    by: tl.constexpr,
    mean: tl.tensor = None,
) -> tl.tensor:
    """Returns the greatest key down to which the survivors add up to `needed`, or NO_KEY."""
    listed, count, best, temperature = candidates
    low, high = tl.full([], NO_KEY, tl.int64), tl.full([], -NO_KEY, tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        masses = tl.zeros([_CHUNK], tl.int64)
        above = tl.full([_CHUNK], -NO_KEY, tl.int64)
        below = tl.full([_CHUNK], NO_KEY, tl.int64)
        for first in range(0, count, _CHUNK):
            places = first + tl.arange(0, _CHUNK)
            keys = tl.load(listed + places, places < count, NO_KEY)
            weights = weight_of(value_of(keys), best, temperature)
            kept = survives(keys, weights, cutoffs)
            if by == _BY_MASS:
                keys = key_of(weights, id_of(keys))
            elif by == _BY_TYPICAL_MASS:
                keys = typical_key(keys, best, temperature, mean)
            keys = tl.where(kept, keys, NO_KEY)
            counts = keys >= middle
            masses += tl.where(counts, 1 if by == _BY_COUNT else mass_of(weights), 0)
            above = tl.where(counts, tl.minimum(above, keys), above)
            below = tl.where(counts, below, tl.maximum(below, keys))
        # A bound moves on to the nearest key, so the rounds are about the log of the count.
        if tl.sum(masses) >= needed:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _moments(candidates: tl.tuple, cutoffs: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the survivors' number, their mass, and that weighted by minus each log weight."""
    listed, count, best, temperature = candidates
    masses, moments = tl.zeros([_CHUNK], tl.int64), tl.zeros([_CHUNK], tl.int64)
    numbers = tl.zeros([_CHUNK], tl.int32)
    for first in range(0, count, _CHUNK):
        places = first + tl.arange(0, _CHUNK)
        keys = tl.load(listed + places, places < count, NO_KEY)
        weights = weight_of(value_of(keys), best, temperature)
        kept = survives(keys, weights, cutoffs)
        numbers += kept
        masses += mass_of(tl.where(kept, weights, 0.0))
        moments += mass_of(
            tl.where(kept, weights * -log_weight_of(value_of(keys), best, temperature), 0.0)
        )
    return tl.sum(numbers), tl.sum(masses), tl.sum(moments)


@triton.jit
def find_cutoffs(
    records: tl.tensor,
    own_summaries: tl.tensor,
    edited_summaries: tl.tensor,
    notes: tl.tensor,
    lists: tl.tensor,
    max_blocks: tl.constexpr,
    pitch: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    record, note = records + row * RECORD_WORDS, notes + row * NOTE_WORDS
    flags = tl.load(record + FLAGS)
    if flags & TRUNCATED == 0:
        return
    temperature = float_at(record + TEMPERATURE)
    best = best_of(
        drawn_summary(own_summaries, edited_summaries, row, flags, max_blocks), max_blocks
    )
    candidates = lists + row * pitch, tl.load(note + NUM_CANDIDATES), value_of(best), temperature

    none = tl.full([], NO_KEY, tl.int64)
    cutoff, nucleus = none, none
    top_k, top_p = tl.load(record + TOP_K), double_at(record + TOP_P)
    if top_k > 0:
        cutoff = _last_of_prefix(top_k, candidates, (none, none, 0.0), _BY_COUNT)
    if top_p < 1:
        mass = tl.load(note + TOTAL_MASS)
        if top_k > 0:
            mass = _moments(candidates, (cutoff, none, 0.0))[1]
        needed = _mass_needed(top_p, mass, flags & TOP_P_EXCEEDS != 0)
        nucleus = _last_of_prefix(needed, candidates, (cutoff, none, 0.0), _BY_MASS)
        fewest = tl.load(record + TOP_P_MIN_TOKENS)
        fewest = tl.where(top_k > 0, tl.minimum(fewest, top_k), fewest)
        if fewest > 1:  # noqa: SIM102, since Triton would work out both sides
            if _moments(candidates, (cutoff, nucleus, 0.0))[0] < fewest:
                cutoff = _last_of_prefix(fewest, candidates, (none, none, 0.0), _BY_COUNT)
                nucleus = none

    typical_cutoff, mean = none, tl.full([], 0, tl.float32)
    typical_p = double_at(record + TYPICAL_P)
    if typical_p < 1:
        cutoffs = cutoff, nucleus, float_at(record + MIN_P)
        _, kept_mass, moment = _moments(candidates, cutoffs)
        mean = (-moment.to(tl.float64) / kept_mass.to(tl.float64)).to(tl.float32)
        typical_mass = _mass_needed(typical_p, kept_mass, False)
        typical_cutoff = _last_of_prefix(typical_mass, candidates, cutoffs, _BY_TYPICAL_MASS, mean)

    tl.store(note + CUTOFF, cutoff)
    tl.store(note + NUCLEUS_CUTOFF, nucleus)
    tl.store(note + TYPICAL_CUTOFF, typical_cutoff)
    tl.store(note + MEAN_LOG_WEIGHT, mean.to(tl.float64).to(tl.int64, bitcast=True))
