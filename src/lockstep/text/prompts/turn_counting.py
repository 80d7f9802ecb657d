"""Counts the assistant's finished turns in a prompt.

Every sign of a turn starts with a special token. Look-alikes in a message are encoded as text, so
they never count.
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

# A prompt is searched as bytes. These two, which no UTF-8 holds, enclose each special token.
_OPEN, _CLOSE = b"\xfe", b"\xff"
_SPECIAL = re.compile(b"\xfe[^\xfe\xff]*\xff")
_PROBES = ("qzxjone", "qzxjtwo", "qzxjthree")  # words that no template holds


class _Speller:
    def __init__(self, tokenizer: Tokenizer, tags: Collection[str]) -> None:
        """Takes as `tags` the added tokens that count as special, although not marked so."""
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
    """Returns a counter of runs of the assistant's messages that end in an answer or in calls."""
    spell = _Speller(tokenizer, harmony.SPECIAL_TOKENS)

    def count(prompt: Sequence[int]) -> int:
        messages = map(_read_message, spell(prompt).split(b"\xfe<|start|>\xff")[1:])
        return sum(
            1
            for this, next in itertools.pairwise(messages)
            if this.is_assistants
            and (not next.is_assistants or ((this.is_final or this.is_call) and not next.is_call))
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
    """Returns a counter learnt from a sample chat, or None if no special token marks a turn."""
    spell = _Speller(tokenizer, find_tags(tokenizer, template.source or ""))
    roles = ["user", "assistant", "user"]
    messages = [{"role": r, "content": text} for r, text in zip(roles, _PROBES, strict=True)]
    rendered = spell(template.encode(messages, lambda _: None))
    parts = re.split("|".join(_PROBES).encode(), rendered)
    if len(parts) != len(_PROBES) + 1:
        return None
    start, before, after, tail = parts
    closing = found[0] if (found := _SPECIAL.search(after)) else None

    # An end token that closes no one else's turn is the surest sign: such templates often leave
    # out the header after a tool's result, or have none.
    if closing in [spell([id]) for id in end_ids] and closing not in start + before + tail:
        return lambda prompt: spell(prompt).count(closing)

    # The assistant's header is the shortest suffix of its opening that starts with a special
    # token and stands nowhere else.
    shared = next(tail[:n] for n in range(len(tail), -1, -1) if before.startswith(tail[:n]))
    for tag in THINKING_TAGS:  # not every turn has them
        shared = shared.partition(tag.encode())[0].removesuffix(_OPEN)
    headers = [shared[token.start() :].rstrip() for token in _SPECIAL.finditer(shared)]
    header = next((x for x in reversed(headers) if x not in start and x not in after), None)
    if header is None:
        return None

    def count(prompt: Sequence[int]) -> int:
        _, *turns = spell(prompt).split(header)
        if turns and (closing is None or closing not in turns[-1]):
            turns.pop()  # it is still open
        return len(turns)

    return count
