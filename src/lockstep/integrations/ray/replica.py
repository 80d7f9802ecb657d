"""A replica's side: keeps a worker process on its node, and relays between it and the server."""

import secrets
import threading
import time
from collections import deque
from typing import Any

import msgspec

from lockstep.base.errors import BackendLostError, LockstepError
from lockstep.base.processes import TICK_SECONDS
from lockstep.runtime.workers.greetings import Ready, Refusal, refusal_of
from lockstep.runtime.workers.messages import Order, Report
from lockstep.runtime.workers.process import WorkerProcess
from lockstep.runtime.workers.supervisor import Alarm

_MAX_WAITING_ORDERS = 64
_ORDERS: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(list[Order])


class News(msgspec.Struct, omit_defaults=True):
    """All that a worker said since the server last asked."""

    ready: Ready | None = None
    reports: list[Report] = msgspec.field(default_factory=list)
    refusal: Refusal | None = None
    how_lost: str | None = None


class Replica:
    """Any thread may call it. Each worker has a session, so a late call cannot reach the next."""

    def __init__(self) -> None:
        self._alarm = Alarm()
        self._using_worker = threading.RLock()
        self._worker: WorkerProcess | None = None
        self._orders: dict[str, deque[Order]] = {}  # for the one session, while it lasts

    def start(self, recipe: str, step_timeout: int) -> str:
        """Gives the session of a new worker, which takes the place of any other."""
        with self._using_worker:
            self.stop()
            self._worker = WorkerProcess(step_timeout, self._alarm.ring)
            self._worker.load(recipe)
            session = secrets.token_hex(8)
            self._orders = {session: deque()}
            return session

    def stop(self) -> None:
        with self._using_worker:
            if self._worker:
                self._worker.kill()
            self._worker, self._orders = None, {}

    def send(self, session: str, orders: bytes) -> bool:
        """Takes all the orders or, while the worker is far behind, none."""
        waiting = self._orders.get(session)
        if waiting is None or len(waiting) > _MAX_WAITING_ORDERS:
            return False
        waiting += _ORDERS.decode(orders)
        self._alarm.ring()
        return True

    def receive(self, session: str, is_awaited: bool) -> bytes:
        """Waits a second at most. The worker runs on between calls, until its socket is full."""
        news = News()
        with self._using_worker:
            if self._worker is None or session not in self._orders:
                return msgspec.msgpack.encode(News(how_lost="was replaced"))
            try:
                self._exchange(self._worker, self._orders[session], news, is_awaited)
            except BackendLostError as error:
                news.how_lost = str(error)
                self.stop()
            except LockstepError as error:
                news.refusal = refusal_of(error)
                self.stop()
        return msgspec.msgpack.encode(news)

    def _exchange(
        self, worker: WorkerProcess, orders: deque[Order], news: News, is_awaited: bool
    ) -> None:
        was_ready = worker.ready is not None
        deadline = time.monotonic() + TICK_SECONDS
        while not (news.reports or news.ready) and time.monotonic() < deadline:
            while orders and worker.can_send:
                worker.send(orders.popleft())
            self._alarm.wait(worker, has_order=bool(orders))
            news.reports.extend(worker.receive())  # it keeps those that came before an error
            news.ready = None if was_ready else worker.ready
            worker.watch(is_awaited=is_awaited)
