"""A step's rows, pages and attention tasks, as the one array of words that the kernels read.

    directories   for each view and each kernel of attention: where its tasks start, and how many;
                  and where its runs' tables are listed. Then the tasks of the recurrent layers
    rows          token, position, row of LongRoPE's angles, run, and each group's slot or -1
    for each view the pages that each run sees, and the tasks; see `_Tasks`
    states        see `StateTask`

The first two have fixed places and the rest is found from them, so one graph serves any batch.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from lockstep.backends.cuda import tiles
from lockstep.engine.memory.states import StateUse

PAGE_SIZE = 16
DIRECTORY_WORDS = 7

_Numbers = NDArray[np.int32]


class Run(msgspec.Struct, array_like=True, gc=False):  # quicker to make than a named tuple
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


def _as_seen(runs: Sequence[Run], view: View) -> _Numbers:
    """Returns the runs' numbers, their positions among the keys that are seen, and their lengths.

    A row that selects its keys is alone, and comes right after the last of them.
    """
    budget = view.num_selected * view.pool
    seen: list[int] = []
    for index, run in enumerate(runs):
        stop = run.start + len(run.token_ids)
        end = max(run.start, min(stop, budget + view.pool - 1)) if budget else stop
        seen += index, run.start, end - run.start
        while end < stop:
            end += 1
            seen += index, budget + end % view.pool - 1, 1
    return _numbers(seen).reshape(-1, 3).T


def _numbers(values: Iterable[int]) -> _Numbers:
    return np.fromiter(values, np.int32)


def _expand(counts: _Numbers) -> tuple[_Numbers, _Numbers]:
    """Returns, for each of the things counted, the index of its count and its place within that."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owners, np.arange(len(owners), dtype=np.int32) - _starts(counts)[owners]


def _starts(counts: _Numbers) -> _Numbers:
    return np.asarray(counts.cumsum() - counts, np.int32)


class _Tasks(NamedTuple):
    """Each is some queries against some keys. A query is its row times the group, plus its head."""

    first_query: _Numbers
    num_queries: _Numbers
    # If each split has a task of its own, query q leaves its result in partial result number
    # `first_partial + q * num_parts`. The merge reads only these first four words.
    first_partial: _Numbers
    num_parts: _Numbers
    first_position: _Numbers  # of the first query
    pages: _Numbers  # where the run's table would begin; the run's number until it is packed
    first_key: _Numbers
    end_key: _Numbers

    def pick(self, indices: _Numbers | NDArray[np.intp]) -> "_Tasks":
        return _Tasks(*np.array(self)[:, indices])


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
TASK_WORDS = len(_Tasks._fields)
_PAGES_WORD = _Tasks._fields.index("pages")


