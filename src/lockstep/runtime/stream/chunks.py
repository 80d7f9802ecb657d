"""A frame's entries as the client gives them, with arrays in place of lists."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

import msgspec
import numpy as np
from numpy.typing import NDArray

from lockstep.base.errors import one_line
from lockstep.engine.request import FinishReason
from lockstep.media.modalities import Kind
from lockstep.runtime.stream.connection import StreamError
from lockstep.runtime.stream.frames import Entry, PackedScores, PublicFrame, ServerInfo

_ABSENT = (-1, -np.inf)

_decoder = msgspec.msgpack.Decoder(PublicFrame)


@dataclass(frozen=True, kw_only=True, eq=False)
class Scores:
    """Tokens with their logprobs, as arrays with a row for each token."""

    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    top_tokens: NDArray[np.int32]
    """It has a column for each alternative that was asked for, best first."""
    top_logprobs: NDArray[np.float32]


@dataclass(frozen=True, kw_only=True, eq=False)
class Chunk(Scores):
    """The next tokens of one choice, all of one kind. docs/protocols.md has the fields."""

    id: int
    seq: int
    choice: int
    kind: Kind
    text: str
    reasoning: str
    drafted: int
    accepted: int
    finish_reason: FinishReason | None
    score: float | None
    done: bool
    error: str | None
    code: str | None
    seed: int | None
    date: str | None
    fingerprint: str | None
    prompt_length: int
    cached: int
    prompt_scores: Scores | None


_AS_THEY_ARE = [name for name in Chunk.__annotations__ if name != "prompt_scores"]


def read_frame(data: bytes) -> tuple[ServerInfo | None, list[Chunk]]:
    """Decodes a frame. Raises StreamError if it is malformed, or itself reports an error."""
    try:
        frame = _decoder.decode(data)
        with np.errstate(all="raise", under="ignore"):
            chunks = list(map(_as_chunk, frame.entries))
    except (msgspec.DecodeError, ValueError, ArithmeticError, RecursionError) as error:
        raise StreamError(f"the server's frame cannot be read: {one_line(error)}") from None
    if frame.error is not None:
        raise StreamError(frame.error, frame.code or "connection")
    return frame.server, chunks


def _as_chunk(entry: Entry) -> Chunk:
    scores = [*PackedScores(entry.prompt_scores)] if entry.prompt_scores else []
    return Chunk(
        **vars(_scores(entry.tokens, entry.logprobs, entry.alternatives)),
        **{name: getattr(entry, name) for name in _AS_THEY_ARE},
        prompt_scores=_scores(*zip(*scores, strict=True)) if scores else None,
    )


def _scores(
    tokens: Sequence[int],
    logprobs: Sequence[float],
    alternatives: Sequence[Sequence[tuple[int, float]]],
) -> Scores:
    if len(logprobs) != len(tokens) or len(alternatives) not in (0, len(tokens)):
        raise ValueError("an entry's tokens and scores differ in number")
    columns = list(zip_longest(*alternatives, fillvalue=_ABSENT))
    top = np.array(columns, np.float64).reshape(len(columns), len(tokens), 2).transpose(2, 1, 0)
    return Scores(
        tokens=np.array(tokens, np.int32),
        logprobs=np.array(logprobs, np.float32),
        top_tokens=top[0].astype(np.int32, order="C"),
        top_logprobs=top[1].astype(np.float32, order="C"),
    )
