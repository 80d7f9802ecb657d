"""Finds a model's files by name, and reads and hashes them."""

import hashlib
import json
import os
import re
from abc import ABC, abstractmethod
from pathlib import Path

from lockstep.checkpoint.config import Config
from lockstep.disk_cache import DiskCache
from lockstep.errors import ModelError, OptionError, one_line

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class ModelFiles(ABC):
    def __init__(self, name: str, cache: DiskCache) -> None:
        self.name = name
        self._cache = cache

    @property
    def commit(self) -> str | None:
        """On the hub, if that is where the files are from."""
        return None

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """The file on this machine, or None if the model has no such file."""

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise ModelError(f"{self.name} has no {filename}")
        return path

    def config(self, filename: str) -> Config:
        """A JSON file's settings. There are none if the file is absent."""
        path = self.find(filename)
        if path is None:
            return Config(filename, {})
        try:
            values = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path} is not valid JSON: {one_line(error)}") from None
        if not isinstance(values, dict):
            raise ModelError(f"{path} must hold a JSON object")
        return Config(filename, values)

    def digest(self, path: Path) -> str:
        """A file's SHA-256, remembered for as long as the file stays as it is."""
        status = path.stat()
        stamp = (status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        key = f"sha256 {path.resolve()} {stamp}"
        digest = self._cache.read(key)
        if digest is None:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
            self._cache.write(key, digest)
        return digest.hex()


class FolderFiles(ModelFiles):
    def find(self, filename: str) -> Path | None:
        path = Path(self.name, filename)
        # A dangling link is a damaged model, not a missing option: let reading it fail.
        return path if path.is_symlink() or path.exists() else None


def open_model(model: str | os.PathLike[str], revision: str | None, cache: DiskCache) -> ModelFiles:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ModelError(f"the model must be a hub id or a folder, not {model!r}")
    name = os.path.expanduser(model)  # noqa: PTH111 - Path would turn "./name" into a hub id
    if os.path.isdir(name):  # noqa: PTH112 - Path raises on a name that is too long
        if revision is not None:
            raise OptionError(f"revision applies to hub models, and {name} is a folder")
        return FolderFiles(name, cache)
    if os.path.exists(name):  # noqa: PTH110
        raise ModelError(
            f"{name} is a file; give the folder with config.json and safetensors weights"
        )
    if isinstance(model, os.PathLike) or not _HUB_ID.fullmatch(name):
        raise ModelError(f"there is no folder {name!r}, and that is not a hub id")
    from lockstep.checkpoint.hub import HubFiles

    return HubFiles(name, revision, cache)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"cannot read {path}: {one_line(error)}") from None
