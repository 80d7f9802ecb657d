"""The kernels that give each block of a row a program, and leave a summary of the row."""

import triton
import triton.language as tl

from lockstep.backends.cuda.sampling.elements import (
    address_at,
    float_at,
    key_of,
    mass_of,
    noise_of,
    survives,
    typical_key,
    value_of,
    weight_of,
)
from lockstep.backends.cuda.sampling.layout import (
    BEST,
    BLOCK,
    BLOCK_BESTS,
    COLDNESS,
    CUTOFF,
    EDITED,
    EXTRAS,
    FLAGS,
    GROUP,
    GROUP_BESTS,
    MASKED,
    MASSES,
    MEAN_LOG_WEIGHT,
    NOISY,
    NOTE_WORDS,
    NUM_BARRED,
    NUM_BIASES,
    NUM_CANDIDATES,
    NUM_STOPS,
    PROCESSED,
    RECORD_WORDS,
    SUMMARY_ARRAYS,
    TOTAL_MASS,
    TRUNCATED,
    TYPICAL_CUTOFF,
    WINNERS,
)


@triton.jit
def load_logits(
    own: tl.tensor, copy: tl.tensor, from_copy: tl.tensor, ids: tl.tensor, width: tl.tensor
) -> tl.tensor:
    if from_copy:
        values = tl.load(copy + ids, ids < width, float("-inf"))
    else:
        values = tl.load(own + ids, ids < width, float("-inf"))
    return values


@triton.jit
def _summarize(
    values: tl.tensor,
    ids: tl.tensor,
    coldness: tl.tensor,
    summary: tl.tensor,
    max_blocks: tl.constexpr,
) -> tl.tensor:
    """Returns the weights, relative to the block's best."""
    block = tl.program_id(0)
    num_groups: tl.constexpr = BLOCK // GROUP
    group_bests = tl.max(tl.reshape(key_of(values, ids), [num_groups, GROUP]), 1)
    best = tl.max(group_bests)
    largest = value_of(best)
    weights = weight_of(values, tl.where(largest == float("-inf"), 0.0, largest), coldness)
    # One NaN outweighs all the rest.
    mass = tl.sum(mass_of(tl.where(weights == weights, weights, -1.0 * BLOCK)))
    groups = block * num_groups + tl.arange(0, num_groups)
    tl.store(summary + GROUP_BESTS * max_blocks + groups, group_bests)
    tl.store(summary + BLOCK_BESTS * max_blocks + block, best)
    tl.store(summary + MASSES * max_blocks + block, mass)
    return weights


@triton.jit
def summarize_own(
    records: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    fed: tl.tensor,
    copies: tl.tensor,
    own_summaries: tl.tensor,
    vocab_size: tl.constexpr,
    max_blocks: tl.constexpr,
    pitch: tl.constexpr,
) -> None:
    """Summarises the model's own distribution, and copies a row to be edited under its mask."""
    row = tl.program_id(1).to(tl.int64)
    record = records + row * RECORD_WORDS
    flags = tl.load(record + FLAGS)
    if flags == 0:
        return
    ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(logits + row * stride + ids, ids < width, float("-inf"))
    extras = address_at(record + EXTRAS)
    num_barred = tl.load(record + NUM_BARRED)
    if num_barred > 0:
        last_token = tl.load(fed + row)
        for pair in range(num_barred):
            if tl.load(extras + 2 * pair) == last_token:
                values = tl.where(ids == tl.load(extras + 2 * pair + 1), float("-inf"), values)
        tl.store(logits + row * stride + ids, values, ids < width)
    summary = own_summaries + row * SUMMARY_ARRAYS * max_blocks
    _summarize(values, ids, 1.0, summary, max_blocks)
    if flags & MASKED != 0:
        mask = (
            extras + 2 * (num_barred + tl.load(record + NUM_BIASES)) + tl.load(record + NUM_STOPS)
        )
        words = tl.load(mask + (ids >> 5), ids < vocab_size, 0)
        values = tl.where(words >> (ids & 31) & 1 != 0, values, float("-inf"))
    if flags & EDITED != 0:
        tl.store(copies + row * pitch + ids, values)


@triton.jit
def summarize_untruncated(
    records: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    copies: tl.tensor,
    summaries: tl.tensor,
    notes: tl.tensor,
    max_blocks: tl.constexpr,
    pitch: tl.constexpr,
) -> None:
    """Summarises the distribution that truncation starts from."""
    row = tl.program_id(1).to(tl.int64)
    record = records + row * RECORD_WORDS
    flags = tl.load(record + FLAGS)
    if flags & TRUNCATED == 0:
        return
    ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_edited = flags & EDITED != 0
    values = load_logits(logits + row * stride, copies + row * pitch, is_edited, ids, width)
    summary = summaries + row * SUMMARY_ARRAYS * max_blocks
    _summarize(values, ids, float_at(record + COLDNESS), summary, max_blocks)
    if tl.program_id(0) == 0:
        tl.store(notes + row * NOTE_WORDS + NUM_CANDIDATES, 0)
        tl.store(notes + row * NOTE_WORDS + TOTAL_MASS, 0)


@triton.jit
def race(
    records: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    fed: tl.tensor,
    copies: tl.tensor,
    summaries: tl.tensor,
    notes: tl.tensor,
    max_blocks: tl.constexpr,
    pitch: tl.constexpr,
) -> None:
    """Summarises the distribution that is drawn from. The greatest weight / noise wins a block."""
    row = tl.program_id(1).to(tl.int64)
    record = records + row * RECORD_WORDS
    flags = tl.load(record + FLAGS)
    if flags & (EDITED | NOISY) == 0:
        return
    ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_edited = flags & EDITED != 0
    values = load_logits(logits + row * stride, copies + row * pitch, is_edited, ids, width)
    coldness = float_at(record + COLDNESS)
    if flags & TRUNCATED != 0:
        note = notes + row * NOTE_WORDS
        keys, best = key_of(values, ids), value_of(tl.load(note + BEST))
        kept = survives(keys, weight_of(values, best, coldness), tl.load(note + CUTOFF), record)
        typical_keys = typical_key(keys, best, coldness, float_at(note + MEAN_LOG_WEIGHT))
        kept &= typical_keys >= tl.load(note + TYPICAL_CUTOFF)
        values = tl.where(kept, values, float("-inf"))
        if flags & PROCESSED != 0:
            tl.store(copies + row * pitch + ids, values)
    summary = summaries + row * SUMMARY_ARRAYS * max_blocks
    weights = _summarize(values, ids, coldness, summary, max_blocks)
    if flags & NOISY != 0:
        results = weights / noise_of(ids, record, tl.load(fed + row))
        tl.store(summary + WINNERS * max_blocks + tl.program_id(0), tl.max(key_of(results, ids)))
