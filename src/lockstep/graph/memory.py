"""The pass that sorts layers into KV cache groups, each of which has its own page table.

A group's layers are alike and share their pages, so a group with a sliding window can free a page
once the window has left it. All groups draw on one pool, whose pages fit the largest of them. So a
kind of layer that outnumbers the others is spread over several groups.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from math import inf

from lockstep.graph.graph import Graph, changed
from lockstep.graph.ops import Convolve, Op, Paged, RotateAndStore, Scan

# Every step passes each group's table to the back end. Gemma 4 12B needs 21 to waste nothing.
_MAX_GROUPS = 24


def layers_of(graph: Graph) -> dict[Op, Paged]:
    """Returns the ops that write to the KV cache, in order, each with its share of it."""
    return {op: op.memory for op in graph.all(RotateAndStore) if op.memory}


def recurrent_layers(graph: Graph) -> list[Convolve | Scan]:
    """Returns the ops that keep a state for each sequence, in place of pages."""
    return [op for op in graph.ops if isinstance(op, Convolve | Scan)]


def place_states(sizes: dict[Op, int]) -> dict[Op, int]:
    """Returns where in a slot each recurrent layer's state starts."""
    return dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))


def group_layers(graph: Graph, context: int) -> Graph:
    """Makes the groups. The one with the widest window comes first."""

    def kind_of(layer: Paged) -> Paged:
        return layer if (layer.window or inf) < context else replace(layer, window=None)

    counts = Counter(map(kind_of, layers_of(graph).values()))
    if len(windows := {kind.window for kind in counts}) < 2:  # all pages live equally long
        return _assign(replace(graph, windows=tuple(windows) or (None,)), lambda _: [0])
    kinds = sorted(counts, key=lambda kind: -(kind.window or inf))
    splits = _count_groups(counts)
    groups = [kind for kind in kinds for _ in range(splits[kind])]
    return _assign(
        replace(graph, windows=tuple(kind.window for kind in groups)),
        lambda layer: [index for index, kind in enumerate(groups) if kind == kind_of(layer)],
    )


def join_groups(graph: Graph, windows: Sequence[int | None]) -> Graph:
    """Puts a draft model's layers into its target's groups, since it uses the same page tables.

    A layer that sees further than any group keeps is narrowed, which changes only the drafts.
    """

    def groups_for(layer: Paged) -> list[int]:
        wide_enough = [x for x in windows if (x or inf) >= (layer.window or inf)]
        best = wide_enough[-1] if wide_enough else windows[0]
        return [index for index, window in enumerate(windows) if window == best]

    return _assign(replace(graph, windows=tuple(windows)), groups_for)


def _assign(graph: Graph, groups_for: Callable[[Paged], list[int]]) -> Graph:
    """Puts each layer into the emptiest of the groups that suit it."""
    counts: Counter[int] = Counter()

    def assigned(op: Op) -> Op:
        if not (isinstance(op, RotateAndStore) and (layer := op.memory)):
            return op
        group = min(groups_for(layer), key=counts.__getitem__)
        window = min(filter(None, [layer.window, graph.windows[group]]), default=None)
        layer = replace(layer, window=window, group=group, place=counts[group])
        counts[group] += 1
        return changed(op, memory=layer)

    return graph.rewrite(assigned)


def _count_groups(counts: Counter[Paged]) -> dict[Paged, int]:
    """Returns how many groups each kind of layer gets, for the page size that wastes least."""

    def splits_for(page: int) -> dict[Paged, int]:
        return {kind: -(-count // (page // _size_of(kind))) for kind, count in counts.items()}

    def cost(page: int) -> tuple[int, int]:
        """Weighs the memory of a short sequence and of a long one alike, and then the tables."""
        splits, head = splits_for(page), min(kind.head_size for kind in counts)
        num_heads = -(-page // head) | 1  # the CPU pads a page to an odd number
        num_groups = sum(splits.values())
        num_growing = sum(count for kind, count in splits.items() if kind.window is None)
        short, long = num_groups * num_heads, (num_growing or num_groups) * num_heads
        return short * long, num_groups

    pages = [
        page
        for kind, count in counts.items()
        for num_groups in range(1, _MAX_GROUPS + 1)
        if (page := -(-count // num_groups) * _size_of(kind)) >= max(map(_size_of, counts))
        and sum(splits_for(page).values()) <= max(_MAX_GROUPS, len(counts))
    ]
    return splits_for(min(pages, key=cost))


def _size_of(layer: Paged) -> int:
    return layer.num_heads * layer.head_size
