"""Prometheus metrics: Lockstep's own, and TGI's main ones under their names."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
    UnknownMetricFamily,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from lockstep.api.versions import Versions
from lockstep.server.memory import Budget

if TYPE_CHECKING:
    from lockstep.server.exchange import Exchange
    from lockstep.server.ticket import Ticket

# TGI's, since a dashboard cannot add up histograms whose buckets differ.
_SECONDS = [0.0001 * 1.5**k for k in range(1, 36)]
_TOKENS = [2**k for k in range(18)]
_TGI_FAILURES = {"context_length_exceeded": "validation", "template_error": "template"}


class _Histogram(Collector):
    """The library's own takes locks and tries each bucket, which is too slow for every token."""

    def __init__(self, name: str, text: str, bounds: Sequence[float]) -> None:
        self._name, self._text, self._bounds = name, text, [*bounds, math.inf]
        self._counts, self._sum = [0] * len(self._bounds), 0.0

    def observe(self, value: float, count: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += count
        self._sum += value * count

    def collect(self) -> Iterator[Metric]:
        buckets = zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True)
        yield HistogramMetricFamily(self._name, self._text, list(buckets), self._sum)


class Metrics(Collector):
    """Changed and read on the event loop alone."""

    def __init__(self, versions: Versions, budget: Budget) -> None:
        self._budget = budget
        self._versions = versions
        self.num_prompt_tokens = self.num_cached_tokens = self.num_generated_tokens = 0
        self._responses: Counter[tuple[str, str, str]] = Counter()
        self._num_successes = 0
        self._failures: Counter[str] = Counter()
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        def histogram(name: str, text: str, buckets: Sequence[float] = _SECONDS) -> _Histogram:
            self._registry.register(new := _Histogram(name, text, buckets))
            return new

        self.time_to_first_token = histogram(
            "lockstep_time_to_first_token_seconds", "From a request's arrival to each first token."
        )
        self.time_between_tokens = histogram(
            "lockstep_time_between_tokens_seconds", "From one token of an answer to the next."
        )
        self._per_request = {
            name: histogram(
                f"tgi_request_{name}", text, _SECONDS if "duration" in name else _TOKENS
            )
            for name, text in {
                "duration": "Seconds from a request's arrival to its last token.",
                "validation_duration": "Seconds of reading, checking and tokenising.",
                "queue_duration": "Seconds of waiting for the engine.",
                "inference_duration": "Seconds in the engine.",
                "mean_time_per_token_duration": "Seconds in the engine for each token.",
                "input_length": "Prompt tokens of a request.",
                "generated_tokens": "Generated tokens of a request.",
                "max_new_tokens": "The most tokens that a request might have generated.",
            }.items()
        }

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def record(self, exchange: "Exchange", route: Any) -> None:
        """At the end of any request. Labels never hold what a client wrote."""
        method = exchange.request.method
        known = route is not None and method in route.methods
        method, path = (method, route.path) if known else ("other", "other")
        self._responses[method, path, str(exchange.status or "none")] += 1
        if exchange.is_generation:
            self.record_generation(exchange)

    def record_generation(self, ticket: "Ticket") -> None:
        if (run := ticket.run) is None or ticket.failure is not None:
            code = ticket.failure or "cancelled"
            self._failures[_TGI_FAILURES.get(code, code)] += 1
            return
        self._num_successes += 1
        inference = run.finished_at - run.started_at
        for name, value in {
            "duration": run.finished_at - ticket.arrived_at,
            "validation_duration": run.submitted_at - ticket.arrived_at,
            "queue_duration": run.started_at - run.submitted_at,
            "inference_duration": inference,
            "mean_time_per_token_duration": inference / max(1, run.num_tokens),
            "input_length": run.num_prompt_tokens,
            "generated_tokens": run.num_tokens,
            "max_new_tokens": run.max_tokens,
        }.items():
            self._per_request[name].observe(value)

    def collect(self) -> Iterator[Metric]:
        model, load = self._versions.current.model, self._versions.load
        yield InfoMetricFamily("lockstep", "What is served.", {"fingerprint": model.fingerprint})
        usage = load.num_pages_in_use / model.cache.num_pages
        hit_rate = self.num_cached_tokens / max(1, self.num_prompt_tokens)
        memory = self._budget.used / self._budget.limit
        capacity = model.cache.count_tokens(model.cache.num_pages)
        for name, text, value in [
            ("lockstep_answers_waiting", "Answers that wait for the engine.", load.num_waiting),
            ("lockstep_answers_running", "Answers in the batch.", load.num_running),
            ("lockstep_kv_cache_usage_ratio", "The share of the pages that answers hold.", usage),
            ("lockstep_request_memory_usage_ratio", "The share of --request-memory.", memory),
            ("lockstep_prefix_cache_hit_ratio", "Of all prompt tokens so far.", hit_rate),
            ("tgi_queue_size", "Answers that wait for the engine.", load.num_waiting),
            ("tgi_batch_current_size", "Answers in the batch.", load.num_running),
            ("tgi_batch_max_total_tokens", "Tokens that the KV cache holds.", capacity),
        ]:
            yield GaugeMetricFamily(name, text, value)
        for name, text, value in [
            ("lockstep_prompt_tokens", "Of each answer's prompt.", self.num_prompt_tokens),
            ("lockstep_cached_prompt_tokens", "Those that were cached.", self.num_cached_tokens),
            ("lockstep_generated_tokens", "Tokens of answers.", self.num_generated_tokens),
            ("lockstep_preemptions", "Times that an answer gave up pages.", load.num_preemptions),
            ("lockstep_drafted_tokens", "Guesses that were checked.", load.num_drafted),
            ("lockstep_accepted_tokens", "Those that were right.", load.num_accepted),
            ("lockstep_worker_restarts", "Times that the engine was lost.", load.num_restarts),
        ]:
            yield CounterMetricFamily(name, text, value)
        responses = CounterMetricFamily(
            "lockstep_http_responses", "Requests that ended.", labels=["method", "route", "status"]
        )
        for labels, count in self._responses.items():
            responses.add_metric(labels, count)
        yield responses

        # Untyped, because the library would add _total to a counter's name, which TGI's lack.
        num_ended = self._num_successes + self._failures.total()
        yield UnknownMetricFamily("tgi_request_count", "Generations that ended.", num_ended)
        yield UnknownMetricFamily("tgi_request_success", "Those answered.", self._num_successes)
        failures = UnknownMetricFamily("tgi_request_failure", "The others.", labels=["err"])
        for cause, count in self._failures.items():
            failures.add_metric([cause], count)
        yield failures
