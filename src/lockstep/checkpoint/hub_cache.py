"""Reads and marks a repository's folder in the hub's cache, which other programs share.

A file that is missing there may be absent from the model, or only not downloaded. Taking one for
the other would change the answers, so a snapshot is checked against a listing of its files. Where
there is none, the usual files are required.
"""

import contextlib
import json
import re
import secrets
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants

from lockstep.checkpoint.files import ADAPTER_CONFIG, TOKENIZER_FILES

COMMIT = re.compile(r"[0-9a-f]{40}")

# Most models have these, and would load without them.
_USUAL_FILES = ("generation_config.json", "tokenizer_config.json")
_TEMPLATE = "chat_template.jinja"
_IN_SETTINGS = b'"chat_template"'


@dataclass(frozen=True)
class Listing:
    folder: str  # the snapshot, named after its commit
    filenames: list[str]

    @property
    def commit(self) -> str:
        return Path(self.folder).name

    @property
    def is_usable(self) -> bool:
        """Returns whether it has a model's or an adapter's config, a GGUF file, or a tokenizer."""
        first_files = ("config.json", ADAPTER_CONFIG, *TOKENIZER_FILES)
        return any(name in first_files or name.endswith(".gguf") for name in self.filenames)

    def as_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()


class HubCache:
    def __init__(self, name: str) -> None:
        self._name = name
        self._folder = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))

    def listing(self, commit: str, filenames: list[str]) -> Listing:
        return Listing(str(self._folder / "snapshots" / commit), filenames)

    def point_ref(self, ref: str, commit: str, *, is_latest: bool) -> None:
        """Writes the ref. Without it, the snapshot is not found offline, and is pruned."""
        path = self._folder / "refs" / ref
        if ref != commit and (is_latest or not path.exists()):
            _write(path, commit)

    def keep_listing(self, ref: str, listing: Listing) -> None:
        """Saves the listing by commit and by ref, since another program may move the ref."""
        for name in (ref, listing.commit):
            _write(self._listing_path(name), json.dumps([listing.commit, listing.filenames]))

    def own_listing(self, ref: str) -> Listing | None:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return self.listing(*json.loads(self._listing_path(ref).read_bytes()))
        return None

    def others_listing(self, ref: str) -> Listing | None:
        """Returns the listing of a snapshot that another program has downloaded."""
        from huggingface_hub import errors, get_cached_repo_tree

        if (commit := self._commit_of(ref)) is None:
            return None
        try:
            filenames = [file.path for file in get_cached_repo_tree(self._name, revision=commit)]
        except errors.CachedRepoTreeNotFoundError:
            filenames = self._likely_filenames(commit)
        listing = self.listing(commit, filenames)
        return listing if listing.is_usable else None

    def _likely_filenames(self, commit: str) -> list[str]:
        """Returns the snapshot's files, and the usual ones that the hub has not said are absent."""
        snapshot = self._folder / "snapshots" / commit
        present = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")]
        if "config.json" not in present:
            return present
        usual = list(_USUAL_FILES)
        settings = snapshot / "tokenizer_config.json"
        # Release 0.1.0 marked nothing as absent, and always fetched a template before the weights.
        if self.has_refs and settings.exists() and _IN_SETTINGS not in settings.read_bytes():
            usual.append(_TEMPLATE)
        if ".gitattributes" in present and not any(self._folder.glob("blobs/*.incomplete")):
            usual = []  # only a download of the whole repository brings that file
        absent = self._folder / ".no_exist" / commit
        return present + [name for name in usual if not (absent / name).exists()]

    @property
    def has_refs(self) -> bool:
        return (self._folder / "refs").exists()

    def _commit_of(self, ref: str) -> str | None:
        commit = ref
        with contextlib.suppress(OSError, ValueError):
            commit = (self._folder / "refs" / ref).read_text().strip()
        # Release 0.1.0 wrote no ref. A commit that was asked for by name has a listing.
        snapshots = [path.name for path in self._folder.glob("snapshots/*")]
        is_lone = len(snapshots) == 1 and not self.has_refs
        if commit == "main" and is_lone and not self._listing_path(snapshots[0]).exists():
            commit = snapshots[0]
        return commit if COMMIT.fullmatch(commit) else None

    def _listing_path(self, ref: str) -> Path:
        return self._folder / f"lockstep-{quote(ref, safe='')}.json"


def _write(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # the cache may be read-only
        if path.exists() and path.read_bytes() == text.encode():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
        temporary.write_text(text)
        temporary.replace(path)
