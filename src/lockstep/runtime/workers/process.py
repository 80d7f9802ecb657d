"""One worker process, as its server sees it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import zmq

from lockstep.base.errors import BackendLostError, LockstepError, ModelError, one_line
from lockstep.base.processes import TICK_SECONDS, Child
from lockstep.loading.model import Capacity
from lockstep.runtime.workers.greetings import Ready, Refusal
from lockstep.runtime.workers.messages import Order, Report
from lockstep.runtime.workers.sockets import MeetingPlace, is_ready_for, open_socket

_MAIN = "lockstep.runtime.workers.main"
_GREETINGS: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(Ready | Refusal)
_REPORTS = msgspec.msgpack.Decoder(Report)
_MAX_MESSAGES_IN_A_ROW = 64  # then cancellations get their turn


class WorkerProcess:
    """One thread at a time may use it. Where the worker is lost, it raises BackendLostError."""

    def __init__(self, step_timeout: int, on_exit: Callable[[], None]) -> None:
        """Starts it at once. It imports what it needs, and waits for `load`."""
        self.ready: Ready | None = None
        self._capacity: Capacity | None = None
        self._recipe: str | None = None
        self._how_ended: str | None = None
        self._step_timeout = step_timeout
        self._next_tick = self._silent_seconds = 0.0

        def note_exit(how: str) -> None:
            self._how_ended = how
            on_exit()

        with contextlib.ExitStack() as undo:
            try:
                self.socket = undo.enter_context(open_socket())
                place = self._place = MeetingPlace()
                undo.callback(place.close)
                self.socket.connect(place.endpoint)
            except (OSError, zmq.ZMQError) as error:
                raise LockstepError(f"cannot make a socket in TMPDIR: {one_line(error)}") from None
            with place.listener:
                number = place.listener.fileno()
                self._child = Child(_MAIN, [str(number)], note_exit, descriptors=[number])
            undo.pop_all()

    @property
    def can_send(self) -> bool:
        return self.ready is not None and is_ready_for(self.socket, zmq.POLLOUT)

    def load(self, recipe: str, capacity: Capacity | None = None) -> None:
        """`capacity` is that of the worker whose answers it must go on with."""
        self._recipe, self._capacity = recipe, capacity

    def events(self, *, has_order: bool) -> int:
        """Those of its socket that are worth waiting for."""
        wants_to_send = has_order if self.ready else self._recipe is not None
        return zmq.POLLIN | (zmq.POLLOUT if wants_to_send else 0)

    def send(self, order: Order) -> None:
        self._send(msgspec.msgpack.encode(order))

    def receive(self) -> Iterator[Report]:
        """Does not wait. A load that fails raises its own error."""
        if self._recipe is not None and is_ready_for(self.socket, zmq.POLLOUT):
            self._send(self._recipe.encode())
            self._recipe = None
        for _ in range(_MAX_MESSAGES_IN_A_ROW):
            if not is_ready_for(self.socket, zmq.POLLIN):
                break
            self._reset_watchdog()
            try:
                message = (_REPORTS if self.ready else _GREETINGS).decode(self.socket.recv())
            except msgspec.DecodeError as error:
                raise BackendLostError(f"sent a malformed frame: {one_line(error)}") from None
            if isinstance(message, Refusal):
                raise message.as_error()
            if isinstance(message, Ready):
                if self._capacity not in (None, message.capacity):
                    raise ModelError("Lockstep was replaced by a version with other arithmetic")
                self.ready = message
            else:
                yield message
        if self._how_ended is not None:
            raise BackendLostError(self._how_ended)

    def watch(self, *, is_awaited: bool) -> None:
        """At least once in each tick."""
        if self.ready and not is_awaited:
            self._reset_watchdog()
        elif (now := time.monotonic()) >= self._next_tick:
            self._next_tick = now + TICK_SECONDS
            self._silent_seconds += TICK_SECONDS
            # A load may wait for a disk or the hub, and takes as long as the model is large.
            self._child.note_silence(None if self.ready else self._step_timeout)
            if self.ready and self._silent_seconds >= (limit := self._step_timeout):
                raise BackendLostError(f"took more than {limit} s for a step (--step-timeout)")

    def kill(self) -> None:
        self._child.kill()
        self.socket.close()
        self._place.close()

    def _reset_watchdog(self) -> None:
        self._child.note_reply()
        self._silent_seconds = 0.0
        self._next_tick = time.monotonic() + TICK_SECONDS

    def _send(self, message: bytes) -> None:
        try:
            self.socket.send(message, zmq.NOBLOCK)
        except zmq.Again:
            raise BackendLostError(self._how_ended or "closed its socket") from None
