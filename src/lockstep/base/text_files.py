"""Decodes the bytes of a file, a pipe or standard input as text, all in the same way."""

import io
import json
from pathlib import Path

from lockstep.base.errors import LockstepError
from lockstep.base.sizes import format_size


def open_text(file: io.BufferedReader, *, newline: str | None = None) -> io.TextIOWrapper:
    """Reads UTF-8, or UTF-16 by its byte order mark, and by default any line end as LF."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), newline=newline)


def decode_text(data: bytes, name: object, error: type[LockstepError]) -> str:
    try:
        return open_text(io.BufferedReader(io.BytesIO(data))).read()
    except UnicodeDecodeError as cause:
        raise error(not_text(name, cause)) from None


def read_text_file(path: Path, max_bytes: int, error: type[LockstepError]) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from None
    if len(data) > max_bytes:
        raise error(f"{path} is larger than {format_size(max_bytes)}")
    return decode_text(data, path, error)


def not_text(name: object, cause: UnicodeDecodeError) -> str:
    return f"{name} is not valid {cause.encoding.upper()} ({cause.reason}); save it as UTF-8"
