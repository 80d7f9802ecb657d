"""Sets a model up within the machine's memory, and runs each plan as one native call."""

import sys
import weakref
from functools import partial
from itertools import repeat
from typing import Any, NoReturn

from lockstep import _native
from lockstep.backends.cpu.calibration import calibrate
from lockstep.backends.cpu.recorder import attention_shape, record
from lockstep.backends.cpu.sampler import native_options
from lockstep.backends.cpu.self_check import best_sound_isa
from lockstep.backends.cpu.team import Team
from lockstep.backends.cpu.weights import PackedWeights
from lockstep.backends.stored import matrices_of
from lockstep.base import machine
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError, OptionError, one_line
from lockstep.base.options import EngineOptions, MemoryShare
from lockstep.base.sizes import format_size
from lockstep.checkpoint.tensors import Tensors
from lockstep.engine.plan import Costs, Plan
from lockstep.engine.request import Sampling, TokenScore
from lockstep.models.sharding import check_shardable, shard
from lockstep.models.spec import ModelSpec
from lockstep.models.work import Work

DEFAULT_KV_BYTES = 4 << 30

# Logits and the interpreter.
_WORKING_BYTES = 256 << 20
# Roughly how much faster integer products are than attention's float ones.
_INTEGER_SPEEDUP = 3


