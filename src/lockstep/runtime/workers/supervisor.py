"""Runs engines in worker processes, here or on Ray, and restarts each one that is lost."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, NoReturn, Protocol

import msgspec
import uvloop

from lockstep.base.errors import BackendLostError, LockstepError, ModelError, one_line
from lockstep.engine.handle import Cancellation, EngineHandle, Message, Submission
from lockstep.engine.request import Update
from lockstep.loading.blueprint import Blueprint
from lockstep.loading.model import Capacity
from lockstep.runtime.workers.dispatch import Dispatcher
from lockstep.runtime.workers.messages import LoadFailure, Ready, Report

# Before the next start, by the number of failed starts in a row. At the last, a worker is hopeless.
_BACKOFF_SECONDS = (0.0, 0.1, 0.5, 2.0, 5.0, 10.0, 10.0, 60.0)
_RESEND_SECONDS = 0.05
_FIRST_MESSAGE: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(Ready | LoadFailure)
_REPORT = msgspec.msgpack.Decoder(Report)

_log = logging.getLogger("lockstep.server")


class Worker(Protocol):
    """The way to one worker process. Once that is lost, `receive` raises BackendLostError."""

    async def send(self, message: bytes) -> bool:
        """Sends the message, or returns False if the worker cannot take one now."""

    async def receive(self, is_awaited: bool) -> list[bytes]:
        """Waits a second at most for messages. Long silence is a hang if the worker is awaited."""

    def kill(self) -> None: ...


StartWorker = Callable[[str], Awaitable[Worker]]  # takes the recipe to load


class Supervisor(EngineHandle):
    """Keeps one worker running for each name. It takes requests once `ready` has a result."""

    def __init__(
        self, starters: Mapping[str, StartWorker], blueprint: Blueprint, dispatcher: Dispatcher
    ) -> None:
        self.ready: Future[Ready] = Future()  # of the worker with the smallest KV cache
        self._starters, self._blueprint, self._dispatcher = starters, blueprint, dispatcher
        self._recipe = blueprint.recipe()
        self._first_ready: list[Ready] = []
        self._num_failed_starts = dict.fromkeys(starters, 0)  # in a row
        self._cannot_load = False
        self._has_commands: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._has_message = asyncio.Event()
        self._loop = uvloop.new_event_loop()
        super().__init__(self._serve)

    @property
    def is_healthy(self) -> bool:
        """Stays true while a lost worker is replaced, unless the last could not load the model."""
        return super().is_healthy and (bool(self._dispatcher.ledgers) or not self._cannot_load)

    def _post(self, message: Message) -> None:
        super()._post(message)
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._has_message.set)

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.run(_first_of(self._read_inbox(), *map(self._supervise, self._starters)))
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
                        self._dispatcher.add(requests)
                    case Cancellation(request_ids):
                        self._dispatcher.cancel(request_ids)
            self._publish([])

    async def _supervise(self, name: str) -> NoReturn:
        """Starts the worker, and again after each loss, until every worker is hopeless."""
        failures, most = self._num_failed_starts, len(_BACKOFF_SECONDS) - 1
        while True:
            worker = None
            try:
                worker = await self._starters[name](self._recipe)
                with contextlib.ExitStack() as stack:
                    stack.callback(worker.kill)
                    await self._wait_until_loaded(name, worker)
                    await _first_of(self._send(name, worker), self._receive(name, worker))
            except LockstepError as error:
                is_lost = isinstance(error, BackendLostError)
                if not self.ready.done():
                    why = f"{name} {error} while {self._blueprint.name} was loading"
                    raise (ModelError(why) if is_lost else error) from None
                how = str(error) if is_lost else f"could not load: {error}"
            self._cannot_load = not is_lost
            if name not in self._dispatcher.ledgers:  # it never loaded
                failures[name] = min(failures[name] + 1, most)
            if worker:
                self._publish(self._dispatcher.lose_worker(name, how))
            if min(failures.values()) == most:
                raise LockstepError(f"no worker can be started again: {name} {how}")
            _log.warning("%s %s; starting another", name, how)
            await asyncio.sleep(_BACKOFF_SECONDS[failures[name]])

    async def _wait_until_loaded(self, name: str, worker: Worker) -> None:
        while not (messages := await worker.receive(True)):
            pass
        if isinstance(ready := _decode(_FIRST_MESSAGE, messages[0]), LoadFailure):
            raise ready.as_error()
        if self.ready.done():
            _check_matches(ready.capacity, self.ready.result().capacity)
            _log.info("%s is ready", name)
        self._num_failed_starts[name] = 0
        self._dispatcher.add_worker(name, ready.capacity)
        self._publish([])
        if not self.ready.done():
            self._first_ready.append(ready)
            if len(self._first_ready) == len(self._starters):
                self._finish_startup()

    def _finish_startup(self) -> None:
        smallest = min(self._first_ready, key=lambda ready: ready.capacity.num_pages)
        capacity = smallest.capacity
        for other in self._first_ready:
            _check_matches(other.capacity, capacity)
        kv_bytes = capacity.num_pages * capacity.page_bytes
        self._recipe = self._blueprint.recipe_for_successor(kv_bytes)
        self.ready.set_result(smallest)

    async def _send(self, name: str, worker: Worker) -> NoReturn:
        """Sends one message at a time, with all the commands that came up meanwhile."""
        while True:
            await self._has_commands[name].wait()
            self._has_commands[name].clear()
            if commands := self._dispatcher.ledgers[name].take_commands():
                message = msgspec.msgpack.encode(commands)
                while not await worker.send(message):  # noqa: ASYNC110 - it may be remote
                    await asyncio.sleep(_RESEND_SECONDS)
                del commands, message  # they may hold whole adapters

    async def _receive(self, name: str, worker: Worker) -> NoReturn:
        while True:
            for message in await worker.receive(self._dispatcher.ledgers[name].is_awaited):
                self._publish(self._dispatcher.accept(name, _decode(_REPORT, message)))

    def _publish(self, updates: list[Update]) -> None:
        """Passes on what a change in the dispatcher brought: the load, commands and updates."""
        self.load = self._dispatcher.load
        for name, ledger in self._dispatcher.ledgers.items():
            if ledger.has_commands:
                self._has_commands[name].set()
        self._deliver(updates)


def _decode(decoder: msgspec.msgpack.Decoder[Any], message: bytes) -> Any:
    try:
        return decoder.decode(message)
    except msgspec.DecodeError as error:
        raise BackendLostError(f"sent a malformed frame: {one_line(error)}") from None


def _check_matches(given: Capacity, needed: Capacity) -> None:
    """Refuses a worker that would answer otherwise. The recipe has already checked its files."""
    if given.arithmetic != needed.arithmetic:
        raise ModelError(
            "the workers must have one fingerprint, but one's arithmetic is "
            f"{given.arithmetic} and another's {needed.arithmetic}"
        )
    if given.page_size != needed.page_size or given.num_pages < needed.num_pages:
        raise ModelError(
            f"a KV cache of {needed.num_pages} pages of {needed.page_size} tokens is needed, "
            f"and it has {given.num_pages} of {given.page_size}"
        )


async def _first_of(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Runs the coroutines until one ends, cancels the others, and raises that one's error."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0].pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        del tasks, task  # breaks a cycle through the error, which would keep their variables
