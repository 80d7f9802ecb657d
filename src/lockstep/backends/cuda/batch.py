"""A step's rows, pages and attention tasks, as the one array of words that the kernels read.

    directories   for each window and each kernel of attention: where its tasks start, and how many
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
DIRECTORY_WORDS = 6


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
    # If each split has a task of its own, query q leaves its result in partial result number
    # `first_partial + q * num_parts`. The merge reads only these first four words.
    first_partial: int
    num_parts: int
    first_position: int = 0  # of the first query
    pages: int = 0  # where the run's are
    first_key: int = 0
    end_key: int = 0


TASK_WORDS = len(_Task._fields)


@dataclass(frozen=True)
class BatchLayout:
    windows: tuple[int | None, ...]  # each once
    group: int  # query heads for each KV head
    num_lanes: int  # programs for each task
    decode: tiles.QueryTile
    prefill: tiles.QueryTile
    max_partials: int
    max_rows: int

    @property
    def first_row_word(self) -> int:
        return DIRECTORY_WORDS * len(self.windows)

    def count_words(self, max_runs: int, max_pages_of_run: int) -> int:
        max_whole = max_runs + self.max_rows * self.group // self.prefill.queries
        max_tasks = max_whole + self.max_partials + self.max_partials // 2  # parts and merges
        task_words = len(self.windows) * max_tasks * TASK_WORDS
        row_words = self.max_rows * ROW_WORDS
        return self.first_row_word + row_words + max_runs * max_pages_of_run + task_words

    def pack(self, runs: Sequence[Run], num_rows: int) -> NDArray[np.int32]:
        """Returns the words. Rows past those of the runs store nothing and attend to nothing."""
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
        directories = array("i")
        for window in self.windows:
            for tasks in self._share_out(self._whole_tasks(runs, page_starts, window)):
                directories.extend((len(words), len(tasks)))
                words.fromlist(list(chain.from_iterable(tasks)))
        words[: self.first_row_word] = directories
        return np.frombuffer(words, np.int32)

    def _whole_tasks(
        self, runs: Sequence[Run], page_starts: list[int], window: int | None
    ) -> list[_Task]:
        """Returns the tasks with the longest first, so that none is left running alone."""
        tasks, base, size = [], 0, self.prefill.queries
        for run, pages in zip(runs, page_starts, strict=True):
            num_queries = len(run.token_ids) * self.group
            for first in range(0, num_queries, size):
                count, position = min(size, num_queries - first), run.start + first // self.group
                end_key = run.start + (first + count - 1) // self.group + 1
                first_key = max(0, position + 1 - (window or end_key))
                tasks.append(_Task(base + first, count, 0, 1, position, pages, first_key, end_key))
            base += num_queries
        return sorted(tasks, key=lambda task: task.first_key - task.end_key)

    def _share_out(self, tasks: list[_Task]) -> tuple[list[_Task], list[_Task], list[_Task]]:
        """Returns the tasks of the decoding kernel, of the prefill kernel and of the merge.

        A task is cut into its splits if it has few queries, or more than a program's fair share of
        the keys. Once the partial results have no more room, the prefill kernel takes it whole.
        """
        size, few = tiles.KEYS_PER_SPLIT, self.decode.queries
        num_keys = sum(task.end_key - task.first_key for task in tasks if task.num_queries > few)
        fair_share = max(size, num_keys * self.num_lanes // self.prefill.num_programs)
        decodes: list[_Task] = []
        prefills: list[_Task] = []
        merges: list[_Task] = []
        num_partials = 0
        for task in tasks:
            first, count, _, _, position, pages, first_key, end_key = task
            starts = range(first_key // size * size, end_key, size)
            own, num_parts = decodes if count <= few else prefills, len(starts)
            is_fair = count > few and end_key - first_key <= fair_share
            if num_parts == 1:
                own.append(task)
            elif is_fair or num_partials + count * num_parts > self.max_partials:
                prefills.append(task)
            else:
                for partial, start in enumerate(starts, num_partials):
                    keys = max(start, first_key), min(start + size, end_key)
                    own.append(_Task(first, count, partial, num_parts, position, pages, *keys))
                for query in range(0, count, tiles.MERGED_QUERIES):
                    some = first + query, min(tiles.MERGED_QUERIES, count - query)
                    merges.append(_Task(*some, num_partials + query * num_parts, num_parts))
                num_partials += count * num_parts
        return decodes, prefills, merges
