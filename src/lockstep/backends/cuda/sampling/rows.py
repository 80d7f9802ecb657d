"""Puts what each row of logits is wanted for into the form that layout.py gives."""

import struct
from array import array
from collections import defaultdict
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from lockstep.backends.cuda.sampling import layout
from lockstep.engine.plan import Segment
from lockstep.engine.request import Sampling

_USED, _PICKED, _EDITED = layout.USED.value, layout.PICKED.value, layout.EDITED.value
_MASKED, _PENALIZED, _NOISY = layout.MASKED.value, layout.PENALIZED.value, layout.NOISY.value
_TRUNCATED, _PROCESSED = layout.TRUNCATED.value, layout.PROCESSED.value

_CHANGING_FIELDS = struct.Struct("16x2qQ2qd")  # the addresses are filled in later
_LASTING_FIELDS = struct.Struct("5q7d")
_WORD = 2**64 - 1


class Row(msgspec.Struct, gc=False):
    flags: int
    num_alternatives: int
    record: bytes
    extras: bytes = b""


class RowWriter:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._pickers: WeakKeyDictionary[Sampling, _Picker] = WeakKeyDictionary()

    def describe(self, segments: list[Segment]) -> list[Row]:
        rows: list[Row] = []
        for segment in segments:
            if segment.scored:
                rows += (self._score(segment, position) for position in segment.scored)
            if (sampling := segment.sampling) is None:
                continue
            if (picker := self._pickers.get(sampling)) is None:
                picker = self._pickers[sampling] = _Picker(sampling, self._vocab_size)
            first, masks = segment.stop - segment.num_drafts, segment.masks
            if masks is not None and masks.shape != (
                segment.num_drafts + 1,
                -(-self._vocab_size // 32),
            ):
                raise ValueError("each pick needs a mask of the vocabulary's size")
            for pick in range(segment.num_drafts + 1):
                mask = b"" if masks is None else masks[pick].tobytes()
                rows.append(picker.row(segment.tokens, first + pick, mask))
        return rows

    def _score(self, segment: Segment, position: int) -> Row:
        token_id = segment.tokens[position]
        _check_ids([token_id], self._vocab_size)
        count = min(segment.num_score_alternatives, self._vocab_size)
        record = _CHANGING_FIELDS.pack(_USED, count, token_id, position, 0, 1)
        return Row(_USED, count, record + bytes(_LASTING_FIELDS.size))


class _Picker:
    """What is worked out once for a sequence's options, and what grows with its tokens."""

    def __init__(self, sampling: Sampling, vocab_size: int) -> None:
        s = sampling  # no reference to it is kept: it is the weak key to this
        biases: defaultdict[int, float] = defaultdict(float)
        for token_id, bias in s.logit_bias:
            biases[token_id] += bias
        barred = [token_id for _, token_id in s.barred_pairs]
        _check_ids([*biases, *s.stop_token_ids, *barred], vocab_size)
        self._extras = np.array(s.barred_pairs, np.int32).tobytes()
        self._extras += np.array(list(biases.items()), "i4,f4").tobytes()
        self._stops = array("i", s.stop_token_ids)
        self._stops_until = s.num_prompt_tokens + s.min_tokens
        self._num_alternatives = min(s.num_alternatives, vocab_size)

        temperature = float(np.float32(s.temperature))
        top_k = s.top_k if 0 < s.top_k < vocab_size else 0
        penalties = s.repetition_penalty, s.frequency_penalty, s.presence_penalty, s.share_penalty
        self._fields = _LASTING_FIELDS.pack(
            *(len(barred), len(biases), s.num_prompt_tokens, top_k),
            min(s.top_p_min_tokens, vocab_size),
            temperature or 1,
            *(s.min_p, s.typical_p, *penalties),
        )
        self._flags = _USED | _PICKED
        if s.processed_logprobs:
            self._flags |= _PROCESSED
        if s.top_p_exceeds:
            self._flags |= layout.TOP_P_EXCEEDS.value
        if biases:
            self._flags |= _EDITED
        if penalties != (1, 0, 0, 0):
            self._flags |= _EDITED | _PENALIZED
        if temperature:
            self._flags |= _NOISY
            if top_k or np.float32(s.min_p) > 0 or s.typical_p < 1:
                self._flags |= _TRUNCATED

        self._num_prompt_tokens = s.num_prompt_tokens
        self._top_ps = [s.top_p]  # by the number of tokens generated
        self._top_p_decay, self._top_p_floor = s.top_p_decay, s.top_p_floor
        self._hashed = array("i")
        self._hashes = array("Q", [_mix(_mix(s.seed) ^ s.choice_index)])  # by the number of tokens

    def row(self, tokens: "array[int]", count: int, mask: bytes) -> Row:
        """Returns the row of the pick that follows `count` tokens. The last of them is not read."""
        flags, extras, num_stops, key, top_p = self._flags, self._extras, 0, 0, 1.0
        if count < self._stops_until:
            flags |= _EDITED
            extras += self._stops.tobytes()
            num_stops = len(self._stops)
        if mask:
            flags |= _EDITED | _MASKED
            extras += mask
        if flags & _PENALIZED:
            extras += tokens[: count - 1].tobytes()
        if flags & _NOISY:
            key = self._hash(tokens, count - 1)
            if (top_p := self._top_p(count - self._num_prompt_tokens)) < 1:
                flags |= _TRUNCATED
            if flags & _TRUNCATED and flags & _PROCESSED:
                flags |= _EDITED
        record = _CHANGING_FIELDS.pack(flags, self._num_alternatives, key, count, num_stops, top_p)
        return Row(flags, self._num_alternatives, record + self._fields, extras)

    def _hash(self, tokens: "array[int]", count: int) -> int:
        hashes = self._hashes
        if tokens is not self._hashed:  # a sequence's own array only grows; drafts come in copies
            length = min(len(hashes) - 1, len(tokens))
            differs = np.asarray(tokens[:length]) != np.asarray(self._hashed[:length])
            del hashes[1 + (differs.argmax() if differs.any() else length) :]
            self._hashed = tokens
        for token_id in tokens[len(hashes) - 1 : count]:
            hashes.append(_mix(hashes[-1] ^ token_id))
        return hashes[count]

    def _top_p(self, num_generated: int) -> float:
        top_ps = self._top_ps
        if self._top_p_decay >= 1 or num_generated <= 0:
            return top_ps[0]
        while len(top_ps) <= num_generated:
            top_ps.append(max(top_ps[-1] * self._top_p_decay, self._top_p_floor))
        return top_ps[num_generated]


def _mix(x: int) -> int:
    """Applies the finaliser of SplitMix64."""
    x = x + 0x9E3779B97F4A7C15 & _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
    return x ^ x >> 31


def _check_ids(token_ids: list[int], vocab_size: int) -> None:
    if not all(0 <= token_id < vocab_size for token_id in token_ids):
        raise ValueError("a token id is outside the vocabulary")
