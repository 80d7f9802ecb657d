"""HTTP to the one server that was named. It follows no redirect, so the key goes nowhere else."""

import contextlib
import json
import re
import time
from collections.abc import Iterator
from typing import Any

import httpx2

from lockstep.base.errors import OptionError, one_line
from lockstep.tools.verify.server.wire import ServerError, excerpt

_TIMEOUT = httpx2.Timeout(300, connect=10)
_BUSY = (429, 503)
_PAUSES_SECONDS = (0.5, 2.0, 8.0)
# Far beyond any answer that is asked for.
_MAX_BODY_BYTES = 8 << 20
_MAX_EVENTS = 10_000


class Connection:
    """An HTTP client for one server, which threads may share."""

    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            self._url = httpx2.URL(url)
        except httpx2.InvalidURL as error:
            raise OptionError(f"the URL is not valid: {one_line(error)}") from None
        if not self._url.host:
            raise OptionError("the URL names no host")
        if api_key and not re.fullmatch(r"[!-~]+", api_key):
            raise OptionError("the API key must be ASCII, with no spaces or control characters")
        headers = {"Content-Type": "application/json"}
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        # A new connection each time, since a server may close an idle one just as it is reused.
        limits = httpx2.Limits(max_keepalive_connections=0)
        self._client = httpx2.Client(headers=headers, timeout=_TIMEOUT, limits=limits)

    @property
    def bases(self) -> list[str]:
        """Returns the base paths under which the routes may be."""
        path = re.sub(r"(/chat/completions|/completions|/models)$", "", self._url.path.rstrip("/"))
        return [path] if path.endswith("/v1") else [f"{path}/v1", path]

    def describe(self, path: str) -> str:
        """Returns a route's URL without a password or a query, which may hold a key."""
        return f"{self._url.scheme}://{self._url.netloc.decode()}{path}"

    def fetch(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        with self._open(path, body) as response:
            return _read(response)

    def events(self, path: str, body: dict[str, Any]) -> Iterator[str]:
        with self._open(path, body) as response:
            if "text/event-stream" not in response.headers.get("content-type", "").lower():
                raise ServerError("the answer did not come as a stream", response.status_code)
            for count, event in enumerate(httpx2.EventSource(response)):
                if count == _MAX_EVENTS:
                    raise ServerError(f"a stream has not ended after {_MAX_EVENTS} events")
                if event.data:
                    yield event.data

    def close(self) -> None:
        self._client.close()

    @contextlib.contextmanager
    def _open(self, path: str, body: dict[str, Any] | None) -> Iterator[httpx2.Response]:
        method, url = "GET" if body is None else "POST", self._url.copy_with(path=path)
        # Escaped, since a server's own text may come back with a lone surrogate in it.
        content = None if body is None else json.dumps(body)
        try:
            for pause in (*_PAUSES_SECONDS, None):
                with self._client.stream(method, url, content=content) as response:
                    if response.is_success:
                        yield response
                        return
                    if pause is None or response.status_code not in _BUSY:
                        raise self._refusal(path, response)
                time.sleep(pause)
        except httpx2.HTTPError as error:
            raise ServerError(f"no answer from {self.describe(path)}: {one_line(error)}") from None

    def _refusal(self, path: str, response: httpx2.Response) -> ServerError:
        status = response.status_code
        if response.is_redirect:
            why = f"it redirects to {excerpt(response.headers.get('location', ''))}"
        elif status in (401, 403):  # the body may quote the key
            why = "give a key that it accepts with --api-key or LOCKSTEP_API_KEY"
        else:
            why = excerpt(_read(response).decode(errors="replace"))
        return ServerError(f"{self.describe(path)} answered {status}: {why}", status)


def _read(response: httpx2.Response) -> bytes:
    data = bytearray()
    for chunk in response.iter_bytes():
        data += chunk
        if len(data) > _MAX_BODY_BYTES:
            raise ServerError(f"a response has more than {_MAX_BODY_BYTES >> 20} MiB")
    return bytes(data)
