"""From a row's summaries to its token, its logprob and its alternatives."""

import triton
import triton.language as tl

from lockstep.backends.cuda.kernels.elementary import logarithm
from lockstep.backends.cuda.sampling.blocks import (
    drawn_summary,
    is_scored_copy,
    load_logits,
    scored_summary,
    scored_temperature,
)
from lockstep.backends.cuda.sampling.elements import (
    address_at,
    best_of,
    double_at,
    id_of,
    is_distribution,
    key_of,
    value_of,
)
from lockstep.backends.cuda.sampling.layout import (
    ALTERNATIVES,
    BLOCK,
    FLAGS,
    GROUP,
    GROUP_BESTS,
    NO_KEY,
    NOISY,
    NUM_ALTERNATIVES,
    PICKED,
    RECORD_WORDS,
    RESULTS,
    SUBJECT,
    TOTALS,
    WINNERS,
)


@triton.jit
def _logprob_bits(
    logit: tl.tensor, best: tl.tensor, temperature: tl.tensor, log_total: tl.tensor
) -> tl.tensor:
    logprob = (logit.to(tl.float64) - value_of(best)) / temperature.to(tl.float64) - log_total
    return logprob.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def finish(
    records: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    copies: tl.tensor,
    own_summaries: tl.tensor,
    edited_summaries: tl.tensor,
    truncated_summaries: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    max_blocks: tl.constexpr,
    pitch: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    record = records + row * RECORD_WORDS
    flags = tl.load(record + FLAGS)
    if flags == 0:
        return
    drawn = drawn_summary(own_summaries, edited_summaries, row, flags, max_blocks)
    summary = scored_summary(
        own_summaries, edited_summaries, truncated_summaries, row, flags, max_blocks
    )
    drawn_best, best = best_of(drawn, max_blocks), best_of(summary, max_blocks)
    if not (is_distribution(drawn_best) & is_distribution(best)):
        tl.store(tokens + row, 0)
        tl.store(logprobs + row, 0x7FC00000)  # NaN
        return
    token = tl.where(flags & PICKED != 0, id_of(drawn_best), tl.load(record + SUBJECT).to(tl.int32))
    if flags & NOISY != 0:  # no result is negative, so its bits sort as it does
        results = tl.load(drawn + RESULTS * max_blocks + tl.arange(0, max_blocks))
        token = tl.load(drawn + WINNERS * max_blocks + tl.argmax(results, 0)).to(tl.int32)

    total = tl.zeros((), tl.float64)
    for block in tl.range(pitch // BLOCK, loop_unroll_factor=16):
        total += double_at(summary + TOTALS * max_blocks + block)
    own, copy, from_copy = logits + row * stride, copies + row * pitch, is_scored_copy(flags)
    temperature, log_total = scored_temperature(record, flags), logarithm(total)
    logit = load_logits(own, copy, from_copy, token, width)
    tl.store(tokens + row, token)
    tl.store(logprobs + row, _logprob_bits(logit, best, temperature, log_total))

    num_alternatives = tl.load(record + NUM_ALTERNATIVES)
    if num_alternatives > 0:
        pairs = address_at(record + ALTERNATIVES)
        groups = tl.arange(0, max_blocks * (BLOCK // GROUP))
        heads = tl.load(summary + GROUP_BESTS * max_blocks + groups)
        # The best head is next, and the one after it in its group takes its place.
        for index in range(num_alternatives):
            head = tl.max(heads)
            tl.store(pairs + 2 * index, id_of(head))
            tl.store(
                pairs + 2 * index + 1, _logprob_bits(value_of(head), best, temperature, log_total)
            )
            group = id_of(head) // GROUP
            ids = group * GROUP + tl.arange(0, GROUP)
            keys = key_of(load_logits(own, copy, from_copy, ids, width), ids)
            heads = tl.where(groups == group, tl.max(tl.where(keys < head, keys, NO_KEY)), heads)
