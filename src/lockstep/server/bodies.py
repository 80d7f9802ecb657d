"""Reads a request's JSON within the limits, and checks the types of its fields."""

import asyncio
import codecs
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, Self, TypeVar

import msgspec
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import Request

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import RequestError, one_line
from lockstep.server import memory
from lockstep.server.errors import ApiError, invalid

Json = dict[str, Any]
Unsupported = dict[str, tuple[object, ...]]  # each field with its values that ask for nothing
Shape = TypeVar("Shape")

# This counts values that are slow to build. Parsing holds the GIL, which the engine needs too.
MAX_VALUES = 1_000_000
# A body's memory is reserved from the start, so it must not trickle in for ever.
_MIN_BYTES_PER_SECOND = 16 << 10

_check = Checker(RequestError)


class Body(BaseModel):
    """The base of request bodies. Long lists skip validation, which would hold the GIL."""

    model_config = ConfigDict(strict=True, extra="ignore")

    @classmethod
    def read(cls, values: Json) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors(include_url=False)[0]
            name = ".".join(map(str, first["loc"]))
            if first["type"] == "missing":
                raise invalid(f"{name} is required", name) from None
            wanted = first["msg"].replace("Input should", "must")
            if first["type"] == "model_type":
                wanted = "must be an object"
            raise invalid(f"{name} {wanted}, not {shown(first['input'])}", name) from None


def refuse_unsupported(values: Json, unsupported: Unsupported) -> None:
    """Refuses a request that asks for one of the unsupported features."""
    for name, harmless in unsupported.items():
        if values.get(name) is not None and values[name] not in harmless:
            raise invalid(f"`{name}` is not supported by Lockstep; leave it out", name)


def objects_in(name: str, given: object) -> Iterator[tuple[str, Json]]:
    """Yields each object of a list, after its name for errors."""
    for index, value in enumerate(_check.items(name, given)):
        if not isinstance(value, dict):
            raise _check.refuse(f"{name}[{index}]", "an object", value)
        yield f"{name}[{index}]", value


async def read_body(request: Request, share: memory.Share, limit: int, flag: str) -> bytearray:
    def make_room(size: int) -> None:
        if size > limit:
            message = f"the body has more than this server's limit of {limit} bytes ({flag})"
            raise ApiError(413, "too_large", message)
        if size > share.size:
            share.take(size - share.size)

    try:
        size = int(length := request.headers.get("content-length", "0"))
    except ValueError:  # the HTTP parser takes any number of leading zeros
        raise ApiError(400, "header", f"Content-Length has {len(length)} digits") from None
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "media_type", "send the body uncompressed")
    # Any web page may post a form here without asking. JSON needs the consent that CORS gives.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in request.headers and media_type != "application/json":
        raise ApiError(415, "media_type", "a browser must send Content-Type: application/json")
    make_room(size)
    try:
        return await gather(request.stream(), make_room)
    except TimeoutError:
        message = (
            f"the body stopped for {memory.CLIENT_TIMEOUT_SECONDS} s, or fell that far behind a "
            f"pace of {_MIN_BYTES_PER_SECOND} bytes a second"
        )
        raise ApiError(408, "timeout", message, headers={"connection": "close"}) from None


async def gather(
    chunks: AsyncIterator[bytes], make_room: Callable[[int], None] = lambda size: None
) -> bytearray:
    """Joins the chunks, and raises TimeoutError if they come too slowly."""
    data, clock = bytearray(), asyncio.get_running_loop().time
    started_at = clock()
    async with asyncio.timeout(memory.CLIENT_TIMEOUT_SECONDS) as timeout:
        async for chunk in chunks:
            make_room(len(data) + len(chunk))
            data += chunk
            due_at = min(clock(), started_at + len(data) / _MIN_BYTES_PER_SECOND)
            timeout.reschedule(due_at + memory.CLIENT_TIMEOUT_SECONDS)
    return data


def parse_object(data: bytearray, max_depth: int) -> Json:
    if sum(map(data.count, b"[{:")) > MAX_VALUES:
        message = f"the body has more than {MAX_VALUES} brackets and colons; split the request"
        raise ApiError(413, "too_large", message)
    values = parse_as(object, data, max_depth)
    if not isinstance(values, dict):
        raise ApiError(400, "invalid_json", f"the body must be a JSON object, not {shown(values)}")
    level: list[Any] = [values]
    for _ in range(max_depth):
        level = [
            item
            for container in level
            for item in (container.values() if type(container) is dict else container)
            if type(item) in (dict, list)
        ]
        if not level:
            return values
    raise _too_deep(max_depth)


def parse_as(shape: type[Shape], data: bytearray, max_depth: int) -> Shape:
    start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    try:
        return msgspec.json.decode(memoryview(data)[start:], type=shape)
    except RecursionError:
        raise _too_deep(max_depth) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = one_line(error) if data else "it is empty"
        raise ApiError(400, "invalid_json", f"the body is not a JSON object: {cause}") from None


def _too_deep(max_depth: int) -> ApiError:
    message = f"the body is nested more than {max_depth} levels deep (--max-json-depth)"
    return ApiError(400, "invalid_json", message)
