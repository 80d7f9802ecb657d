"""The pass that folds small ops into the kernels beside them, so that rows are read only once.

Each fold keeps the order of the arithmetic. An op that matches no pattern stays as it is, and a
back end that has no kernel for it refuses it by name.
"""

from dataclasses import replace
from typing import NamedTuple

from lockstep.graph.graph import Graph, changed
from lockstep.graph.ops import (
    Activate,
    Add,
    Attend,
    Embed,
    Experts,
    Gate,
    Linear,
    Norm,
    Op,
    Rope,
    Rotate,
    RotateAndStore,
    Scale,
    Split,
    Store,
)
from lockstep.graph.weights import Vector


def fuse(graph: Graph) -> Graph:
    stores: dict[Op, RotateAndStore] = {}

    def fused(op: Op) -> Op:
        match op:
            case Scale(Embed(scale=1, positions=None) as tokens, float() | int() as factor):
                return changed(tokens, scale=factor)
            case Add(Embed(positions=None) as tokens, Embed(table, by_position=True, scale=1)):
                return changed(tokens, positions=table)
            case Activate(Linear(activation="identity", residual=None) as x, activation, gated):
                return changed(x, matrix=replace(x.matrix, gated=gated), activation=activation)
            case Add(x, Linear(activation="identity", residual=None) as y):
                return changed(y, residual=x)
            case Add(x, (Norm() | Scale() | Gate() | Experts()) as y) if y.residual is None:
                return changed(y, residual=x)
            case Add(x, y):
                return Scale(y, 1.0, residual=x)
            case Attend():
                return _fuse_attention(op, stores)
        return op

    return graph.rewrite(fused)


class _Heads(NamedTuple):
    """Queries, keys or values, traced back through RoPE and a norm on each head."""

    source: Op
    gains: tuple[Vector, ...]
    epsilon: float
    rope: Rope | None


def _trace(x: Op, head_size: int) -> _Heads:
    rope = None
    if isinstance(x, Rotate):
        rope, x = x.rope, x.x
    if isinstance(x, Norm) and x.bias is None and x.gains.size == head_size:
        return _Heads(x.x, (x.gains,), x.epsilon, rope)
    return _Heads(x, (), 0.0, rope)


def _fuse_attention(op: Attend, stores: dict[Op, RotateAndStore]) -> Op:
    """`stores` has the fused form of each `Store` so far, for the layers that read it again."""
    store, heads, size = op.cache, range(op.num_heads), op.memory.head_size
    q = _trace(op.queries, size)
    if store in stores and isinstance(q.source, Linear):
        queries = RotateAndStore(q.source, heads, size, q.gains, q.epsilon, q.rope, None)
        return changed(op, queries=queries, cache=stores[store])
    assert isinstance(store, Store)
    k, v = _trace(store.keys, size), _trace(store.values, size)
    qkv = _whole_of([q.source, k.source, v.source])
    if qkv is None or (q.epsilon, q.rope) != (k.epsilon, k.rope):
        return op
    if v.rope or (v.gains and v.epsilon != k.epsilon):
        return op
    gains = q.gains + k.gains + v.gains
    both = RotateAndStore(qkv, heads, size, gains, q.epsilon, q.rope, store.memory)
    stores[store] = both
    return changed(op, queries=both, cache=both)


def _whole_of(parts: list[Op]) -> Linear | None:
    """Returns the product that these are the splits of, from left to right."""
    splits = [part for part in parts if isinstance(part, Split)]
    if len(splits) < len(parts) or not isinstance(whole := splits[0].x, Linear):
        return None
    starts, stops = [x.columns.start for x in splits], [x.columns.stop for x in splits]
    is_whole = all(x.x is whole for x in splits) and [*starts, whole.width] == [0, *stops]
    return whole if is_whole else None
