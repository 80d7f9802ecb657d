"""Serves the stream on the HTTP server's event loop."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from socket import socket

import zmq.asyncio

from lockstep.server.errors import ApiError
from lockstep.server.service import Service
from lockstep.server.settings import ServerSettings
from lockstep.server.stream.binding import listening
from lockstep.server.stream.outbox import Outbox
from lockstep.server.stream.peer import Peer
from lockstep.server.stream.router import Router
from lockstep.stream.endpoints import check_key

_DRAIN_POLL_SECONDS = 0.05


class StreamServer:
    def __init__(self, context: zmq.asyncio.Context, sock: socket, endpoint: str) -> None:
        self.endpoint = endpoint
        self.peers: dict[bytes, Peer] = {}
        self._context = context
        self._sock = sock
        self._serving: asyncio.Task[None] | None = None
        self._is_draining = False

    def start(self, service: Service) -> None:
        """On the event loop, like the other methods."""
        self._router = Router(self._context, self._sock, self.endpoint, service.settings)
        self._serving = asyncio.create_task(self._serve(service))

    async def drain(self, is_forced: Callable[[], bool]) -> None:
        """Takes no more submissions, and returns when all answers are sent or at `stop`."""
        self._is_draining = True
        while self.peers and not is_forced():  # noqa: ASYNC110 - a signal sets that flag
            await asyncio.sleep(_DRAIN_POLL_SECONDS)

    def stop(self) -> None:
        if self._serving is None:
            return
        self._serving.cancel()
        self._serving = None
        for peer in list(self.peers.values()):
            peer.close(ApiError(503, "unavailable", "the server has stopped"))
        self._router.close()

    async def _serve(self, service: Service) -> None:
        while True:
            message = await self._router.receive()
            if (sender := message.sender) not in self.peers:
                forget = functools.partial(self.peers.pop, sender)
                self.peers[sender] = Peer(service, Outbox(self._router, sender), forget)
            self.peers[sender].receive(message, is_draining=self._is_draining)


@contextlib.contextmanager
def open_stream(settings: ServerSettings) -> Iterator[StreamServer | None]:
    """Takes the address, if the settings have one. Clients are answered after `start`."""
    if (endpoint := settings.stream_bind) is None:
        yield None
        return
    if settings.api_key is not None:
        check_key(settings.api_key)
    with listening(endpoint, settings) as (sock, bound):
        context = zmq.asyncio.Context()
        try:
            yield StreamServer(context, sock, bound)
        finally:
            context.destroy()
