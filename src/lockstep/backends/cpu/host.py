"""The CPU as the host of a GPU that repeats its arithmetic."""

from functools import partial
from typing import Any

from lockstep import _native
from lockstep.backends.cpu.backend import arithmetic_of
from lockstep.backends.cpu.calibration import calibrate
from lockstep.backends.cpu.lowering import Lowering, cache_layers
from lockstep.backends.cpu.self_check import best_sound_isa
from lockstep.backends.cpu.steps import Steps
from lockstep.backends.cpu.team import Team
from lockstep.backends.cpu.weights import PackedWeights
from lockstep.base import machine
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError
from lockstep.base.options import EngineOptions
from lockstep.base.sizes import format_size
from lockstep.checkpoint.tensors import Tensors
from lockstep.engine.plan import Plan
from lockstep.engine.request import TokenScore
from lockstep.graph.graph import Graph


class Host:
    def __init__(self, graph: Graph, tensors: Tensors, options: EngineOptions) -> None:
        self._graph, self._tensors, self._options = graph, tensors, options
        self._arithmetic = arithmetic_of(graph, options)
        self._kv_format = _native.Format[self._arithmetic["kv_dtype"]]

    def pack(self, own: Graph) -> tuple[PackedWeights, dict[str, Any]]:
        """Quantises a rank's share, or reads it from the disk cache."""
        weights = self._weights = PackedWeights(own, self._tensors, self._options)
        if weights.num_bytes > (available := machine.available_memory()):
            raise ModelError(
                f"the quantised weights pass through {format_size(weights.num_bytes)} of the "
                f"host's memory, and {format_size(available)} is available"
            )
        isa = best_sound_isa(machine.choose_isa(None), weights.formats, self._kv_format)
        num_threads = self._options.threads or machine.default_num_threads()
        runtime = self._runtime = _native.Runtime(isa, max(1, num_threads // self._options.tp))
        weights.pack(
            runtime, DiskCache(), Team(), partial(calibrate, own, weights, runtime, Team())
        )
        return weights, self._arithmetic

    def run(self, plan: Plan) -> list[TokenScore]:
        """Runs one plan from an empty cache. It needs the whole model, and so a lone rank."""
        num_pages = 1 + max(max(table) for x in plan.segments for table in x.pages)
        program = _native.Program(
            self._runtime, cache_layers(self._graph), self._kv_format, num_pages
        )
        return Steps(Lowering(self._graph, self._weights, program, num_states=1)).run(plan)
