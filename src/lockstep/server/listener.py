"""Opens the server's socket, and runs uvicorn on it until a signal drains it."""

import asyncio
import functools
import ipaddress
import socket
from typing import TYPE_CHECKING, cast

import uvicorn

from lockstep.base import heap
from lockstep.base.errors import OptionError, one_line
from lockstep.server.connections import (
    KEEP_ALIVE_SECONDS,
    Connection,
    ConnectionPool,
    reporting_to_connections,
)
from lockstep.server.service import Service
from lockstep.server.settings import KEY_VARIABLE, ServerSettings

if TYPE_CHECKING:
    from lockstep.server.stream.server import StreamServer

# After the drain's timeout, cancelled requests get this long to send their errors.
_GRACE_SECONDS = 2
_TICKS_PER_TRIM = 20  # two seconds


def bind(host: str, port: int, settings: ServerSettings) -> socket.socket:
    """Binds the port, so that a clash shows early. Connections are refused until `listen`."""
    sock = None
    try:
        # IPv4 first, which is what most clients try first for "localhost".
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda x: x[0] != socket.AF_INET)
        if not (settings.api_key or settings.no_api_key or is_loopback(str(address[0]))):
            raise OptionError(
                f"other machines can reach {host}, so the server needs a key: set {KEY_VARIABLE}, "
                "or give --no-api-key to serve whoever reaches it"
            )
        sock = socket.socket(family, kind, protocol)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(address)
    except (OSError, UnicodeError) as error:
        if sock is not None:
            sock.close()
        raise OptionError(f"cannot listen on {host}, port {port}: {one_line(error)}") from None
    return sock


def is_loopback(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def listen(sock: socket.socket) -> None:
    try:
        sock.listen(socket.SOMAXCONN)
    except OSError as error:  # another server has started there since `bind`
        raise OptionError(f"cannot listen on {url_of(sock)}: {one_line(error)}") from None


def url_of(sock: socket.socket) -> str:
    host, port, *_ = sock.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Listener(uvicorn.Server):
    def __init__(self, service: Service, stream: "StreamServer | None" = None) -> None:
        from lockstep.server.app import build_app  # slow, so `serve` does it while the model loads

        self._service = service
        self.stream = stream
        self._pool = ConnectionPool(service.settings.max_connections)
        protocol = functools.partial(Connection, self._pool, service.budget)
        super().__init__(
            uvicorn.Config(
                reporting_to_connections(build_app(service)),
                loop="uvloop",
                http=cast(type[Connection], protocol),
                ws="none",
                lifespan="off",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self.stream is not None:
            await self.stream.start(self._service)
        await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        """Also exits once the engine has failed for good, so that the server can be restarted."""
        if counter % _TICKS_PER_TRIM == 0:
            heap.trim()
        return await super().on_tick(counter) or self._service.engine.has_failed

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stops accepting connections, and lets the requests finish until the timeout."""
        deadline = asyncio.create_task(self._end_stragglers())
        draining = [] if self.stream is None else [self.stream.drain(lambda: self.force_exit)]
        await asyncio.gather(*draining, super().shutdown(sockets))
        deadline.cancel()
        self._drop_connections()  # a second Ctrl-C leaves some
        if self.stream is not None:
            await self.stream.wait_closed()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_GRACE_SECONDS)

    async def _end_stragglers(self) -> None:
        await asyncio.sleep(self._service.settings.drain_timeout)
        await asyncio.to_thread(self._service.versions.close)
        await asyncio.sleep(_GRACE_SECONDS)
        self._drop_connections()

    def _drop_connections(self) -> None:
        for connection in list(self._pool.open):
            connection.transport.abort()
        if self.stream is not None:
            self.stream.stop()
