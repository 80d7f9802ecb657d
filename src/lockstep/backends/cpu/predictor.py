"""Runs an MTP layer or an assistant, on its target's threads and with its embedding."""

from dataclasses import replace

from lockstep import _native
from lockstep.backends.cpu.backend import CpuBackend
from lockstep.backends.cpu.lowering import Lowering, cache_layers
from lockstep.backends.cpu.steps import Steps
from lockstep.backends.cpu.weights import PackedWeights
from lockstep.base import machine
from lockstep.base.disk_cache import DiskCache
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.tensors import Tensors
from lockstep.engine.plan import Plan, Rows
from lockstep.engine.request import TokenScore
from lockstep.graph.graph import Graph
from lockstep.graph.memory import recurrent_layers


class CpuPredictor:
    """An MTP layer has a KV cache of its own, with the target's page numbers, and its head."""

    def __init__(
        self, graph: Graph, tensors: Tensors, options: EngineOptions, target: CpuBackend
    ) -> None:
        layers, num_pages = cache_layers(graph), target.cache.num_pages
        self.has_cache, self._target = bool(layers), target.steps.lowering
        self._has_states = bool(recurrent_layers(graph))
        shared = [graph.embedding, graph.head.matrix] if layers else [graph.embedding]
        # No answer depends on its arithmetic, and q4 would need calibrating.
        is_small = options.quantize or not target.weight_format.holds_floats
        options = replace(options, quantize="q8" if is_small else None, activations=None)
        weights = PackedWeights(graph, tensors, options, dict.fromkeys(shared, target.weights))
        self.share = weights.step_bytes / target.weights.step_bytes

        kv_format = _native.Format[target.arithmetic["kv_dtype"]]
        page_bytes = target.page_bytes + (_native.page_bytes(layers, kv_format) if layers else 0)
        # The KV caches take their memory only as they fill.
        if weights.num_bytes + num_pages * page_bytes > machine.available_memory():
            raise MemoryError
        weights.pack(target.runtime, DiskCache(), target.team, calibrate=lambda _: None)
        if layers:
            program = _native.Program(target.runtime, layers, kv_format, num_pages)
        else:
            program = _native.Program(target.program)
        self._steps = Steps(Lowering(graph, weights, program, target.cache.num_states))

    def read_target(self) -> Rows:
        return self._target.read_hidden()

    def run(self, plan: Plan, hidden: Rows) -> tuple[list[TokenScore], Rows]:
        lowering = self._steps.lowering
        if not self._has_states:
            plan.state_copies.clear()
        lowering.program.set_input(0, hidden.ravel())
        return self._steps.run(plan), lowering.read_hidden()
