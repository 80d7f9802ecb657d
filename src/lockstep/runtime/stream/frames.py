"""A step's output as MessagePack. Workers send it to the server, and the server to its clients."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from lockstep.engine.request import FinishReason, Hypothesis, TokenScore
from lockstep.media.modalities import Kind

VERSION = 1


_SCORES = msgspec.msgpack.Decoder(list[TokenScore])


class PackedScores(Sequence[TokenScore]):
    """A prompt's scores, kept as MessagePack in an eighth of the memory and unpacked on use."""

    def __init__(self, data: msgspec.Raw) -> None:
        self.data = data.copy()  # a view would keep the whole frame alive

    def __len__(self) -> int:
        head = memoryview(self.data)[:5]
        width = {0xDC: 2, 0xDD: 4}.get(head[0])
        return int.from_bytes(head[1 : 1 + width]) if width else head[0] & 0x0F

    def __iter__(self) -> Iterator[TokenScore]:
        return iter(_SCORES.decode(self.data))

    def __getitem__(self, index: Any) -> Any:
        return _SCORES.decode(self.data)[index]


class Entry(msgspec.Struct, omit_defaults=True, gc=False):
    """Tokens of one kind for one request. `seq` numbers a request's entries from 0."""

    id: int
    seq: int
    kind: Kind
    tokens: list[int]
    logprobs: list[float]
    alternatives: Sequence[tuple[tuple[int, float], ...]] = ()  # for each token, or for none
    drafted: int = 0
    accepted: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None
    beams: Sequence[Hypothesis] = ()
    vector: bytes = b""
    # In the first entry only.
    prompt_scores: msgspec.Raw = msgspec.Raw()  # for `PackedScores`
    cached: int = 0
    # On the public stream, where an id stands for all the choices of one submission.
    choice: int = 0
    text: str = ""
    reasoning: str = ""
    seed: int | None = None
    date: str | None = None
    fingerprint: str | None = None
    prompt_length: int = 0
    score: float | None = None
    code: str | None = None
    done: bool = False

    @property
    def is_final(self) -> bool:
        return self.finish_reason is not None or self.error is not None


class Frame(msgspec.Struct, omit_defaults=True):
    version: int
    entries: Sequence[Entry] = ()


class ServerInfo(msgspec.Struct, frozen=True):
    """The server's reply to a `hello` message."""

    model: str
    fingerprint: str
    max_context: int
    max_message_size: int


class PublicFrame(Frame):
    """A frame of the stream (docs/protocols.md). Its `error` concerns no one submission."""

    server: ServerInfo | None = None
    error: str | None = None
    code: str | None = None
