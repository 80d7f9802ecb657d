"""The output file. Its records are in the input's order, so it is its own checkpoint."""

import codecs
import contextlib
import fcntl
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lockstep.base.errors import FingerprintError, LockstepError
from lockstep.tools.batch.lines import Line, Problem
from lockstep.tools.batch.records import Origin, Record, read_record, start_of

# Each field of an origin, and how a run gets the same one.
_REMEDIES = {
    "fingerprint": "use the model and options that began it",
    "model": "leave out --served-model-name",
    "max_context": "give that as --max-context",
    "seed": "leave out --seed",
    "date": "leave out --date",
}


class Output:
    """An output file that may already hold records. Nothing in it changes before `begin`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.path = file, Path(file.name)
        self._size = os.fstat(file.fileno()).st_size
        self.origin: Origin | None = None
        self.num_records = self.num_errors = self.num_cut_short = 0
        self.first_error: Problem | None = None
        self._kept_bytes: int | None = None  # where to truncate, to drop a torn record
        self._lacks_newline = self._has_begun = False

    def skip_answered(self, lines: Iterator[Line], input_name: str) -> Iterator[Line]:
        """Checks the file's records against their lines, and returns the lines that are left."""
        if self._holds_only_errors():  # they must not block a corrected run
            self._kept_bytes = 0
            return lines
        for number, whole, text in self._texts():
            line = next(lines, None)
            try:
                record = read_record(text)
            except ValueError as error:
                if line is None or whole.endswith(b"\n") or not _may_begin(line, text):
                    raise self._refuse(f"its line {number} {error}") from None
                self._kept_bytes = self._file.tell() - len(whole)
                return itertools.chain([line], lines)
            if line is None:
                raise self._refuse(f"it has more records than {input_name} has requests")
            if record.id != line.id:
                cause = f"its line {number} does not answer line {line.number} of {input_name}"
                # A line that is too long is not read, so its id depends on the limit.
                is_long = any(x and x.code == "too_large" for x in (record.error, line.problem))
                raise self._refuse(cause, "give the earlier --max-body-size" if is_long else None)
            self._count(record)
            self._lacks_newline = not whole.endswith(b"\n")
        return lines

    def begin(self, origin: Origin) -> None:
        """Makes the file end with a whole record, if this run may go on with it."""
        self._check(origin)
        self._has_begun = True
        if self._kept_bytes is not None:
            self._size = self._file.truncate(self._kept_bytes)
        elif self._lacks_newline:
            self._write(b"\n")

    def append(self, text: bytes) -> None:
        self._count(read_record(text))  # on a cluster, a replica may differ from the others
        self._write(text)

    def records(self) -> Iterator[Record]:
        self.check_in_place()
        return (read_record(text) for _, _, text in self._texts())

    @property
    def is_worthless(self) -> bool:
        """Returns whether the file is known to hold no answer."""
        return self._size == 0 or (self._has_begun and self.num_records == self.num_errors)

    def check_in_place(self) -> None:
        """Raises if the file was removed or changed, which writing to it would not report."""
        own = os.fstat(self._file.fileno())
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(self.path.stat(), own) and own.st_size == self._size:
                return
        raise LockstepError(f"{self.path} was removed or changed while it was being written")

    def _texts(self) -> Iterator[tuple[int, bytes, bytes]]:
        """Yields each line that is not blank: its number, all of it, and its text."""
        self._file.seek(0, os.SEEK_END)  # which drops the buffer, since writes go past it
        self._file.seek(0)
        for number, whole in enumerate(self._file, 1):
            if text := whole.removeprefix(codecs.BOM_UTF8).strip():
                yield number, whole, text

    def _holds_only_errors(self) -> bool:
        self._file.seek(0)
        with contextlib.suppress(ValueError):
            return all(read_record(text).error for text in self._file)
        return False

    def _write(self, data: bytes) -> None:
        """Writes unbuffered, so that a kill loses nothing and an error is raised only once."""
        self.check_in_place()
        self._size += len(data)
        try:
            while data:
                data = data[os.write(self._file.fileno(), data) :]
        except OSError as error:
            raise LockstepError(f"cannot write {self._file.name}: {error.strerror}") from None

    def _check(self, origin: Origin) -> None:
        """Refuses an origin that differs from the first one in the file."""
        self.origin = self.origin or origin
        for name, remedy in _REMEDIES.items():
            if (old := getattr(self.origin, name)) != (new := getattr(origin, name)):
                error = self._refuse(f"its {name} is {old}, and this one is {new}", remedy)
                raise FingerprintError(error) if name == "fingerprint" else error
        if self.origin.adapters != origin.adapters:
            raise self._refuse("it was begun with other adapters", "give the same --lora")

    def _count(self, record: Record) -> None:
        self._check(record.lockstep)
        self.num_records += 1
        if record.error is not None:
            self.num_errors += 1
            self.first_error = self.first_error or record.error
        elif record.is_cut_short:
            self.num_cut_short += 1

    def _refuse(self, cause: str, remedy: str | None = None) -> LockstepError:
        remedies = f"{remedy}, or name another output" if remedy else "name another output"
        return LockstepError(f"cannot go on with {self._file.name}: {cause}; {remedies}")


def _may_begin(line: Line, text: bytes) -> bool:
    """Returns whether the text is the start of that line's record, maybe padded with zeros."""
    start = start_of(line.id)
    return start.startswith(text.rstrip(b"\0")[: len(start)])


@contextlib.contextmanager
def open_output(path: Path, source: Path) -> Iterator[Output]:
    """Opens and locks the output, creating it if need be. It is deleted if it gets no answer."""
    if path.exists():
        if path.samefile(source):
            raise LockstepError(f"{path} is the input; name another file for the output")
        if not path.is_file():
            raise LockstepError(f"the output must be a file, and {path} is not one")
    with create_like(source, path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LockstepError(f"another run is writing {path}") from None
        output = Output(file)
        try:
            yield output
            os.fsync(file)
            output.check_in_place()
        finally:
            if output.is_worthless:
                with contextlib.suppress(LockstepError):
                    output.check_in_place()
                    path.resolve().unlink()


def create_like(source: Path, path: Path) -> BinaryIO:
    """Opens to append. A new file is no more open than the input, since answers repeat prompts."""
    status, place = source.stat(), path.parent.stat()
    group = place.st_gid if place.st_mode & stat.S_ISGID else os.getegid()
    mode = 0o600 | (status.st_mode & (0o066 if status.st_gid == group else 0o006))
    return open(path, "a+b", opener=lambda name, flags: os.open(name, flags, mode))
