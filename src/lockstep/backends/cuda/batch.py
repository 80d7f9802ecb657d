"""A step's rows, pages and attention tasks, as the one array of words that the kernels read.

    directories   for each view and each kernel of attention: where its tasks start, and how many;
                  and where its runs' tables are listed. Then the tasks of the recurrent layers
    rows          token, position, row of LongRoPE's angles, run, and each group's slot or -1
    for each view the pages that each run sees, and the tasks; see `_Task`
    states        see `StateTask`

The first two have fixed places and the rest is found from them, so one graph serves any batch.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.backends.cuda import tiles
from lockstep.engine.memory.states import StateUse

PAGE_SIZE = 16
DIRECTORY_WORDS = 7


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: list[int]
    pages: list[list[int]]  # a table for each group of the KV cache
    start: int
    num_stored: int
    is_long: bool = False
    state: StateUse | None = None
    earlier_ids: Sequence[int] = ()  # those that its n-grams reach back to


def select_runs(runs: Sequence[Run], rows: Sequence[int]) -> list[Run]:
    """Returns some rows of a step as runs of their own, which store nothing."""
    first_rows = [*accumulate((len(run.token_ids) for run in runs), initial=0)]
    selected: list[Run] = []
    last = None
    for row in rows:
        index = bisect_right(first_rows, row) - 1
        if last != (index, row - 1):
            run = runs[index]
            start, stop = run.start + row - first_rows[index], run.start + len(run.token_ids)
            selected.append(Run([], run.pages, start, stop, run.is_long))
        selected[-1].token_ids.append(0)
        last = index, row
    return selected


class View(NamedTuple):
    """What some layers see of the KV cache."""

    cache_group: int
    window: int | None
    group: int  # query heads for each KV head
    num_lanes: int  # programs for each task
    num_selected: int = 0  # if set, a row sees so many pools of keys and its own unfinished one
    pool: int = 1


def _as_seen(runs: Sequence[Run], view: View) -> Iterator[tuple[int, int, int]]:
    """Yields a run's number, a position among the keys that are seen, and a number of rows.

    A row that selects its keys is alone, and comes right after the last of them.
    """
    budget = view.num_selected * view.pool
    for index, run in enumerate(runs):
        stop = run.start + len(run.token_ids)
        end = max(run.start, min(stop, budget + view.pool - 1)) if budget else stop
        yield index, run.start, end - run.start
        for position in range(end, stop):
            yield index, budget + (position + 1) % view.pool - 1, 1


class _Task(NamedTuple):
    """Some queries against some keys. A query is its row times the group, plus its head there."""

    first_query: int
    num_queries: int
    # If each split has a task of its own, query q leaves its result in partial result number
    # `first_partial + q * num_parts`. The merge reads only these first four words.
    first_partial: int
    num_parts: int
    first_position: int = 0  # of the first query
    pages: int = 0  # where the run's table would begin; the run's number until it is packed
    first_key: int = 0
    end_key: int = 0


class StateTask(NamedTuple):
    """One run's way through a recurrent layer."""

    first_row: int
    start: int
    stop: int
    slot: int
    position: int  # of the slot's state
    saves: int  # where its pairs of a position and a slot are: the snapshots, and last the commit
    num_saves: int


STATE_WORDS = len(StateTask._fields)
TASK_WORDS = len(_Task._fields)
_PAGES_WORD = _Task._fields.index("pages")


