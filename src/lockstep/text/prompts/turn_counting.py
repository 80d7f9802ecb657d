"""Counts the assistant's finished turns in a prompt.

Every sign of a turn starts with a marker. Look-alikes in a message are encoded as text, so they
never count.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from lockstep.text.prompts import harmony
from lockstep.text.prompts.chat import ChatTemplate
from lockstep.text.prompts.guards import THINKING_TAGS, find_tags
from lockstep.text.tokenizers.base import Tokenizer

CountTurns = Callable[[Sequence[int]], int]

# A prompt is searched as its bytes, with each marker between these two, which no UTF-8 holds.
_OPEN, _CLOSE = b"\xfe", b"\xff"
_MARKER = re.compile(b"\xfe[^\xfe\xff]*\xff")
_PROBES = ("qzxjone", "qzxjtwo", "qzxjthree")  # words that no template holds


class _Speller:
    def __init__(self, tokenizer: Tokenizer, tags: Collection[str]) -> None:
        """`tags` are the added tokens that a format uses as markers, although they are none."""
        special_token_ids = tokenizer.special_token_ids | {tokenizer.added_ids[tag] for tag in tags}

        @functools.cache
        def spell(token_id: int) -> bytes:
            data = tokenizer.token_bytes(token_id)
            if token_id in special_token_ids:
                return _OPEN + data + _CLOSE
            return data.translate(None, _OPEN + _CLOSE)

        self._spell = spell

    def __call__(self, token_ids: Collection[int]) -> bytes:
        return b"".join(map(self._spell, token_ids))


class _Message(NamedTuple):
    is_assistants: bool
    is_call: bool
    is_final: bool


def count_in_harmony(tokenizer: Tokenizer) -> CountTurns:
    """A turn is a run of the assistant's messages, up to its final one or the last of its calls."""
    spell = _Speller(tokenizer, harmony.MARKERS)

    def count(prompt: Sequence[int]) -> int:
        messages = map(_read_message, spell(prompt).split(b"\xfe<|start|>\xff")[1:])
        return sum(
            this.is_assistants
            and (not next.is_assistants or ((this.is_final or this.is_call) and not next.is_call))
            for this, next in itertools.pairwise(messages)
        )

    return count


def _read_message(message: bytes) -> _Message:
    header, _, _ = message.partition(b"\xfe<|message|>\xff")
    return _Message(
        is_assistants=re.match(rb"assistant\b", header) is not None,
        is_call=b" to=" in header,
        is_final=b"\xfe<|channel|>\xfffinal" in header,
    )


def count_in_template(
    template: ChatTemplate, tokenizer: Tokenizer, end_ids: Collection[int]
) -> CountTurns | None:
    """Learns the sign from a short conversation. None if no marker tells the assistant's turns."""
    spell = _Speller(tokenizer, find_tags(tokenizer, template.source or ""))
    roles = ["user", "assistant", "user"]
    messages = [{"role": r, "content": text} for r, text in zip(roles, _PROBES, strict=True)]
    rendered = spell(template.encode(messages, lambda _: None))
    parts = re.split("|".join(_PROBES).encode(), rendered)
    if len(parts) != len(_PROBES) + 1:
        return None
    start, before, after, tail = parts
    closing = found[0] if (found := _MARKER.search(after)) else None

    # An end token that closes no one else's turn is the surest sign: such templates often leave
    # out the header after a tool's result, or have none.
    if closing in [spell([id]) for id in end_ids] and closing not in start + before + tail:
        return lambda prompt: spell(prompt).count(closing)

    # What comes before an earlier answer and before the next, from the last marker that will do.
    shared = next(tail[:n] for n in range(len(tail), -1, -1) if before.startswith(tail[:n]))
    for tag in THINKING_TAGS:  # not every turn has them
        shared = shared.partition(tag.encode())[0].removesuffix(_OPEN)
    headers = [shared[marker.start() :].rstrip() for marker in _MARKER.finditer(shared)]
    header = next((x for x in reversed(headers) if x not in start and x not in after), None)
    if header is None:
        return None

    def count(prompt: Sequence[int]) -> int:
        _, *turns = spell(prompt).split(header)
        is_last_open = bool(turns) and (closing is None or closing not in turns[-1])
        return len(turns) - is_last_open

    return count
