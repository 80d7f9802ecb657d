"""Runs an engine on a thread of its own, which sleeps while there is nothing to do."""

import logging
import os
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from lockstep.engine.engine import Engine
from lockstep.engine.request import Load, Request, Update
from lockstep.errors import LockstepError, one_line

# Called on the engine's thread with one step's updates, so it must not block or raise.
Sink = Callable[[list[Update]], None]

_log = logging.getLogger("lockstep")


class _Submit(NamedTuple):
    requests: Sequence[Request]
    sink: Sink


class _Cancel(NamedTuple):
    request_ids: list[int]


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        # SimpleQueue is reentrant, so a generator that the collector finalises may cancel.
        self._inbox: queue.SimpleQueue[_Submit | _Cancel | None] = queue.SimpleQueue()
        self._sinks: dict[int, Sink] = {}
        self._submitting = threading.RLock()
        self.load = Load()  # as of the last step, submission or cancellation
        self.why_stopped: str | None = None
        self._process_id = os.getpid()
        self._thread = threading.Thread(
            target=self._run, args=[engine], name="lockstep", daemon=True
        )
        self._thread.start()

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """The requests arrive together, in this order."""
        if os.getpid() != self._process_id:
            raise LockstepError(
                "an engine does not survive a fork; open it in the process that uses it"
            )
        with self._submitting:
            if self.why_stopped is not None:
                raise LockstepError(self.why_stopped)
            self._inbox.put(_Submit(requests, sink))

    def cancel(self, request_ids: Iterable[int]) -> None:
        self._inbox.put(_Cancel(list(request_ids)))

    def close(self) -> None:
        """Fails the unfinished requests, and waits for the current step to end."""
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, engine: Engine) -> None:
        why = "the engine is closed"
        try:
            while self._read_inbox(engine):
                updates = engine.step()
                self.load = engine.scheduler.load
                self._deliver(updates)
        except Exception as error:
            _log.exception("the engine stopped")
            why = f"the engine stopped: {one_line(error)}"
        with self._submitting:
            self.why_stopped = why
        while not self._inbox.empty():
            if isinstance(message := self._inbox.get(), _Submit):
                self._sinks |= {request.id: message.sink for request in message.requests}
        self._deliver([Update(request_id, error=why) for request_id in self._sinks])

    def _read_inbox(self, engine: Engine) -> bool:
        """Returns once there is work, or False when it is time to stop."""
        while not (engine.has_work and self._inbox.empty()):
            match self._inbox.get():
                case None:
                    return False
                case _Submit(requests, sink):
                    self._sinks |= {request.id: sink for request in requests}
                    engine.scheduler.add(*requests)
                case _Cancel(request_ids):
                    for request_id in request_ids:
                        self._sinks.pop(request_id, None)
                        engine.scheduler.remove(request_id)
            self.load = engine.scheduler.load
        return True

    def _deliver(self, updates: list[Update]) -> None:
        by_sink: defaultdict[Sink, list[Update]] = defaultdict(list)
        for update in updates:
            by_sink[self._sinks[update.request_id]].append(update)
            if update.is_final:
                del self._sinks[update.request_id]
        for sink, own in by_sink.items():
            sink(own)
