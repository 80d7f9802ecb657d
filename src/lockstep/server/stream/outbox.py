"""What waits to be sent to one client."""

import asyncio
from collections import deque
from collections.abc import Callable

import msgspec

from lockstep.runtime.stream.frames import VERSION, Entry, PublicFrame
from lockstep.server.errors import ApiError
from lockstep.server.memory import Budget, Share, Watchdog
from lockstep.server.stream.zmtp import framed
from lockstep.server.wire import SLICE_BYTES, slices

_OVERHEAD_BYTES = 64  # of keeping a slice
# An empty frame shows the client that the server lives.
_KEEP_ALIVE_SECONDS = 1.0


class Outbox:
    def __init__(
        self, writer: asyncio.StreamWriter, budget: Budget, on_full: Callable[[], None]
    ) -> None:
        """Takes `on_full`, to call when the unsent frames no longer fit the memory budget."""
        self.is_full = False  # true from then until all is sent
        self._writer, self._on_full = writer, on_full
        self._memory, self._watchdog = Share(budget), Watchdog(budget, writer.transport)
        self._entries: list[Entry] = []  # of the next frame
        self._slices: deque[bytes] = deque()
        self._has_output = asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not (self._slices or self._entries)

    def add(self, entries: list[Entry]) -> None:
        """Adds entries to the next frame, which is sent at the end of this turn of the loop."""
        if entries and not self._entries:
            asyncio.get_running_loop().call_soon(self._finish_frame)
        self._entries += entries

    def put(self, frame: PublicFrame) -> None:
        self._finish_frame()
        self.put_bytes(framed(msgspec.msgpack.encode(frame)))

    def put_bytes(self, data: bytes) -> None:
        own = list(slices(data))
        self._slices += own
        self._has_output.set()
        size = len(data) + len(own) * _OVERHEAD_BYTES
        try:
            self._memory.take(size, force=self.is_full or self._memory.size < SLICE_BYTES)
        except ApiError:
            self._memory.take(size, force=True)  # nothing that was produced is dropped
            self.is_full = True
            asyncio.get_running_loop().call_soon(self._on_full)

    async def send(self, has_work: Callable[[], bool]) -> None:
        """Sends frames and keep-alives until the connection ends."""
        transport = self._writer.transport
        while not transport.is_closing():
            if self._slices:
                transport.write(data := self._slices.popleft())
                self._memory.give_back(len(data) + _OVERHEAD_BYTES)
                if transport.get_write_buffer_size() > SLICE_BYTES:
                    self._watchdog.start()
                    await self._writer.drain()
                    self._watchdog.stop()
                continue
            self.is_full = False
            self._has_output.clear()
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    await self._has_output.wait()
            except TimeoutError:
                if has_work():
                    self.put(PublicFrame(VERSION))

    async def close(self, linger_seconds: float) -> None:
        """Closes the connection, after up to `linger_seconds` for the client to read the rest."""
        self._watchdog.stop()
        self._finish_frame()
        try:
            if not self._writer.is_closing():
                self._writer.writelines(self._slices)
            self._writer.close()
            async with asyncio.timeout(linger_seconds):
                await self._writer.wait_closed()
        except OSError:  # TimeoutError is one
            pass
        finally:
            self._writer.transport.abort()
            self._slices.clear()
            self._memory.release()
            # It holds the peer, and that cycle would keep the buffers until the next collection.
            self._on_full = lambda: None

    def _finish_frame(self) -> None:
        if self._entries:
            entries, self._entries = self._entries, []
            self.put(PublicFrame(VERSION, entries))
