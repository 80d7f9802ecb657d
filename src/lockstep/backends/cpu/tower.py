"""Runs a vision tower on the model's threads, an op at a time. With tp, the first rank does."""

import time
from dataclasses import replace

import numpy as np

from lockstep import _native
from lockstep.backends.cpu.lowering import Lowering, cache_layers
from lockstep.backends.cpu.team import Team
from lockstep.backends.cpu.weights import PackedWeights
from lockstep.base import machine
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError
from lockstep.base.options import EngineOptions
from lockstep.base.sizes import format_size
from lockstep.checkpoint.tensors import Tensors
from lockstep.engine.plan import Encoding
from lockstep.graph.fusion import fuse
from lockstep.graph.tower import Tower


class CpuTower:
    def __init__(
        self, tower: Tower, tensors: Tensors, options: EngineOptions, runtime: _native.Runtime
    ) -> None:
        tensors.check_same_bytes()
        self._tower, graph = tower, fuse(tower.graph)
        # q4 is calibrated on random tokens, which say nothing of images.
        weights = PackedWeights(
            graph, tensors, replace(options, quantize=options.quantize and "q8")
        )
        if weights.num_bytes > (available := machine.available_memory()):
            raise ModelError(
                f"the vision tower needs {format_size(weights.num_bytes)} of memory, "
                f"and {format_size(available)} is available"
            )
        weights.pack(runtime, DiskCache(), Team(), calibrate=lambda _: None)
        num_pages = -(-graph.max_context // _native.PAGE_SIZE)
        program = _native.Program(runtime, cache_layers(graph), _native.Format.f32, num_pages)
        self._lowering = Lowering(graph, weights, program, num_states=0)
        self._table = weights.stored.vector(tower.table)
        tensors.check_unchanged()
        self._under_way: Encoding | None = None

    def advance(self, encoding: Encoding) -> None:
        """Goes on with a tile until it has its rows, or its time is up."""
        tower, tile, program = self._tower, encoding.tile, self._lowering.program
        deadline = time.perf_counter() + encoding.seconds
        if encoding is not self._under_way:
            height, width = tile.height * tower.merge, tile.width * tower.merge
            program.set_input(0, tower.inputs(tile.pixels, height, width, self._table).ravel())
            program.begin_image(height, width)
            self._under_way = encoding
        while not program.advance():
            if time.perf_counter() >= deadline:
                return
        self._under_way, rows = None, self._lowering.read_hidden()
        if not np.isfinite(rows).all():
            raise ModelError("the vision tower gave a NaN or an infinity")
        encoding.rows = rows
