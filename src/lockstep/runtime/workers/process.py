"""One worker process, as its parent sees it: a socket for messages, and a watchdog.

A worker is lost if it or a rank exits or stays stopped, if it has work and uses no CPU, or if a
step outlasts --step-timeout. The supervisor also drops one that sends a wrong frame.
"""

import asyncio
import contextlib

import zmq

from lockstep.base.errors import BackendLostError, LockstepError, one_line
from lockstep.base.processes import TICK_SECONDS, Child
from lockstep.runtime.workers.sockets import PrivateAddress, is_ready_for, open_socket

_MAIN = "lockstep.runtime.workers.main"
_MAX_MESSAGES_IN_A_ROW = 64  # then cancellations get their turn


class WorkerProcess:
    """The `Worker` that is a child of this process. It belongs to the loop that calls `load`."""

    def __init__(self, step_timeout: int) -> None:
        """Starts the process, which imports what it needs and then waits for `load`."""
        self._step_timeout = step_timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._wakeup: asyncio.Future[bool] | None = None  # of the `receive` that waits
        self._unsent_recipe: bytes | None = None
        self._is_loading = True
        self._silent_seconds = 0.0
        self._how_ended: str | None = None
        with contextlib.ExitStack() as undo:
            try:
                self.socket = undo.enter_context(open_socket())
                address = self._address = PrivateAddress()
                undo.callback(address.close)
                self.socket.connect(address.endpoint)
            except (OSError, zmq.ZMQError) as error:
                raise LockstepError(f"cannot make a socket in TMPDIR: {one_line(error)}") from None
            with address.listener:
                number = address.listener.fileno()
                self._child = Child(_MAIN, [str(number)], self._note_exit, descriptors=[number])
            undo.pop_all()

    def load(self, recipe: str) -> None:
        self._unsent_recipe, self._loop = recipe.encode(), asyncio.get_running_loop()
        self._loop.add_reader(self.socket.fileno(), self._poll)

    async def send(self, message: bytes) -> bool:
        try:
            self.socket.send(message, zmq.NOBLOCK)
        except zmq.Again:
            return False
        self._poll()
        return True

    async def receive(self, is_awaited: bool) -> list[bytes]:
        loop = asyncio.get_running_loop()
        self._wakeup = loop.create_future()
        tick = loop.call_later(TICK_SECONDS, self._wake, True)
        loop.call_soon(self._poll)  # not at once, so that other tasks run between two calls
        has_timed_out = await self._wakeup
        tick.cancel()
        if has_timed_out and (is_awaited or self._is_loading):
            self._note_silence()
        if self.socket.closed:
            raise BackendLostError("was replaced")
        if self._unsent_recipe and await self.send(self._unsent_recipe):
            self._unsent_recipe = None
        messages: list[bytes] = []
        while len(messages) < _MAX_MESSAGES_IN_A_ROW and is_ready_for(self.socket, zmq.POLLIN):
            messages.append(self.socket.recv())
        if messages:
            self._child.note_reply()
            self._is_loading, self._silent_seconds = False, 0.0
        elif self._how_ended is not None:
            raise BackendLostError(self._how_ended)
        return messages

    def kill(self) -> None:
        self._child.kill()
        if self._loop and not self.socket.closed:
            self._loop.remove_reader(self.socket.fileno())
        self.socket.close()
        self._address.close()

    def _poll(self) -> None:
        """Wakes `receive` if it has work. Any use of a ZeroMQ socket may clear its descriptor."""
        wanted = zmq.POLLOUT if self._unsent_recipe else zmq.POLLIN
        if self.socket.closed or is_ready_for(self.socket, wanted) or self._how_ended is not None:
            self._wake(False)

    def _wake(self, has_timed_out: bool) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(has_timed_out)

    def _note_exit(self, how: str) -> None:
        self._how_ended = how
        if self._loop:
            self._loop.call_soon_threadsafe(self._poll)

    def _note_silence(self) -> None:
        self._silent_seconds += TICK_SECONDS
        # A load may wait for a disk or the hub, and takes as long as the model is large.
        self._child.note_silence(self._step_timeout if self._is_loading else None)
        if not self._is_loading and self._silent_seconds >= (limit := self._step_timeout):
            raise BackendLostError(f"took more than {limit} s for a step (--step-timeout)")
