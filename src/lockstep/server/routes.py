"""Declares a route, and runs its handler for only as long as the client stays connected."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lockstep.server.bodies import Body, read_body
from lockstep.server.exchange import Exchange

Handler = Callable[[Exchange], Awaitable[Response]]


@dataclass(frozen=True)
class Route:
    """An HTTP route. `takes`, `gives` and `query` are types for the OpenAPI document."""

    method: str
    path: str
    handler: Handler
    summary: str
    takes: Any = None
    gives: Any = None
    query: type[Body] | None = None
    streams: bool = False
    size_limit: str = "max_body_size"  # the setting that limits the body


class RouteResponse(Response):
    """Reads the body, runs the handler and sends its response. A disconnect cancels all that."""

    def __init__(self, route: Route) -> None:
        super().__init__()
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope["exchange"]
        if self._route.method in ("POST", "PUT"):
            name = self._route.size_limit
            limit = getattr(exchange.service.settings, name)
            flag = "--" + name.replace("_", "-")
            exchange.data = await read_body(exchange.request, exchange.memory, limit, flag)

        async def respond() -> None:
            response = await self._route.handler(exchange)
            await response(scope, receive, send)

        async def await_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work, watch = asyncio.create_task(respond()), asyncio.create_task(await_disconnect())
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise ClientDisconnect
            work.result()
        finally:
            work.cancel()
            watch.cancel()
            del work  # breaks a cycle through its traceback, which would keep the body
