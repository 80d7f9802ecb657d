"""The kernels that give each block of a row a program, and leave a summary of the row."""

import triton
import triton.language as tl

from lockstep.backends.cuda.kernels.elementary import LANES, add_down, divide, fold, logarithm
from lockstep.backends.cuda.sampling.elements import (
    address_at,
    best_of,
    float_at,
    id_of,
    key_of,
    random_bits,
    survives,
    typical_key,
    value_of,
    weight_of,
)
from lockstep.backends.cuda.sampling.layout import (
    BLOCK,
    BLOCK_BESTS,
    CUTOFF,
    EDITED,
    EXTRAS,
    FLAGS,
    GROUP,
    GROUP_BESTS,
    MASKED,
    MEAN_LOG_WEIGHT,
    MIN_P,
    NO_KEY,
    NOISY,
    NOTE_WORDS,
    NUCLEUS_CUTOFF,
    NUM_BARRED,
    NUM_BIASES,
    NUM_CANDIDATES,
    NUM_STOPS,
    PROCESSED,
    RECORD_WORDS,
    RESULTS,
    SUMMARY_ARRAYS,
    TEMPERATURE,
    TOTAL_MASS,
    TOTALS,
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
    values: tl.tensor, ids: tl.tensor, summary: tl.tensor, max_blocks: tl.constexpr
) -> None:
    num_groups: tl.constexpr = BLOCK // GROUP
    keys = key_of(tl.where(values == values, values, float("inf")), ids)
    group_bests = tl.max(tl.reshape(keys, [num_groups, GROUP]), 1)
    groups = tl.program_id(0) * num_groups + tl.arange(0, num_groups)
    tl.store(summary + GROUP_BESTS * max_blocks + groups, group_bests)
    tl.store(summary + BLOCK_BESTS * max_blocks + tl.program_id(0), tl.max(group_bests))


