"""Shares a model out among ranks. Each gets whole outputs, so that no sum crosses ranks."""

from collections.abc import Sequence
from dataclasses import replace

from lockstep.base.errors import OptionError
from lockstep.models.spec import Layer, Matrix, Mixture, Mlp, ModelSpec

# Shares of this many columns waste nothing in any kernel.
_ROUND_COLUMNS = 32


def check_shardable(spec: ModelSpec, num_ranks: int) -> None:
    widths = [spec.embedding.num_inputs, spec.head.num_outputs]
    widths += [layer.mlp.matrices[-1].num_inputs for layer in spec.layers]
    if num_ranks > (limit := min(spec.num_heads, *widths)):
        raise OptionError(
            f"tp is {num_ranks}, but this model has heads and columns for at most {limit} ranks"
        )


def shard(spec: ModelSpec, rank: int, num_ranks: int) -> ModelSpec:
    """Norms, routers and learned positions are small, so every rank has them whole."""
    if num_ranks == 1:
        return spec
    heads, kv_heads = _share_heads(spec, rank, num_ranks)

    def by_columns(matrix: Matrix) -> Matrix:
        width = matrix.width
        unit = _ROUND_COLUMNS if width >= 8 * num_ranks * _ROUND_COLUMNS else 1
        units = _share(-(-width // unit), rank, num_ranks)
        own = range(units.start * unit, min(units.stop * unit, width))
        return _keeping(matrix, [own, _moved(own, width)] if matrix.gated else [own])

    def by_heads(matrix: Matrix) -> Matrix:
        keys = _moved(kv_heads, spec.num_heads)
        own = [heads, keys, _moved(keys, spec.num_kv_heads)]
        outputs = [range(x.start * spec.head_size, x.stop * spec.head_size) for x in own]
        return replace(_keeping(matrix, outputs), by_heads=True)

    def of_mlp(mlp: Mlp) -> Mlp:
        return Mlp(by_columns(mlp.up), by_columns(mlp.down))

    def of_layer(_: int, layer: Layer) -> Layer:
        mlp = layer.mlp
        return replace(
            layer,
            qkv=by_heads(layer.qkv),
            attention_output=by_columns(layer.attention_output),
            mlp=replace(mlp, experts=tuple(map(of_mlp, mlp.experts)))
            if isinstance(mlp, Mixture)
            else of_mlp(mlp),
        )

    return replace(
        spec.with_layers(of_layer),
        embedding=by_columns(spec.embedding),
        head=by_columns(spec.head),
        kept_heads=(heads, kv_heads),
    )


def _share_heads(spec: ModelSpec, rank: int, num_ranks: int) -> tuple[range, range]:
    """With more ranks than KV heads, several hold the same one and share out its queries."""
    group = spec.num_heads // spec.num_kv_heads
    if num_ranks <= spec.num_kv_heads:
        kv_heads = _share(spec.num_kv_heads, rank, num_ranks)
        return range(kv_heads.start * group, kv_heads.stop * group), kv_heads
    holders = (_share(num_ranks, head, spec.num_kv_heads) for head in range(spec.num_kv_heads))
    head, ranks = next(pair for pair in enumerate(holders) if rank in pair[1])
    queries = _share(group, ranks.index(rank), len(ranks))
    return _moved(queries, head * group), range(head, head + 1)


def _share(count: int, index: int, num_shares: int) -> range:
    """The first share is never the larger one, since the first rank also samples."""
    return range(count * index // num_shares, count * (index + 1) // num_shares)


def _moved(run: range, distance: int) -> range:
    return range(run.start + distance, run.stop + distance)


def _keeping(matrix: Matrix, outputs: Sequence[range]) -> Matrix:
    """Each run of outputs lies within one part."""
    parts, start = [], 0
    for part in matrix.parts:
        own = (run for run in outputs if start <= run.start < start + part.num_outputs)
        parts.append(part._replace(kept=tuple(_moved(run, -start) for run in own)))
        start += part.num_outputs
    return replace(matrix, parts=tuple(parts))
