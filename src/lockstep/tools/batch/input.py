"""A file of lines, which is read several times and must be the same each time."""

import contextlib
import io
import itertools
import os
import re
import shutil
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from lockstep.base.errors import LockstepError
from lockstep.base.text_files import not_text, open_text

# How other kinds of file begin, in any encoding.
_OTHER_KINDS = {
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d": "is compressed; unpack it first",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "is compressed or a spreadsheet; unpack it, or save it as CSV",
    rb"[\xef\xbb\xbf\xfe\xff\0\s]*\[[\0\s]*{": (
        "is a JSON array; `jq -c '.[]'` puts each item on a line"
    ),
}
_CHUNK_BYTES = 1 << 20


class Text(NamedTuple):
    """A line that is not blank."""

    number: int  # from 1, as in an editor
    data: bytes | None  # in UTF-8, or None if it is too long
    is_ended: bool  # by a line break


class Input:
    """An input file, up to the length that it had on opening. Others may append to it."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file = path, file
        self._descriptor = file.fileno()
        self.start = os.pread(self._descriptor, 64, 0)
        self.is_parquet = self.start.startswith(b"PAR1")
        self._size = os.fstat(self._descriptor).st_size
        self._checksums = array("Q")  # of each chunk, from its first reading

    def open_text(self, newline: str = "") -> io.TextIOWrapper:
        """Reads from the start, and keeps line ends as they are."""
        return open_text(io.BufferedReader(_Chunks(self._chunks())), newline=newline)

    def texts(self, max_bytes: int) -> Iterator[Text]:
        """Yields the lines that are not blank, or raises LockstepError if the file has changed."""
        file = self.open_text("\n")
        # Bad bytes stay bad, so that only their own line fails.
        errors = "surrogateescape" if file.encoding.startswith("utf-8") else "surrogatepass"
        file.reconfigure(errors=errors)
        try:
            for number in itertools.count(1):
                if not (line := file.readline(max_bytes + 1)):
                    return
                data = line.encode(errors=errors)
                if len(data.removesuffix(b"\n")) > max_bytes:
                    while line and not line.endswith("\n"):
                        line = file.readline(_CHUNK_BYTES)
                    yield Text(number, None, bool(line))
                elif data := data.removeprefix("\ufeff".encode()).strip():  # joined files have BOMs
                    yield Text(number, data, line.endswith("\n"))
        except UnicodeDecodeError as error:
            raise LockstepError(not_text(self.path, error)) from None

    def _chunks(self) -> Iterator[bytes]:
        for index, start in enumerate(range(0, self._size, _CHUNK_BYTES)):
            size = min(_CHUNK_BYTES, self._size - start)
            checksum = xxhash.xxh3_64_intdigest(chunk := os.pread(self._descriptor, size, start))
            if index == len(self._checksums):
                self._checksums.append(checksum)
            if len(chunk) < size or checksum != self._checksums[index]:
                raise LockstepError(f"{self.path} was changed while it was being read")
            yield chunk

    def check_unchanged(self) -> None:
        for _ in self._chunks():
            pass


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._current = chunks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._current.readinto(buffer):
            return count
        self._current = io.BytesIO(next(self._chunks, b""))
        return self._current.readinto(buffer)


@contextlib.contextmanager
def open_input(path: Path) -> Iterator[Input]:
    """Opens the input. A pipe is first copied to a file, so that it can be read again."""
    with contextlib.ExitStack() as stack:
        file: BinaryIO = stack.enter_context(path.open("rb"))
        if not file.seekable():
            pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        opened = Input(path, file)
        for pattern, cause in _OTHER_KINDS.items():
            if re.match(pattern, opened.start):
                raise LockstepError(f"{path} {cause}")
        yield opened
