"""The pass that points a graph's weights at a GGUF file's tensors."""

import re
from dataclasses import replace

from lockstep.checkpoint.tensors import Tensors
from lockstep.graph.graph import Graph, changed
from lockstep.graph.ops import (
    Activate,
    Embed,
    EmbedNgrams,
    Experts,
    Head,
    HeadLinear,
    Linear,
    Op,
    Store,
)
from lockstep.graph.weights import Matrix, Part, Runs, Vector
from lockstep.models.family import GgufMap
from lockstep.models.gguf.names import JOINED, NAMES
from lockstep.models.settings import Heads

_IN_LAYER = re.compile(r"\.(\d+)\.(.*)")


def map_tensors(graph: Graph, tensors: Tensors, gguf_map: GgufMap, heads: Heads) -> Graph:
    """The converter has undone transposes, interleaving and 1 + w, so they are dropped.

    A file may fuse or split projections, and has a bias wherever the checkpoint had one.
    """
    names = NAMES | dict(gguf_map.names)
    if not graph.all(Experts):  # then a shared MLP has the name of any other
        names = {k: x.removesuffix("_shexp") if isinstance(x, str) else x for k, x in names.items()}

    def names_of(module: str) -> list[str]:
        match = _IN_LAYER.search(module)
        layer, module = (f"blk.{match[1]}.", match[2]) if match else ("", module)
        own = names.get(module, module)
        return [layer + name for name in ([own] if isinstance(own, str) else own)]

    def name_of(module: str) -> str:
        return names_of(module)[0]

    keys = (_product_before(op.keys) for op in graph.all(Store) if op.values)
    attention_projections = {op.matrix for op in keys}
    parts = (part for op in graph.all(Linear) for part in op.matrix.parts)
    num_rows = {name_of(part.module): part.num_stored for part in parts}

    def with_parts(matrix: Matrix, parts: list[Part]) -> Matrix:
        has_bias = any(f"{part.module}.bias" in tensors for part in parts)
        return Matrix(tuple(parts), matrix.num_inputs, has_bias, gated=matrix.gated)

    def qkv(layer: str) -> list[Part]:
        paired = heads.size if gguf_map.permutes_rope else None
        if f"{layer}.attn_qkv.weight" in tensors:
            total = heads.query_width + 2 * heads.kv_width
            whole = Part(f"{layer}.attn_qkv", total, paired_size=paired)
            return [whole._replace(num_unpaired=heads.kv_width)]
        return [
            Part(f"{layer}.attn_q", heads.query_width, paired_size=paired),
            Part(f"{layer}.attn_k", heads.kv_width, paired_size=paired),
            Part(f"{layer}.attn_v", heads.kv_width),
        ]

    def gates_and_values(whole: Part, gate: str, up: str) -> list[Part]:
        if f"{gate}.weight" not in tensors:
            return [whole]
        half = whole.num_outputs // 2
        return [whole._replace(module=module, num_outputs=half) for module in (gate, up)]

    def found(part: Part) -> Part:
        """Returns the part as it is, or as rows of the tensor that it was joined into."""
        layer, _, role = part.module.rpartition(".")
        for whole, members in JOINED.items():
            sizes = [num_rows.get(f"{layer}.{member}", 0) for member in members]
            if role in members and all(sizes) and f"{layer}.{whole}.weight" in tensors:
                start, size, period, _ = part.runs or Runs(0, part.num_outputs, 0, 0)
                start += sum(sizes[: members.index(role)])
                return Part(
                    f"{layer}.{whole}", part.num_outputs, runs=Runs(start, size, period, sum(sizes))
                )
        return part

    def projection(matrix: Matrix) -> Matrix:
        whole = Part(name_of(matrix.parts[0].module), matrix.num_outputs)
        layer, _, role = whole.module.rpartition(".")
        if matrix in attention_projections and (gguf_map.permutes_rope or role == "attn_qkv"):
            return with_parts(matrix, qkv(layer))
        if role in ("ffn_up", "ffn_up_shexp"):
            gate = whole.module.replace("ffn_up", "ffn_gate")
            return with_parts(matrix, gates_and_values(whole, gate, whole.module))
        if len(several := names_of(matrix.parts[0].module)) > 1:
            pairs = zip(several, matrix.parts, strict=True)
            return with_parts(matrix, [Part(name, part.num_outputs) for name, part in pairs])
        parts = [Part(name_of(x.module), x.num_outputs, runs=x.runs) for x in matrix.parts]
        return with_parts(matrix, [*map(found, parts)])

    def as_trained(part: Part) -> Part:
        """The converter has reordered a delta net's heads, so no adapter may find its modules."""
        return part._replace(module="") if ".linear_attn." in part.module else part

    def table(matrix: Matrix) -> Matrix:
        return replace(matrix, parts=(Part(name_of(matrix.parts[0].module), matrix.num_outputs),))

    def vector(x: Vector) -> Vector:
        if x.is_stored:
            return x._replace(module=name_of(x.module), form="w")
        # The converter writes out the gains of some norms that have none.
        return Vector(name, x.size) if f"{(name := name_of(x.module))}.weight" in tensors else x

    def head_linear(op: HeadLinear) -> Op:
        """The converter gives the keys' projection and the values' a tensor each, by head."""
        first, count = op.stack[0], len(op.stack)
        name = names_of(first.parts[0].module)[0 if first.transposed else 1]
        parts = (Part(name, first.num_outputs, expert=(head, count)) for head in range(count))
        return changed(op, stack=tuple(Matrix((part,), first.num_inputs) for part in parts))

    def experts(op: Experts) -> Op:
        router = op.scores.x if isinstance(op.scores, Activate) else op.scores
        ffn = router.matrices[0].parts[0].module.removesuffix("_gate_inp")
        ups, downs = [], []
        for index, (up, down) in enumerate(zip(op.ups, op.downs, strict=True)):
            place = index, len(op.ups)
            whole = Part(f"{ffn}{'_gate' * up.gated}_up_exps", up.num_outputs, expert=place)
            ups.append(
                with_parts(up, gates_and_values(whole, f"{ffn}_gate_exps", f"{ffn}_up_exps"))
            )
            downs.append(with_parts(down, [Part(f"{ffn}_down_exps", down.width, expert=place)]))
        return changed(op, ups=tuple(ups), downs=tuple(downs))

    def mapped(op: Op) -> Op:
        match op:
            case Embed():
                return changed(op, table=table(op.table))
            case Head():
                return changed(op, matrix=table(op.matrix))
            case Linear():
                trained = tuple(map(as_trained, op.matrix.parts))
                return changed(op, matrix=replace(projection(op.matrix), trained_parts=trained))
            case HeadLinear():
                return head_linear(op)
            case EmbedNgrams():
                return changed(op, module="per_layer_token_embd")
            case Experts():
                op = experts(op)
        return changed(op, **{k: vector(x) for k, x in vars(op).items() if isinstance(x, Vector)})

    return replace(graph.rewrite(mapped), renames=(), ignored=tuple(map(name_of, graph.ignored)))


def _product_before(op: Op) -> Linear:
    return op if isinstance(op, Linear) else _product_before(op.inputs[0])