def check_supported(spec: ModelSpec, options: EngineOptions, is_quantized: bool) -> None:
    """Refuses what the config alone rules out, before any weights are downloaded."""
    machine.choose_isa(options.isa)
    check_shardable(spec, options.tp)
    if spec.head_size > _native.MAX_HEAD_SIZE:
        raise ModelError(f"the head size is {spec.head_size}; the limit is {_native.MAX_HEAD_SIZE}")
    num_weights = sum(matrix.num_weights for matrix in matrices_of(spec))
    least_bits = 4 if is_quantized or options.quantize == "q4" else 8 if options.quantize else 16
    _memory_left_after(num_weights * least_bits // 8, spec, options, least_bits == 16)


def arithmetic_of(spec: ModelSpec, options: EngineOptions) -> dict[str, Any]:
    """Returns everything of the back end's that changes the bits."""
    arithmetic = {
        "device": "cpu",
        "version": _native.ARITHMETIC_VERSION,
        "quantize": options.quantize,
        "kv_dtype": options.kv_dtype or spec.kv_dtype,
    }
    if options.activations == "bf16":
        arithmetic["activations"] = "bf16"
    return arithmetic


class CpuBackend:
    """One rank of a team. Its figures are those of all ranks together."""

    def __init__(
        self,
        spec: ModelSpec,
        tensors: Tensors,
        options: EngineOptions,
        cache: DiskCache,
        team: Team,
        memory_share: MemoryShare,
        beside: "CpuBackend | None" = None,
    ) -> None:
        self.spec, self.team, self.short_context = spec, team, spec.short_context
        self.arithmetic = arithmetic_of(spec, options)
        self._memory_share: MemoryShare = beside._memory_share if beside else memory_share
        own = shard(spec, team.rank, team.size)
        kv_format = _native.Format[self.arithmetic["kv_dtype"]]
        weights = PackedWeights(own, tensors, options)
        self.isa: str = (
            beside.isa
            if beside
            else best_sound_isa(machine.choose_isa(options.isa), weights.formats)
        )
        self.weight_format = weights.main_format
        work = Work.of(spec)
        key_cost = work.per_key * (1 if self.weight_format.holds_floats else _INTEGER_SPEEDUP)
        self.costs = Costs(key_cost / work.per_token, work.per_reading / work.per_token)

        num_threads = team.share_of(options.threads or machine.default_num_threads())
        self.num_threads = sum(team.collect(num_threads))
        self.weight_bytes = sum(team.collect(weights.num_bytes))
        self.step_bytes = sum(team.collect(weights.step_bytes))
        self.page_size = _native.PAGE_SIZE
        self.page_bytes = sum(team.collect(attention_shape(own).page_bytes(kv_format)))
        # The first rank decides, before any of them takes memory.
        self.num_pages: int = team.collect(0 if team.rank else self._count_pages(options, beside))[
            0
        ]

        with team.on_own_node():
            runtime = beside._runtime if beside else self._start_threads(num_threads)
            weights.pack(runtime, cache, team, partial(calibrate, own, weights, runtime, team))
        self._runtime: _native.Runtime = runtime
        self._program, _ = record(own, weights, runtime, kv_format, self.num_pages, team.group)
        self._options: dict[int, _native.SamplerOptions] = {}  # by the id() of a live Sampling
        team.collect(0)  # so that a rank that cannot load fails the load

    @property
    def multiplies(self) -> str:
        """For people to read."""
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
        known = self._options
        segments = [
            (
                s.tokens,
                s.pages,
                s.start,
                s.stop,
                s.num_stored,
                s.scored.start,
                s.scored.stop,
                s.num_score_alternatives,
                s.num_drafts,
                None if (own := s.sampling) is None else known.get(id(own)) or self._convert(own),
                s.masks,
            )
            for s in plan.segments
        ]
        step = self._program.step
        if self.short_context:
            step = partial(
                step, long_segments=[i for i, s in enumerate(plan.segments) if s.is_long]
            )
        results = self.team.lead(step, segments, plan.page_copies)
        return list(map(tuple.__new__, repeat(TokenScore), results))  # with no call of Python code

    def follow(self) -> NoReturn:
        """On every rank but the first: takes part in its steps."""
        with self.team.on_own_node():
            while True:
                self._program.follow()

    def _start_threads(self, count: int) -> _native.Runtime:
        try:
            return _native.Runtime(self.isa, count)
        except RuntimeError as error:
            raise OptionError(f"cannot start {count} threads: {one_line(error)}") from None

    def _convert(self, sampling: Sampling) -> _native.SamplerOptions:
        options = self._options[id(sampling)] = native_options(sampling)
        weakref.finalize(sampling, self._options.pop, id(sampling))
        return options

    def _count_pages(self, options: EngineOptions, beside: "CpuBackend | None") -> int:
        spec, as_floats = self.spec, self.weight_format.holds_floats
        memory_left = _memory_left_after(self.weight_bytes, spec, options, as_floats)
        if self._memory_share.is_restart:  # pages take memory only as they are used
            memory_left = sys.maxsize
        if beside:
            if (both := beside.num_pages * (self.page_bytes + beside.page_bytes)) > memory_left:
                raise OptionError(
                    f"with the draft model's, the KV caches take {format_size(both)}, and "
                    f"{format_size(memory_left)} of memory is left; lower kv_cache_size"
                )
            return beside.num_pages
        num_bytes = options.kv_cache_size
        if num_bytes is None:
            share = memory_left // self._memory_share.num_engines
            context = options.max_context or spec.max_context
            context_bytes = -(-context // self.page_size) * self.page_bytes
            num_bytes = min(max(DEFAULT_KV_BYTES, context_bytes), share // 2)
            if options.max_context:
                num_bytes = max(num_bytes, min(context_bytes, share))
            num_bytes = max(num_bytes, self.page_bytes)
        if num_bytes > memory_left:
            raise OptionError(
                f"a KV cache of {format_size(num_bytes)} does not fit: "
                f"{format_size(memory_left)} of memory is left beside the weights"
            )
        if num_bytes < self.page_bytes:
            raise OptionError(
                f"kv_cache_size must hold at least one page, which is {self.page_bytes} bytes "
                f"for this model, not {num_bytes}"
            )
        return num_bytes // self.page_bytes


def _memory_left_after(
    weight_bytes: int, spec: ModelSpec, options: EngineOptions, as_floats: bool
) -> int:
    available = machine.available_memory()
    needed = weight_bytes + options.tp * _WORKING_BYTES
    if needed > available:
        advice = "; quantize q8 needs half of what 16-bit weights do" if as_floats else ""
        raise ModelError(
            f"the model needs at least {format_size(needed)} of memory, "
            f"and {format_size(available)} is available{advice}"
        )
    # A row in each buffer, and packed for the widest product.
    layer = spec.layers[-1]
    row_floats = 3 * layer.qkv.num_inputs + layer.qkv.num_outputs
    row_floats += sum(2 * matrix.num_inputs for matrix in layer.mlp.active_matrices)
    activation_bytes = options.tp * options.max_batch_tokens * row_floats * 4
    if needed + activation_bytes > available:
        raise OptionError(
            f"max_batch_tokens of {options.max_batch_tokens} needs "
            f"{format_size(activation_bytes)}, and "
            f"{format_size(available - needed)} of memory is left beside the weights"
        )
    return available - needed - activation_bytes
