"""Writes one message, whole or as a stream of events."""

import copy
from collections.abc import AsyncIterator, Sequence
from typing import ClassVar

from starlette.responses import Response

from lockstep.api.answers import Reader
from lockstep.api.requests import Conventions
from lockstep.api.turns import Turn, TurnPart
from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError
from lockstep.server.anthropic.content import Content
from lockstep.server.anthropic.errors import error_body
from lockstep.server.anthropic.request import read_conversation
from lockstep.server.anthropic.schemas import MessageUsage, StopReason
from lockstep.server.bodies import Json
from lockstep.server.choices import choice_readers
from lockstep.server.exchange import Exchange
from lockstep.server.openai.common import sampling_params
from lockstep.server.run import Run
from lockstep.server.wire import encode, named_events

_check = Checker(RequestError)


class MessageAnswer:
    PATH: ClassVar[str] = "/v1/messages"

    def __init__(self, exchange: Exchange, values: Json) -> None:
        service = exchange.service
        body, conversation = read_conversation(exchange, values)
        given = [] if body.stop_sequences is None else body.stop_sequences
        body.stop = [
            _check.text("an entry of stop_sequences", stop)
            for stop in _check.items("stop_sequences", given)
        ]
        params = sampling_params(service, body, max_tokens=body.max_tokens)
        turn = Turn(service.builder, service.model, conversation)
        salt = exchange.cache_salt(body.cache_salt)
        conventions = Conventions(
            salt, grammar=turn.grammar, lowers_max_tokens=True, tiles=turn.tiles
        )
        (parts,) = choice_readers(exchange, [turn.prompt], params, conventions)
        self.readers: Sequence[Reader[TurnPart]] = [turn.reader(parts)]
        self.is_streamed = bool(body.stream)
        self._exchange, self._body, self._request = exchange, body, parts.request
        self._stops = params.stop
        self._envelope: Json = {
            "id": f"msg_{exchange.id}",
            "type": "message",
            "role": "assistant",
            "model": service.model_name,
            "seed": parts.request.sampling.seed,
            "system_fingerprint": service.model.fingerprint,
        }
        if turn.date is not None:
            self._envelope["date"] = turn.date
        if body.return_token_ids:
            self._envelope["prompt_token_ids"] = turn.prompt

    def whole(self, pieces: list[TurnPart]) -> Response:
        return self._exchange.respond(self._message(*pieces))

    def transcribe(self, pieces: list[TurnPart]) -> bytes:
        return encode(copy.copy(self)._message(*pieces))  # `whole` may still be running

    async def stream(self, run: Run[TurnPart]) -> AsyncIterator[bytes]:
        self._begin()
        has_started = False
        try:
            async for pieces in run.batches():
                events = []
                if not has_started:  # only the first token tells how much of the prompt was cached
                    events.append(self._start(pieces[0].part.num_cached_tokens if pieces else 0))
                    has_started = True
                for piece in pieces:
                    events += self._read(piece)
                    if piece.part.finish_reason is not None:
                        ending = {"delta": self._ending(piece), **self._totals(piece)}
                        events += [{"type": "message_delta", **ending}, {"type": "message_stop"}]
                yield named_events(events if pieces else [*events, {"type": "ping"}])
        except Exception as error:
            yield named_events([error_body(self._exchange.fail(error))])

    def _begin(self) -> None:
        """Resets the state that writing the answer changes."""
        self._content = Content(self._request, self._exchange.service.settings.max_json_depth)
        self._token_ids: list[int] = []
        self._num_reasoning_tokens = 0

    def _read(self, piece: TurnPart) -> list[Json]:
        self._token_ids += [token.token_id for token in piece.part.tokens]
        self._num_reasoning_tokens += piece.num_reasoning_tokens
        events = [event for delta in piece.deltas for event in self._content.add(delta)]
        return events if piece.part.finish_reason is None else events + self._content.close()

    def _message(self, whole: TurnPart) -> Json:
        self._begin()
        self._read(whole)
        content = {"content": self._content.blocks}
        return self._envelope | content | self._ending(whole) | self._totals(whole)

    def _start(self, num_cached_tokens: int) -> Json:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._envelope | empty | {"usage": self._usage(num_cached_tokens)}
        return {"type": "message_start", "message": message}

    def _ending(self, last: TurnPart) -> Json:
        reason: StopReason = "end_turn"
        stop = None
        if last.part.finish_reason == "length":
            is_full = self._request.max_tokens < (self._body.max_tokens or 0)
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif not last.is_cut_off and any(x["type"] == "tool_use" for x in self._content.blocks):
            reason = "tool_use"
        elif stop := self._stop_sequence(last):
            reason = "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _stop_sequence(self, last: TurnPart) -> str | None:
        """Returns the request's stop string that ended the answer. It may be a special token."""
        special_ids = self._exchange.service.model.tokenizer.special_ids
        for stop in self._stops:
            if stop == last.stop_string or special_ids.get(stop) == self._token_ids[-1]:
                return stop
        return None

    def _totals(self, last: TurnPart) -> Json:
        ids = {"token_ids": self._token_ids} if self._body.return_token_ids else {}
        return {"usage": self._usage(last.part.num_cached_tokens), **ids}

    def _usage(self, num_cached_tokens: int) -> MessageUsage:
        return MessageUsage(
            input_tokens=len(self._request.prompt) - num_cached_tokens,
            cache_read_input_tokens=num_cached_tokens,
            cache_creation_input_tokens=0,
            output_tokens=len(self._token_ids),
            output_tokens_details={"thinking_tokens": self._num_reasoning_tokens},
        )


def as_if_uncached(message: Json) -> Json:
    """Returns a message with its whole prompt in `input_tokens`, and any other JSON as it is."""
    match message.get("usage"):
        case {"input_tokens": int(computed), "cache_read_input_tokens": int(cached)}:
            counts = {"input_tokens": computed + cached, "cache_read_input_tokens": 0}
            return message | {"usage": message["usage"] | counts}
    return message
