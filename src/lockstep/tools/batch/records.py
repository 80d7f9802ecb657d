"""A line of the output. This is a stored format: tests/data/batch-v1 must always resume."""

import datetime
import re

import msgspec

from lockstep.server.wire import encode, on_one_line
from lockstep.tools.batch.lines import Problem

VERSION = 1

# Inside a string of JSON, these quotes would be escaped.
_CUT_SHORT = re.compile(
    rb'"finish_reason":"length"|"reason":"max_output_tokens"'
    rb'|"stop_reason":"(max_tokens|model_context_window_exceeded)"'
)


class Origin(msgspec.Struct, kw_only=True):
    """All that an answer depends on besides its line. Every record has it, to stand alone."""

    version: int = VERSION
    model: str
    fingerprint: str
    max_context: int
    seed: int
    date: datetime.date
    adapters: dict[str, str] | msgspec.UnsetType = msgspec.UNSET  # each name's digest, if any


class Reply(msgspec.Struct):
    status_code: int
    request_id: str
    body: msgspec.Raw


class Record(msgspec.Struct):
    id: str
    custom_id: str | None
    response: Reply | None  # None if the line reached no route
    error: Problem | None
    lockstep: Origin

    @property
    def is_cut_short(self) -> bool:
        """Returns whether an answer in the record was ended by its length limit."""
        return self.response is not None and _CUT_SHORT.search(self.response.body) is not None

    def text(self) -> bytes:
        return on_one_line(encode(self)) + b"\n"


class _Version(msgspec.Struct):
    version: int


class _Versioned(msgspec.Struct):
    lockstep: _Version


def start_of(id: str) -> bytes:
    """Returns the first bytes of the record with this id."""
    return b'{"id":"%b",' % id.encode()


def read_record(text: bytes) -> Record:
    """Decodes a record, or raises a ValueError that says what the text is instead."""
    try:
        version = msgspec.json.decode(text, type=_Versioned).lockstep.version
        if version == VERSION:
            return msgspec.json.decode(text, type=Record)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise ValueError("is not a record that `lockstep batch` wrote") from None
    raise ValueError(f"has version {version} of the format, which needs a later Lockstep")
