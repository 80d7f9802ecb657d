"""Passes that follow a safetensors checkpoint where it may differ from its config."""

from dataclasses import replace

from lockstep.checkpoint.config import Config
from lockstep.checkpoint.quantizers import is_quantized
from lockstep.checkpoint.tensors import Tensors
from lockstep.graph.graph import Graph, changed
from lockstep.graph.ops import Experts, Op
from lockstep.graph.weights import Matrix, Part
from lockstep.models.family import build_graph


def as_stored(graph: Graph, config: Config, tensors: Tensors) -> Graph:
    graph = _stack_experts(_untie_head(graph, config, tensors), tensors)
    mtp = graph.mtp and _stack_experts(graph.mtp, tensors.view(graph.mtp.renames))
    return replace(graph, mtp=mtp)


def _untie_head(graph: Graph, config: Config, tensors: Tensors) -> Graph:
    """Some fine-tunes claim a tied head and store their own, which transformers then uses."""
    if not graph.is_tied:
        return graph
    untied = build_graph(config.with_values(tie_word_embeddings=False))
    names = [f"{x.parts[0].module}.weight" for x in (graph.embedding, untied.head.matrix)]
    shape = graph.vocab_size, graph.embedding.num_inputs
    if is_quantized(tensors, names[1]):
        return untied
    return untied if names[1] in tensors and not tensors.are_equal(names, shape) else graph


def _stack_experts(graph: Graph, tensors: Tensors) -> Graph:
    """transformers can save a layer's separate experts as it holds them, in two tensors."""

    def slices(name: str, matrices: tuple[Matrix, ...]) -> tuple[Matrix, ...]:
        whole = Part(name, matrices[0].num_outputs, suffixes=("", ""))
        return tuple(
            replace(matrix, parts=(whole._replace(expert=(index, len(matrices))),))
            for index, matrix in enumerate(matrices)
        )

    def stacked(op: Op) -> Op:
        if not isinstance(op, Experts):
            return op
        module = op.downs[0].parts[0].module.removesuffix(".0.down_proj")
        up, down = f"{module}.{'gate_' * op.ups[0].gated}up_proj", f"{module}.down_proj"
        if up not in tensors:
            return op
        return changed(op, ups=slices(up, op.ups), downs=slices(down, op.downs))

    return graph.rewrite(stacked)
