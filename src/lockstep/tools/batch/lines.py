"""Reads the input: one request on each line, whose body is left for its dialect to check."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator

import msgspec

from lockstep.base.checks import shown
from lockstep.base.errors import LockstepError, one_line
from lockstep.server.errors import ApiError
from lockstep.tools.batch.input import Input

CHAT_URL = "/v1/chat/completions"
URLS = (
    CHAT_URL,
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/v1/rerank",
)


class Problem(msgspec.Struct):
    """A line's error, in the form of OpenAI's `BatchError`."""

    code: str
    message: str
    param: str | None
    line: int

    @classmethod
    def of(cls, error: ApiError, line: int) -> "Problem":
        return cls(error.code, error.message, error.param, line)


class Line(msgspec.Struct):
    number: int  # from 1, as in an editor
    id: str  # of its record
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    problem: Problem | None = None
    is_ended: bool = True  # by a line break


def count_lines(file: Input, max_bytes: int) -> int:
    return sum(1 for _ in file.texts(max_bytes))


def read_lines(file: Input, max_bytes: int) -> Iterator[Line]:
    with contextlib.closing(_CustomIds()) as custom_ids:
        for index, (number, text, is_ended) in enumerate(file.texts(max_bytes)):
            line = Line(number, record_id(index, text or b""), is_ended=is_ended)
            try:
                _fill(line, read_fields(text, max_bytes), custom_ids)
            except ApiError as error:
                line.problem = Problem.of(error, number)
            yield line


def record_id(index: int, text: bytes) -> str:
    """Outputs that are resumed hold this id, so the way to make it must never change."""
    digest = hashlib.sha256(b"%d %b" % (index, text)).hexdigest()
    return f"batch_req_{digest[:32]}"


def read_fields(text: bytes | None, max_bytes: int) -> dict[str, msgspec.Raw]:
    if text is None:
        message = f"the line has more than {max_bytes} bytes (--max-body-size)"
        raise ApiError(413, "too_large", message)
    try:
        return msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else one_line(error)
        raise ApiError(
            400, "invalid_json_line", f"the line is not a JSON object: {cause}"
        ) from None


def _fill(line: Line, fields: dict[str, msgspec.Raw], custom_ids: "_CustomIds") -> None:
    line.custom_id = _string(fields, "custom_id")
    if (first := custom_ids.claim(line.custom_id, line.number)) != line.number:
        message = f"line {first} has the custom_id {shown(line.custom_id)} too"
        raise ApiError(400, "duplicate_custom_id", message, param="custom_id")
    if "method" in fields and (method := _string(fields, "method")).upper() != "POST":
        message = f"method must be POST, not {shown(method)}"
        raise ApiError(400, "invalid_method", message, param="method")
    if (url := _string(fields, "url")) not in URLS:
        message = f"url must be one of {', '.join(URLS)}, not {shown(url)}"
        raise ApiError(400, "invalid_url", message, param="url")
    line.url, line.body = url, bytes(_required(fields, "body"))


def _required(fields: dict[str, msgspec.Raw], name: str) -> msgspec.Raw:
    if name not in fields:
        raise ApiError(400, "missing_required_parameter", f"{name} is required", param=name)
    return fields[name]


def _string(fields: dict[str, msgspec.Raw], name: str) -> str:
    try:
        return msgspec.json.decode(_required(fields, name), type=str)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        message = f"{name} must be a string in UTF-8: {one_line(error)}"
        raise ApiError(400, "invalid_type", message, param=name) from None


class _CustomIds:
    """The custom ids seen so far, in a temporary database since there may be any number."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(
            "PRAGMA cache_size = 32; PRAGMA journal_mode = OFF;"
            "CREATE TABLE ids (id BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID;"
        )

    def claim(self, custom_id: str, number: int) -> int:
        """Notes the id, and returns the number of the first line that has it."""
        key = custom_id.encode()
        try:
            self._database.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (key, number))
            row = self._database.execute("SELECT line FROM ids WHERE id = ?", (key,)).fetchone()
        except sqlite3.Error as error:
            raise LockstepError(f"cannot keep a temporary file: {one_line(error)}") from None
        return int(row[0])

    def close(self) -> None:
        self._database.close()