@dataclass(frozen=True)
class BatchLayout:
    views: tuple[View, ...]  # each once
    decode: tiles.QueryTile
    prefill: tiles.QueryTile
    max_partials: int
    max_rows: int

    @property
    def first_row_word(self) -> int:
        return DIRECTORY_WORDS * len(self.views) + 2

    @cached_property
    def num_cache_groups(self) -> int:
        return 1 + max(view.cache_group for view in self.views)

    @property
    def row_words(self) -> int:
        return 4 + self.num_cache_groups

    def count_words(self, max_runs: int, max_pages_of_run: int) -> int:
        group = max(view.group for view in self.views)
        max_runs_seen = (
            self.max_rows + max_runs if any(x.num_selected for x in self.views) else max_runs
        )
        max_whole = max_runs_seen + self.max_rows * group // self.prefill.queries
        max_tasks = max_whole + self.max_partials + self.max_partials // 2  # parts and merges
        view_words = max_runs * (max_pages_of_run + 1) + max_tasks * TASK_WORDS
        state_words = max_runs * (STATE_WORDS + 4) + 2 * self.max_rows  # a save for each page
        return (
            self.first_row_word
            + state_words
            + self.max_rows * self.row_words
            + len(self.views) * view_words
        )

    def pack(self, runs: Sequence[Run], num_rows: int) -> NDArray[np.int32]:
        """Returns the words. Rows past those of the runs store nothing and attend to nothing."""
        words = array("i", [0] * self.first_row_word)
        self._pack_rows(words, runs, num_rows)
        directories = array("i")
        tasks: dict[View, list[NDArray[np.int32]]] = {}  # which like cache groups share
        for view in self.views:
            if (kind := view._replace(cache_group=0)) not in tasks:
                by_kernel = self._share_out(self._whole_tasks(runs, view), view.num_lanes)
                tasks[kind] = [np.fromiter(chain.from_iterable(x), np.int32) for x in by_kernel]
            tables = self._pack_pages(words, runs, view.cache_group, view.window)
            for own in map(np.copy, tasks[kind]):
                own[_PAGES_WORD::TASK_WORDS] = tables[own[_PAGES_WORD::TASK_WORDS]]
                directories.extend((len(words), len(own) // TASK_WORDS))
                words.frombytes(own.tobytes())
            directories.append(len(words))
            words.frombytes(tables.tobytes())
        directories.extend(self._pack_states(words, runs))
        words[: self.first_row_word] = directories
        return np.frombuffer(words, np.int32)

    def _pack_rows(self, words: "array[int]", runs: Sequence[Run], num_rows: int) -> None:
        row, num_groups = 0, self.num_cache_groups
        for index, (token_ids, pages, start, num_stored, is_long, _, _) in enumerate(runs):
            first_angles, tables = self.max_rows if is_long else 0, pages[:num_groups]
            for position, token_id in enumerate(token_ids, start):
                words.extend((token_id, position, first_angles + row, index))
                page, offset = divmod(position, PAGE_SIZE)
                for table in tables:
                    words.append(table[page] * PAGE_SIZE + offset if position >= num_stored else -1)
                row += 1
        words.extend([0, 0, 0, -1, *[-1] * num_groups] * (num_rows - row))

    @staticmethod
    def _pack_states(words: "array[int]", runs: Sequence[Run]) -> tuple[int, int]:
        """Returns where the tasks start, and how many there are."""
        tasks, row = [], 0
        for run in runs:
            if use := run.state:
                saves, stop = (
                    [*use.snapshots, (use.commit, use.slot)],
                    run.start + len(run.token_ids),
                )
                tasks.append(
                    StateTask(row, run.start, stop, use.slot, use.position, len(words), len(saves))
                )
                words.extend(chain.from_iterable(saves))
            row += len(run.token_ids)
        words.extend(chain.from_iterable(tasks))
        return len(words) - len(tasks) * STATE_WORDS, len(tasks)

    @staticmethod
    def _pack_pages(
        words: "array[int]", runs: Sequence[Run], cache_group: int, window: int | None
    ) -> NDArray[np.int32]:
        """Adds only the pages that a run sees, and returns where each run's table would begin."""
        starts = []
        for run in runs:
            first = max(0, run.start + 1 - window) // PAGE_SIZE if window else 0
            end = -(-(run.start + len(run.token_ids)) // PAGE_SIZE)
            starts.append(len(words) - first)
            words.fromlist(run.pages[cache_group][first:end])
        return np.array(starts, np.int32)

    def _whole_tasks(self, runs: Sequence[Run], view: View) -> list[_Task]:
        """Returns the tasks with the longest first, so that none is left running alone."""
        tasks, base, size = [], 0, self.prefill.queries
        for index, start, num_rows in _as_seen(runs, view):
            num_queries = num_rows * view.group
            for first in range(0, num_queries, size):
                count, position = min(size, num_queries - first), start + first // view.group
                end_key = start + (first + count - 1) // view.group + 1
                first_key = max(0, position + 1 - (view.window or end_key))
                tasks.append(_Task(base + first, count, 0, 1, position, index, first_key, end_key))
            base += num_queries
        return sorted(tasks, key=lambda task: task.first_key - task.end_key)

    def _share_out(
        self, tasks: list[_Task], num_lanes: int
    ) -> tuple[list[_Task], list[_Task], list[_Task]]:
        """Returns the tasks of the decoding kernel, of the prefill kernel and of the merge.

        A task is cut into its splits if it has few queries, or more than a program's fair share of
        the keys. Once the partial results have no more room, the prefill kernel takes it whole.
        """
        size, few = tiles.KEYS_PER_SPLIT, self.decode.queries
        num_keys = sum(task.end_key - task.first_key for task in tasks if task.num_queries > few)
        fair_share = max(size, num_keys * num_lanes // self.prefill.num_programs)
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
