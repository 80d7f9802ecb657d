"""The pass that points a graph's weights at a GGUF file's tensors."""

import re
from dataclasses import replace

from lockstep.checkpoint.tensors import Tensors
from lockstep.graph.graph import Graph, changed
from lockstep.graph.ops import Activate, Embed, Experts, Head, Linear, Op, Store
from lockstep.graph.weights import Matrix, Part, Runs, Vector
from lockstep.models.family import GgufMap
from lockstep.models.settings import Heads

# By transformers' module, without its layer. Attention's projections and an MLP's gates and
# values go by their first part, since a file may fuse or split them.
_NAMES = {
    "model.embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "model.norm": "output_norm",
    "lm_head": "output",
}
# Tensors that a file may lay end to end, under the name of the whole.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
_IN_LAYER = re.compile(r"\.(\d+)\.(.*)")


def map_tensors(graph: Graph, tensors: Tensors, gguf_map: GgufMap, heads: Heads) -> Graph:
    """The converter has undone transposes, interleaving and 1 + w, so they are dropped.

    A file may fuse or split projections, and has a bias wherever the checkpoint had one.
    """
    names = _NAMES | dict(gguf_map.names)

    def name_of(module: str) -> str:
        if match := _IN_LAYER.search(module):
            return f"blk.{match[1]}.{names.get(match[2], match[2])}"
        return names.get(module, module)

    attention_projections = {x for op in graph.all(Store) for x in op.values.inputs[0].matrices}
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
        for whole, members in _JOINED.items():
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
        if role == "ffn_up":
            return with_parts(matrix, gates_and_values(whole, f"{layer}.ffn_gate", whole.module))
        parts = [Part(name_of(x.module), x.num_outputs, runs=x.runs) for x in matrix.parts]
        return with_parts(matrix, [*map(found, parts)])

    def table(matrix: Matrix) -> Matrix:
        return replace(matrix, parts=(Part(name_of(matrix.parts[0].module), matrix.num_outputs),))

    def vector(x: Vector) -> Vector:
        return x._replace(module=name_of(x.module), form="w") if x.is_stored else x

    def experts(op: Experts) -> Op:
        router = op.scores.x if isinstance(op.scores, Activate) else op.scores
        ffn = router.matrices[0].parts[0].module.removesuffix("_gate_inp")
        ups, downs = [], []
        for index, (up, down) in enumerate(zip(op.ups, op.downs, strict=True)):
            place = index, len(op.ups)
            whole = Part(f"{ffn}_gate_up_exps", up.num_outputs, expert=place)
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
                return changed(op, matrix=projection(op.matrix))
            case Experts():
                op = experts(op)
        return changed(op, **{k: vector(x) for k, x in vars(op).items() if isinstance(x, Vector)})

    return replace(graph.rewrite(mapped), renames=(), ignored=tuple(map(name_of, graph.ignored)))
