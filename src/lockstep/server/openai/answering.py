"""Sends the choices of either kind of completion, whole or as a stream of chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, ClassVar

from starlette.responses import Response

from lockstep.api.answers import Part, PartReader
from lockstep.server.bodies import Json
from lockstep.server.exchange import Exchange
from lockstep.server.openai.common import error_body
from lockstep.server.openai.schemas import CachedTokens, Envelope, SamplingBody, Usage
from lockstep.server.responses import KEEP_ALIVE, EventStream, events, json_response
from lockstep.server.run import Run

# A batch with more logprobs than this is written off the event loop.
_INLINE_LOGPROBS = 256


class Answer(ABC):
    """One request, checked and tokenised, and the writing of its answer."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, exchange: Exchange, body: SamplingBody, readers: list[PartReader]) -> None:
        self.readers = readers
        self.is_streamed = bool(body.stream)
        self.ends_with_done = True
        self._exchange = exchange
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._indices = {reader.request.id: index for index, reader in enumerate(readers)}
        self._num_prompt_tokens = self._num_cached_tokens = self._num_tokens = 0
        self._envelope = Envelope(
            id=f"{self.ID_PREFIX}-{exchange.id}",
            object=self.CHUNK_OBJECT if body.stream else self.OBJECT,
            created=int(time.time()),
            model=exchange.service.settings.served_model_name,
            system_fingerprint=exchange.service.model.fingerprint,
            seed=readers[0].request.sampling.seed,
        )

    @abstractmethod
    def choice(self, index: int, part: Part) -> Any:
        """A whole choice, or the next piece of one."""

    def extras(self, part: Part) -> Json:
        """What the part adds at the top level."""
        return {}

    def whole(self, parts: list[Part]) -> Response:
        self._count(parts)
        choices = [self.choice(index, part) for index, part in enumerate(parts)]
        extras = self.extras(parts[0])
        return json_response({**self._envelope, "choices": choices, "usage": self._usage, **extras})

    async def stream(self, run: Run[Part]) -> AsyncIterator[bytes]:
        try:
            async for parts in run.batches():
                if sum(len(p.prompt_scores) + len(p.tokens) for p in parts) > _INLINE_LOGPROBS:
                    yield await self._exchange.offload(lambda: self._chunks(parts))  # noqa: B023
                else:
                    yield self._chunks(parts) if parts else KEEP_ALIVE
            if self._streams_usage:
                yield events([{**self._envelope, "choices": [], "usage": self._usage}])
        except Exception as error:
            yield events([error_body(self._exchange.fail(error))])
        if self.ends_with_done:
            yield b"data: [DONE]\n\n"

    def _chunks(self, parts: list[Part]) -> bytes:
        self._count(parts)
        usage = {"usage": None} if self._streams_usage else {}
        return events(
            {
                **self._envelope,
                "choices": [self.choice(self._indices[part.request.id], part)],
                **usage,
                **self.extras(part),
            }
            for part in parts
        )

    def _count(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self._num_tokens += len(part.tokens)
            if part.is_first and part.request.sampling.choice_index == 0:
                self._num_prompt_tokens += len(part.request.prompt)
                self._num_cached_tokens += part.num_cached_tokens

    @property
    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=self._num_prompt_tokens,
            completion_tokens=self._num_tokens,
            total_tokens=self._num_prompt_tokens + self._num_tokens,
            prompt_tokens_details=CachedTokens(cached_tokens=self._num_cached_tokens),
        )


async def respond(exchange: Exchange, prepare: Callable[[], Answer]) -> Response:
    exchange.take_place()
    answer = await exchange.offload(prepare)
    run = exchange.start(answer.readers, stream=answer.is_streamed)
    if answer.is_streamed:
        return EventStream(answer.stream(run))
    parts = await run.results()
    return await exchange.offload(lambda: answer.whole(parts))
