"""Takes a family's graph to the one that back ends run, whatever their device."""

from dataclasses import replace

from lockstep.graph.fusion import fuse
from lockstep.graph.graph import Graph, ancestors, changed
from lockstep.graph.memory import group_layers, join_groups
from lockstep.graph.ops import Attend, Op, Rotate, Select


def prepare(graph: Graph, context: int, *, keeps_mtp: bool = False) -> Graph:
    """`context` is the most tokens that a sequence will have."""
    graph = fuse(_drop_long_rope(graph if keeps_mtp else replace(graph, mtp=None), context))
    graph = group_layers(_select_rows(graph, graph.body), context)
    return replace(graph, mtp=graph.mtp and join_groups(prepare_drafter(graph.mtp), graph.windows))


def prepare_drafter(graph: Graph) -> Graph:
    """Prepares an MTP layer or an assistant. Most rows of the first only leave their keys."""
    graph = fuse(graph)
    sparse = [op for op in graph.all(Attend) if op.selection]
    return _select_rows(graph, set(ancestors([*graph.keeping, *sparse])))


def _drop_long_rope(graph: Graph, context: int) -> Graph:
    """Drops LongRoPE's long factors if no sequence is long enough for them."""

    def shortened(op: Op) -> Op:
        if isinstance(op, Rotate) and context <= op.rope.short_context:
            return changed(op, rope=replace(op.rope, long_frequencies=(), short_context=0))
        return op

    return graph.rewrite(shortened)


def _select_rows(graph: Graph, body: set[Op]) -> Graph:
    """Runs all but the body on only the rows whose logits are wanted.

    That is the rest of the last layer that keeps anything, and any layers that share its keys.
    """
    new: dict[Op, Op] = {op: Select(op) for op in body}
    for op in graph.ops:
        if isinstance(op, Attend) and op not in body:
            new[op] = changed(op, queries=new[op.queries])
        elif op not in body:
            new[op] = op.rewired(new)
    last = new[graph.last]
    # An MTP layer reads the hidden state of every row.
    return graph.ending_in(changed(last, hidden=graph.head.hidden) if graph.mtp else last)
