"""The two files of a recording. They only ever hold whole pairs of lines, but for the last."""

import contextlib
import fcntl
import mmap
import os
import re
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from lockstep.errors import OptionError
from lockstep.server.recording.entry import ID_PREFIX, unfinished

# How each line of the two files begins.
_STARTS = {
    "in.jsonl": f'{{"custom_id":"{ID_PREFIX}'.encode(),
    "out.jsonl": f'{{"id":"{ID_PREFIX}'.encode(),
}
_ID = re.compile(rf'{{"\w+":"({ID_PREFIX}\w+)"'.encode())


class Files:
    def __init__(self, requests: FileIO, answers: FileIO) -> None:
        self._files = requests, answers
        self._sizes: list[int] | None = None  # before a pair that is not wholly written

    def append(self, request: bytes, answer: bytes) -> None:
        """Both lines, or else neither and an OSError."""
        self._take_back()
        self._sizes = [file.seek(0, os.SEEK_END) for file in self._files]
        try:
            for file, text in zip(self._files, (request, answer), strict=True):
                _write(file, text)
        except OSError:
            self._take_back()
            raise
        self._sizes = None

    def _take_back(self) -> None:
        if self._sizes is not None:
            for file, size in zip(self._files, self._sizes, strict=True):
                if file.seek(0, os.SEEK_END) > size:  # they may have been emptied meanwhile
                    file.truncate(size)
            self._sizes = None


@contextlib.contextmanager
def open_files(folder: Path) -> Iterator[Files]:
    """Creates them if need be, holds them against other writers, and mends what a kill left."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            requests, answers = (stack.enter_context(_open(folder / name)) for name in _STARTS)
            last_asked, last_answered = _drop_torn_line(requests), _drop_torn_line(answers)
            if last_asked not in (None, last_answered):
                _write(answers, unfinished(last_asked, "killed", {}))
        except OSError as error:
            raise OptionError(f"cannot record in {folder}: {error.strerror}") from None
        yield Files(requests, answers)
        os.fsync(requests)
        os.fsync(answers)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[FileIO]:
    with FileIO(path, "a+", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OptionError(f"another process is writing {path}") from None
        start = _STARTS[path.name]
        if not (path.is_file() and start.startswith(os.pread(file.fileno(), len(start), 0))):
            raise OptionError(f"{path} is not a recording; give --record another folder")
        yield file


def _drop_torn_line(file: FileIO) -> str | None:
    """Gives the id of the last whole line."""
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
