"""The step: the scheduler makes a plan, the back end runs it, the scheduler takes the results."""

import logging
import time

from lockstep.base.errors import BackendLostError, one_line
from lockstep.engine.budget import TARGET_STEP_SECONDS, StepBudget
from lockstep.engine.memory.manager import MemoryManager
from lockstep.engine.plan import Backend, Plan
from lockstep.engine.request import TokenScore, Update
from lockstep.engine.scheduler import Scheduler
from lockstep.engine.speculation.expected import Expectations
from lockstep.engine.speculation.policy import Drafter, Speculation

_log = logging.getLogger("lockstep")


class Engine:
    def __init__(
        self,
        backend: Backend,
        max_batch_tokens: int,
        prefix_cache: bool,
        drafter: Drafter | None = None,
    ) -> None:
        self._backend = backend
        self._budget = StepBudget(max_batch_tokens, backend.costs)
        memory = MemoryManager(backend.cache._replace(step_tokens=max_batch_tokens), prefix_cache)
        # Without the prefix cache, no request leaves a trace in the time that another takes.
        remember = drafter.remember if drafter and prefix_cache else None
        self.scheduler = Scheduler(memory, self._budget, remember)
        self._drafter, self._last_seconds = drafter, 0.0
        self._expectations = Expectations(max_batch_tokens)
        self._speculation = (
            Speculation(drafter, backend.costs, max_batch_tokens) if drafter else None
        )

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def step(self) -> list[Update]:
        plan, encodings = self.scheduler.plan(), self.scheduler.encodings
        if plan.segments:
            # Where a step is slow, the tower still gets an equal share.
            seconds = max(TARGET_STEP_SECONDS - self._last_seconds, self._last_seconds)
            return (self._encode(seconds) if encodings.under_way else []) + self._compute(plan)
        if not encodings.under_way:
            raise RuntimeError("the scheduler has requests, but none of them fits the KV cache")
        return self._encode(TARGET_STEP_SECONDS)

    def _encode(self, seconds: float) -> list[Update]:
        encodings = self.scheduler.encodings
        assert encodings.under_way
        request_id = encodings.under_way[0].request.id
        try:
            encodings.advance(self._backend, seconds)
        except Exception as error:
            _log.debug("the vision tower failed", exc_info=True)
            self.scheduler.remove(request_id)
            return [Update(request_id, error=f"an image cannot be encoded: {one_line(error)}")]
        return []

    def _compute(self, plan: Plan) -> list[Update]:
        started = time.perf_counter()
        try:
            results = self._run(plan)
        except BackendLostError:
            raise
        except Exception as error:
            _log.debug("a step failed", exc_info=True)
            return self.scheduler.fail_planned(f"a step of the engine failed: {one_line(error)}")
        self._last_seconds = time.perf_counter() - started
        self._budget.record(self._last_seconds)
        return self.scheduler.apply(results)

    def _run(self, plan: Plan) -> list[TokenScore]:
        self._expectations.add_drafts(plan, self.scheduler.owners)
        if not (self._speculation and self._drafter):
            return self._backend.run(plan)
        self._speculation.add_drafts(plan, self.scheduler.owners)
        started = time.perf_counter()
        results = self._backend.run(plan)
        self._speculation.record(time.perf_counter() - started)
        self._drafter.follow(plan, self.scheduler.owners)
        return results
