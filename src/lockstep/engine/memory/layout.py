"""The shape of a back end's KV cache, and how many pages a sequence needs in it."""

import bisect
import sys
from typing import NamedTuple

_MAX_PAGES = 1 << 32  # more than any context has


class CacheLayout(NamedTuple):
    page_size: int
    num_pages: int  # in the one pool that all groups draw on
    # A sequence has a page table for each group of layers. These are their sliding windows.
    windows: tuple[int | None, ...] = (None,)
    step_tokens: int = 1  # the most that a step computes
    num_states: int = 0  # slots for recurrent layers, if there are any
    short_context: int = 0  # the most tokens that LongRoPE's short factors serve, if it has any
    is_whole: bool = False  # a sequence is computed in one step, and shares no pages
    max_span: int = 0  # the most tokens of a tile, if it must be computed in one step

    def table_length(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

    def max_held(self, window: int | None) -> int:
        """Returns the most pages that a sequence holds in one group: its window, and a step."""
        if window is None or self.is_whole:
            return sys.maxsize
        return (
            self.table_length(window) + self.table_length(max(self.step_tokens, self.max_span)) + 1
        )

    def first_needed(self, window: int | None, position: int) -> int:
        """Returns the first page that is needed to go on from `position`.

        The row before that may be computed again: for its logits, or by a draft model.
        """
        return 0 if window is None else max(0, position - window) // self.page_size

    def count_pages(self, num_tokens: int) -> int:
        """Returns the most pages that a sequence holds on its way to that length."""
        length = self.table_length(num_tokens)
        return sum(min(length, self.max_held(window)) for window in self.windows)

    def count_beam_pages(self, num_prompt_tokens: int, num_new_tokens: int, width: int) -> int:
        """Returns the same for beams, which are sure to share only the prompt's full pages."""
        shared, num_left = divmod(num_prompt_tokens, self.page_size)
        own = self.table_length(num_left + num_new_tokens)
        limits = map(self.max_held, self.windows)
        return sum(min(min(shared, most) + width * own, width * most) for most in limits)

    def count_tokens(self, num_pages: int) -> int:
        """Returns how many tokens so many pages hold in all layers, as for short sequences."""
        return num_pages // len(self.windows) * self.page_size

    @property
    def max_tokens(self) -> int:
        """Returns the length of the longest sequence that fits."""
        lengths = range(0, _MAX_PAGES * self.page_size, self.page_size)
        return lengths[bisect.bisect(lengths, self.num_pages, key=self.count_pages) - 1]
