"""Limits on connections: their number, the size of a request's head, and their clients' pace."""

import asyncio
import resource
from collections import OrderedDict
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from lockstep.server import memory
from lockstep.server.memory import Budget, Watchdog
from lockstep.server.upgrades import Parser

MAX_HEAD_BYTES = 64 << 10
# For the store, the worker's successor and the processes that try grammars.
SPARE_DESCRIPTORS = 128


def allow_descriptors(wanted: int) -> int:
    """Raises the limit of open files to that, as far as the system lets it. Gives the new one."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (wanted if x == resource.RLIM_INFINITY else min(wanted, x) for x in limits)
    if soft < hard:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, limits[1]))
        except (ValueError, OSError):  # the kernel or a sandbox may have a lower one of its own
            return soft
    return hard


class Places:
    """For one server's connections."""

    def __init__(self, wanted: int) -> None:
        allowed = allow_descriptors(wanted + SPARE_DESCRIPTORS)
        self.limit = min(wanted, max(allowed // 2, allowed - SPARE_DESCRIPTORS))
        self.idle: OrderedDict[Connection, None] = OrderedDict()  # with no request, oldest first

    def make_room(self) -> bool:
        """Closes the connection that has been idle longest, if there is one."""
        for connection in self.idle:
            if not connection.transport.get_write_buffer_size():
                del self.idle[connection]
                connection.transport.close()
                return True
        return False


class Connection(HttpToolsProtocol):
    """uvicorn's own waits for ever for a head of any size, and counts only whole requests."""

    parser: Parser

    def __init__(self, places: Places, budget: Budget, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.parser = Parser(self)
        self._places, self._budget = places, budget
        self._deadline: asyncio.TimerHandle | None = None
        self._is_in_head = False
        self._num_held_bytes = 0  # by the parser: of a head, or of the trailers after a body

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watchdog = Watchdog(self._budget, transport)
        limit = self._places.limit
        if len(self.connections) > limit and not self._places.make_room():
            why = f"the server is at its limit of {limit} connections (--max-connections)"
            self._refuse(HTTPStatus.SERVICE_UNAVAILABLE, why)
        else:
            self._places.idle[self] = None
            self._start_clock()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        self._watchdog.stop()
        self._unset_keepalive_if_required()  # after a reset, that timer would keep all this alive
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watchdog.start()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watchdog.stop()

    def data_received(self, data: bytes) -> None:
        """The parser gets no more than the limit allows, however much one read brings."""
        while data and not self.transport.is_closing():
            if room := MAX_HEAD_BYTES - self._num_held_bytes:
                piece, data = data[:room], data[room:]
                self._num_held_bytes += len(piece)
                super().data_received(piece)
            elif self in self._places.idle:
                why = f"the request's line and headers have more than {MAX_HEAD_BYTES} bytes"
                self._refuse(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, why)
            else:  # a refusal would land in the middle of another answer
                self.transport.close()
        if self in self._places.idle:
            self._start_clock()  # any byte stops uvicorn's, the rest of a refused body too

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._is_in_head = True

    def on_headers_complete(self) -> None:
        if not self.parser.offers_upgrade():  # or it reads the head again
            self._is_in_head, self._num_held_bytes = False, 0
            self._stop_waiting()
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._num_held_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._is_in_head:
            self._num_held_bytes = 0
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if not (self.pipeline or self.transport.is_closing()):
            self._places.idle[self] = None
        super().on_response_complete()

    def _start_clock(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(
            memory.PATIENCE_SECONDS, self._time_out
        )

    def _stop_waiting(self) -> None:
        self._places.idle.pop(self, None)
        if self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None

    def _time_out(self) -> None:
        if self._is_in_head:
            why = f"the request's line and headers took more than {memory.PATIENCE_SECONDS} s"
            self._refuse(HTTPStatus.REQUEST_TIMEOUT, why)
        self.transport.close()  # silently, or a client might take it for its next request's answer

    def _refuse(self, status: HTTPStatus, why: str) -> None:
        """In plain text, since the dialect is not known yet."""
        if not self.transport.is_closing():
            head = f"HTTP/1.1 {status.value} {status.phrase}\r\nconnection: close\r\n"
            head += f"content-type: text/plain\r\ncontent-length: {len(why)}\r\n"
            self.transport.write(f"{head}\r\n{why}".encode())
            self.transport.close()
