"""Drops a conversation's oldest messages until the rest fit."""

import bisect
import itertools
from collections.abc import Callable

from lockstep.text.prompts.tool_support import Json


def truncated(messages: list[Json], fits: Callable[[list[Json]], bool]) -> list[Json]:
    """Drops messages until the rest fit, or until no more can be dropped.

    Earlier turns are dropped first, and then the steps after the last user message, each a call
    with its results. That message stays, as do the last step and all instructions.
    """
    if fits(messages):
        return messages
    roles = [message["role"] for message in messages]
    # A user may speak between a call and its result, which starts no new exchange.
    replies = [index for index, role in enumerate(roles) if role in ("assistant", "tool")]
    within_calls = {
        index
        for before, after in itertools.pairwise(replies)
        if roles[after] == "tool"
        for index in range(before, after)
    }
    questions = [
        index
        for index, (before, role) in enumerate(itertools.pairwise([None, *roles]))
        if role == "user" and before != "user" and index not in within_calls
    ]
    last = questions[-1] if questions else 0
    steps = [index for index in range(last, len(roles)) if roles[index] == "assistant"]
    cuts = [0, *questions, *steps[1:]]

    def kept(cut: int) -> list[Json]:
        return [
            message
            for index, (message, role) in enumerate(zip(messages, roles, strict=True))
            if index >= cut or role in ("system", "developer") or (role == "user" and index >= last)
        ]

    first = bisect.bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(kept(cut)))
    return kept(cuts[first])
