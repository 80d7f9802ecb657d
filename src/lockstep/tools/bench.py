"""Times the engine, and the machine's own limits in between, so that both see the same load."""

import os
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass

from lockstep import _native
from lockstep.api.params import SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.backends.cpu.backend import CpuBackend
from lockstep.base import machine
from lockstep.base.errors import GenerationError, OptionError
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.graph.work import Work
from lockstep.loading.model import load
from lockstep.loading.starting import make_engine

# Decoding starts from prompts this short, so that it measures the weights and not attention.
DECODE_PROMPT_TOKENS = 8
_PROBE_BYTES = 1 << 30


@dataclass(frozen=True)
class Limits:
    """Each is None for the scalar reference, and in Triton's interpreter."""

    bytes_per_second: float | None
    float_multiplies_per_second: float | None
    bfloat_multiplies_per_second: float | None
    integer_multiplies_per_second: float | None


@dataclass(frozen=True)
class Run:
    """One timing, and the work that it could not have done without."""

    num_tokens: int
    seconds: float
    weight_multiplies: int
    attention_multiplies: float
    bytes_read: float

    @property
    def tokens_per_second(self) -> float:
        return self.num_tokens / self.seconds


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    share_of_bandwidth: float | None
    share_of_multiply_rate: float | None


class EngineBench:
    """On any device, and so without its limits."""

    def __init__(self, model: str | os.PathLike[str], options: EngineOptions) -> None:
        if options.asks_to_speculate:
            raise OptionError("bench times the model on random tokens, so leave out speculate")
        self.model, self.backend = load(model, options)
        self._options = options
        self._work = Work.of(self.backend.graph)
        self._builder = RequestBuilder(self.model)
        self.random = random.Random(0)

    def measure_limits(self) -> Limits:
        return Limits(None, None, None, None)

    def prefill(self, num_tokens: int) -> Run:
        """From the arrival of a prompt to its first token."""
        engine = self._start(num_requests=1, num_prompt_tokens=num_tokens, max_tokens=1)
        seconds, num_steps = _time_to_end(engine)
        return Run(
            num_tokens,
            seconds,
            weight_multiplies=num_tokens * self._work.per_token + self._work.per_reading,
            attention_multiplies=self._work.count_keys(range(num_tokens)) * self._work.per_key,
            bytes_read=num_steps * self._count_bytes(num_tokens / num_steps),
        )

    def decode(self, num_requests: int, num_tokens: int) -> Run:
        """`num_tokens` more for each request, from when all of them have their first."""
        engine = self._start(num_requests, DECODE_PROMPT_TOKENS, max_tokens=num_tokens + 1)
        if len(engine.step()) < num_requests:
            raise OptionError(
                f"{num_requests} prompts of {DECODE_PROMPT_TOKENS} tokens do not fit one step; "
                "lower the batch, or raise max_batch_tokens or kv_cache_size"
            )
        return self._time_decode(engine, num_requests, DECODE_PROMPT_TOKENS, num_tokens)

    def decoder_at_depth(self, depth: int, num_tokens: int) -> Callable[[], Run]:
        """Decodes after one long prompt, which stays cached so long as nothing else is run."""
        engine, prompt = self._new_engine(), self._new_prompt(depth)

        def decode() -> Run:
            self._submit(engine, prompt, num_tokens + 1)
            while engine.has_work and not engine.step():
                pass
            return self._time_decode(engine, 1, depth, num_tokens)

        return decode

    def _time_decode(self, engine: Engine, num_requests: int, depth: int, num_tokens: int) -> Run:
        seconds, num_steps = _time_to_end(engine)
        total = num_requests * num_tokens
        num_keys = num_requests * self._work.count_keys(range(depth, depth + num_tokens))
        kv_bytes = num_keys * self.backend.token_bytes
        return Run(
            total,
            seconds,
            weight_multiplies=total * (self._work.per_token + self._work.per_reading),
            attention_multiplies=num_keys * self._work.per_key,
            bytes_read=num_steps * self._count_bytes(num_requests) + kv_bytes,
        )

    def _count_bytes(self, num_rows: float) -> float:
        """Returns the weights that a step reads, if its rows pick their experts at random."""
        return self.backend.step_bytes * self.backend.costs.count_reads(num_rows)

    def summarize(self, runs: list[Run], samples: list[Limits]) -> Result:
        """The median run against the median limits."""
        limits, run = median_limits(samples), _median_run(runs)
        bandwidth, (weight_rate, attention_rate) = limits.bytes_per_second, self._rates(limits)
        if not (bandwidth and weight_rate and attention_rate):
            return Result(run.tokens_per_second, None, None)
        least_seconds = (
            run.weight_multiplies / weight_rate + run.attention_multiplies / attention_rate
        )
        return Result(
            run.tokens_per_second,
            run.bytes_read / bandwidth / run.seconds,
            least_seconds / run.seconds,
        )

    def _rates(self, limits: Limits) -> tuple[float | None, float | None]:
        """Returns how fast the products could multiply, and how fast attention could."""
        return None, None

    def _start(self, num_requests: int, num_prompt_tokens: int, max_tokens: int) -> Engine:
        engine = self._new_engine()
        for _ in range(num_requests):
            self._submit(engine, self._new_prompt(num_prompt_tokens), max_tokens)
        return engine

    def _new_engine(self) -> Engine:
        return make_engine(self.backend, self._options, drafter=None)

    def _new_prompt(self, num_tokens: int) -> list[int]:
        return self.random.choices(range(self.model.vocab_size), k=num_tokens)

    def _submit(self, engine: Engine, prompt: list[int], max_tokens: int) -> None:
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        engine.scheduler.add(*self._builder.choices(self._builder.prompt_ids(prompt), params))


