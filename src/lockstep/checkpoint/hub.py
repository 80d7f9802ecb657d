"""A model on the Hugging Face hub. Each file is downloaded when it is first asked for.

The repository's listing is remembered, so a later start needs no network and gets the same commit.
Naming a revision asks the hub again.
"""

import contextlib
import json
import logging
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from huggingface_hub import constants

from lockstep.checkpoint.files import TOKENIZER_FILES, ModelFiles
from lockstep.disk_cache import DiskCache
from lockstep.errors import ModelError, one_line

_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 30
_FIRST_FILES = ("config.json", *TOKENIZER_FILES)

_log = logging.getLogger("lockstep")


@dataclass(frozen=True)
class _Listing:
    folder: str  # the snapshot in the hub's cache, named after its commit
    filenames: list[str]


class HubFiles(ModelFiles):
    def __init__(self, name: str, revision: str | None, cache: DiskCache) -> None:
        super().__init__(name, cache)
        key = f"hub {constants.ENDPOINT} {constants.HF_HUB_CACHE} {name} {revision or 'main'}"
        stored = cache.read(key)
        remembered = None if stored is None else _Listing(**json.loads(stored))
        if remembered and (revision is None or _COMMIT.fullmatch(revision)):
            self._listing = remembered
            return
        try:
            self._listing = self._ask_hub(revision)
        except ModelError as error:
            listing = remembered or self._list_downloaded(revision)
            if listing is None:
                raise
            if not constants.HF_HUB_OFFLINE:
                _log.warning("%s; using the files downloaded earlier", error)
            self._listing = listing
        else:
            cache.write(key, json.dumps(asdict(self._listing)).encode())

    @property
    def commit(self) -> str:
        return Path(self._listing.folder).name

    def find(self, filename: str) -> Path | None:
        if filename not in self._listing.filenames:
            return None
        path = Path(self._listing.folder, filename)
        return path if path.exists() else self._download(filename, self.commit)

    def has(self, filename: str) -> bool:
        return filename in self._listing.filenames

    def gguf_filenames(self) -> list[str]:
        return [name for name in self._listing.filenames if name.endswith(".gguf")]

    @property
    def _repository(self) -> Path:
        """Its folder in the hub's cache."""
        return Path(constants.HF_HUB_CACHE, "--".join(["models", *self.name.split("/")]))

    def _download(self, filename: str, commit: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, revision=commit))
        except Exception as error:  # the hub client passes on its HTTP library's errors
            raise ModelError(
                f"cannot download {filename} of {self.name}: {_explain(error)}"
            ) from None

    def _ask_hub(self, revision: str | None) -> _Listing:
        from huggingface_hub import model_info

        try:
            info = model_info(self.name, revision=revision, timeout=_TIMEOUT_SECONDS)
        except Exception as error:
            raise ModelError(
                f"{self.name} is not a folder, and the hub did not give it: {_explain(error)}"
            ) from None
        filenames = [sibling.rfilename for sibling in info.siblings or []]
        if "config.json" in filenames:
            return _Listing(str(self._download("config.json", str(info.sha)).parent), filenames)
        if not any(map(_is_usable, filenames)):
            raise ModelError(f"{self.name} has no config.json and no GGUF file")
        return _Listing(str(self._repository / "snapshots" / str(info.sha)), filenames)

    def _list_downloaded(self, revision: str | None) -> _Listing | None:
        """What other programs have left in the hub's cache."""
        commit = revision or "main"
        with contextlib.suppress(OSError, ValueError):
            commit = (self._repository / "refs" / commit).read_text().strip()
        if not _COMMIT.fullmatch(commit):
            return None
        folder = self._repository / "snapshots" / commit
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        return _Listing(str(folder), names) if any(map(_is_usable, names)) else None


def _is_usable(filename: str) -> bool:
    """A script needs only a tokenizer."""
    return filename in _FIRST_FILES or filename.endswith(".gguf")


def _explain(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "the model is gated; accept its terms on the hub and set HF_TOKEN"
    if isinstance(error, errors.RevisionNotFoundError):
        return "there is no such revision"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such model, or it is private and HF_TOKEN is not set"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered with HTTP status {error.response.status_code}"
    return one_line(error)
