"""What back ends with weights have in common, beyond what the engine needs."""

from collections.abc import Container
from typing import Any, Protocol

from lockstep.base.errors import ModelError
from lockstep.base.options import EngineOptions
from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.plan import Backend
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Embed, Norm, Op


class LoadedBackend(Backend, Protocol):
    """Its figures are those of all ranks together."""

    graph: Graph
    arithmetic: dict[str, Any]  # everything of the back end's that changes the bits
    weight_bytes: int
    page_bytes: int

    @property
    def kernels(self) -> str:
        """Describes the kernels, for people to read."""

    @property
    def why_lost(self) -> str | None:
        """Returns the cause once a rank has gone."""


def check_kernels(graph: Graph, kernels: Container[type[Op]], device: str) -> None:
    """Refuses an op that the back end's table lacks, or that runs only when it is fused."""
    for op in graph.ops:
        is_partial_norm = isinstance(op, Norm) and op.gains.size < op.width
        if type(op) not in kernels or is_partial_norm or (isinstance(op, Embed) and op.by_position):
            raise ModelError(f"device {device} has no kernel for this model's {type(op).__name__}")


def cache_layout(graph: Graph, options: EngineOptions, page_size: int) -> CacheLayout:
    """Returns the layout of a model's KV cache, with no pages yet."""
    return CacheLayout(page_size, 0, graph.windows, options.max_batch_tokens, graph.short_context)
