"""An engine that is stepped by hand, and watched, so that an axis can show what it exercised."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lockstep.base.errors import GenerationError
from lockstep.engine.engine import Engine
from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.memory.sequence import TokenSequence
from lockstep.engine.plan import Backend, Plan
from lockstep.engine.request import Request, TokenScore, Update
from lockstep.engine.speculation.policy import Drafter
from lockstep.tools.verify.rows import NotApplicableError


class Outcome:
    """What came of one request."""

    def __init__(self) -> None:
        self.tokens: list[TokenScore] = []
        self.prompt_scores: list[TokenScore] = []
        self.num_cached_tokens = self.num_drafted = self.num_accepted = 0
        self.vector = b""
        self.was_interrupted = False  # between two of its tokens

    def add(self, update: Update) -> None:
        if update.error is not None:
            raise GenerationError(update.error)
        self.tokens += update.tokens
        self.prompt_scores += update.prompt_scores
        self.vector += update.vector
        self.num_cached_tokens += update.num_cached_tokens
        self.num_drafted += update.num_drafted
        self.num_accepted += update.num_accepted


Results = list[tuple[Request, Outcome]]


class Step(NamedTuple):
    num_sequences: int
    num_decoding: int
    cuts: list[int]  # the positions at which a prompt broke off


class _Watched:
    """A back end with as many pages as an axis wants, which notes the shape of each step."""

    def __init__(self, backend: Backend, num_pages: int | None) -> None:
        self._backend = backend
        self.cache = smaller_cache(backend, num_pages) if num_pages else backend.cache
        self.costs = backend.costs
        self.steps: list[Step] = []

    def run(self, plan: Plan) -> list[TokenScore]:
        if plan.encoding:
            return self._backend.run(plan)
        segments = plan.segments
        num_decoding = sum(0 < s.start == len(s.tokens) - 1 for s in segments)
        cuts = [s.stop for s in segments if s.stop < len(s.tokens)]
        self.steps.append(Step(len(segments), num_decoding, cuts))
        return self._backend.run(plan)


class Rig:
    def __init__(
        self,
        backend: Backend,
        max_batch_tokens: int,
        *,
        prefix_cache: bool = False,
        num_pages: int | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        require_pages(backend, num_pages or 0)
        watched = _Watched(backend, num_pages)
        self._engine = Engine(watched, max_batch_tokens, prefix_cache, drafter)
        self.steps = watched.steps

    def together(self, requests: Sequence[Request], *, stagger: int = 0) -> Results:
        """Answers them in one batch. Each arrives `stagger` steps after the one before."""
        engine, scheduler = self._engine, self._engine.scheduler
        outcomes: defaultdict[int, Outcome] = defaultdict(Outcome)

        def step() -> None:
            for update in engine.step():
                outcomes[update.request_id].add(update)
            for request_id in scheduler.waiting.jobs:
                outcomes[request_id].was_interrupted |= bool(outcomes[request_id].tokens)

        for request in requests:
            scheduler.add(request)
            for _ in range(stagger):
                if engine.has_work:
                    step()
        while engine.has_work:
            step()
        return [(request, outcomes[request.id]) for request in requests]

    def one_by_one(self, requests: Iterable[Request]) -> Results:
        return [result for request in requests for result in self.together([request])]

    def count_cached_pages(self, request: Request) -> int:
        """Returns how many of its prompt's pages it could take from the cache."""
        memory = self._engine.scheduler.memory
        return memory.match(TokenSequence(request.prompt, memory.layout, request.page_salt)).usable


def smaller_cache(backend: Backend, num_pages: int) -> CacheLayout:
    """Returns a layout with so many pages, which leaves half of any states for a draft model."""
    return backend.cache._replace(num_pages=num_pages, num_states=backend.cache.num_states // 2)


def require_pages(backend: Backend, num_pages: int) -> None:
    if num_pages > backend.cache.num_pages:
        num_tokens = backend.cache.count_tokens(num_pages)
        raise NotApplicableError(f"it needs a KV cache of {num_tokens} tokens")
