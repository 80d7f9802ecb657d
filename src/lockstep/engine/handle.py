"""The way to an engine, wherever it runs: any thread submits, and one thread serves."""

import logging
import os
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from lockstep.base.errors import LockstepError, one_line
from lockstep.engine.request import Load, Request, Update

# Called on the serving thread with one step's updates, so it must not block or raise.
Sink = Callable[[list[Update]], None]

_log = logging.getLogger("lockstep")


class Submission(NamedTuple):
    requests: Sequence[Request]
    sink: Sink


class Cancellation(NamedTuple):
    request_ids: list[int]


Message = Submission | Cancellation | None  # None closes


class EngineHandle:
    def __init__(self, serve: Callable[[], None]) -> None:
        """`serve` runs on a new thread until it takes None. What is unfinished then fails."""
        # SimpleQueue is reentrant, so a generator that the collector finalises may cancel.
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._sinks: dict[int, Sink] = {}
        self._submitting = threading.RLock()
        self.load = Load()  # as of the last step, submission or cancellation
        self.why_stopped: str | None = None
        self.has_failed = False  # it has stopped, and was not closed
        self.stopped: Future[None] = Future()  # done when the serving thread ends
        self._process_id = os.getpid()
        self._thread = threading.Thread(
            target=self._run, args=[serve], name="lockstep", daemon=True
        )
        self._thread.start()

    @property
    def is_healthy(self) -> bool:
        """Whether a request would be answered without an open-ended wait."""
        return self.why_stopped is None

    def submit(self, requests: Sequence[Request], sink: Sink) -> None:
        """The requests arrive together, in this order."""
        if os.getpid() != self._process_id:
            raise LockstepError(
                "an engine does not survive a fork; open it in the process that uses it"
            )
        with self._submitting:
            if self.why_stopped is not None:
                raise LockstepError(self.why_stopped)
            self._post(Submission(requests, sink))

    def cancel(self, request_ids: Iterable[int]) -> None:
        self._post(Cancellation(list(request_ids)))

    def stop(self) -> None:
        """Has the unfinished requests fail and the engine end, without waiting for that."""
        self._post(None)

    def close(self) -> None:
        """Stops, and waits for the serving thread."""
        self.stop()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, message: Message) -> None:
        self._inbox.put(message)

    def _take(self) -> Message:
        """Waits for the next message. A cancelled request must get no more updates."""
        match message := self._inbox.get():
            case Submission(requests, sink):
                self._sinks |= {request.id: sink for request in requests}
            case Cancellation(request_ids):
                for request_id in request_ids:
                    self._sinks.pop(request_id, None)
        return message

    def _deliver(self, updates: list[Update]) -> None:
        by_sink: defaultdict[Sink, list[Update]] = defaultdict(list)
        for update in updates:
            by_sink[self._sinks[update.request_id]].append(update)
            if update.is_final:
                del self._sinks[update.request_id]
        for sink, own in by_sink.items():
            sink(own)

    def _run(self, serve: Callable[[], None]) -> None:
        why, has_failed = "the engine is closed", False
        try:
            serve()
        except Exception as error:
            is_bug = not isinstance(error, LockstepError)
            why = f"the engine stopped: {one_line(error)}"
            _log.error(why, exc_info=is_bug)
            has_failed = True
        with self._submitting:
            self.why_stopped, self.has_failed = why, has_failed
        while not self._inbox.empty():
            self._take()
        self._deliver([Update(request_id, error=why) for request_id in self._sinks])
        self.stopped.set_result(None)
