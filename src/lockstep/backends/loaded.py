"""What back ends with weights have in common, beyond what the engine needs."""

from collections.abc import Container
from typing import Any, Protocol

from lockstep.base.errors import ModelError, OptionError
from lockstep.base.options import EngineOptions
from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.plan import Backend
from lockstep.graph.graph import Graph
from lockstep.graph.memory import layers_of
from lockstep.graph.ops import Attend, Embed, Op

SPARE_STATES = 2  # so that even the smallest cache runs a sequence, and keeps a snapshot
_LEAST_PAGES_PER_STATE = 8


class LoadedBackend(Backend, Protocol):
    """Its figures are those of all ranks together."""

    graph: Graph
    arithmetic: dict[str, Any]  # everything of the back end's that changes the bits
    weight_bytes: int
    step_bytes: int  # of the weights that one token reads
    page_bytes: int  # what a page takes of `kv_cache_size`
    token_bytes: float  # of keys and values, in all layers

    @property
    def kernels(self) -> str:
        """Describes the kernels, for people to read."""

    @property
    def why_lost(self) -> str | None:
        """Returns the cause once a rank has gone."""


def check_kernels(graph: Graph, kernels: Container[type[Op]], device: str) -> None:
    """Refuses an op that the back end's table lacks, or that runs only when it is fused."""
    if not graph.all(Attend):
        raise ModelError("layer_types has no layer with attention, which the KV cache needs")
    for op in graph.ops:
        if type(op) not in kernels or (isinstance(op, Embed) and op.by_position):
            raise ModelError(f"device {device} has no kernel for this model's {type(op).__name__}")


def check_kv_dtype(graph: Graph, options: EngineOptions) -> None:
    if options.kv_dtype == "q8" and not all(x.has_values for x in layers_of(graph).values()):
        raise OptionError("kv_dtype q8 is not built for sparse or latent attention")


def cache_layout(graph: Graph, options: EngineOptions, page_size: int) -> CacheLayout:
    """Returns the layout of a model's KV cache, with no pages yet."""
    layout = CacheLayout(page_size, 0, graph.windows, options.max_batch_tokens)
    layout = layout._replace(max_span=graph.max_span)
    return layout._replace(short_context=graph.short_context, is_whole=graph.needs_whole_sequences)


def page_cost(kv_bytes: int, state_bytes: int) -> int:
    """Returns the bytes of a page together with its share of the recurrent states.

    States get as much memory as the pages do, unless they are so small that less is plenty.
    """
    return kv_bytes + min(kv_bytes, -(-state_bytes // _LEAST_PAGES_PER_STATE))


def add_states(
    layout: CacheLayout, page_bytes: int, state_bytes: int, beside: LoadedBackend | None
) -> CacheLayout:
    """Gives recurrent states their share of the memory, and a few slots more."""
    if not state_bytes:
        return layout
    if beside:
        return layout._replace(num_states=beside.cache.num_states)
    num_bytes = layout.num_pages * (page_cost(page_bytes, state_bytes) - page_bytes)
    return layout._replace(num_states=SPARE_STATES + num_bytes // state_bytes)