@triton.jit
def summarize_own(
    records: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    fed: tl.tensor,
    copies: tl.tensor,
    own_summaries: tl.tensor,
    notes: tl.tensor,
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
    _summarize(values, ids, summary, max_blocks)
    if flags & MASKED != 0:
        mask = (
            extras + 2 * (num_barred + tl.load(record + NUM_BIASES)) + tl.load(record + NUM_STOPS)
        )
        words = tl.load(mask + (ids >> 5), ids < vocab_size, 0)
        values = tl.where(words >> (ids & 31) & 1 != 0, values, float("-inf"))
    if flags & EDITED != 0:
        tl.store(copies + row * pitch + ids, values)
    if tl.program_id(0) == 0:
        tl.store(notes + row * NOTE_WORDS + NUM_CANDIDATES, 0)
        tl.store(notes + row * NOTE_WORDS + TOTAL_MASS, 0)


@triton.jit
def summarize_edited(
    records: tl.tensor,
    copies: tl.tensor,
    edited_summaries: tl.tensor,
    max_blocks: tl.constexpr,
    pitch: tl.constexpr,
) -> None:
    row = tl.program_id(1).to(tl.int64)
    if tl.load(records + row * RECORD_WORDS + FLAGS) & EDITED != 0:
        ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        summary = edited_summaries + row * SUMMARY_ARRAYS * max_blocks
        _summarize(tl.load(copies + row * pitch + ids), ids, summary, max_blocks)


@triton.jit
def drawn_summary(
    own: tl.tensor, edited: tl.tensor, row: tl.tensor, flags: tl.tensor, max_blocks: tl.constexpr
) -> tl.tensor:
    """Returns the summary of the logits that a row is picked from, before any truncation."""
    return tl.where(flags & EDITED != 0, edited, own) + row * SUMMARY_ARRAYS * max_blocks


@triton.jit
def scored_summary(
    own: tl.tensor, edited: tl.tensor, truncated: tl.tensor, row: tl.tensor, flags: tl.tensor,
    max_blocks: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns that of the logits that its logprobs are taken from."""
    processed = tl.where(flags & TRUNCATED != 0, truncated, edited)
    return tl.where(is_scored_copy(flags), processed, own) + row * SUMMARY_ARRAYS * max_blocks


@triton.jit
def is_scored_copy(flags: tl.tensor) -> tl.tensor:
    return flags & (EDITED | PROCESSED) == EDITED | PROCESSED


@triton.jit
def scored_temperature(record: tl.tensor, flags: tl.tensor) -> tl.tensor:
    return tl.where(flags & PROCESSED != 0, float_at(record + TEMPERATURE), 1.0)


@triton.jit
def race(
    records: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    fed: tl.tensor,
    copies: tl.tensor,
    own_summaries: tl.tensor,
    edited_summaries: tl.tensor,
    truncated_summaries: tl.tensor,
    notes: tl.tensor,
    max_blocks: tl.constexpr,
    pitch: tl.constexpr,
) -> None:
    """Finds the block's token with the greatest weight / noise, among those that are kept."""
    row = tl.program_id(1).to(tl.int64)
    record = records + row * RECORD_WORDS
    flags = tl.load(record + FLAGS)
    if flags & NOISY == 0:
        return
    ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_edited = flags & EDITED != 0
    values = load_logits(logits + row * stride, copies + row * pitch, is_edited, ids, width)
    summary = drawn_summary(own_summaries, edited_summaries, row, flags, max_blocks)
    best, temperature = value_of(best_of(summary, max_blocks)), float_at(record + TEMPERATURE)
    weights = weight_of(values, best, temperature)
    if flags & TRUNCATED != 0:
        note, keys = notes + row * NOTE_WORDS, key_of(values, ids)
        cutoffs = tl.load(note + CUTOFF), tl.load(note + NUCLEUS_CUTOFF), float_at(record + MIN_P)
        typical_keys = typical_key(keys, best, temperature, float_at(note + MEAN_LOG_WEIGHT))
        kept = survives(keys, weights, cutoffs) & (typical_keys >= tl.load(note + TYPICAL_CUTOFF))
        weights = tl.where(kept, weights, 0.0)
        if flags & PROCESSED != 0:
            values = tl.where(kept, values, float("-inf"))
            tl.store(copies + row * pitch + ids, values)
            _summarize(
                values, ids, truncated_summaries + row * SUMMARY_ARRAYS * max_blocks, max_blocks
            )

    # The noise -log(1 - u) is at least u. So few tokens' bounds leave them a chance, and only
    # those need it worked out in doubles.
    bits = random_bits(ids, record, tl.load(fed + row))
    bounds = divide(weights, (bits.to(tl.float32) + 0.5) * (0.999 * 2.0**-32))
    keys = key_of(tl.where(bounds > 0, bounds, 0.0), ids)
    result, winner, key = tl.zeros((), tl.float64), tl.zeros((), tl.int32), tl.max(keys)
    while value_of(key) > result:
        id = id_of(key)
        weight = tl.sum(tl.where(ids == id, weights, 0.0)).to(tl.float64)
        u = (random_bits(id, record, tl.load(fed + row)).to(tl.float64) + 0.5) * 2.0**-32
        own = weight / -logarithm(1 - u)
        wins = (own > result) | ((own == result) & (id < winner))
        result, winner = tl.where(wins, own, result), tl.where(wins, id, winner)
        key = tl.max(tl.where(keys < key, keys, NO_KEY))
    tl.store(summary + RESULTS * max_blocks + tl.program_id(0), result.to(tl.int64, bitcast=True))
    tl.store(summary + WINNERS * max_blocks + tl.program_id(0), winner)


@triton.jit
def weigh(
    records: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    copies: tl.tensor,
    own_summaries: tl.tensor,
    edited_summaries: tl.tensor,
    truncated_summaries: tl.tensor,
    max_blocks: tl.constexpr,
    pitch: tl.constexpr,
) -> None:
    """Sums the block's weights in the distribution that logprobs are taken from."""
    row = tl.program_id(1).to(tl.int64)
    record = records + row * RECORD_WORDS
    flags = tl.load(record + FLAGS)
    if flags == 0:
        return
    ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = load_logits(
        logits + row * stride, copies + row * pitch, is_scored_copy(flags), ids, width
    )
    summary = scored_summary(
        own_summaries, edited_summaries, truncated_summaries, row, flags, max_blocks
    )
    weights = weight_of(
        values, value_of(best_of(summary, max_blocks)), scored_temperature(record, flags)
    )
    total = fold(add_down(tl.reshape(weights, (BLOCK // LANES, LANES)))[None, :])
    target = summary + TOTALS * max_blocks + tl.program_id(0)
    tl.store(target, tl.reshape(total, ()).to(tl.float64).to(tl.int64, bitcast=True))
