"""Opens a file of weights, and ensures that the bytes that are hashed are those that are used."""

import contextlib
import functools
import hashlib
import mmap
import os
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import xxhash

from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError

_CHUNK_BYTES = 1 << 20
_SHA256_BYTES = 32
# How long a file's times may stay the same while it is written: a tick of the kernel's clock, or
# two seconds on a file system that keeps no fractions.
_FINE_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0


class WeightFile:
    """A file that is mapped and hashed through one descriptor, so replacing it changes neither."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._stamp = self._current_stamp()
        # The checksum of the bytes that were hashed, and a function that drops their cache entry.
        self._hashed: tuple[bytes, Callable[[], None]] | None = None
        changed_at = self._stamp[-1]
        tick = _FINE_TICK_SECONDS if changed_at % 10**9 else _COARSE_TICK_SECONDS
        if 0 <= (age := time.time() - changed_at / 1e9) < tick:
            time.sleep(tick - age)

    def map(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def read_pieces(self, offsets: Sequence[int], size: int) -> bytes:
        """Reads so many bytes at each offset. The disk is asked for all of them at once."""
        descriptor = self._file.fileno()
        for offset in offsets:
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        pieces = b"".join([os.pread(descriptor, size, offset) for offset in offsets])
        # Not by its ctime, which also moves when the file is renamed, linked or deleted.
        if self._current_stamp()[:-1] != self._stamp[:-1]:
            raise self._changed()
        return pieces

    def digest(self, cache: DiskCache) -> str:
        """Returns the file's SHA-256, which is cached for as long as the file stays as it is."""
        key = f"sha256 and xxh3 of {self.path.resolve()} {self._stamp}"
        if not (hashes := cache.read(key)):
            cache.write(key, hashes := self._hash())
        self._hashed = hashes[_SHA256_BYTES:], functools.partial(cache.write, key, b"")
        return hashes[:_SHA256_BYTES].hex()

    def check_unchanged(self) -> None:
        """Raises ModelError if the file has changed. Call it before keeping what was read."""
        if self._current_stamp() != self._stamp:
            raise self._changed()
        if self._hashed is not None and not self._times_show_every_write:
            checksum, forget = self._hashed
            if self._checksum() != checksum:
                forget()
                raise self._changed()

    def check_same_bytes(self) -> None:
        """Before a late read. A file that was only renamed, linked or deleted is still good."""
        if (stamp := self._current_stamp()) != self._stamp:
            if self._hashed is None or self._checksum() != self._hashed[0]:
                raise ModelError(f"{self.path} has changed since the model was loaded")
            self._stamp = stamp

    @property
    def _times_show_every_write(self) -> bool:
        """Returns False on tmpfs and the like, where a write through a mapping may set no time."""
        return os.major(os.fstat(self._file.fileno()).st_dev) != 0

    def _hash(self) -> bytes:
        # A write through a mapping moves the times only if its page has been saved since the last.
        with contextlib.suppress(OSError):
            os.fdatasync(self._file)
        digest, checksum = hashlib.sha256(), xxhash.xxh3_128()
        for chunk in self._chunks():
            digest.update(chunk)
            checksum.update(chunk)
        # A write sets the file's times when it begins, so one under way shows only in the bytes.
        if self._checksum() != checksum.digest() or self._current_stamp() != self._stamp:
            raise self._changed()
        return digest.digest() + checksum.digest()

    def _checksum(self) -> bytes:
        checksum = xxhash.xxh3_128()
        for chunk in self._chunks():
            checksum.update(chunk)
        return checksum.digest()

    def _current_stamp(self) -> tuple[int, ...]:
        """Returns the size, inode, mtime and ctime. No program can set the ctime back."""
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns

    def _chunks(self) -> Iterator[memoryview]:
        """Yields the file's bytes by reading, since a mapping of a shrunken file gives SIGBUS."""
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        self._file.seek(0)
        while count := self._file.readinto(buffer):
            yield buffer[:count]

    def _changed(self) -> ModelError:
        return ModelError(f"{self.path} has changed since it was hashed or opened; try again")
