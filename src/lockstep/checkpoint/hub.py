"""Opens a model on the Hugging Face hub. Each file is downloaded when it is first asked for.

The repository's listing is remembered, so a later start needs no network and gets the same commit.
Naming a revision asks the hub again.
"""

import json
import logging
import time
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError, one_line
from lockstep.checkpoint.files import ModelFiles
from lockstep.checkpoint.hub_cache import COMMIT, HubCache, Listing
from lockstep.checkpoint.local_models import suggest_model

_TIMEOUT_SECONDS = 30
# The client tries downloads again by itself, but not a listing.
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_PAUSES_SECONDS = (1, 2, 4, 8, 16)
_MAX_PAUSE_SECONDS = 300  # the hub counts requests in windows of five minutes

_log = logging.getLogger("lockstep")


class HubFiles(ModelFiles):
    def __init__(self, name: str, revision: str | None, cache: DiskCache) -> None:
        super().__init__(name, cache)
        self._repository, self._ref = HubCache(name), revision or "main"
        # The hub's cache may be read-only, so the listing is in Lockstep's own too.
        self._key = f"hub {constants.ENDPOINT} {constants.HF_HUB_CACHE} {name} {self._ref}"
        self._stored = cache.read(self._key)
        known = None if self._stored is None else Listing(**json.loads(self._stored))
        if known is None or not Path(known.folder).exists():  # a removed model starts afresh
            known = self._repository.own_listing(self._ref)
        self._is_latest = self._is_borrowed = False
        if known and (revision is None or COMMIT.fullmatch(revision)):
            self._listing = known
            return
        try:
            self._listing, self._is_latest = self._ask_hub(revision, is_patient=not known), True
        except ModelError as error:
            if (listing := known or self._repository.others_listing(self._ref)) is None:
                raise
            if not constants.HF_HUB_OFFLINE:
                _log.warning("%s; using the files downloaded earlier", error)
            # Another program's snapshot may lack files, which the hub will name next time.
            self._listing, self._is_borrowed = listing, not known and self._repository.has_refs

    def remember(self) -> None:
        if self._is_borrowed:
            return
        self._repository.point_ref(self._ref, self.commit, is_latest=self._is_latest)
        self._repository.keep_listing(self._ref, self._listing)
        if self._listing.as_json() != self._stored:
            self.cache.write(self._key, self._listing.as_json())

    @property
    def commit(self) -> str:
        return self._listing.commit

    def find(self, filename: str) -> Path | None:
        if filename not in self._listing.filenames:
            return None
        path = Path(self._listing.folder, filename)
        return path if path.exists() else self._download(filename)

    def has(self, filename: str) -> bool:
        return filename in self._listing.filenames

    def gguf_filenames(self) -> list[str]:
        return [name for name in self._listing.filenames if name.endswith(".gguf")]

    def _download(self, filename: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.commit))
        except Exception as error:  # the hub client passes on its HTTP library's errors
            raise ModelError(
                f"cannot download {filename} of {self.name}: {_explain(error)}"
            ) from None

    def _ask_hub(self, revision: str | None, is_patient: bool) -> Listing:
        try:
            info = _model_info(self.name, revision, _PAUSES_SECONDS if is_patient else ())
        except Exception as error:
            raise ModelError(
                f"{self.name} is not a folder, and the hub did not give it: {_explain(error)}"
                + suggest_model(self.name)
            ) from None
        listing = self._repository.listing(info.sha, [x.rfilename for x in info.siblings or []])
        if not listing.is_usable:
            raise ModelError(f"{self.name} has no config.json and no GGUF file")
        return listing


def _model_info(name: str, revision: str | None, pauses: tuple[float, ...]) -> Any:
    from huggingface_hub import errors, model_info

    for pause in pauses:
        try:
            return model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
        except errors.HfHubHTTPError as error:
            if error.response.status_code not in _BUSY_STATUSES:
                raise
            asked = error.response.headers.get("retry-after", "")
            seconds = min(int(asked), _MAX_PAUSE_SECONDS) if asked.isdecimal() else pause
            _log.warning("%s; trying again in %d s", _explain(error), seconds)
            time.sleep(seconds)
    return model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)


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
