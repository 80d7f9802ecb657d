"""Runs the engine in a worker process, and starts another whenever that one is lost."""

import contextlib
import logging
import os
import threading
import weakref

import zmq

from lockstep.base.errors import BackendLostError, LockstepError
from lockstep.base.processes import TICK_SECONDS
from lockstep.engine.handle import Cancellation, EngineHandle, Message, Submission
from lockstep.engine.request import Load
from lockstep.runtime.workers.dispatch import Dispatcher
from lockstep.runtime.workers.process import WorkerProcess
from lockstep.runtime.workers.restarts import FailedStarts

_log = logging.getLogger("lockstep.server")


class Alarm:
    """Any thread may ring it, to end another's poll."""

    def __init__(self) -> None:
        self.descriptor = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def ring(self) -> None:
        os.eventfd_write(self.descriptor, 1)

    def wait(self, worker: WorkerProcess, *, has_order: bool) -> None:
        """For a tick at most."""
        poller = zmq.Poller()
        poller.register(worker.socket, worker.events(has_order=has_order))
        poller.register(self.descriptor, zmq.POLLIN)
        if self.descriptor in dict(poller.poll(int(1000 * TICK_SECONDS))):
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self.descriptor)


class Supervisor(EngineHandle):
    def __init__(self, worker: WorkerProcess, alarm: Alarm, recipe: str, step_timeout: int) -> None:
        """Takes over a worker that is ready. Those after it load `recipe`."""
        self._worker, self._alarm = worker, alarm
        self._capacity = worker.ready.capacity if worker.ready else None
        self._recipe, self._step_timeout = recipe, step_timeout
        self._dispatcher = Dispatcher()
        self._reported = self._before = Load()  # by this worker, and by all before it
        self._failed_starts = FailedStarts()
        self._cannot_load = False
        self._is_closing = threading.Event()
        super().__init__(self._serve)

    @property
    def is_healthy(self) -> bool:
        """Also while a lost worker is replaced, unless the last one could not load the model."""
        return super().is_healthy and not self._cannot_load

    def _post(self, message: Message) -> None:
        super()._post(message)
        if message is None:
            self._is_closing.set()
        self._alarm.ring()

    def _serve(self) -> None:
        try:
            while self._read_inbox():
                try:
                    self._exchange()
                except LockstepError as error:
                    self._replace_worker(error)
        finally:
            self._worker.kill()

    def _read_inbox(self) -> bool:
        while not self._inbox.empty():
            match self._take():
                case None:
                    return False
                case Submission(requests, _):
                    self._dispatcher.add(requests)
                case Cancellation(request_ids):
                    self._dispatcher.cancel(request_ids)
        return True

    def _exchange(self) -> None:
        worker, dispatcher = self._worker, self._dispatcher
        while dispatcher.has_order and worker.can_send:
            worker.send(dispatcher.next_order())
        self._update_load()
        self._alarm.wait(worker, has_order=dispatcher.has_order)
        for report in worker.receive():
            updates = dispatcher.accept(report)
            self._reported = report.load
            self._update_load()
            self._deliver(updates)
        if worker.ready:
            self._cannot_load = False
        worker.watch(is_awaited=dispatcher.is_awaited)

    def _replace_worker(self, error: LockstepError) -> None:
        self._cannot_load = not isinstance(error, BackendLostError)
        how = f"could not load: {error}" if self._cannot_load else str(error)
        self._worker.kill()
        self._deliver(self._dispatcher.lose_worker(how))
        if self._worker.ready:
            self._failed_starts.clear()
        else:
            self._pause_after_failed_start(how)
        self._before = self.load._replace(num_restarts=self.load.num_restarts + 1)
        self._reported = Load()
        self._worker = self._start_worker(how)
        self._worker.load(self._recipe, self._capacity)

    def _start_worker(self, how: str) -> WorkerProcess:
        while True:
            _log.warning("the engine's process %s; starting another", how)
            try:
                return WorkerProcess(self._step_timeout, self._alarm.ring)
            except LockstepError as error:  # descriptors or memory may be short for a moment
                self._pause_after_failed_start(how := f"could not start: {error}")

    def _pause_after_failed_start(self, how: str) -> None:
        self._failed_starts.add()
        if self._failed_starts.is_hopeless:
            raise LockstepError(f"its process cannot be started again: it {how}")
        self._is_closing.wait(self._failed_starts.pause_seconds)

    def _update_load(self) -> None:
        now, before = self._reported, self._before
        dispatcher = self._dispatcher
        self.load = Load(
            max(0, dispatcher.num_unsent + dispatcher.num_sent - now.num_running),
            now.num_running,
            now.num_pages_in_use,
            before.num_preemptions + now.num_preemptions,
            before.num_drafted + now.num_drafted,
            before.num_accepted + now.num_accepted,
            before.num_restarts,
        )
