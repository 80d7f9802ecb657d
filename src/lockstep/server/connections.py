"""Limits on connections: their number, the size of a request's head, and their clients' pace."""

import asyncio
import contextlib
import re
import resource
from collections import OrderedDict
from http import HTTPStatus
from typing import Any

import httptools
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from lockstep.server import memory
from lockstep.server.memory import Budget, Watchdog

MAX_HEAD_BYTES = 64 << 10
# Longer than clients and proxies keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 120
# For the store, a restarted worker and the processes that try grammars.
SPARE_DESCRIPTORS = 128

_UPGRADE_HEADER = re.compile(rb"\nupgrade(?=:)", re.IGNORECASE)


def allow_descriptors(wanted: int) -> int:
    """Raises the limit on open files towards `wanted`, and returns the limit that it reached."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (wanted if x == resource.RLIM_INFINITY else min(wanted, x) for x in limits)
    if soft < hard:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
        except (ValueError, OSError):  # the kernel or a sandbox may have a lower one of its own
            return soft
    return hard


class ConnectionPool:
    """The open connections of one server."""

    def __init__(self, wanted: int) -> None:
        allowed = allow_descriptors(wanted + SPARE_DESCRIPTORS)
        self.limit = min(wanted, max(allowed // 2, allowed - SPARE_DESCRIPTORS))
        self.open: set[Connection] = set()
        self.idle: OrderedDict[Connection, asyncio.TimerHandle] = OrderedDict()  # oldest first

    def make_room(self) -> bool:
        """Closes the connection that has been idle longest, and returns whether there was one."""
        for connection in self.idle:
            if not connection.transport.get_write_buffer_size():
                self.idle.pop(connection).cancel()
                connection.transport.close()
                return True
        return False


def reporting_to_connections(app: ASGIApp) -> ASGIApp:
    """Wraps the app so that each `Connection` learns when one of its responses has ended."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_report(message: Message) -> None:
            await send(message)
            if not message.get("more_body") and message["type"] == "http.response.body":
                scope["state"]["connection"].end_request()

        await app(scope, receive, send_and_report)

    return wrapped


class Connection(asyncio.Protocol):
    """A protocol in front of uvicorn's, which would wait for ever for a head of any size.

    It parses the same bytes to see where heads begin and end. Responses do not pass through it.
    """

    def __init__(self, pool: ConnectionPool, budget: Budget, **arguments: Any) -> None:
        self._pool, self._budget = pool, budget
        arguments["app_state"] = {"connection": self}  # becomes each request's `scope["state"]`
        self._uvicorn = HttpToolsProtocol(**arguments)
        self._parser = httptools.HttpRequestParser(self)  # it calls the `on_` methods
        self._is_in_head = False
        self._num_requests = 0  # whose heads have come, and whose responses have not ended
        self._num_held_bytes = 0  # by uvicorn's parser: of a head, or of the trailers after a body
        self._tail = b""  # of the last read, since a header's name may span two

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.transport, self._watchdog = transport, Watchdog(self._budget, transport)
        self._uvicorn.connection_made(transport)
        self._pool.open.add(self)
        if len(self._pool.open) > (limit := self._pool.limit) and not self._pool.make_room():
            why = f"the server is at its limit of {limit} connections (--max-connections)"
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, why)
        self._set_idle_timeout(memory.CLIENT_TIMEOUT_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.open.discard(self)
        self._set_idle_timeout(None)
        self._watchdog.stop()
        self._uvicorn.connection_lost(None)  # given an error, it leaves its keep-alive timer on
        del self._uvicorn, self._parser  # both refer back to this object

    def pause_writing(self) -> None:
        self._uvicorn.pause_writing()
        self._watchdog.start()

    def resume_writing(self) -> None:
        self._uvicorn.resume_writing()
        self._watchdog.stop()

    def data_received(self, data: bytes) -> None:
        # Java's HttpClient offers HTTP/2 in an Upgrade header, and httptools would then take the
        # body for the other protocol. Under another name, the header is harmless.
        data, start = self._tail + data, len(self._tail)
        for match in _UPGRADE_HEADER.finditer(data):
            self._forward(data[start : match.end()])
            start = match.end()
            if self._is_in_head:
                self._forward(b"-ignored")
        self._forward(data[start:])
        self._tail = data[-len(b"\nupgrade") :]

    def on_message_begin(self) -> None:
        self._is_in_head = True
        self._set_idle_timeout(memory.CLIENT_TIMEOUT_SECONDS)

    def on_headers_complete(self) -> None:
        self._is_in_head, self._num_held_bytes = False, 0
        self._num_requests += 1
        self._set_idle_timeout(None)

    def on_body(self, body: bytes) -> None:
        self._num_held_bytes = 0

    def on_message_complete(self) -> None:
        self._num_held_bytes = 0

    def end_request(self) -> None:
        self._num_requests -= 1
        self._set_idle_timeout(
            memory.CLIENT_TIMEOUT_SECONDS if self._is_in_head else KEEP_ALIVE_SECONDS
        )

    def _forward(self, data: bytes) -> None:
        """Passes the bytes to uvicorn, but never more of one head than the limit."""
        while data and not self.transport.is_closing():
            if room := MAX_HEAD_BYTES - self._num_held_bytes:
                piece, data = data[:room], data[room:]
                self._num_held_bytes += len(piece)
                with contextlib.suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
                    self._parser.feed_data(piece)  # uvicorn meets the same error, and answers it
                self._uvicorn.data_received(piece)
            elif self._num_requests:  # a refusal would land in the middle of a response
                self.transport.close()
            else:
                why = f"the request's line and headers have more than {MAX_HEAD_BYTES} bytes"
                self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, why)

    def _set_idle_timeout(self, seconds: float | None) -> None:
        """Replaces the timer. A connection with a request under way has none."""
        if timer := self._pool.idle.pop(self, None):
            timer.cancel()
        if seconds and not (self._num_requests or self.transport.is_closing()):
            self._pool.idle[self] = asyncio.get_running_loop().call_later(seconds, self._time_out)

    def _time_out(self) -> None:
        if self._is_in_head:
            why = f"the request's line and headers took more than {memory.CLIENT_TIMEOUT_SECONDS} s"
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, why)
        self.transport.close()  # silently, or a client might take it for its next request's answer

    def _refuse(self, status: HTTPStatus, why: str) -> None:
        """Answers in plain text, since the dialect is not known yet, and closes."""
        if not self.transport.is_closing():
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\nconnection: close\r\n"
            head += f"content-type: text/plain\r\ncontent-length: {len(why)}\r\n"
            self.transport.write(f"{head}\r\n{why}".encode())
            self.transport.close()
