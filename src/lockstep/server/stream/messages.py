"""Reads a client's MessagePack within the limits."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from lockstep.base.errors import one_line
from lockstep.runtime.stream.frames import VERSION
from lockstep.server.errors import ApiError

MAX_ID = 2**63 - 1
_VALUE_BYTES = 80

# For each first byte past the one-byte forms: the bytes that give a count, the bytes that follow
# anyway, and the values for each one counted (none for a string, whose count is of bytes).
_FORMS = {
    **dict.fromkeys([0xC0, 0xC2, 0xC3], (0, 0, 0)),
    0xCA: (0, 4, 0),
    0xCB: (0, 8, 0),
    **{0xCC + i: (0, 1 << i % 4, 0) for i in range(8)},
    **{0xD9 + i: (1 << i, 0, 0) for i in range(3)},
    **{0xDC + i: (2 << i % 2, 0, 1 + i // 2) for i in range(4)},
}


class Heading(msgspec.Struct):
    """The first fields of a message, which can be decoded without building the others."""

    version: int
    type: str
    id: Annotated[int, msgspec.Meta(ge=0, le=MAX_ID)] | None = None


def malformed(message: str) -> ApiError:
    return ApiError(400, "malformed", message)


def read_heading(data: bytes | bytearray) -> Heading:
    heading: Heading = _decode(data, Heading)
    if heading.version != VERSION:
        message = f"the client speaks version {heading.version}, and this server version {VERSION}"
        raise ApiError(400, "version", message)
    return heading


def read_values(
    data: bytes | bytearray, max_depth: int, max_values: int, take: Callable[[int], None]
) -> dict[str, Any]:
    """Decodes a whole message, which `read_heading` must already have accepted."""
    take(4 * len(data) + _VALUE_BYTES * _measure(data, max_depth, max_values))
    values: dict[str, Any] = _decode(data, dict[str, Any])
    return values


def _decode(data: bytes | bytearray, shape: Any) -> Any:
    try:
        return msgspec.msgpack.decode(data, type=shape)
    except RecursionError:
        raise malformed("the message is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:  # a map as a key
        raise malformed(f"the message cannot be read: {one_line(error)[:200]}") from None


def _measure(data: bytes | bytearray, max_depth: int, max_values: int) -> int:
    """Counts the values without building them, which would be slow and hold the GIL."""
    position, num_values, unread = 0, 1, [1]  # values left in each open container
    while unread:
        if unread[-1] == 0:
            unread.pop()
            continue
        unread[-1] -= 1
        first = data[position]
        position += 1
        if first < 0x80 or first >= 0xE0:
            continue
        if first < 0xA0:
            count, each = first & 0x0F, 2 if first < 0x90 else 1
        elif first < 0xC0:
            count, each = first & 0x1F, 0
        elif first in _FORMS:
            width, size, each = _FORMS[first]
            count = int.from_bytes(data[position : position + width])
            position += width + size
        else:
            raise malformed("a submission may hold no binary or extension value")
        if each == 0:
            position += count
            continue
        if (num_values := num_values + count * each) > max_values:
            raise ApiError(413, "too_large", f"the message has more than {max_values} values")
        if len(unread) > max_depth:
            raise malformed(
                f"the message is nested more than {max_depth} levels deep (--max-json-depth)"
            )
        unread.append(count * each)
    return num_values
