"""Builds the graph of a GGUF file with the same function as that of its checkpoint."""

from dataclasses import replace

from lockstep.checkpoint.config import Config
from lockstep.checkpoint.gguf import Gguf
from lockstep.graph.graph import Graph, changed
from lockstep.graph.ops import Attend
from lockstep.models.family import all_families
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.gguf.tensors import map_tensors


def build_gguf_graph(gguf: Gguf) -> Graph:
    maps = [(family, family.gguf) for family in all_families().values() if family.gguf]
    known = {name: (family, x) for family, x in maps for name in (x.architecture, *x.also)}
    architecture = gguf.metadata.choice("general.architecture", sorted(known))
    family, gguf_map = known[architecture]
    metadata = Metadata(gguf, architecture)
    values = gguf_map.config(metadata) | {"model_type": family.model_type}
    graph = family.build(Config(metadata.filename, values))
    if gguf_map.permutes_rope and graph.ropes:
        metadata.require("rope.dimension_count", metadata.heads.size)
    if "attention.scale" in metadata:
        scale = metadata.positive("attention.scale")
        graph = graph.rewrite(lambda op: changed(op, scale=scale) if isinstance(op, Attend) else op)
    metadata.refuse_unread()
    mtp = graph.mtp and map_tensors(graph.mtp, gguf.tensors, gguf_map, metadata.heads)
    gguf.tensors.pass_over(tuple(f"blk.{index}." for index in metadata.mtp_layers))
    return replace(map_tensors(graph, gguf.tensors, gguf_map, metadata.heads), mtp=mtp)
