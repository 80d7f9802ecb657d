"""Writes one response as events. An unstreamed response is what the last event holds."""

import contextlib
import itertools
import re
import secrets
import time
from collections.abc import AsyncIterator, Iterator

from starlette.responses import Response

from lockstep.api.requests import Conventions
from lockstep.api.turns import Turn, TurnPart
from lockstep.base.errors import RequestError
from lockstep.server import costs
from lockstep.server.bodies import Json
from lockstep.server.choices import choice_readers
from lockstep.server.errors import ApiError
from lockstep.server.exchange import Exchange
from lockstep.server.openai.common import sampling_params
from lockstep.server.openai.responses.items import give_ids
from lockstep.server.openai.responses.output import Output
from lockstep.server.openai.responses.reading import TextLogprobs, TokenwiseReader
from lockstep.server.openai.responses.request import ResponseRequest
from lockstep.server.run import Run
from lockstep.server.wire import KEEP_ALIVE, encode, named_events

# A batch with more tokens than this is written off the event loop.
_INLINE_TOKENS = 64
_REPEATED = (
    "instructions",
    "previous_response_id",
    "max_output_tokens",
    "prompt_cache_key",
    "safety_identifier",
    "user",
)

# As a word of the message, and not in a quoted value or a path.
_MAX_TOKENS = re.compile(r"(?<!\S)max_tokens(?![^\s,;])")


@contextlib.contextmanager
def _renaming_max_tokens() -> Iterator[None]:
    """Renames `max_tokens` to `max_output_tokens` in the errors of the shared checks."""
    try:
        yield
    except RequestError as error:
        raise type(error)(_MAX_TOKENS.sub("max_output_tokens", str(error))) from None


