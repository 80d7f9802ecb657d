"""Takes a family's graph to the one that back ends run, whatever their device."""

from dataclasses import replace

from lockstep.graph.fusion import fuse
from lockstep.graph.graph import Graph, changed
from lockstep.graph.memory import group_layers
from lockstep.graph.ops import Attend, Op, Rotate, Select


def prepare(graph: Graph, context: int) -> Graph:
    """`context` is the most tokens that a sequence will have."""
    return group_layers(_select_rows(fuse(_drop_long_rope(graph, context))), context)


def _drop_long_rope(graph: Graph, context: int) -> Graph:
    """Drops LongRoPE's long factors if no sequence is long enough for them."""

    def shortened(op: Op) -> Op:
        if isinstance(op, Rotate) and context <= op.rope.short_context:
            return changed(op, rope=replace(op.rope, long_frequencies=(), short_context=0))
        return op

    return graph.rewrite(shortened)


def _select_rows(graph: Graph) -> Graph:
    """Runs all but the body on only the rows whose logits are wanted.

    That is the rest of the last layer that keeps anything, and any layers that share its keys.
    """
    new: dict[Op, Op] = {op: Select(op) for op in graph.body}
    for op in graph.ops:
        if isinstance(op, Attend) and op not in graph.body:
            new[op] = changed(op, queries=new[op.queries])
        elif op not in graph.body:
            new[op] = op.rewired(new)
    return graph.with_head(new[graph.head])
