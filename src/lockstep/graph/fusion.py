"""The pass that folds small ops into the kernels beside them, so that rows are read only once.

Each fold keeps the order of the arithmetic. An op that matches no pattern stays as it is, and a
back end that has no kernel for it refuses it by name.
"""

from dataclasses import replace
from typing import NamedTuple

from lockstep.graph.columns import join
from lockstep.graph.graph import Graph, changed
from lockstep.graph.ops import (
    Activate,
    Add,
    Attend,
    Embed,
    Experts,
    Gate,
    Index,
    Linear,
    Norm,
    Op,
    Rope,
    Rotate,
    RotateAndStore,
    Scale,
    Store,
    Stored,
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
            case Index():
                return _fuse_index(op)
        return op

    return graph.rewrite(fused)


class _Heads(NamedTuple):
    """Queries, keys or values, traced back through RoPE and a norm on each head."""

    source: Op
    gains: tuple[Vector, ...]
    epsilon: float
    rope: Rope | None


def _trace(x: Op, head_size: int, through_norm: bool = True) -> _Heads:
    rope = None
    if isinstance(x, Rotate):
        rope, x = x.rope, x.x
    if through_norm and isinstance(x, Norm) and not (x.bias or x.run) and x.gains.size == head_size:
        return _Heads(x.x, (x.gains,), x.epsilon, rope)
    return _Heads(x, (), 0.0, rope)


def _fuse_attention(op: Attend, stores: dict[Op, RotateAndStore]) -> Op:
    """`stores` has the fused form of each `Store` so far, for the layers that read it again."""
    store, heads, size = op.cache, range(op.num_heads), op.memory.head_size
    if store in stores or isinstance(store, Stored):
        return changed(op, queries=_fuse_queries(op.queries, size), cache=stores.get(store, store))
    assert isinstance(store, Store)
    parts = [op.queries, store.keys, *filter(None, [store.values])]
    q, k, *v = traced = [_trace(x, size) for x in parts]
    if q.epsilon != k.epsilon or any(x.gains and x.epsilon != k.epsilon for x in v):
        q, k, *v = traced = [_trace(x, size, through_norm=False) for x in parts]
    if q.rope != k.rope or any(x.rope for x in v):
        return op
    qkv, gains = join(*(x.source for x in traced)), tuple(y for x in traced for y in x.gains)
    both = stores[store] = RotateAndStore(qkv, heads, size, gains, q.epsilon, q.rope, store.memory)
    return changed(op, queries=both, cache=both)


def _fuse_index(op: Index) -> Op:
    assert isinstance(op.cache, Store)
    size = op.memory.head_size
    k = _trace(op.cache.keys, size)
    keys = RotateAndStore(k.source, range(0), size, k.gains * 2, k.epsilon, k.rope, op.memory)
    return changed(op, queries=_fuse_queries(op.queries, size), cache=keys)


def _fuse_queries(queries: Op, size: int) -> Op:
    q = _trace(queries, size)
    heads = range(queries.width // size)
    return RotateAndStore(q.source, heads, size, q.gains, q.epsilon, q.rope, None)
