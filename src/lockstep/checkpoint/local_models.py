"""Lists and removes the models that this machine holds, and finds the one that a typo meant."""

import contextlib
import difflib
import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError

_MIN_LIKENESS = 0.8


@dataclass(frozen=True)
class LocalModel:
    name: str | None  # None stands for what the disk cache holds for no one model
    download: Path | None = None  # its folder in the hub's cache
    cached: dict[Path, int] = field(default_factory=dict)  # its files in the disk cache, and sizes

    @property
    def downloaded_bytes(self) -> int:
        paths = self.download.rglob("*") if self.download else ()
        return sum(x.stat().st_size for x in {path.resolve() for path in paths if path.is_file()})

    @property
    def cached_bytes(self) -> int:
        return sum(self.cached.values())

    def remove(self) -> None:
        for path in self.cached:
            path.unlink(missing_ok=True)
        if self.download is None:
            return
        from huggingface_hub import scan_cache_dir

        # The client knows which blobs other models share. It goes by commits, which copies share.
        found = scan_cache_dir(self.download.parent)
        own = frozenset(x for x in found.repos if x.repo_path.name == self.download.name)
        commits = [revision.commit_hash for repo in own for revision in repo.revisions]
        replace(found, repos=own).delete_revisions(*commits).execute()
        if self.download.exists():  # it passes over a damaged download
            shutil.rmtree(self.download)


def local_models() -> list[LocalModel]:
    downloads, cached = _downloads(), DiskCache().entries_by_owner()
    names = sorted({*downloads, *filter(None, cached)}, key=str.lower)
    models = [LocalModel(x, downloads.get(x), cached.get(x, {})) for x in names]
    return [*models, LocalModel(None, None, cached[None])] if None in cached else models


def find_local_model(name: str) -> LocalModel:
    """As in loading, a path that exists comes before a hub id."""
    models = {model.name: model for model in local_models()}
    path = os.path.realpath(os.path.expanduser(name))  # noqa: PTH111
    model = models.get(path) if os.path.exists(path) else models.get(name, models.get(path))  # noqa: PTH110
    if model is None:
        raise ModelError(
            f"no download or quantised weights are kept for {name}{suggest_model(name)}"
        )
    return model


def suggest_model(name: str) -> str:
    """Returns the end of an error that names the nearest local model, or "". No hub is asked."""
    if os.path.exists(name) or name in (downloads := _downloads()):  # noqa: PTH110
        return ""
    # Both a hub id without its owner and a wrong owner are usual.
    names = {x.rpartition("/")[2].lower(): x for x in sorted(downloads)}
    parent, base = os.path.split(name.rstrip("/"))
    with contextlib.suppress(OSError, ValueError):
        for path in sorted(Path(parent).iterdir()):
            with contextlib.suppress(OSError):
                if path.suffix == ".gguf" or (path / "config.json").exists():
                    names[path.name.lower()] = os.path.join(parent, path.name)  # noqa: PTH118
    nearest = difflib.get_close_matches(base.lower(), names, 1, _MIN_LIKENESS)
    return f"; did you mean {names[nearest[0]]}?" if nearest else ""


def _downloads() -> dict[str, Path]:
    from huggingface_hub import constants

    folders = filter(Path.is_dir, Path(constants.HF_HUB_CACHE).glob("models--*"))
    return {x.name.removeprefix("models--").replace("--", "/"): x for x in folders}
