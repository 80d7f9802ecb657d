"""What the supervisor does differently for replicas: health, and routing by cached prefixes."""

from collections.abc import Callable, Sequence

from lockstep.engine.request import Request
from lockstep.integrations.ray.routing import CacheGuess, page_keys
from lockstep.loading.blueprint import Blueprint
from lockstep.loading.model import Capacity
from lockstep.runtime.workers.dispatch import Dispatcher
from lockstep.runtime.workers.ledger import Ledger
from lockstep.runtime.workers.supervisor import StartWorker, Supervisor


class PrefixDispatcher(Dispatcher):
    """Prefers the replica that is likely to have a request's prompt in its prefix cache."""

    def __init__(self) -> None:
        super().__init__()
        self._caches: dict[str, CacheGuess] = {}
        self._page_size = 0
        self._last: tuple[object, list[int]] = (None, [])  # a prompt and its pages' keys

    def add_worker(self, name: str, capacity: Capacity) -> None:
        self._caches[name] = CacheGuess(capacity.num_pages, capacity.page_size)
        self._page_size = capacity.page_size
        super().add_worker(name, capacity)

    def _route(self, request: Request, ledgers: dict[str, Ledger]) -> str:
        if request.prompt is not self._last[0]:  # the choices of a call share theirs
            self._last = request.prompt, page_keys(request, self._page_size)
        keys = self._last[1]
        best = min(ledgers, key=lambda x: self._caches[x].cost(keys, ledgers[x].num_requests))
        self._caches[best].note(keys)
        return best


class ReplicaSupervisor(Supervisor):
    def __init__(
        self, starters: Sequence[StartWorker], blueprint: Blueprint, on_close: Callable[[], None]
    ) -> None:
        self._on_close = on_close
        dispatcher = PrefixDispatcher() if blueprint.options.prefix_cache else Dispatcher()
        super().__init__({f"replica {i}": x for i, x in enumerate(starters)}, blueprint, dispatcher)

    @property
    def is_healthy(self) -> bool:
        """Is false while no replica is ready, since a cluster may lack room for any time."""
        return super().is_healthy and bool(self._dispatcher.ledgers)

    def close(self) -> None:
        super().close()
        self._on_close()
