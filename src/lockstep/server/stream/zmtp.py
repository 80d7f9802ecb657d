"""The server's end of one ZeroMQ connection, in ZMTP 3.1 (rfc.zeromq.org/spec/37).

libzmq holds all the parts of a message before it shows any, so it cannot keep to a budget.
"""

import asyncio
import hmac
import logging
from collections.abc import AsyncIterator, Callable

from lockstep.server.stream.messages import malformed

_MORE, _LONG, _COMMAND = 1, 2, 4  # the flags of a frame
_MAX_COMMAND_BYTES = 64 << 10
_READY = b"\x05READY\x0bSocket-Type\0\0\0\x06ROUTER"
_HELLO, _PING = b"\x05HELLO", b"\x04PING"
# As libzmq's PLAIN clients expect it: C reads the start of their "\x05ERROR" as one byte, 0x5E.
_WRONG_KEY = b"^RROR\x03400"

_log = logging.getLogger("lockstep.server")


def framed(data: bytes, flags: int = 0) -> bytes:
    if len(data) < 256:
        return bytes([flags, len(data)]) + data
    return bytes([flags | _LONG]) + len(data).to_bytes(8) + data


class Link:
    """A ZMTP connection. A disconnect or a protocol error raises OSError or EOFError."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def shake_hands(self, key: bytes | None) -> None:
        """Does the handshake, in which the client must give the key if there is one."""
        mechanism = (b"NULL" if key is None else b"PLAIN").ljust(20, b"\0")
        role = b"\0" if key is None else b"\1"
        self.writer.write(b"\xff" + bytes(8) + b"\x7f\3\1" + mechanism + role + bytes(31))
        # Older versions, which a web page's HTTP request could pass for, send only this much.
        opening = await self.reader.readexactly(11)
        _require(opening[0] == 0xFF and opening[9] & 1 and opening[10] >= 3)
        _require((await self.reader.readexactly(53))[1:21] == mechanism)
        if key is not None:
            name_and_password = await self._expect(_HELLO)
            _require(name_and_password)
            if not hmac.compare_digest(name_and_password[name_and_password[0] + 2 :], key):
                _log.info("stream invalid_api_key")
                self.writer.write(framed(_WRONG_KEY, _COMMAND))
                raise ConnectionError
            self.writer.write(framed(b"\x07WELCOME", _COMMAND))
        await self._expect(b"\x05READY" if key is None else b"\x08INITIATE")
        self.writer.write(framed(_READY, _COMMAND))

    async def next_size(self, reply: Callable[[bytes], None]) -> int:
        """Returns the size of the next message, to be read or skipped. `reply` answers pings."""
        num_parts = 0
        while True:
            flags, size = await self._header()
            if flags & _COMMAND:
                if (command := await self._command(size)).startswith(_PING):
                    reply(framed(b"\x04PONG" + command[len(_PING) + 2 :][:16], _COMMAND))
                continue
            if num_parts == 0 and not flags & _MORE:
                return size
            num_parts += 1
            await self.skip(size)
            if not flags & _MORE:
                raise malformed(f"a message must have one part, not {num_parts}")

    async def chunks(self, size: int) -> AsyncIterator[bytes]:
        while size:
            _require(chunk := await self.reader.read(size))
            size -= len(chunk)
            yield chunk

    async def skip(self, size: int) -> None:
        async for _ in self.chunks(size):
            pass

    async def _header(self) -> tuple[int, int]:
        await asyncio.sleep(0)  # other tasks get their turns, however much has been received
        flags, size = await self.reader.readexactly(2)
        if flags & _LONG:
            size = size << 56 | int.from_bytes(await self.reader.readexactly(7))
        return flags, size

    async def _command(self, size: int) -> bytes:
        _require(size <= _MAX_COMMAND_BYTES)
        return await self.reader.readexactly(size)

    async def _expect(self, name: bytes) -> bytes:
        flags, size = await self._header()
        command = await self._command(size)
        _require(flags & _COMMAND and command.startswith(name))
        return command[len(name) :]


def _require(condition: object) -> None:
    if not condition:
        raise ConnectionError
