"""JSON and server-sent events on the wire."""

from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from lockstep.server.errors import ApiError

# JSON has no infinity. This is also what OpenAI reports for a token that is all but impossible.
LOGPROB_FLOOR = -9999.0
# Data goes to a socket in slices of this size, so that its buffer holds no copy of an answer.
SLICE_BYTES = 64 << 10

ErrorWriter = Callable[[ApiError], Response]

encode = msgspec.json.Encoder().encode


def finite(logprob: float) -> float:
    return logprob if logprob > LOGPROB_FLOOR else LOGPROB_FLOOR


def json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(encode(value), status, headers, "application/json")


class LongText:
    """A string that is written to JSON piece by piece, and never held whole."""

    def __init__(self, pieces: Iterable[str]) -> None:
        self.pieces = pieces


def json_pieces(value: object) -> Iterator[bytes]:
    """Yields JSON in pieces. An iterator may stand for a list, and a `LongText` for a string."""
    try:
        data = encode(value)
    except TypeError:
        yield from _pieces_of(value)
    else:
        yield data


def _pieces_of(value: Any) -> Iterator[bytes]:
    if isinstance(value, LongText):
        yield b'"'
        yield from (encode(piece)[1:-1] for piece in value.pieces)
        yield b'"'
    elif isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + encode(key) + b":"
            yield from json_pieces(item)
        yield b"}"
    else:
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from json_pieces(item)
        yield b"]"


def slices(data: bytes | memoryview) -> Iterator[bytes]:
    """Yields the data in slices. They are copies, so the last does not keep all of it alive."""
    return (bytes(data[start : start + SLICE_BYTES]) for start in range(0, len(data), SLICE_BYTES))


def events(values: Iterable[object]) -> bytes:
    return b"".join([b"data: %b\n\n" % on_one_line(encode(value)) for value in values])


def named_events(values: Iterable[Mapping[str, Any]]) -> bytes:
    return b"".join([b"event: %b\n%b" % (x["type"].encode(), events([x])) for x in values])


def on_one_line(data: bytes) -> bytes:
    """Escapes the three characters at which Python's `splitlines` would also break a line."""
    if not data.isascii():
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data


KEEP_ALIVE = b":\n\n"
STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


class Chunked(Response):
    """A streamed response. Unlike Starlette's, it leaves disconnects to `RouteResponse`."""

    media_type = "application/json"
    own_headers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self.status_code = 200
        self.background = None
        self.init_headers(self.own_headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for chunk in self._chunks:
            if chunk:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})


class EventStream(Chunked):
    media_type = "text/event-stream"
    own_headers = STREAM_HEADERS