class ResponseAnswer:
    def __init__(self, exchange: Exchange, request: ResponseRequest) -> None:
        self._exchange, self._request = exchange, request
        service, body = exchange.service, request.body
        with _renaming_max_tokens():
            params = sampling_params(
                service, body, max_tokens=body.max_output_tokens, logprobs=body.top_logprobs
            )
        turn = Turn(service.builder, service.model, request.conversation())
        salt = exchange.cache_salt(body.cache_salt)
        conventions = Conventions(cache_salt=salt, grammar=turn.grammar, tiles=turn.tiles)
        with _renaming_max_tokens():
            (parts,) = choice_readers(exchange, [turn.prompt], params, conventions)
        self.reader = TokenwiseReader(turn.reader(parts))
        self._own_ids = give_ids(request.items, request.earlier_items)
        self._output = Output(parts.request, request.toolbox)
        self._logprobs = TextLogprobs(service) if request.wants_logprobs else None
        # Several events and the store repeat the request's tools and every logprob.
        exchange.memory.take(3 * len(exchange.data))
        self._token_bytes = 0 if service.recorder is None else costs.PIECE
        if request.wants_logprobs:
            self._token_bytes += 2 * costs.DESCRIBED * (1 + (body.top_logprobs or 0))
        self._numbers = itertools.count()
        self._token_ids: list[int] = []
        self._num_cached_tokens = self._num_reasoning_tokens = 0
        # Events refer to this dict, so it is replaced and never changed in place.
        self._response = self._new_response() | ({"date": turn.date} if turn.date else {})

    async def whole(self, run: Run[list[TurnPart]]) -> Response:
        async for batch in run.batches():
            self._events(self.reader.join(batch))
        await self._store()
        return await self._exchange.write(lambda: self._exchange.respond(self._with_token_ids()))

    async def stream(self, run: Run[list[TurnPart]]) -> AsyncIterator[bytes]:
        write = self._exchange.write
        opening = [
            {"type": f"response.{name}", "response": self._response}
            for name in ("created", "in_progress")
        ]
        yield await write(lambda: self._write(opening))
        closing = []
        try:
            async for batch in run.batches():
                pieces = self.reader.join(batch)
                if not pieces:
                    yield KEEP_ALIVE
                elif len(pieces) > _INLINE_TOKENS or self.reader.is_last(pieces):
                    yield await write(lambda: self._write(self._events(pieces)))  # noqa: B023
                else:
                    yield self._write(self._events(pieces))
            await self._store()
        except Exception as error:
            closing.append(self._fail(self._exchange.fail(error)))
        status = self._response["status"]
        closing.append({"type": f"response.{status}", "response": self._with_token_ids()})
        yield await write(lambda: self._write(closing))

    def transcribe(self, pieces: object) -> bytes | None:
        """Returns the response's JSON for the recording, or None if it was never finished."""
        return None if self._response["usage"] is None else encode(self._with_token_ids())

    def _events(self, pieces: list[TurnPart]) -> list[Json]:
        self._exchange.memory.take(sum(len(x.part.tokens) for x in pieces) * self._token_bytes)
        events = []
        for piece in pieces:
            self._token_ids += [token.token_id for token in piece.part.tokens]
            self._num_cached_tokens = piece.part.num_cached_tokens
            self._num_reasoning_tokens += piece.num_reasoning_tokens
            if self._logprobs:
                self._logprobs.add(piece.part.tokens)
            for delta in piece.deltas:
                events += self._output.add(
                    delta, self._logprobs.of(delta) if self._logprobs else []
                )
            if piece.part.finish_reason is not None:
                events += self._finish(piece)
        return events

    def _finish(self, last: TurnPart) -> list[Json]:
        is_too_long = last.part.finish_reason == "length"
        if is_too_long or last.is_cut_off:
            events = self._output.close("incomplete")
            details = {"reason": "max_output_tokens" if is_too_long else None}
            self._end(status="incomplete", incomplete_details=details)
        else:
            events = self._output.ensure_message() + self._output.close("completed")
            self._end(status="completed", completed_at=int(time.time()))
        return events

    def _fail(self, error: ApiError) -> Json:
        self._output.close("incomplete")  # with no events: Codex runs any call that is "done"
        cause = {"code": "server_error", "message": error.message}  # the SDK knows few codes
        self._end(status="failed", error=cause, completed_at=None, incomplete_details=None)
        return {"type": "error", "code": error.code, "message": error.message, "param": error.param}

    def _end(self, **fields: object) -> None:
        num_prompt_tokens, num_tokens = len(self.reader.request.prompt), len(self._token_ids)
        usage = {
            "input_tokens": num_prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": self._num_cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": num_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
            "total_tokens": num_prompt_tokens + num_tokens,
        }
        self._response = self._response | {"output": self._output.items, "usage": usage, **fields}

    async def _store(self) -> None:
        if self._request.is_stored:
            store, caller = self._exchange.service.store, self._exchange.caller
            await store.save(caller, self._response, self._request.items, self._own_ids)

    def _with_token_ids(self) -> Json:
        """Adds the token ids if asked. They are not stored, as a chain's grow quadratically."""
        ids = {"prompt_token_ids": self.reader.request.prompt, "token_ids": self._token_ids}
        return self._response | ids if self._request.body.return_token_ids else self._response

    def _write(self, events: list[Json]) -> bytes:
        return named_events(event | {"sequence_number": next(self._numbers)} for event in events)

    def _new_response(self) -> Json:
        service, request = self._exchange.service, self._request
        body, sampling = request.body, self.reader.request.sampling
        return {
            "id": f"resp_{secrets.token_hex(16)}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": service.model_name,
            "output": [],
            "usage": None,
            "seed": sampling.seed,
            "system_fingerprint": service.model.fingerprint,
            **{name: getattr(body, name) for name in _REPEATED},
            "background": False,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "reasoning": {"effort": body.reasoning and body.reasoning.effort, "summary": None},
            "store": request.is_stored,
            "temperature": sampling.temperature,
            "text": {"format": request.format},
            "tool_choice": body.tool_choice or "auto",
            "tools": request.toolbox.declared,
            "top_logprobs": body.top_logprobs or 0,
            "top_p": sampling.top_p if body.top_p is None else body.top_p,
            "truncation": body.truncation or "disabled",
        }
