"""Serves the stream on the HTTP server's event loop."""

import asyncio
import contextlib
import functools
import socket
from collections.abc import Callable, Iterator

from lockstep.runtime.stream.endpoints import check_key
from lockstep.server.errors import ApiError
from lockstep.server.service import Service
from lockstep.server.settings import ServerSettings
from lockstep.server.stream.binding import listening
from lockstep.server.stream.peer import Peer
from lockstep.server.stream.zmtp import Link

_POLL_SECONDS = 0.05


class StreamServer:
    def __init__(self, sock: socket.socket, endpoint: str, key: bytes | None) -> None:
        self.endpoint = endpoint
        self.peers: set[Peer] = set()
        self._sock, self._key = sock, key
        self._is_draining = False

    async def start(self, service: Service) -> None:
        serve = functools.partial(self._serve, service)
        self._server = await asyncio.start_server(
            serve, sock=self._sock.dup(), backlog=socket.SOMAXCONN
        )

    async def drain(self, is_forced: Callable[[], bool]) -> None:
        """Takes no more submissions, and returns when all answers are sent or at `stop`."""
        self._is_draining = True
        await _until(lambda: is_forced() or not any(peer.is_busy for peer in self.peers))

    def stop(self) -> None:
        self._server.close()
        for peer in self.peers:
            peer.stop(ApiError(503, "unavailable", "the server has stopped"))

    async def wait_closed(self) -> None:
        await _until(lambda: not self.peers)

    async def _serve(
        self, service: Service, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        if not self._server.is_serving() or len(self.peers) >= service.settings.max_connections:
            writer.close()
            return
        self.peers.add(peer := Peer(service, Link(reader, writer), lambda: self._is_draining))
        try:
            await peer.serve(self._key)
        finally:
            self.peers.remove(peer)


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110 - a signal may be what changes it
        await asyncio.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def open_stream(settings: ServerSettings) -> Iterator[StreamServer | None]:
    """Binds the stream's address, if the settings have one. Clients are served after `start`."""
    if (endpoint := settings.stream_bind) is None:
        yield None
        return
    key = None if settings.api_key is None else check_key(settings.api_key)
    with listening(endpoint, settings) as (sock, bound):
        yield StreamServer(sock, bound, key)
