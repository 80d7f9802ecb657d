"""Reads a model's small files in any usual encoding, and recognises a failed download."""

import json
import re
from pathlib import Path

from lockstep.base.checks import Checker
from lockstep.base.errors import ModelError, one_line
from lockstep.base.sizes import format_size
from lockstep.base.text_files import decode_text

MAX_FILE_BYTES = 256 << 20  # several times the largest tokenizer.json
MAX_JSON_DEPTH = 64

_START_BYTES = 256
# What is left in a file's place, by how it begins.
_FAILED_DOWNLOADS = {
    rb"\Z": "is empty; download it again",
    rb"\0{%d}" % _START_BYTES: "starts with zeros, as an unfinished download does",
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the file with git lfs pull",
    rb"(?i)\s*<(!doctype html|html[\s>]|\?xml)": "is a web page; download the file itself",
    rb"Entry not found|Repository not found|Invalid username or password|Access to model \S+ is": (
        "holds an error message from the hub; download it again"
    ),
}

_check = Checker(ModelError)


def read_bytes(path: Path) -> bytes:
    data = _read(path, MAX_FILE_BYTES + 1)
    _check_start(path, data[:_START_BYTES])
    if len(data) > MAX_FILE_BYTES:
        raise ModelError(f"{path} is larger than {format_size(MAX_FILE_BYTES)}")
    return data


def read_text(path: Path) -> str:
    """Returns a file's text. Its encoding and line ends change neither that nor a fingerprint."""
    return decode_text(read_bytes(path), path, ModelError)


def read_json(path: Path) -> object:
    """Returns a file's JSON, which must be valid Unicode and not too deeply nested."""
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {one_line(error)}") from None
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        _check.text(f"a string in {path}", "".join(x for x in level if isinstance(x, str)))
        objects = ([*x, *x.values()] for x in level if isinstance(x, dict))
        level = [x for each in [*objects, *level] if isinstance(each, list) for x in each]
        if not level:
            return value
    raise ModelError(f"{path} is nested more than {MAX_JSON_DEPTH} levels deep")


def refuse_failed_download(path: Path) -> None:
    """Raises ModelError if a file starts as a failed download does."""
    _check_start(path, _read(path, _START_BYTES))


def _check_start(path: Path, start: bytes) -> None:
    for pattern, cause in _FAILED_DOWNLOADS.items():
        if re.match(pattern, start):
            raise ModelError(f"{path} {cause}")


def _read(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(max_bytes)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {one_line(error)}") from None
