"""Sets a model up within the machine's memory, and runs each plan as one native call."""

import sys
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NoReturn

from lockstep import _native
from lockstep.backends.cpu.adapters import PackedAdapters
from lockstep.backends.cpu.calibration import calibrate
from lockstep.backends.cpu.draft_copy import DraftCopy
from lockstep.backends.cpu.lowering import KERNELS, Lowering, cache_layers, state_sizes
from lockstep.backends.cpu.self_check import best_sound_isa
from lockstep.backends.cpu.steps import Steps
from lockstep.backends.cpu.team import Team
from lockstep.backends.cpu.tower import CpuTower
from lockstep.backends.cpu.weights import PackedWeights
from lockstep.backends.loaded import (
    SPARE_STATES,
    add_states,
    cache_layout,
    check_kernels,
    check_kv_dtype,
    page_cost,
)
from lockstep.base import machine
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError, OptionError, one_line
from lockstep.base.options import EngineOptions, MemoryShare
from lockstep.base.sizes import format_size
from lockstep.checkpoint.tensors import FLOATS, Tensors
from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.plan import Costs, Plan
from lockstep.engine.request import TokenScore
from lockstep.graph.buffers import assign_buffers
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Convolve, Experts, RotateAndStore, Scan
from lockstep.graph.quantization import choose_formats
from lockstep.graph.sharding import check_shardable, shard
from lockstep.graph.work import Work

DEFAULT_KV_BYTES = 4 << 30

# Logits and the interpreter.
_WORKING_BYTES = 256 << 20
# Roughly how much faster integer products are than attention's float ones.
_INTEGER_SPEEDUP = 3


