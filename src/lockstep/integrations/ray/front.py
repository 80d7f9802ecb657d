"""The server's side: a task for each replica, which starts its worker again whenever it is lost."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, Protocol

import msgspec

from lockstep.base.errors import BackendLostError, LockstepError, ModelError, one_line
from lockstep.engine.handle import Cancellation, EngineHandle, Message, Submission
from lockstep.integrations.ray.fleet import Fleet
from lockstep.integrations.ray.replica import News
from lockstep.loading.blueprint import Blueprint
from lockstep.loading.model import Capacity
from lockstep.runtime.workers.greetings import Ready
from lockstep.runtime.workers.restarts import FailedStarts

_RESEND_SECONDS = 0.05
_NEWS = msgspec.msgpack.Decoder(News)

_log = logging.getLogger("lockstep.server")


class Remote(Protocol):
    """Reaches a `Replica`. Where that has died or hangs, it raises BackendLostError."""

    async def start(self, recipe: str, step_timeout: int) -> str:
        """Waits for as long as there is no replica."""

    async def call(self, method: str, *arguments: object) -> Any: ...


class Front(EngineHandle):
    """Takes requests once `ready` has a result, which is that of the smallest KV cache."""

    def __init__(
        self,
        remotes: Sequence[Remote],
        blueprint: Blueprint,
        step_timeout: int,
        on_close: Callable[[], None],
    ) -> None:
        self.ready: Future[Ready] = Future()
        self._remotes, self._on_close = remotes, on_close
        self._blueprint, self._step_timeout = blueprint, step_timeout
        self._recipe = blueprint.recipe()
        self._fleet = Fleet()
        self._first: list[Ready] = []  # the greetings before `ready`
        self._failed_starts = [FailedStarts() for _ in remotes]
        self._has_order = [asyncio.Event() for _ in remotes]
        self._has_message = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        super().__init__(self._serve)

    @property
    def is_healthy(self) -> bool:
        """A cluster may have no room for a replica for any length of time."""
        return super().is_healthy and self._fleet.has_members

    def close(self) -> None:
        super().close()
        self._on_close()

    def _post(self, message: Message) -> None:
        super()._post(message)
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._has_message.set)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.run(
                    _first_of(self._read_inbox(), *map(self._keep, range(len(self._remotes))))
                )
            except Exception as error:
                if self.ready.done():
                    raise
                self.ready.set_exception(error)

    async def _read_inbox(self) -> None:
        while await self._has_message.wait():
            self._has_message.clear()
            while not self._inbox.empty():
                match self._take():
                    case None:
                        return
                    case Submission(requests, _):
                        self._fleet.add(requests)
                    case Cancellation(request_ids):
                        self._fleet.cancel(request_ids)
            self._note_changes()

    async def _keep(self, index: int) -> NoReturn:
        failures = self._failed_starts[index]
        while True:
            try:
                session = await self._admit(index)
            except LockstepError as error:
                is_lost = isinstance(error, BackendLostError)
                why = f"replica {index} {'' if is_lost else 'is of no use: '}{error}"
                if not self.ready.done():
                    raise (ModelError(why) if is_lost else error) from None
                failures.add()
                if all(x.is_hopeless for x in self._failed_starts):
                    raise LockstepError(f"no replica can be started again: {why}") from None
                _log.warning("%s", why)
            else:
                failures.clear()
                await self._use(index, session)
            await asyncio.sleep(failures.pause_seconds)

    async def _admit(self, index: int) -> str:
        """Starts a worker, and lets it join if it suits. Gives its session."""
        session = await self._remotes[index].start(self._recipe, self._step_timeout)
        while (ready := (news := await self._receive(index, session)).ready) is None:
            if news.refusal:
                raise news.refusal.as_error()
            if news.how_lost:
                raise BackendLostError(f"{news.how_lost} while it loaded")
        if self.ready.done():
            _check_suits(ready.capacity, self.ready.result().capacity)
            _log.info("replica %d is ready", index)
        num_pages = ready.capacity.num_pages if self._blueprint.options.prefix_cache else 0
        self._fleet.join(index, num_pages, ready.capacity.page_size)
        if not self.ready.done():
            self._greet(ready)
        self._note_changes()
        return session

    def _greet(self, ready: Ready) -> None:
        self._first.append(ready)
        if len(self._first) == len(self._remotes):
            smallest = min(self._first, key=lambda x: x.capacity.num_pages)
            capacity = smallest.capacity
            for other in self._first:
                _check_suits(other.capacity, capacity)
            size = capacity.num_pages * capacity.page_bytes
            self._recipe = self._blueprint.recipe_for_successor(size)
            self.ready.set_result(smallest)

    async def _use(self, index: int, session: str) -> None:
        """Until it is lost."""
        try:
            await _first_of(self._send_orders(index, session), self._take_reports(index, session))
        except BackendLostError as error:
            if not self.ready.done():
                raise ModelError(f"replica {index} {error} while the others loaded") from None
            _log.warning("replica %d %s; its requests go on elsewhere", index, error)
            updates = self._fleet.lose(index, str(error))
            self._note_changes()
            self._deliver(updates)

    async def _send_orders(self, index: int, session: str) -> NoReturn:
        """One call at a time keeps them in order, and takes all that came up meanwhile."""
        while True:
            await self._has_order[index].wait()
            self._has_order[index].clear()
            orders = []
            while self._fleet.has_order(index):
                orders.append(self._fleet.next_order(index))
            data = msgspec.msgpack.encode(orders)
            while orders and not await self._remotes[index].call("send", session, data):  # noqa: ASYNC110
                await asyncio.sleep(_RESEND_SECONDS)

    async def _take_reports(self, index: int, session: str) -> NoReturn:
        while True:
            news = await self._receive(index, session)
            for report in news.reports:
                updates = self._fleet.accept(index, report)
                self._note_changes()
                self._deliver(updates)
            if news.how_lost:
                raise BackendLostError(news.how_lost)

    async def _receive(self, index: int, session: str) -> News:
        data = await self._remotes[index].call("receive", session, self._fleet.is_awaited(index))
        try:
            return _NEWS.decode(data)
        except msgspec.DecodeError as error:
            raise BackendLostError(f"sent a malformed frame: {one_line(error)}") from None

    def _note_changes(self) -> None:
        self.load = self._fleet.load
        for index, has_order in enumerate(self._has_order):
            if self._fleet.has_order(index):
                has_order.set()


def _check_suits(given: Capacity, needed: Capacity) -> None:
    """The recipe sees to it that the files are the same, which is the rest of the fingerprint."""
    if given.arithmetic != needed.arithmetic:
        raise ModelError(
            "the replicas must have one fingerprint, but one's arithmetic is "
            f"{given.arithmetic} and another's {needed.arithmetic}"
        )
    if given.page_size != needed.page_size or given.num_pages < needed.num_pages:
        raise ModelError(
            f"a KV cache of {needed.num_pages} pages of {needed.page_size} tokens is needed, "
            f"and it has {given.num_pages} of {given.page_size}"
        )


async def _first_of(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Ends as the first of them does, once the others are cancelled."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    done.pop().result()
