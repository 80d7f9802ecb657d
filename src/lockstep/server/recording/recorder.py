"""Writes ended requests on a thread of its own, so that no answer waits for the disk."""

import functools
import logging
import queue
import threading
from collections.abc import Callable

from lockstep.base.errors import IncompleteError, OptionError
from lockstep.server.errors import ApiError
from lockstep.server.memory import Budget, Share
from lockstep.server.recording.entry import Entry
from lockstep.server.recording.files import Files
from lockstep.server.settings import ServerSettings

RETRY_SECONDS = 1

_log = logging.getLogger("lockstep.server")


class Recorder:
    """Records requests. While it cannot write, it keeps its backlog and refuses new requests."""

    def __init__(self, files: Files, settings: ServerSettings, budget: Budget) -> None:
        self._max_backlog_bytes = budget.limit // 2
        self._files, self._settings = files, settings
        self._backlog: queue.SimpleQueue[tuple[Entry, Share, int] | None] = queue.SimpleQueue()
        self._num_bytes_added = self._num_bytes_done = 0  # each is changed by one thread only
        self._num_lost = 0
        self._write_error: str | None = None
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lockstep-record", daemon=True)
        self._thread.start()

    @property
    def why_refusing(self) -> str | None:
        if self._write_error is not None:
            why = self._write_error
        elif not self._files.are_in_place:
            why = "its files were moved, deleted or emptied"
        elif self._num_bytes_added - self._num_bytes_done > self._max_backlog_bytes:
            why = "the disk is too slow"
        else:
            return None
        return f"this server records every answer, and cannot at the moment: {why}"

    def admit(self) -> None:
        if why := self.why_refusing:
            raise ApiError(503, "unavailable", why, headers={"retry-after": str(RETRY_SECONDS)})

    def add(self, entry: Entry, memory: Share) -> None:
        """Queues an entry. Its request's memory stays counted until it is written."""
        memory.hold()
        self._num_bytes_added += (num_bytes := memory.size)
        self._backlog.put((entry, memory, num_bytes))

    def close(self) -> None:
        """Writes what is left, with one try for each. Raises IncompleteError if any is missing."""
        self._is_closing.set()
        self._backlog.put(None)
        self._thread.join()
        self._files.close()
        folder = self._settings.record
        if self._num_lost:
            raise IncompleteError(
                f"the recording in {folder} lacks {self._num_lost} of the answers"
            )
        if self._files.were_deleted:
            raise IncompleteError(f"files of the recording in {folder} were deleted or emptied")

    def _run(self) -> None:
        while self._write_next():  # an entry is freed before the next is awaited
            pass

    def _write_next(self) -> bool:
        try:
            item = self._backlog.get(timeout=RETRY_SECONDS)
        except queue.Empty:
            self._keep_trying(self._files.reopen)
            return True
        if item is None:
            return False
        entry, memory, num_bytes = item
        try:
            lines = entry.lines(self._settings)
            is_written = self._keep_trying(functools.partial(self._files.append, *lines))
        except Exception:
            _log.exception("a record met a bug in Lockstep")
            is_written = False
        if not is_written:
            _log.error("%s was NOT recorded", entry.request_id)
            self._num_lost += 1
        self._num_bytes_done += num_bytes
        memory.release()
        return True

    def _keep_trying(self, work: Callable[[], None]) -> bool:
        """Retries `work` until it succeeds. Returns False if the server stops first."""
        while True:
            try:
                work()
                break
            except (OSError, OptionError) as error:
                cause = getattr(error, "strerror", None) or str(error)
            if self._write_error is None:
                message = "cannot record in %s: %s; new requests get 503 until that is mended"
                _log.error(message, self._settings.record, cause)
            self._write_error = cause
            if self._is_closing.is_set():
                return False
            self._is_closing.wait(RETRY_SECONDS)
        if self._write_error is not None:
            self._write_error = None
            _log.warning("recording in %s again", self._settings.record)
        return True
