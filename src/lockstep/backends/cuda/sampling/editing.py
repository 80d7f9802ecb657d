"""The bias, the penalties and `min_tokens`, which touch few of a row's logits."""

import triton
import triton.language as tl

from lockstep.backends.cuda.sampling.elements import address_at, float_at
from lockstep.backends.cuda.sampling.layout import (
    EDITED,
    EXTRAS,
    FLAGS,
    FREQUENCY_PENALTY,
    MASKED,
    NUM_BARRED,
    NUM_BIASES,
    NUM_PROMPT_TOKENS,
    NUM_STOPS,
    NUM_TOKENS,
    PENALIZED,
    PRESENCE_PENALTY,
    RECORD_WORDS,
    REPETITION_PENALTY,
    SHARE_PENALTY,
)

_CHUNK = tl.constexpr(1024)  # no fewer than a program's threads, so that no two share an element


@triton.jit
def _tokens_at(
    places: tl.tensor, earlier: tl.tensor, last_token: tl.tensor, num_tokens: tl.tensor
) -> tl.tensor:
    return tl.load(earlier + places, places < num_tokens - 1, last_token)


@triton.jit
def _penalize(
    copy: tl.tensor, counts: tl.tensor, record: tl.tensor, earlier: tl.tensor, last_token: tl.tensor
) -> None:
    """Applies the penalties. A count's low half is the times seen, and its high half generated."""
    num_tokens = tl.load(record + NUM_TOKENS)
    for first in range(0, num_tokens, _CHUNK):
        places = first + tl.arange(0, _CHUNK)
        ids = _tokens_at(places, earlier, last_token, num_tokens)
        tl.store(counts + ids, 0, places < num_tokens)
    tl.debug_barrier()
    for first in range(0, num_tokens, _CHUNK):
        places = first + tl.arange(0, _CHUNK)
        ids = _tokens_at(places, earlier, last_token, num_tokens)
        is_generated = places >= tl.load(record + NUM_PROMPT_TOKENS)
        step = tl.where(is_generated, 2**32 + 1, 1).to(tl.int64)
        tl.atomic_add(counts + ids, step, places < num_tokens, sem="relaxed")
    tl.debug_barrier()
    repetition, share = float_at(record + REPETITION_PENALTY), float_at(record + SHARE_PENALTY)
    for first in range(0, num_tokens, _CHUNK):
        places = first + tl.arange(0, _CHUNK)
        ids = _tokens_at(places, earlier, last_token, num_tokens)
        # Of a token's places, whichever comes first takes the count, and makes the edit.
        nothing = tl.zeros([_CHUNK], tl.int64)
        count = tl.atomic_xchg(counts + ids, nothing, places < num_tokens, sem="relaxed")
        edits = (places < num_tokens) & (count != 0)
        num_seen, num_generated = count.to(tl.int32).to(tl.float32), (count >> 32).to(tl.float32)
        before = tl.load(copy + ids, edits)
        values = tl.where(before > 0, tl.div_rn(before, repetition), before * repetition)
        values -= num_generated * float_at(record + FREQUENCY_PENALTY)
        values -= tl.where(num_generated > 0, float_at(record + PRESENCE_PENALTY), 0.0)
        values -= tl.div_rn(num_seen, num_tokens.to(tl.float32)) * share
        tl.store(copy + ids, values, edits & (before != float("-inf")))


@triton.jit
def edit(
    records: tl.tensor,
    fed: tl.tensor,
    copies: tl.tensor,
    lists: tl.tensor,
    vocab_size: tl.constexpr,
    pitch: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    record = records + row * RECORD_WORDS
    flags = tl.load(record + FLAGS)
    if flags & EDITED == 0:
        return
    copy = copies + row * pitch
    num_biases, num_stops = tl.load(record + NUM_BIASES), tl.load(record + NUM_STOPS)
    biases = address_at(record + EXTRAS) + 2 * tl.load(record + NUM_BARRED)
    stops = biases + 2 * num_biases
    for first in range(0, num_biases, _CHUNK):
        places = first + tl.arange(0, _CHUNK)
        inside = places < num_biases
        biased = copy + tl.load(biases + 2 * places, inside, 0)
        amounts = tl.load(biases + 2 * places + 1, inside).to(tl.float32, bitcast=True)
        tl.store(biased, tl.load(biased, inside) + amounts, inside)
    if flags & PENALIZED != 0:
        earlier = stops + num_stops + tl.where(flags & MASKED != 0, (vocab_size + 31) // 32, 0)
        _penalize(copy, lists + row * pitch, record, earlier, tl.load(fed + row).to(tl.int32))
    tl.debug_barrier()
    for first in range(0, num_stops, _CHUNK):
        places = first + tl.arange(0, _CHUNK)
        inside = places < num_stops
        tl.store(copy + tl.load(stops + places, inside, 0), float("-inf"), inside)
