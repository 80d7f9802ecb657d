"""Finds a model's files by name, and reads its settings."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path

from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError, OptionError
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.contents import read_json
from lockstep.checkpoint.local_models import suggest_model

GGUF_MAGIC = b"GGUF"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")  # any one, by preference

_TAGGED = re.compile(r"(.+):([^:]+)")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class ModelFiles(ABC):
    def __init__(self, name: str, cache: DiskCache) -> None:
        self.name = name
        self.cache = cache
        self.filename: str | None = None  # of a GGUF file that was given by its path
        self.tag: str | None = None  # what follows the colon in repo:Q4_K_M

    @property
    def commit(self) -> str | None:
        """Returns the commit on the hub, or None for local files."""
        return None

    @property
    def full_name(self) -> str:
        """Returns the hub id, or a path that does not depend on the working folder."""
        return self.name if self.commit else os.path.realpath(Path(self.name, self.filename or ""))

    @property
    def is_adapter(self) -> bool:
        return self.has(ADAPTER_CONFIG) and not (self.has("config.json") or self.gguf_filenames())

    def remember(self) -> None:  # noqa: B027
        """Caches the listing. It comes after loading, so that a failed update changes nothing."""

    @abstractmethod
    def find(self, filename: str) -> Path | None:
        """Returns the file's local path, or None if the model has no such file."""

    @abstractmethod
    def has(self, filename: str) -> bool:
        """Returns whether the model has the file, without downloading it."""

    @abstractmethod
    def gguf_filenames(self) -> list[str]:
        """Returns the names of the model's GGUF files, including those in subfolders."""

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise ModelError(f"{self.name} has no {filename}")
        return path

    def config(self, filename: str) -> Config:
        """Returns a JSON file's settings, which are empty if the file is absent."""
        path = self.find(filename)
        if path is None:
            return Config(filename, {})
        if not isinstance(values := read_json(path), dict):
            raise ModelError(f"{path} must hold a JSON object")
        return Config(filename, values)


class FolderFiles(ModelFiles):
    def find(self, filename: str) -> Path | None:
        path = Path(self.name, filename)
        # A dangling link is a damaged model, not a missing option: let reading it fail.
        return path if path.is_symlink() or path.exists() else None

    def has(self, filename: str) -> bool:
        return self.find(filename) is not None

    def gguf_filenames(self) -> list[str]:
        # One level down is where split files are kept. A deeper search could take minutes.
        folder = Path(self.name)
        paths = [*folder.glob("*.[gG][gG][uU][fF]"), *folder.glob("*/*.[gG][gG][uU][fF]")]
        return [path.relative_to(folder).as_posix() for path in paths]


def open_model(model: str | os.PathLike[str], revision: str | None, cache: DiskCache) -> ModelFiles:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ModelError(f"the model must be a hub id or a folder or a GGUF file, not {model!r}")
    name = os.path.expanduser(model)  # noqa: PTH111 - Path would turn "./name" into a hub id
    tag = None
    # Path's own tests raise on a name that is too long.
    if not os.path.exists(name) and (tagged := _TAGGED.fullmatch(name)):  # noqa: PTH110
        name, tag = tagged.groups()
    files: ModelFiles
    if os.path.exists(name):  # noqa: PTH110
        files = _open_local(name, revision, cache)
        if files.filename and tag:
            raise ModelError(f"{name} is one file, so there is no {tag!r} to choose")
    elif os.path.islink(name):  # noqa: PTH114
        raise ModelError(f"{name} is a link to nothing")
    elif name.endswith(".gguf") and (tag is None or not _HUB_ID.fullmatch(name)):
        advice = suggest_model(name) or "; one on the hub is given as owner/repo:FILE"
        raise ModelError(f"there is no file {name!r}{advice}")
    elif isinstance(model, os.PathLike) or not _HUB_ID.fullmatch(name):
        raise ModelError(
            f"there is no folder {name!r}, and that is not a hub id{suggest_model(name)}"
        )
    else:
        from lockstep.checkpoint.hub import HubFiles

        files = HubFiles(name, revision, cache)
    files.tag = tag
    return files


def _open_local(name: str, revision: str | None, cache: DiskCache) -> FolderFiles:
    path = Path(name)
    if revision is not None:
        kind = "folder" if path.is_dir() else "file"
        raise OptionError(f"revision applies to hub models, and {name} is a {kind}")
    if path.is_dir():
        return FolderFiles(name, cache)
    if not (path.is_file() and (path.suffix == ".gguf" or starts_as_gguf(path))):
        raise ModelError(
            f"{name} is a file, and not GGUF; "
            "give the folder with config.json and safetensors weights"
        )
    files = FolderFiles(str(path.parent), cache)
    files.filename = path.name
    return files


def starts_as_gguf(path: Path) -> bool:
    """Returns whether a file has GGUF's magic, since some programs name their files by a hash."""
    with path.open("rb") as file:
        return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC
