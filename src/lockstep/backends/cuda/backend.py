"""Sets a model up within the card's memory, and runs each plan a little ahead of the scheduler.

The host uploads a step as one array. One CUDA graph runs the model up to the last layer that stores
keys, and a second goes on to the logits of the wanted rows, which the sampler reads. If the plan
only decoded, the next step's first graph then starts at once; see `foresight.py`.
"""

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, NoReturn

import msgspec
import numpy as np
import torch
import triton

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.batch import PAGE_SIZE, Run
from lockstep.backends.cuda.buffers import Buffers, Reader
from lockstep.backends.cuda.foresight import Foresight
from lockstep.backends.cuda.lowering import KERNELS, state_sizes
from lockstep.backends.cuda.memory import check_weights_fit, count_pages, refusing_overflow
from lockstep.backends.cuda.quantized import HostWeights
from lockstep.backends.cuda.runner import Compute, CopyPages, Order, Read, Runner
from lockstep.backends.cuda.sampling.sampler import Batch, Sampler
from lockstep.backends.cuda.team import Team
from lockstep.backends.cuda.weights import KV_TYPES, DeviceWeights
from lockstep.backends.loaded import (
    SPARE_STATES,
    LoadedBackend,
    add_states,
    cache_layout,
    check_kernels,
    page_cost,
)
from lockstep.base.errors import BackendLostError, OptionError, one_line
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.tensors import Tensors
from lockstep.engine.limits import EXTRA_PLACES, MAX_RUNNING
from lockstep.engine.plan import Costs, Plan, Segment
from lockstep.engine.request import TokenScore
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Attend, EmbedNgrams
from lockstep.graph.sharding import shard
from lockstep.graph.work import Work


class CudaBackend:
    """One rank of a team. Its figures are those of all ranks together."""

    def __init__(
        self,
        graph: Graph,
        tensors: Tensors,
        options: EngineOptions,
        team: Team,
        beside: LoadedBackend | None = None,
        on_host: Callable[[Graph], tuple[HostWeights, dict[str, Any]]] | None = None,
    ) -> None:
        """`on_host` gives the CPU's weights for a rank's graph and its arithmetic, to repeat."""
        self.graph, self.team, self._device = graph, team, team.device
        check_kernels(graph, KERNELS, "cuda")
        if len(architectures := set(team.collect(self._device.architecture))) > 1:
            raise OptionError(f"the ranks' cards differ: {' and '.join(sorted(architectures))}")
        kv_dtype = options.kv_dtype or graph.kv_dtype
        self.arithmetic: dict[str, Any] = {
            "device": "cuda",
            "architecture": self._device.architecture,
            "triton": triton.__version__,
            "version": tiles.ARITHMETIC_VERSION,
            "kv_dtype": kv_dtype,
        }
        self._ngram_reach = max((op.length - 1 for op in graph.all(EmbedNgrams)), default=0)
        work = Work.of(graph)
        shares = work.per_key / work.per_token, work.per_reading / work.per_token
        self.costs = Costs(*shares, work.experts_share, work.active_share)
        # Every rank has the whole table, which spares each step a gather.
        own = shard(graph, team.rank, team.size, shards_embedding=False)
        host, self.arithmetic = on_host(own) if on_host else (None, self.arithmetic)
        weights = DeviceWeights(own, tensors, host)
        self.multiplies = f"{weights.main_format} products" + " with the CPU's bits" * bool(host)
        self.weight_bytes: int = sum(team.collect(weights.num_bytes))
        self.step_bytes: int = sum(team.collect(weights.step_bytes))
        check_weights_fit(weights.num_bytes, self._device)
        context = options.max_context or graph.max_context
        # A draft model also catches up on a token of each sequence.
        max_rows = options.max_batch_tokens + (MAX_RUNNING + EXTRA_PLACES if beside else 0)

        with refusing_overflow(options):
            weights.load(self._device)
            readers = [*map(Reader.of, own.all(Attend))]
            buffers = Buffers(
                readers, self._device, KV_TYPES[kv_dtype], max_rows, context, bool(host)
            )
            self._runner = Runner(own, weights, buffers, team)
            self._max_read_rows = buffers.max_read_rows
            self._sampler = Sampler(graph.vocab_size, buffers.max_read_rows, self._device.place)
            self._fed = self._device.zeros(buffers.max_read_rows, dtype=torch.int32)
            self._take_cache(own, buffers, options, beside)
            self._runner.warm_up()
            self._warm_up_sampler()
        team.collect(0)  # so that a rank that cannot load fails the load

    def _take_cache(
        self, own: Graph, buffers: Buffers, options: EngineOptions, beside: LoadedBackend | None
    ) -> None:
        """Gives the memory that is left to the pages and the states."""
        graph, team, state_floats = self.graph, self.team, sum(state_sizes(own).values())
        layout, context = (
            cache_layout(graph, options, PAGE_SIZE),
            options.max_context or graph.max_context,
        )
        kv_bytes, state_bytes = (
            sum(team.collect(x)) for x in (buffers.page_bytes, 4 * state_floats)
        )
        own_bytes = page_cost(buffers.page_bytes, 4 * state_floats)
        self.page_bytes: int = sum(team.collect(own_bytes))
        self.token_bytes: float = kv_bytes * len(graph.windows) / PAGE_SIZE
        looks_ahead = not (beside or state_bytes)  # a wrong guess would spoil a state
        num_ahead = buffers.max_read_rows * len(graph.windows) if looks_ahead else 0
        num_spare = num_ahead + SPARE_STATES * -(-state_bytes // self.page_bytes)
        num_pages = count_pages(own_bytes, num_spare, layout, context, options, team, beside)
        self.cache = add_states(layout._replace(num_pages=num_pages), kv_bytes, state_bytes, beside)
        spare = range(num_pages, num_pages + min(num_ahead, num_pages))
        self._foresight = Foresight(spare, len(graph.windows), context)
        buffers.take_pages(spare.stop)
        buffers.take_states(self.cache.num_states, state_floats)

    @property
    def kernels(self) -> str:
        return f"Triton {triton.__version__} on {self._device.name}, {self.multiplies}"

    @property
    def why_lost(self) -> str | None:
        return self.team.why_lost

    def run(self, plan: Plan) -> list[TokenScore]:
        try:
            results = self._run(plan)
        except Exception as error:
            # The ranks are no longer at the same place in the step.
            if self.team.size == 1 and not self._device.is_broken():
                raise
            self.team.abandon(self.team.find_loss() or f"a step failed: {one_line(error)}")
        if self.why_lost:
            raise BackendLostError(self.why_lost)
        return results

    def follow(self) -> NoReturn:
        """Takes part in the first rank's steps, on each of the others."""
        decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(Order)
        while True:
            self._runner.obey(decoder.decode(self.team.hear()))

    def _run(self, plan: Plan) -> list[TokenScore]:
        first_rows, copies = self._foresight.match(plan)
        if copies:
            self._give(CopyPages(copies))
        if plan.state_copies:
            self._give(CopyPages(plan.state_copies, of_states=True))
        foreseen, others = plan.segments[: len(first_rows)], plan.segments[len(first_rows) :]
        batches = self._sample(foreseen, first_rows)
        if others:
            self._give(Compute([_run_of(segment, self._ngram_reach) for segment in others]))
            lengths = (segment.stop - segment.start for segment in others[:-1])
            batches += self._sample(others, accumulate(lengths, initial=0))
        if runs := self._foresight.predict(plan.segments):
            self._give(Compute(runs, takes_picks=True))
        if not any(segment.num_results for segment in others or foreseen):
            self._device.wait()  # the scheduler paces prompts by the time that a step takes
        results = [score for batch in batches for score in batch.scores()]
        self._foresight.note(results)
        return results

    def _sample(self, segments: list[Segment], first_rows: Iterable[int]) -> list[Batch]:
        """Starts on the results of segments that were computed last, from those rows on."""
        rows, fed = _rows_to_read(segments, first_rows)
        wanted, batches = self._sampler.describe(segments), []
        for start in range(0, len(rows), self._max_read_rows):
            some = slice(start, start + self._max_read_rows)
            self._give(Read(rows[some]))
            self._device.upload(np.array(fed[some], np.int32), self._fed)
            batches.append(batch := self._sampler.load(wanted[some]))
            count = len(rows[some])
            self._sampler.launch(self._runner.logits[:count], self._fed[:count], batch)
            batch.download()
        return batches

    def _give(self, order: Order) -> None:
        self.team.tell(order)
        self._runner.obey(order, self._sampler.tokens)

    def _warm_up_sampler(self) -> None:
        if self._device.place.type == "cuda":
            self._sampler.load([])
            self._sampler.launch(self._runner.logits, self._fed)
            self._device.wait()


def _run_of(segment: Segment, ngram_reach: int) -> Run:
    tokens, start = segment.tokens, segment.start
    earlier_ids = tokens[max(0, start - ngram_reach) : start].tolist()
    own = start, segment.num_stored, segment.is_long, segment.state, earlier_ids
    return Run(tokens[start : segment.stop].tolist(), segment.pages, *own)


def _rows_to_read(
    segments: list[Segment], first_rows: Iterable[int]
) -> tuple[list[int], list[int]]:
    """Returns the row of each result, and the token that the row was fed."""
    rows, fed = [], []
    for segment, first_row in zip(segments, first_rows, strict=True):
        ends = range(segment.stop - segment.num_drafts, segment.stop + bool(segment.sampling))
        for end in (*segment.scored, *ends) if segment.scored else ends:
            rows.append(first_row + end - 1 - segment.start)
            fed.append(segment.tokens[end - 1])
    return rows, fed
