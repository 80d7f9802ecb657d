"""Guesses where a later prompt will part from this one.

With only full attention, any cached page will do to go on from. A sliding window needs the pages
just before that place, and a recurrent layer a snapshot there, and neither can keep them all.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from lockstep.engine.memory.layout import CacheLayout

_OPENER_TOKENS = 8  # the next turn's template may write the assistant's opener differently
_LEAST_INTERVAL_TOKENS = 2048
_MOST_INTERVALS = 8
_LEAST_SAVED_PAGES = 3


class Match(NamedTuple):
    """How many of a sequence's first pages the prefix cache has."""

    usable: int
    found: int  # in the groups with full attention; more, if a window or a snapshot is missing

    @property
    def wants_checkpoint(self) -> bool:
        """Returns whether it parts from a cached prompt well past the place that it can use."""
        return self.found - self.usable >= _LEAST_SAVED_PAGES


def choose_checkpoints(
    layout: CacheLayout,
    prompt: Sequence[int],
    end_ids: Collection[int],
    match: Match,
    is_scored: bool,
) -> list[int]:
    """Returns numbers of pages, past the match. `end_ids` end a chat's turns."""
    window = max(filter(None, layout.windows), default=0)
    if not (window or layout.num_states):
        return []
    interval = max(_LEAST_INTERVAL_TOKENS, _MOST_INTERVALS * window, len(prompt) // _MOST_INTERVALS)
    positions = [*range(interval, len(prompt), interval), len(prompt) - _OPENER_TOKENS]
    if is_scored and layout.num_states:  # a page's first score needs the row before that page
        positions.append(positions[-1] - layout.page_size)
    # The first turn to end is the system prompt, if there is one.
    if ends := [prompt.index(end_id) for end_id in end_ids if end_id in prompt]:
        positions.append(min(ends) + 1)
    counts = {position // layout.page_size for position in positions}
    if match.wants_checkpoint:
        counts.add(match.found)
    return sorted(count for count in counts if count > match.usable)
