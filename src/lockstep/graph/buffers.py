"""The pass that gives each result a buffer, and reuses one once nothing will read it again."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import TypeVar

from lockstep.graph.graph import Graph
from lockstep.graph.ops import Gather, ImageRows, Op, RotateAndStore, Select

Shape = TypeVar("Shape", bound=Hashable)
Buffer = TypeVar("Buffer")


def owner_of(op: Op) -> Op:
    """Returns the op whose buffer holds this one's result, since some ops work in place."""
    return owner_of(op.x) if isinstance(op, Gather | ImageRows | RotateAndStore) else op


def assign_buffers(
    graph: Graph, shape_of: Callable[[Op], Shape], allocate: Callable[[Shape], Buffer]
) -> dict[Op, Buffer]:
    """Returns a buffer for each op but the head. Only results of one shape share a buffer."""
    last_readers = {owner_of(x): op for op in graph.ops for x in op.inputs}
    spare: defaultdict[Shape, list[Buffer]] = defaultdict(list)
    buffers: dict[Op, Buffer] = {}
    for op in graph.ops[:-1]:
        if (owner := owner_of(op)) is not op:
            buffers[op] = buffers[owner]
            continue
        shape = shape_of(op)
        buffers[op] = spare[shape].pop() if spare[shape] else allocate(shape)
        if isinstance(op, Select):  # a back end may come back for more of the same rows
            continue
        for x in dict.fromkeys(map(owner_of, op.inputs)):
            if last_readers[x] is op:
                spare[shape_of(x)].append(buffers[x])
    return buffers
