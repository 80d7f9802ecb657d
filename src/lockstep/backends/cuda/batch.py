"""A step's rows, pages and attention tasks, as the one array of words that the kernels read.

    directories   for each window: where its tasks start, and how many there are
    rows          token, position, slot in the cache or -1, and row of LongRoPE's angles
    pages         of each run
    tasks         see `_Task`

The first two have fixed places and the rest is found from them, so one graph serves any batch.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.backends.cuda import tiles

PAGE_SIZE = 16
ROW_WORDS = 4


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: list[int]
    pages: list[int]
    start: int
    num_stored: int
    is_long: bool = False


class _Task(NamedTuple):
    """Some queries against some keys. A query is its row times the group, plus its head there."""

    first_query: int
    num_queries: int
    pages: int  # where the run's are
    first_key: int
    end_key: int
    # If several tasks share the queries: where in the scratch they leave their results, and the
    # place of this one among them.
    first_partial: int = 0
    part: int = 0
    num_parts: int = 1


TASK_WORDS = len(_Task._fields)


@dataclass(frozen=True)
class BatchLayout:
    windows: tuple[int | None, ...]  # each once
    group: int  # query heads for each KV head
    num_lanes: int  # programs for each task
    max_partials: int
    max_rows: int

    @property
    def first_row_word(self) -> int:
        return 2 * len(self.windows)

    def count_words(self, max_runs: int, max_pages_of_run: int) -> int:
        max_tasks = max_runs + self.max_rows * self.group // tiles.QUERY_TILE + self.max_partials
        task_words = len(self.windows) * max_tasks * TASK_WORDS
        row_words = self.max_rows * ROW_WORDS
        return self.first_row_word + row_words + max_runs * max_pages_of_run + task_words

    def pack(self, runs: Sequence[Run], num_rows: int) -> NDArray[np.int32]:
        """Rows past those of the runs are padding, which stores nothing and attends to nothing."""
        words = array("i", [0] * self.first_row_word)
        row = 0
        for token_ids, pages, start, num_stored, is_long in runs:
            first_angles = self.max_rows if is_long else 0
            for position, token_id in enumerate(token_ids, start):
                page, offset = divmod(position, PAGE_SIZE)
                slot = pages[page] * PAGE_SIZE + offset if position >= num_stored else -1
                words.extend((token_id, position, slot, first_angles + row))
                row += 1
        words.extend([0, 0, -1, 0] * (num_rows - row))
        page_starts = []
        for run in runs:
            page_starts.append(len(words))
            words.fromlist(run.pages[: -(-(run.start + len(run.token_ids)) // PAGE_SIZE)])
        for index, window in enumerate(self.windows):
            tasks = self._share_out(self._whole_tasks(runs, page_starts, window))
            words[2 * index], words[2 * index + 1] = len(words), len(tasks)
            words.fromlist(list(chain.from_iterable(tasks)))
        return np.frombuffer(words, np.int32)

    def _whole_tasks(
        self, runs: Sequence[Run], page_starts: list[int], window: int | None
    ) -> list[_Task]:
        """The longest first, so that none of them is left running alone at the end."""
        tasks, base = [], 0
        for run, pages in zip(runs, page_starts, strict=True):
            num_queries = len(run.token_ids) * self.group
            for first in range(0, num_queries, tiles.QUERY_TILE):
                count = min(tiles.QUERY_TILE, num_queries - first)
                end_key = run.start + (first + count - 1) // self.group + 1
                first_key = max(0, run.start + first // self.group + 1 - (window or end_key))
                tasks.append(_Task(base + first, count, pages, first_key, end_key))
            base += num_queries
        return sorted(tasks, key=lambda task: task.first_key - task.end_key)

    def _share_out(self, tasks: list[_Task]) -> list[_Task]:
        """One that is more than a program's fair share becomes a task for each of its splits."""
        size = tiles.KEYS_PER_SPLIT
        num_keys = sum(task.end_key - task.first_key for task in tasks)
        fair_share = max(size, num_keys * self.num_lanes // tiles.ATTENTION_PROGRAMS)
        whole, parts, num_partials = [], [], 0
        for task in tasks:
            starts = range(task.first_key // size * size, task.end_key, size)
            needed = task.num_queries * len(starts)
            is_short = task.end_key - task.first_key <= fair_share
            if is_short or num_partials + needed > self.max_partials:
                whole.append(task)
                continue
            for part, start in enumerate(starts):
                keys = max(start, task.first_key), min(start + size, task.end_key)
                parts.append(_Task(*task[:3], *keys, num_partials, part, len(starts)))
            num_partials += needed
        return whole + parts
