"""What an audit says of one request."""

from typing import Any, Literal

import msgspec

Verdict = Literal[
    "confirmed",
    "partial",  # the answer was broken off, and its tokens so far are confirmed
    "failed",  # the log has an error, and so nothing to confirm
    "torn",  # the last line of a file was cut off by a kill
    "differs",
    "other_fingerprint",
    "unchecked",
    "no_answer",
    "no_request",
]


class Token(msgspec.Struct):
    id: int | None  # None if the log has only text; `text` then runs on past the token
    text: str


class Divergence(msgspec.Struct):
    """The first token of a choice that the model would not have given. None stands for the end."""

    choice: int
    index: int
    logged: Token | None
    actual: Token | None


class Difference(msgspec.Struct):
    """The first field that differs, in an answer whose tokens are right."""

    path: str
    logged: Any
    actual: Any


class Finding(msgspec.Struct):
    custom_id: str | None
    in_line: int | None
    out_line: int | None
    verdict: Verdict
    message: str = ""
    token: Divergence | None = None
    field: Difference | None = None
    num_tokens: int = 0  # that were confirmed
