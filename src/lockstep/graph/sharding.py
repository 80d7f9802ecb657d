"""The pass for tensor parallelism. Each rank gets whole outputs, so no sum crosses ranks."""

from collections.abc import Sequence
from dataclasses import replace

from lockstep.base.errors import OptionError
from lockstep.graph.columns import take
from lockstep.graph.graph import Graph, changed
from lockstep.graph.ops import (
    Attend,
    Embed,
    Experts,
    Gather,
    Head,
    HeadLinear,
    Linear,
    Op,
    Paged,
    RotateAndStore,
    Scan,
)
from lockstep.graph.weights import Matrix

# Shares of this many columns waste nothing in any kernel.
_ROUND_COLUMNS = 32


def check_shardable(graph: Graph, num_ranks: int) -> None:
    small = graph.small_matrices
    widths = [x.width for op in graph.ops for x in op.active_matrices if x not in small]
    heads = [len(op.heads) for op in graph.ops if isinstance(op, Attend | Scan)]
    if num_ranks > (limit := min(widths + heads)):
        raise OptionError(
            f"tp is {num_ranks}, but this model has heads and columns for at most {limit} ranks"
        )


def shard(graph: Graph, rank: int, num_ranks: int, *, shards_embedding: bool = True) -> Graph:
    """Returns one rank's share of a fused graph. Norms and other small weights stay whole."""
    if num_ranks == 1:
        return graph
    small = graph.small_matrices
    attends = {x: op for op in graph.all(Attend) for x in op.queries.inputs[0].matrices}
    own_heads: dict[Op, tuple[range, range]] = {}  # of the projections that are sharded so far

    def by_columns(matrix: Matrix) -> Matrix:
        width = matrix.width
        unit = _ROUND_COLUMNS if width >= 8 * num_ranks * _ROUND_COLUMNS else 1
        units = _share(-(-width // unit), rank, num_ranks)
        own = range(units.start * unit, min(units.stop * unit, width))
        return _keeping(matrix, [own, _moved(own, width)] if matrix.gated else [own])

    def by_heads(op: Linear, attend: Attend) -> Linear:
        heads, kv_heads, runs = _share_qkv(attend.num_heads, attend.memory, rank, num_ranks)
        op = changed(op, matrix=replace(_keeping(op.matrix, runs), by_heads=True))
        own_heads[op] = heads, kv_heads
        return op

    def sharded(op: Op) -> Op:
        match op:
            case Embed(table) if shards_embedding:
                return changed(op, table=by_columns(table))
            case Head(_, matrix):
                return changed(op, matrix=by_columns(matrix))
            case Linear(_, matrix) if matrix in attends:
                return by_heads(op, attends[matrix])
            case Linear(_, matrix) if matrix not in small:
                matrix = by_columns(matrix)
                return Gather(changed(op, matrix=matrix), matrix.columns)
            case HeadLinear(_, stack):
                heads = _share(len(stack), rank, num_ranks)
                op = changed(op, stack=stack[heads.start : heads.stop], heads=heads)
                return Gather(op, op.columns)
            case RotateAndStore(x) if x in own_heads:
                return _with_heads(op, *own_heads[x])
            case RotateAndStore(x, heads, memory=Paged() as memory) if heads:  # `x` is whole
                heads, kv_heads, runs = _share_qkv(len(heads), memory, rank, num_ranks)
                return _with_heads(changed(op, x=take(x, *runs)), heads, kv_heads)
            case Attend():
                return Gather(op, op.columns)
            case Scan():
                op = changed(op, heads=_share(len(op.heads), rank, num_ranks))
                return Gather(op, op.columns)
            case Experts():
                ups, downs = (tuple(map(by_columns, stack)) for stack in (op.ups, op.downs))
                return Gather(changed(op, ups=ups, downs=downs), downs[0].columns)
        return op

    return graph.rewrite(sharded)


def _with_heads(op: RotateAndStore, heads: range, kv_heads: range) -> Op:
    memory = op.memory and replace(op.memory, num_heads=len(kv_heads))
    return changed(op, heads=heads, memory=memory)


def _share_qkv(
    num_heads: int, memory: Paged, rank: int, num_ranks: int
) -> tuple[range, range, list[range]]:
    """Returns a rank's query heads and KV heads, and its columns of queries, keys and values."""
    heads, kv_heads = _share_heads(num_heads, memory.num_heads, rank, num_ranks)
    keys, size = _moved(kv_heads, num_heads), memory.head_size
    own = heads, keys, _moved(keys, memory.num_heads)
    return heads, kv_heads, [range(x.start * size, x.stop * size) for x in own]


def _share_heads(
    num_heads: int, num_kv_heads: int, rank: int, num_ranks: int
) -> tuple[range, range]:
    """With more ranks than KV heads, several hold the same one and share out its queries."""
    group = num_heads // num_kv_heads
    if num_ranks <= num_kv_heads:
        kv_heads = _share(num_kv_heads, rank, num_ranks)
        return range(kv_heads.start * group, kv_heads.stop * group), kv_heads
    holders = (_share(num_ranks, head, num_kv_heads) for head in range(num_kv_heads))
    head, ranks = next(pair for pair in enumerate(holders) if rank in pair[1])
    queries = _share(group, ranks.index(rank), len(ranks))
    return _moved(queries, head * group), range(head, head + 1)


def _share(count: int, index: int, num_shares: int) -> range:
    """Cuts a count evenly. The first share is never the larger, since rank 0 also samples."""
    return range(count * index // num_shares, count * (index + 1) // num_shares)


def _moved(run: range, distance: int) -> range:
    return range(run.start + distance, run.stop + distance)


def _keeping(matrix: Matrix, outputs: Sequence[range]) -> Matrix:
    """Keeps those of the outputs that the matrix has."""
    parts, start = [], 0
    for part in matrix.parts:
        end = start + part.num_outputs
        own = (range(max(run.start, start) - start, min(run.stop, end) - start) for run in outputs)
        parts.append(part._replace(kept=tuple(filter(None, own)) or (range(0),)))
        start = end
    return replace(matrix, parts=tuple(parts))
