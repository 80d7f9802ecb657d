"""One client, for as long as its connection lasts."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

from lockstep.base.checks import shown
from lockstep.runtime.stream.frames import VERSION, PublicFrame, ServerInfo
from lockstep.server import memory
from lockstep.server.bodies import gather
from lockstep.server.errors import ApiError, as_api_error
from lockstep.server.memory import Share
from lockstep.server.service import Service
from lockstep.server.stream.messages import malformed, read_heading
from lockstep.server.stream.outbox import Outbox
from lockstep.server.stream.submission import Submission
from lockstep.server.stream.zmtp import Link
from lockstep.server.wire import SLICE_BYTES

# A message that is too large by more than this ends the connection. Others get an error.
_SPARE_BYTES = 1 << 20
_LINGER_SECONDS = 2
_POLL_SECONDS = 0.05


class Peer:
    """Serves one client. It checks each submission before reading the next, to keep their order."""

    def __init__(self, service: Service, link: Link, is_draining: Callable[[], bool]) -> None:
        self._service, self._link, self._is_draining = service, link, is_draining
        self._outbox = Outbox(link.writer, service.budget, self._cut_off)
        self._running: dict[int, Submission] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}  # of those that have been checked
        self._is_waiting = False  # for the memory to read a message
        self._why_stopped: asyncio.Future[ApiError] = asyncio.Future()

    @property
    def is_busy(self) -> bool:
        return bool(self._running) or self._is_waiting or not self._outbox.is_empty

    async def serve(self, key: bytes | None) -> None:
        sending = self._outbox.send(lambda: self.is_busy)
        tasks = [asyncio.create_task(_until_lost(x)) for x in (self._receive(key), sending)]
        try:
            endings: list[asyncio.Future[Any]] = [*tasks, self._why_stopped]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self.stop(_cancelled())
            self._end_all(self._why_stopped.result())
            await self._outbox.close(_LINGER_SECONDS)

    def stop(self, why: ApiError) -> None:
        if not self._why_stopped.done():
            self._why_stopped.set_result(why)

    async def _receive(self, key: bytes | None) -> None:
        async with asyncio.timeout(memory.CLIENT_TIMEOUT_SECONDS):
            await self._link.shake_hands(key)
        while True:
            share = Share(self._service.budget)
            try:
                await self._handle(await self._read(share))
            except (OSError, EOFError):
                raise
            except Exception as error:
                self._send_error(as_api_error(error))
            finally:
                share.release()

    async def _read(self, share: Share) -> bytes | bytearray:
        size = await self._link.next_size(self._outbox.put_bytes)
        if size > self._service.settings.max_body_size + _SPARE_BYTES:
            raise ConnectionError
        if size <= SLICE_BYTES:  # the connection's buffer holds that much anyway
            return await self._link.reader.readexactly(size)
        try:
            await self._await_room(share, size)
        except ApiError:
            await self._link.skip(size)
            raise
        return await gather(self._link.chunks(size))

    async def _await_room(self, share: Share, size: int) -> None:
        """Waits for the memory to read a message, since a refusal could not name its id."""
        deadline = time.monotonic() + memory.CLIENT_TIMEOUT_SECONDS
        while True:
            try:
                self._is_waiting = False
                return share.take(size)
            except ApiError as error:
                if error.code != "overloaded" or time.monotonic() > deadline:
                    raise
            self._is_waiting = True
            await asyncio.sleep(_POLL_SECONDS)

    async def _handle(self, data: bytes | bytearray) -> None:
        if self._outbox.is_full:  # the frame that says so is on its way
            return
        heading = read_heading(data)
        match heading.type, heading.id:
            case "hello", _:
                self._outbox.put(PublicFrame(VERSION, server=_describe(self._service)))
            case "submit" | "cancel", None:
                raise malformed(f"a message of type {heading.type} needs an id")
            case "submit", int(id):
                await self._submit(id, data)
            case "cancel", int(id):
                self._end(id, _cancelled())
            case _:
                raise malformed(f"type must be hello, submit or cancel, not {shown(heading.type)}")

    async def _submit(self, id: int, data: bytes | bytearray) -> None:
        if id in self._running:
            raise malformed(f"the submission with id {id} is not done, so the id is not free")
        submission = self._running[id] = Submission(self._service, id, self._outbox.add)
        try:
            if self._is_draining():
                raise ApiError(503, "unavailable", "the server is stopping")
            if len(data) > (limit := self._service.settings.max_body_size):
                message = f"the message has more than this server's limit of {limit} bytes"
                raise ApiError(413, "too_large", f"{message} (--max-body-size)")
            submission.take_place()
            await submission.check(data)
        except Exception as error:
            self._end(id, error)
        if id in self._running:
            self._tasks[id] = asyncio.create_task(self._answer(id))

    async def _answer(self, id: int) -> None:
        try:
            await self._running[id].answer()
        except Exception as error:
            self._end(id, error)
        else:
            self._end(id, None)

    def _end(self, id: int, error: Exception | None) -> None:
        """Ends a submission, unless it has already ended."""
        if task := self._tasks.pop(id, None):
            task.cancel()
        if submission := self._running.pop(id, None):
            submission.end(error)

    def _end_all(self, error: ApiError) -> None:
        for id in list(self._running):
            self._end(id, error)

    def _cut_off(self) -> None:
        message = "the client left too many frames unread, so its submissions are cancelled"
        self._end_all(error := ApiError(429, "too_slow", message))
        self._outbox.put(PublicFrame(VERSION, error=error.message, code=error.code))

    def _send_error(self, error: ApiError) -> None:
        if not self._outbox.is_full:
            self._outbox.put(PublicFrame(VERSION, error=error.message, code=error.code))


async def _until_lost(work: Awaitable[None]) -> None:
    with contextlib.suppress(OSError, EOFError):
        await work


def _cancelled() -> ApiError:
    return ApiError(499, "cancelled", "the submission was cancelled")


def _describe(service: Service) -> ServerInfo:
    model, settings = service.model, service.settings
    return ServerInfo(
        settings.served_model_name, model.fingerprint, model.max_context, settings.max_body_size
    )
