"""Caches on disk what is slow to compute: file hashes, hub listings and quantised weights.

An entry is its payload and then a checksum that covers the key too. Anything missing, cut short or
damaged reads as a miss. Quantised weights end in a label that names their model.
"""

import contextlib
import hashlib
import logging
import os
import re
import secrets
from collections import defaultdict
from pathlib import Path

import platformdirs
import xxhash

from lockstep.base.errors import one_line
from lockstep.base.sizes import parse_size

DEFAULT_MAX_SIZE = "32GiB"

_CHECKSUM_BYTES = 16
# Only files with such names are ever deleted, whatever else shares the folder.
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.lockstep(\.[0-9a-f]+)?")
_LABEL = re.compile(rb"\0made from ([^\0]+)\0\Z")
_MAX_LABEL_BYTES = 4200  # a path has at most 4096

_log = logging.getLogger("lockstep")


class DiskCache:
    def __init__(self) -> None:
        folder = os.environ.get("LOCKSTEP_CACHE_DIR") or platformdirs.user_cache_dir("lockstep")
        max_size = os.environ.get("LOCKSTEP_CACHE_SIZE") or DEFAULT_MAX_SIZE
        self._folder = Path(folder)
        self._max_bytes = parse_size("LOCKSTEP_CACHE_SIZE", max_size)
        self._num_bytes: int | None = None  # counted at the first write
        self._writable = True

    def read(self, key: str) -> bytes | None:
        try:
            size = self._path(key).stat().st_size
        except OSError:
            return None
        payload = bytearray(max(0, size - _CHECKSUM_BYTES))
        return bytes(payload) if self.read_into(key, memoryview(payload)) else None

    def read_into(self, key: str, payload: memoryview) -> bool:
        """Fills `payload` with an entry of exactly its size. A miss may leave anything in it."""
        path = self._path(key)
        try:
            with path.open("rb") as file:
                file.readinto(payload)
                stored_checksum, label = file.read(_CHECKSUM_BYTES), file.read(_MAX_LABEL_BYTES)
        except OSError:
            return False
        with contextlib.suppress(OSError):
            os.utime(path)  # the least recently used entries go first
        return stored_checksum == _checksum(key, payload) and bool(not label or _LABEL.match(label))

    def write(self, key: str, payload: bytes | memoryview, owner: str | None = None) -> None:
        """Only `read_into` reads an entry that has an `owner`, and it does so for any model."""
        label = b"" if owner is None else b"\0made from %b\0" % os.fsencode(owner)
        size = len(payload) + _CHECKSUM_BYTES + len(label)
        if not self._writable or size > self._max_bytes:
            return
        path = self._path(key)
        temporary = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_room(size)
            with temporary.open("wb") as file:
                file.write(payload)
                file.write(_checksum(key, payload) + label)
            temporary.replace(path)
        except OSError as error:
            self._writable = False
            _log.warning("cannot write to the cache in %s: %s", self._folder, one_line(error))
            with contextlib.suppress(OSError):
                temporary.unlink()

    def entries_by_owner(self) -> dict[str | None, dict[Path, int]]:
        """Returns each model's files and their sizes. None has those with no label."""
        entries: dict[str | None, dict[Path, int]] = defaultdict(dict)
        for _, size, path in self._entries() if self._folder.is_dir() else []:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(max(0, size - _MAX_LABEL_BYTES))
                label = _LABEL.search(file.read())
                entries[os.fsdecode(label[1]) if label else None][path] = size
        return dict(entries)

    def _entries(self) -> list[tuple[int, int, Path]]:
        """Returns each entry's time of last use, size and file."""
        entries = []
        for path in self._folder.iterdir():
            if _ENTRY_NAME.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):  # another process trims too
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
        return entries

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(os.fsencode(key)).hexdigest()}.lockstep"

    def _make_room(self, size: int) -> None:
        if self._num_bytes is None or self._num_bytes + size > self._max_bytes:
            entries = self._entries()
            self._num_bytes = sum(entry_size for _, entry_size, _ in entries)
            target = self._max_bytes
            if self._num_bytes + size > target:
                target -= target // 32  # or each of a model's many entries would list the folder
            for _, entry_size, path in sorted(entries):
                if self._num_bytes + size <= target:
                    break
                path.unlink(missing_ok=True)
                self._num_bytes -= entry_size
        self._num_bytes += size


def _checksum(key: str, payload: bytes | memoryview) -> bytes:
    checksum = xxhash.xxh3_128(os.fsencode(key))
    checksum.update(payload)
    return checksum.digest()