@dataclass(frozen=True)
class BatchLayout:
    views: tuple[View, ...]  # each once
    form: tiles.AttentionForm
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
        max_whole = max_runs_seen + self.max_rows * group // self.form.prefill.queries
        max_tasks = max_whole + self.max_partials + self.max_partials // 2  # parts and merges
        view_words = max_runs * (max_pages_of_run + 1) + max_tasks * TASK_WORDS
        state_words = max_runs * (STATE_WORDS + 4) + 2 * self.max_rows  # a save for each page
        return (
            self.first_row_word
            + state_words
            + self.max_rows * self.row_words
            + len(self.views) * view_words
        )

    def pack(self, runs: Sequence[Run], num_rows: int) -> _Numbers:
        """Returns the words. Rows past those of the runs store nothing and attend to nothing."""
        words = array("i", bytes(4 * (self.first_row_word + num_rows * self.row_words)))
        directories = array("i")
        tasks: dict[View, list[_Numbers]] = {}  # which like cache groups share
        tables_by_group = {}
        for view in self.views:
            if (kind := view._replace(cache_group=0)) not in tasks:
                tasks[kind] = self._share_out(self._whole_tasks(runs, view), view.num_lanes)
            tables = self._pack_pages(words, runs, view.cache_group, view.window)
            tables_by_group[view.cache_group] = tables
            for own in map(np.copy, tasks[kind]):
                own[_PAGES_WORD] = tables[own[_PAGES_WORD]]
                directories.extend((len(words), own.shape[1]))
                words.frombytes(own.T.tobytes())
            directories.append(len(words))
            words.frombytes(tables.tobytes())
        directories.extend(self._pack_states(words, runs))
        words[: self.first_row_word] = directories
        packed = np.frombuffer(words, np.int32)
        self._fill_rows(packed, runs, num_rows, tables_by_group)
        return packed

    def _fill_rows(
        self, words: _Numbers, runs: Sequence[Run], num_rows: int, tables: dict[int, _Numbers]
    ) -> None:
        rows = words[self.first_row_word :][: num_rows * self.row_words].reshape(num_rows, -1)
        rows[:, 3:] = -1
        owners, offsets = _expand(_numbers([len(run.token_ids) for run in runs]))
        positions = _numbers([run.start for run in runs])[owners] + offsets
        own = rows[: len(owners)].T
        own[0] = _numbers(chain.from_iterable([run.token_ids for run in runs]))
        own[1], own[2], own[3] = positions, np.arange(len(owners)), owners
        own[2] += self.max_rows * _numbers([run.is_long for run in runs])[owners]
        is_new = positions >= _numbers([run.num_stored for run in runs])[owners]
        for group, starts in tables.items():
            pages = words[starts[owners] + positions // PAGE_SIZE]
            own[4 + group] = np.where(is_new, pages * PAGE_SIZE + positions % PAGE_SIZE, -1)

    @staticmethod
    def _pack_states(words: "array[int]", runs: Sequence[Run]) -> tuple[int, int]:
        """Returns where the tasks start, and how many there are."""
        tasks, row = [], 0
        for run in runs:
            if use := run.state:
                saves = [*use.snapshots, (use.commit, use.slot)]
                stop = run.start + len(run.token_ids)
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
    ) -> _Numbers:
        """Adds only the pages that a run sees, and returns where each run's table would begin."""
        starts = []
        for run in runs:
            first = max(0, run.start + 1 - window) // PAGE_SIZE if window else 0
            end = -(-(run.start + len(run.token_ids)) // PAGE_SIZE)
            starts.append(len(words) - first)
            words.fromlist(run.pages[cache_group][first:end])
        return np.array(starts, np.int32)

    def _whole_tasks(self, runs: Sequence[Run], view: View) -> _Tasks:
        """Returns the tasks with the longest first, so that none is left running alone."""
        numbers, starts, num_rows = _as_seen(runs, view)
        size, num_queries = self.form.prefill.queries, num_rows * view.group
        owners, places = _expand(-(-num_queries // size))
        first, start = places * size, starts[owners]
        count, position = np.minimum(size, num_queries[owners] - first), start + first // view.group
        end_key = start + (first + count - 1) // view.group + 1
        first_key = np.maximum(0, position + 1 - (view.window or end_key))
        whole = _starts(num_queries)[owners] + first, count, 0 * count, np.ones_like(count)
        tasks = _Tasks(*whole, position, numbers[owners], first_key, end_key)
        return tasks.pick(np.argsort(first_key - end_key, kind="stable"))

    def _share_out(self, tasks: _Tasks, num_lanes: int) -> list[_Numbers]:
        """Returns the decoding kernel's tasks, the prefill kernel's and the merge's, as columns.

        A task is cut into its splits if it has few queries, or more than a program's fair share of
        the keys. Once the partial results have no more room, the prefill kernel takes it whole.
        """
        size, is_few = self.form.split_keys, tasks.num_queries <= self.form.decode.queries
        num_keys, first_split = tasks.end_key - tasks.first_key, tasks.first_key // size
        num_splits = (tasks.end_key - 1) // size + 1 - first_split
        share = int(num_keys[~is_few].sum()) * num_lanes // self.form.prefill.num_programs
        is_cut = (num_splits > 1) & (is_few | (num_keys > max(size, share)))
        num_partials = is_cut * tasks.num_queries * num_splits
        is_cut &= num_partials.cumsum() <= self.max_partials
        num_parts = np.where(is_cut, num_splits, 1)
        tasks = tasks._replace(first_partial=is_cut * _starts(num_partials), num_parts=num_parts)

        owners, places = _expand(num_parts)
        parts, is_part = tasks.pick(owners), is_cut[owners]
        start = (first_split[owners] + places) * size
        parts.first_partial[:] += places
        np.maximum(start, parts.first_key, out=parts.first_key)
        np.minimum(start + size, parts.end_key, out=parts.end_key, where=is_part)
        decodes = (is_few & (num_parts == num_splits))[owners]

        owners, places = _expand(is_cut * -(-tasks.num_queries // tiles.MERGED_QUERIES))
        merges, skipped = tasks.pick(owners), places * tiles.MERGED_QUERIES
        merges.first_query[:] += skipped
        np.minimum(tiles.MERGED_QUERIES, merges.num_queries - skipped, out=merges.num_queries)
        merges.first_partial[:] += skipped * merges.num_parts
        return [np.array(parts)[:, decodes], np.array(parts)[:, ~decodes], np.array(merges)]
