"""Sends the choices of either kind of completion, whole or as a stream of chunks."""

import copy
import functools
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, ClassVar, Generic, Protocol, cast

from starlette.responses import Response
from typing_extensions import TypeVar

from lockstep.api.answers import Part, Reader
from lockstep.server import costs
from lockstep.server.bodies import Json
from lockstep.server.exchange import Exchange
from lockstep.server.openai.common import error_body
from lockstep.server.openai.schemas import CachedTokens, Envelope, SamplingBody, Usage
from lockstep.server.recording.entry import Transcript
from lockstep.server.run import Run
from lockstep.server.wire import KEEP_ALIVE, EventStream, events, json_pieces

Piece = TypeVar("Piece", default=Part)

# A batch with more logprobs than this is written off the event loop.
_INLINE_LOGPROBS = 256


class Answer(ABC, Generic[Piece]):
    """One request, checked and tokenised, and the writing of its answer."""

    PATH: ClassVar[str]
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(
        self, exchange: Exchange, body: SamplingBody, readers: Sequence[Reader[Piece]]
    ) -> None:
        self.readers = readers
        self.is_streamed = bool(body.stream)
        self.ends_with_done = True
        self._exchange = exchange
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._indices = {reader.request.id: index for index, reader in enumerate(readers)}
        self._whole: Response | None = None
        self._begin()
        self._envelope = Envelope(
            id=f"{self.ID_PREFIX}-{exchange.id}",
            object=self.CHUNK_OBJECT if body.stream else self.OBJECT,
            created=int(time.time()),
            model=exchange.service.model_name,
            system_fingerprint=exchange.service.model.fingerprint,
            seed=readers[0].request.sampling.seed,
        )
        if exchange.reported_date is not None:
            self._envelope["date"] = exchange.reported_date

    def _begin(self) -> None:
        """Resets the state that writing the answer changes."""
        self._num_prompt_tokens = self._num_cached_tokens = self._num_tokens = 0

    def part_of(self, piece: Piece) -> Part:
        return cast(Part, piece)

    @abstractmethod
    def choice(self, index: int, piece: Piece, /) -> Any:
        """Returns the JSON of a whole choice, or of the next piece of one."""

    def extras(self, part: Part) -> Json:
        """Returns the fields that the part adds at the top level."""
        return {}

    def whole(self, pieces: list[Piece]) -> Response:
        self._exchange.memory.need_scratch(costs.of_describing(map(self.part_of, pieces)))
        self._whole = self._exchange.respond(self._outline(pieces))
        return self._whole

    def transcribe(self, pieces: list[Piece]) -> bytes:
        """Returns the whole answer's JSON for the recording, even if it was streamed."""
        if self._whole is not None:
            return bytes(self._whole.body)
        fresh = copy.copy(self)
        fresh.is_streamed, fresh._envelope = False, self._envelope | {"object": self.OBJECT}
        fresh._begin()
        return b"".join(json_pieces(fresh._outline(pieces)))

    def _outline(self, pieces: list[Piece]) -> Json:
        self._count(pieces)
        each = itertools.starmap(self.choice, enumerate(pieces))
        choices = each if len(pieces) > 1 else list(each)  # a list is quicker to write
        extras = self.extras(self.part_of(pieces[0]))
        return {**self._envelope, "choices": choices, "usage": self.usage(), **extras}

    async def stream(self, run: Run[Piece]) -> AsyncIterator[bytes]:
        try:
            async for pieces in run.batches():
                parts = map(self.part_of, pieces)
                if sum(len(p.prompt_scores) + len(p.tokens) for p in parts) > _INLINE_LOGPROBS:
                    data = await self._exchange.offload(functools.partial(self._large, pieces))
                    yield data
                    self._exchange.memory.give_back(len(data))
                    del data
                else:
                    yield self._chunks(pieces) if pieces else KEEP_ALIVE
            if self._streams_usage:
                yield events([{**self._envelope, "choices": [], "usage": self.usage()}])
        except Exception as error:
            yield events([error_body(self._exchange.fail(error))])
        if self.ends_with_done:
            yield b"data: [DONE]\n\n"

    def _large(self, pieces: list[Piece]) -> bytes:
        self._exchange.memory.need_scratch(costs.of_describing(map(self.part_of, pieces)))
        data = self._chunks(pieces)
        self._exchange.memory.take(len(data))
        return data

    def _chunks(self, pieces: list[Piece]) -> bytes:
        parts = [self.part_of(piece) for piece in pieces]
        self._count(pieces)
        usage = {"usage": None} if self._streams_usage else {}
        return events(
            {
                **self._envelope,
                "choices": [self.choice(self._indices[part.request.id], piece)],
                **usage,
                **self.extras(part),
            }
            for piece, part in zip(pieces, parts, strict=True)
        )

    def _count(self, pieces: list[Piece]) -> None:
        for part in map(self.part_of, pieces):
            self._num_tokens += len(part.tokens)
            if part.is_first and part.request.sampling.choice_index == 0:
                self._num_prompt_tokens += len(part.request.prompt)
                self._num_cached_tokens += part.num_cached_tokens

    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self._num_prompt_tokens,
            completion_tokens=self._num_tokens,
            total_tokens=self._num_prompt_tokens + self._num_tokens,
            prompt_tokens_details=CachedTokens(cached_tokens=self._num_cached_tokens),
        )


class Prepared(Protocol):
    """What `respond` needs of an `Answer`, or of another dialect's."""

    PATH: ClassVar[str]
    readers: Sequence[Reader[Any]]
    is_streamed: bool

    def whole(self, pieces: list[Any]) -> Response: ...

    def transcribe(self, pieces: list[Any]) -> bytes: ...

    def stream(self, run: Run[Any]) -> AsyncIterator[bytes]: ...


async def respond(exchange: Exchange, prepare: Callable[[], Prepared]) -> Response:
    exchange.take_place()
    answer = await exchange.offload(prepare)
    exchange.record(Transcript(answer.PATH, answer.readers, answer.transcribe))
    run = exchange.start(answer.readers, stream=answer.is_streamed)
    if answer.is_streamed:
        return EventStream(answer.stream(run))
    pieces = await run.results()
    return await exchange.write(lambda: answer.whole(pieces))
