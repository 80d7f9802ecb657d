"""Writes ended requests on a thread of its own, so that no answer waits for the disk."""

import logging
import queue
import threading

from lockstep.api.model import Model
from lockstep.server.errors import ApiError
from lockstep.server.recording.entry import Entry
from lockstep.server.recording.files import Files
from lockstep.server.settings import ServerSettings

MAX_BACKLOG_BYTES = 256 << 20
RETRY_SECONDS = 1
NOT_RECORDED = "Megatron's routes, the ZeroMQ stream, and TGI's with a frequency_penalty"

_log = logging.getLogger("lockstep.server")


class Recorder:
    """While it cannot write, it keeps what it has and lets no new request in."""

    def __init__(self, files: Files, model: Model, settings: ServerSettings) -> None:
        self._files, self._model, self._settings = files, model, settings
        self._backlog: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()
        self._num_bytes_added = self._num_bytes_done = 0  # each has one thread that changes it
        self._trouble: str | None = None
        self._is_closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lockstep-record", daemon=True)
        self._thread.start()

    @property
    def why_refusing(self) -> str | None:
        is_behind = self._num_bytes_added - self._num_bytes_done > MAX_BACKLOG_BYTES
        if why := self._trouble or (is_behind and "the disk is too slow"):
            return f"this server records every answer, and cannot at the moment: {why}"
        return None

    def admit(self) -> None:
        if why := self.why_refusing:
            raise ApiError(503, "unavailable", why, headers={"retry-after": str(RETRY_SECONDS)})

    def add(self, entry: Entry) -> None:
        self._num_bytes_added += entry.num_bytes
        self._backlog.put(entry)

    def close(self) -> None:
        """Writes what is left, with one try for each."""
        self._is_closing.set()
        self._backlog.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._record(self._backlog.get()):  # an entry is freed before the next is awaited
            pass

    def _record(self, entry: Entry | None) -> bool:
        if entry is None:
            return False
        try:
            self._write(*entry.lines(self._model, self._settings))
        except Exception as error:
            is_bug = not isinstance(error, OSError)
            _log.error("%s was NOT recorded: %s", entry.request_id, error, exc_info=is_bug)
        self._num_bytes_done += entry.num_bytes
        return True

    def _write(self, request: bytes, answer: bytes) -> None:
        while True:
            try:
                self._files.append(request, answer)
                break
            except OSError as error:
                if self._is_closing.is_set():
                    raise
                if self._trouble is None:
                    message = "cannot record in %s: %s; new requests get 503 until that is mended"
                    _log.error(message, self._settings.record, error.strerror)
                self._trouble = str(error.strerror)
            self._is_closing.wait(RETRY_SECONDS)
        if self._trouble is not None:
            self._trouble = None
            _log.warning("recording in %s again", self._settings.record)
