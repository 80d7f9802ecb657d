"""The middleware of every request: access, errors, the common headers and the log."""

import logging
from collections.abc import Callable

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lockstep.server.callers import header_with_key
from lockstep.server.errors import ApiError
from lockstep.server.exchange import Exchange
from lockstep.server.origins import check_origin
from lockstep.server.playground.routes import PATHS as PLAYGROUND_PATHS
from lockstep.server.redacting import without_ids
from lockstep.server.service import Service
from lockstep.server.wire import SLICE_BYTES, ErrorWriter, slices

HEALTH_PATHS = ("/health", "/ping", "/")

_log = logging.getLogger("lockstep.server")


class Gate:
    def __init__(
        self, app: ASGIApp, service: Service, error_writer_for: Callable[[str, str], ErrorWriter]
    ) -> None:
        self._app = app
        self._service = service
        self._error_writer_for = error_writer_for

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope["method"], scope["path"]
        exchange = scope["exchange"] = Exchange(
            self._service, Request(scope, receive), self._error_writer_for(method, path)
        )
        is_open = method in ("GET", "HEAD") and (path in HEALTH_PATHS or path in PLAYGROUND_PATHS)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                own = [(name.encode(), value.encode()) for name, value in exchange.headers.items()]
                message["headers"] = [*message["headers"], *own]
            elif len(body := message.get("body", b"")) > SLICE_BYTES:
                for data in slices(body):
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                message["body"] = b""
            await send(message)

        try:
            if not is_open:
                self._check_access(exchange.request)
            await self._app(scope, receive, send_with_headers)
        except ClientDisconnect:
            exchange.failure = "cancelled"
        except Exception as error:
            response = exchange.write_error(exchange.fail(error))
            if exchange.status is None:
                await response(scope, receive, send_with_headers)
        finally:
            del scope["exchange"]  # or an idle connection would keep the body and the answer
            exchange.close()
            self._service.metrics.record(exchange, scope.get("route"))
            if exchange.failure or not (is_open or path == "/metrics"):
                _log.info("%s", _summary(exchange))

    def _check_access(self, request: Request) -> None:
        settings = self._service.settings
        if (key := settings.api_key) is None:
            check_origin(request, settings.cors_allow_origin)
            return
        if header_with_key(request.headers, key) is None:
            raise ApiError(
                401,
                "invalid_api_key",
                "this server needs its API key, as Authorization: Bearer KEY or X-API-Key: KEY",
                headers={"www-authenticate": "Bearer"},
            )


def _summary(exchange: Exchange) -> str:
    scope = exchange.request.scope
    path = without_ids(scope["path"])[:100].encode("unicode_escape").decode()
    return exchange.summary(scope["method"], path, str(exchange.status or "-"))
