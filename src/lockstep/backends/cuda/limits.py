"""Refuses what the config and the options rule out, before torch or the weights are loaded."""

from importlib.util import find_spec

from lockstep.base.errors import ModelError, OptionError
from lockstep.base.options import EngineOptions
from lockstep.graph.graph import Graph
from lockstep.graph.memory import layers_of
from lockstep.graph.ops import Attend, Scan
from lockstep.graph.sharding import check_shardable

MAX_HEAD_SIZE = 256


def check_supported(graph: Graph, options: EngineOptions) -> None:
    for package in ("torch", "triton"):
        if find_spec(package) is None:
            raise OptionError(
                f"device cuda needs {package}; install Lockstep with its [cuda] extra"
            )
    if options.quantize:
        raise OptionError(f"device cuda has no {options.quantize} weights, so leave out quantize")
    for name in ("activations", "isa"):
        if getattr(options, name):
            raise OptionError(f"{name} is for the CPU, so leave it out with device cuda")
    check_shardable(graph, options.tp)
    attends = graph.all(Attend)
    # Attention needs finite values, and what a page of another shape held there may be NaN.
    if len({(op.num_heads, op.memory.num_heads, op.memory.head_size) for op in attends}) > 1:
        raise ModelError("device cuda has no kernel for layers whose heads differ in shape")
    if len(layers_of(graph)) < len(attends):
        raise ModelError("device cuda has no kernel for layers that share their keys and values")
    sizes = [op.memory.head_size for op in attends] + [op.shape.key_size for op in graph.all(Scan)]
    if (size := max(sizes, default=0)) > MAX_HEAD_SIZE:
        raise ModelError(f"the head size is {size}; with device cuda the limit is {MAX_HEAD_SIZE}")
