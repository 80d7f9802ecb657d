"""The two files of a recording. They hold whole pairs of lines, except perhaps at the end."""

import contextlib
import errno
import fcntl
import mmap
import os
import re
from io import FileIO
from pathlib import Path

from lockstep.base.errors import OptionError
from lockstep.server.recording.entry import ID_PREFIX, unfinished

# How each line of the two files begins.
_STARTS = {
    "in.jsonl": f'{{"custom_id":"{ID_PREFIX}'.encode(),
    "out.jsonl": f'{{"id":"{ID_PREFIX}'.encode(),
}
_ID = re.compile(rf'{{"\w+":"({ID_PREFIX}\w+)"'.encode())


class Files:
    """A recording's open, locked files. Opening creates them, or repairs what a kill left."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: list[int] | None = None  # from before a pair that is only partly written
        self._files: list[FileIO] = []
        self._identities: list[os.stat_result] = []  # as of the last whole pair
        self.were_deleted = False  # while they held records
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._open()
        except OSError as error:
            raise OptionError(f"cannot record in {folder}: {error.strerror}") from None

    @property
    def are_in_place(self) -> bool:
        """Returns whether the files are still there, as writing to a deleted one gives no error."""
        found, own = ((self._folder / name).stat() for name in _STARTS), self._identities
        with contextlib.suppress(OSError):
            return bool(own) and all(map(_continues, found, own))
        return False

    def reopen(self) -> None:
        """Opens new files if the old ones were moved or deleted. Their folder must exist."""
        if self.are_in_place:
            return
        self.close()
        if not self._folder.is_dir():
            raise OSError(errno.ENOENT, "its folder is gone")
        self._open()

    def append(self, request: bytes, answer: bytes) -> None:
        """Appends both lines, or appends neither and raises OSError."""
        self.reopen()
        self._roll_back()
        self._sizes = [file.seek(0, os.SEEK_END) for file in self._files]
        try:
            for file, text in zip(self._files, (request, answer), strict=True):
                _write(file, text)
        except OSError:
            self._roll_back()
            raise
        self._sizes = None
        self._note_identities()

    def close(self) -> None:
        files, self._files, self._sizes = self._files, [], None
        identities, self._identities = self._identities, []
        with contextlib.ExitStack() as stack:
            for file, earlier in zip(map(stack.enter_context, files), identities, strict=True):
                status = os.fstat(file.fileno())
                if (status.st_size if status.st_nlink else 0) < earlier.st_size:
                    self.were_deleted = True
                os.fsync(file)

    def _open(self) -> None:
        with contextlib.ExitStack() as stack:
            requests, answers = (stack.enter_context(_open(self._folder / x)) for x in _STARTS)
            last_asked, last_answered = _drop_torn_line(requests), _drop_torn_line(answers)
            if last_asked not in (None, last_answered):
                _write(answers, unfinished(last_asked, "killed", {}))
            stack.pop_all()
        self._files = [requests, answers]
        self._note_identities()

    def _note_identities(self) -> None:
        self._identities = [os.fstat(file.fileno()) for file in self._files]

    def _roll_back(self) -> None:
        if self._sizes is not None:
            for file, size in zip(self._files, self._sizes, strict=True):
                if file.seek(0, os.SEEK_END) > size:  # they may have been emptied meanwhile
                    file.truncate(size)
            self._sizes = None


def _continues(now: os.stat_result, earlier: os.stat_result) -> bool:
    return os.path.samestat(now, earlier) and now.st_size >= earlier.st_size


def _open(path: Path) -> FileIO:
    file = FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600))
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OptionError(f"another process is writing {path}") from None
        start = _STARTS[path.name]
        if not (path.is_file() and start.startswith(os.pread(file.fileno(), len(start), 0))):
            raise OptionError(f"{path} is not a recording; give --record another folder")
        on_failure.pop_all()
    return file


def _drop_torn_line(file: FileIO) -> str | None:
    """Truncates an unfinished last line, and returns the id of the last whole one."""
    if file.seek(0, os.SEEK_END) == 0:
        return None
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = data.rfind(b"\n") + 1
        start = data.rfind(b"\n", 0, max(0, end - 1)) + 1
        found = _ID.match(data[start : min(end, start + 100)])
    file.truncate(end)
    return found[1].decode() if found else None


def _write(file: FileIO, data: bytes) -> None:
    while data:
        data = data[os.write(file.fileno(), data) :]