def check_supported(graph: Graph, options: EngineOptions, is_quantized: bool) -> None:
    """Refuses what the config alone rules out, before any weights are downloaded."""
    machine.choose_isa(options.isa)
    check_kernels(graph, KERNELS, "cpu")
    check_shardable(graph, options.tp)
    check_kv_dtype(graph, options)
    sizes = [op.head_size for op in graph.all(RotateAndStore)]
    if (size := max(sizes + [op.shape.key_size for op in graph.all(Scan)])) > _native.MAX_HEAD_SIZE:
        raise ModelError(f"the head size is {size}; the limit is {_native.MAX_HEAD_SIZE}")
    if (
        taps := max((op.taps.num_taps for op in graph.all(Convolve)), default=0)
    ) > _native.MAX_TAPS:
        raise ModelError(f"a convolution has {taps} taps; the limit is {_native.MAX_TAPS}")
    num_weights = sum(matrix.num_weights for matrix in graph.matrices)
    least_bits = 4 if is_quantized or options.quantize == "q4" else 8 if options.quantize else 16
    _memory_left_after(num_weights * least_bits // 8, graph, options, least_bits == 16)


def with_default_activations(
    options: EngineOptions, graph: Graph, tensors: Tensors
) -> EngineOptions:
    """Makes them bf16 if all weights that they would apply to are."""
    if options.activations or options.quantize or tensors.are_quantized:
        return options
    parts = (part for matrix in choose_formats(graph, "bf16x2") for part in matrix.parts)
    entries = map(tensors.entry, {part.module + part.suffixes[0] for part in parts})
    dtypes = {entry.dtype for entry in entries if entry and entry.dtype in FLOATS}
    return replace(options, activations="bf16") if dtypes == {"BF16"} else options


def arithmetic_of(graph: Graph, options: EngineOptions) -> dict[str, Any]:
    """Returns everything of the back end's that changes the bits."""
    arithmetic = {
        "device": "cpu",
        "version": _native.ARITHMETIC_VERSION,
        "quantize": options.quantize,
        "kv_dtype": options.kv_dtype or graph.kv_dtype,
    }
    if options.activations == "bf16":
        arithmetic["activations"] = "bf16"
    return arithmetic


class CpuBackend:
    """One rank of a team. Its figures are those of all ranks together."""

    def __init__(
        self,
        graph: Graph,
        tensors: Tensors,
        options: EngineOptions,
        cache: DiskCache,
        team: Team,
        memory_share: MemoryShare,
        beside: "CpuBackend | None" = None,
    ) -> None:
        self.graph, self.team, self._options = graph, team, options
        self.arithmetic = arithmetic_of(graph, options)
        self._memory_share: MemoryShare = beside._memory_share if beside else memory_share
        own = shard(graph, team.rank, team.size)
        kv_format = _native.Format[self.arithmetic["kv_dtype"]]
        weights = self.weights = PackedWeights(own, tensors, options)
        self.isa: str = (
            beside.isa
            if beside
            else best_sound_isa(machine.choose_isa(options.isa), weights.formats, kv_format)
        )
        self.weight_format = weights.main_format
        work = Work.of(graph)
        key_cost: float = work.per_key * (
            1 if self.weight_format.holds_floats else _INTEGER_SPEEDUP
        )
        if kv_format is _native.Format.q8:
            key_cost /= _INTEGER_SPEEDUP
        shares = key_cost / work.per_token, work.per_reading / work.per_token
        self.costs = Costs(*shares, work.experts_share, work.active_share)

        num_threads = team.share_of(options.threads or machine.default_num_threads())
        self.num_threads = sum(team.collect(num_threads))
        self.weight_bytes = sum(team.collect(weights.num_bytes))
        self.step_bytes = sum(team.collect(weights.step_bytes))
        kv_bytes = sum(team.collect(_native.page_bytes(cache_layers(own), kv_format)))
        self._state_bytes = sum(team.collect(4 * sum(state_sizes(own).values())))
        self.page_bytes = page_cost(kv_bytes, self._state_bytes)
        self.token_bytes = kv_bytes * len(graph.windows) / _native.PAGE_SIZE
        # The first rank decides, before any of them takes memory.
        layout = cache_layout(graph, options, _native.PAGE_SIZE)
        num_pages = 0 if team.rank else self._count_pages(layout, options, beside)
        layout = layout._replace(num_pages=team.collect(num_pages)[0])
        self.cache: CacheLayout = add_states(layout, kv_bytes, self._state_bytes, beside)

        with team.on_own_node():
            runtime = beside.runtime if beside else self._start_threads(num_threads)
            weights.pack(runtime, cache, team, partial(calibrate, own, weights, runtime, team))
        self.runtime: _native.Runtime = runtime
        self.program = _native.Program(
            runtime, cache_layers(own), kv_format, self.cache.num_pages, team.group
        )
        self.steps = Steps(Lowering(own, weights, self.program, self.cache.num_states))
        rounds = bool(options.quantize or options.activations == "bf16" or tensors.are_quantized)
        self._adapters = PackedAdapters(
            own, weights, self.steps.lowering, runtime, team, rounds=rounds
        )
        can_shrink = team.size == 1 and self.isa != "scalar" and self.weight_format.holds_floats
        self.copy: DraftCopy | None = None
        if can_shrink and options.speculate in (None, "self") and not graph.pool:
            self.copy = DraftCopy(own, weights, runtime, self.program)
        team.collect(0)  # so that a rank that cannot load fails the load

    @property
    def multiplies(self) -> str:
        """Describes the products, for people to read."""
        if not self.weight_format.holds_floats:
            return f"{self.weight_format.name} weights by 8-bit activations"
        activations = "bf16" if self.weight_format is _native.Format.bf16x2 else "f32"
        return f"{self.weight_format.name.removesuffix('x2')} weights by {activations} activations"

    @property
    def kernels(self) -> str:
        return f"{self.isa}, {self.multiplies}, {self.num_threads} threads"

    @property
    def why_lost(self) -> str | None:
        return self.team.why_lost

    def run(self, plan: Plan) -> list[TokenScore]:
        if plan.encoding:
            self._tower.advance(plan.encoding)
            return []
        return self.team.lead(lambda: self.steps.run(plan, self._adapters.prepare(plan.segments)))

    @cached_property
    def _tower(self) -> CpuTower:
        """Loads it for the first image, so that a model which gets only text never pays for it."""
        tower, options = self.graph.tower, self._options
        assert tower
        tensors = self.weights.stored.tensors.view(tower.graph.renames)
        if options.activations == "bf16":  # a tower may be stored in another type than the rest
            options = replace(options, activations=None)
            options = with_default_activations(options, tower.graph, tensors)
        return CpuTower(tower, tensors, options, self.runtime)

    def follow(self) -> NoReturn:
        """Takes part in the first rank's steps, on each of the others."""
        with self.team.on_own_node():
            while True:
                if not self.program.follow():
                    self._adapters.follow()

    def _start_threads(self, count: int) -> _native.Runtime:
        try:
            return _native.Runtime(self.isa, count)
        except RuntimeError as error:
            raise OptionError(f"cannot start {count} threads: {one_line(error)}") from None

    def _count_pages(
        self, layout: CacheLayout, options: EngineOptions, beside: "CpuBackend | None"
    ) -> int:
        graph, as_floats = self.graph, self.weight_format.holds_floats
        memory_left = _memory_left_after(self.weight_bytes, graph, options, as_floats)
        memory_left -= SPARE_STATES * self._state_bytes
        if self._memory_share.is_restart:  # pages take memory only as they are used
            memory_left = sys.maxsize
        if beside:
            both = beside.cache.num_pages * (self.page_bytes + beside.page_bytes)
            if both > memory_left:
                raise OptionError(
                    f"with the draft model's, the KV caches take {format_size(both)}, and "
                    f"{format_size(memory_left)} of memory is left; lower kv_cache_size"
                )
            return beside.cache.num_pages
        num_bytes, least_bytes = options.kv_cache_size, layout.count_pages(1) * self.page_bytes
        if num_bytes is None:
            share = memory_left // self._memory_share.num_engines
            context = options.max_context or graph.max_context
            context_bytes = layout.count_pages(context) * self.page_bytes
            num_bytes = min(max(DEFAULT_KV_BYTES, context_bytes), share // 2)
            if options.max_context:
                num_bytes = max(num_bytes, min(context_bytes, share))
            num_bytes = max(num_bytes, least_bytes)
        if num_bytes > memory_left:
            raise OptionError(
                f"a KV cache of {format_size(num_bytes)} does not fit: "
                f"{format_size(memory_left)} of memory is left beside the weights"
            )
        if num_bytes < least_bytes:
            raise OptionError(
                f"kv_cache_size must hold at least one page, which is {least_bytes} bytes "
                f"for this model, not {num_bytes}"
            )
        return num_bytes // self.page_bytes


def _memory_left_after(
    weight_bytes: int, graph: Graph, options: EngineOptions, as_floats: bool
) -> int:
    available = machine.available_memory()
    needed = weight_bytes + options.tp * _WORKING_BYTES
    if needed > available:
        advice = "; quantize q8 needs half of what 16-bit weights do" if as_floats else ""
        raise ModelError(
            f"the model needs at least {format_size(needed)} of memory, "
            f"and {format_size(available)} is available{advice}"
        )
    num_rows, option = options.max_batch_tokens, "max_batch_tokens"
    context = options.max_context or graph.max_context
    if graph.needs_whole_sequences and context > num_rows:
        num_rows, option = context, "max_context"
    activation_bytes = options.tp * num_rows * _count_row_floats(graph) * 4
    if needed + activation_bytes > available:
        raise OptionError(
            f"{option} of {num_rows} needs "
            f"{format_size(activation_bytes)}, and "
            f"{format_size(available - needed)} of memory is left beside the weights"
        )
    return available - needed - activation_bytes


def _count_row_floats(graph: Graph) -> int:
    """Returns about how many floats a token takes in the buffers and the products' scratch."""
    widths: list[int] = []
    assign_buffers(graph, attrgetter("width"), widths.append)
    packed = max(matrix.num_inputs for matrix in graph.matrices)
    copies = (2 * op.num_active * (op.width + op.ups[0].width) for op in graph.all(Experts))
    return sum(widths) + packed + max(copies, default=0)
