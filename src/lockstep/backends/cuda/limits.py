"""Refuses what the config and the options rule out, before torch or the weights are loaded."""

from importlib.util import find_spec

from lockstep.backends.loaded import check_kv_dtype
from lockstep.base.errors import ModelError, OptionError
from lockstep.base.options import EngineOptions
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Attend, Index, Scan
from lockstep.graph.sharding import check_shardable

MAX_HEAD_SIZE = 576
MAX_F32_HEAD_SIZE = 256  # a larger one's tiles would not fit the shared memory


def check_supported(graph: Graph, options: EngineOptions) -> None:
    if graph.pool:
        raise OptionError("models for embeddings and reranking run on the CPU, so give device cpu")
    for package in ("torch", "triton"):
        if find_spec(package) is None:
            raise OptionError(
                f"device cuda needs {package}; install Lockstep with its [cuda] extra"
            )
    if options.quantize == "q4" and options.tp > 1:
        raise OptionError("with device cuda, quantize q4 needs one card, so leave out tp")
    check_kv_dtype(graph, options)
    for name in ("activations", "isa"):
        if getattr(options, name):
            raise OptionError(f"{name} is for the CPU, so leave it out with device cuda")
    check_shardable(graph, options.tp)
    attends = graph.all(Attend)
    # A head's padding must stay zero, and a layer with other heads would write there.
    shapes = {(op.memory.num_heads, op.memory.head_size) for op in attends}
    if len(shapes) > 1 and any(size % 16 for _, size in shapes):
        raise ModelError(
            "with device cuda, heads that differ by layer need sizes that divide by 16"
        )
    is_f32 = (options.kv_dtype or graph.kv_dtype) == "f32"
    sizes = [(op.memory.head_size, is_f32) for op in graph.ops if isinstance(op, Attend | Index)]
    for size, in_f32 in sizes + [(op.shape.key_size, True) for op in graph.all(Scan)]:
        if size > (limit := MAX_F32_HEAD_SIZE if in_f32 else MAX_HEAD_SIZE):
            remark = " in f32" if in_f32 else ""
            raise ModelError(
                f"the head size is {size}; with device cuda the limit is {limit}{remark}"
            )