class GpuBench(EngineBench):
    def measure_limits(self) -> Limits:
        from lockstep.backends.cuda.peaks import measure_peaks

        if not (peaks := measure_peaks()):
            return super().measure_limits()
        return Limits(*(peak * self._options.tp for peak in peaks))

    def _rates(self, limits: Limits) -> tuple[float | None, float | None]:
        _, floats, bfloats, integers = astuple(limits)
        if self.backend.arithmetic["device"] != "cpu":
            return bfloats, bfloats
        return integers, integers if self.backend.arithmetic["kv_dtype"] == "q8" else floats


class Bench(EngineBench):
    """On the CPU."""

    backend: CpuBackend

    def __init__(self, model: str | os.PathLike[str], options: EngineOptions) -> None:
        super().__init__(model, options)
        self._runtime = _native.Runtime(self.backend.isa, self.backend.num_threads)
        self._probe = _native.allocate(min(_PROBE_BYTES, machine.available_memory() // 2))
        self._probe.fill(1)
        # The best way to read differs between machines. It is chosen once, since the best of
        # several noisy readings would overstate the limit.
        trials = dict.fromkeys((1, 2, 4, 8), 0.0)
        for count in [*trials] * 3:
            trials[count] += self._runtime.measure_bandwidth(self._probe, count) or 0
        self._num_streams = max(trials, key=trials.__getitem__)

    def measure_limits(self) -> Limits:
        weights = self.backend.weight_format
        return Limits(
            self._runtime.measure_bandwidth(self._probe, self._num_streams),
            self._runtime.measure_multiply_rate(_native.Format.f32),
            self._runtime.measure_multiply_rate(_native.Format.bf16x2),
            self._runtime.measure_multiply_rate(
                _native.Format.q8 if weights.holds_floats else weights
            ),
        )

    def _rates(self, limits: Limits) -> tuple[float | None, float | None]:
        (_, floats, bfloats, integers), weights = astuple(limits), self.backend.weight_format
        own = bfloats if weights is _native.Format.bf16x2 else floats
        has_levels = self.backend.arithmetic["kv_dtype"] == "q8"
        return own if weights.holds_floats else integers, integers if has_levels else floats


def median_limits(samples: list[Limits]) -> Limits:
    columns = zip(*(vars(sample).values() for sample in samples), strict=True)
    return Limits(*(None if None in column else statistics.median(column) for column in columns))


def _median_run(runs: list[Run]) -> Run:
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]


def _time_to_end(engine: Engine) -> tuple[float, int]:
    started = time.perf_counter()
    num_steps = 0
    while engine.has_work:
        num_steps += 1
        for update in engine.step():
            if update.error is not None:
                raise GenerationError(update.error)
    return time.perf_counter() - started, num_steps
