"""Reads a record of the log, which `lockstep batch`, `--record` or anyone else may have written."""

import contextlib
import datetime
from typing import Annotated, Any

import msgspec

from lockstep.base.checks import MAX_COUNT
from lockstep.base.errors import one_line
from lockstep.loading.fingerprints import split_fingerprint
from lockstep.server.bodies import Json
from lockstep.tools.batch.records import VERSION


class Origin(msgspec.Struct):
    version: int = VERSION
    fingerprint: str | None = None
    max_context: Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)] | None = None
    date: datetime.date | None = None
    # The rest counts only in a recording.
    time: datetime.time = datetime.time()  # of the day, which release 0.1.0 showed to templates
    seed: int | None = None
    token_ids: list[list[int]] | None = None


class _Reply(msgspec.Struct):
    status_code: int = 200
    body: Json | None = None


class Logged(msgspec.Struct):
    response: _Reply | None
    error: Json | None = None
    origin: Origin = msgspec.field(name="lockstep", default_factory=Origin)

    @property
    def answer(self) -> Json | None:
        """Returns the answer's body, even under an error's status, which a reader may ignore."""
        if self.response is None or (body := self.response.body) is None:
            return None
        is_answer = self.response.status_code == 200 or body.keys() & {
            "choices",
            "output",
            "content",
        }
        return body if is_answer else None

    @property
    def has_error(self) -> bool:
        return bool(self.error) or (self.response is not None and self.response.status_code >= 400)

    @property
    def error_code(self) -> object:
        return (self.error or {}).get("code") or (self.response and self.response.status_code)

    def reported(self, name: str, in_origin: object) -> Any:
        return in_origin if self.answer is None else self.answer.get(name)

    @property
    def fingerprint(self) -> str | None:
        fingerprint = self.reported("system_fingerprint", self.origin.fingerprint)
        return fingerprint if isinstance(fingerprint, str) and fingerprint else None

    @property
    def base_fingerprint(self) -> str | None:
        return self.fingerprint and split_fingerprint(self.fingerprint)[0]

    @property
    def date(self) -> datetime.date | None:
        with contextlib.suppress(TypeError, ValueError):
            return datetime.date.fromisoformat(self.reported("date", None))
        return self.origin.date

    @property
    def seed(self) -> object:
        return self.reported("seed", self.origin.seed)


def read_logged(text: bytes) -> Logged:
    """Decodes a record, or raises a ValueError that says what the text is instead."""
    try:
        logged = msgspec.json.decode(text, type=Logged)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"is not a record of a batch's output: {one_line(error)}") from None
    if (version := logged.origin.version) != VERSION:
        raise ValueError(f"has version {version} of the format, which needs a later Lockstep")
    if logged.answer is None and not logged.has_error:
        raise ValueError("has neither an answer in response.body nor an error")
    return logged
