"""Answers `/v1/chat/completions`."""

from collections import defaultdict

from lockstep.api.answers import Part
from lockstep.api.requests import Conventions
from lockstep.api.turns import Turn, TurnPart, call_id
from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError
from lockstep.server.bodies import Json
from lockstep.server.choices import check_counts, choice_readers
from lockstep.server.errors import invalid
from lockstep.server.exchange import Exchange
from lockstep.server.openai.answering import Answer
from lockstep.server.openai.common import check_alternatives, describe_token, sampling_params
from lockstep.server.openai.conversations import is_from_text_generation, read_conversation
from lockstep.server.openai.schemas import (
    Alternative,
    ChatChoice,
    ChatLogprobs,
    ChatToken,
    ReasoningTokens,
    Usage,
)
from lockstep.server.openai.scores import prompt_logprobs, token_namer
from lockstep.text.conversation import Delta

_check = Checker(RequestError)


class ChatCompletionAnswer(Answer[TurnPart]):
    PATH = "/v1/chat/completions"
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, exchange: Exchange, values: Json) -> None:
        service = self._service = exchange.service
        body, conversation = read_conversation(exchange, values)
        check_alternatives(service, "top_logprobs", body.top_logprobs)
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs needs logprobs to be true", "top_logprobs")
        max_tokens = body.max_tokens
        if body.max_completion_tokens is not None:
            max_tokens = _check.integer("max_completion_tokens", body.max_completion_tokens, 0)
        params = sampling_params(service, body, max_tokens=max_tokens, logprobs=body.top_logprobs)
        check_counts(service.settings, 1, params.n)
        turn = Turn(service.builder, service.model, conversation)
        exchange.reported_date = turn.date
        conventions = Conventions(
            exchange.cache_salt(body.cache_salt), grammar=turn.grammar, tiles=turn.tiles
        )
        readers = choice_readers(exchange, [turn.prompt], params, conventions)
        super().__init__(exchange, body, [turn.reader(reader) for reader in readers])
        self._body = body
        self._token_bytes, self._name = service.token_bytes, token_namer(service, body)
        self._custom_tools = {tool.name for tool in conversation.tools if tool.is_custom}
        # The text-generation client needs a role in every delta, and fails on [DONE].
        self._is_text_generation = is_from_text_generation(values)
        self.ends_with_done = not self._is_text_generation

    def _begin(self) -> None:
        super()._begin()
        # For each choice, this maps an item's number to its index among the tool calls.
        self._calls: defaultdict[int, dict[int, int]] = defaultdict(dict)
        self._num_reasoning_tokens = 0

    def _count(self, pieces: list[TurnPart]) -> None:
        super()._count(pieces)
        self._num_reasoning_tokens += sum(piece.num_reasoning_tokens for piece in pieces)

    def part_of(self, piece: TurnPart) -> Part:
        return piece.part

    def choice(self, index: int, piece: TurnPart) -> ChatChoice:
        part = piece.part
        choice = ChatChoice(index=index, logprobs=None, finish_reason=part.finish_reason)
        choice["delta" if self.is_streamed else "message"] = self._message(index, piece)
        if part.finish_reason == "stop" and self._calls[index] and not piece.is_cut_off:
            choice["finish_reason"] = "tool_calls"
        if self._body.logprobs:
            choice["logprobs"] = ChatLogprobs(
                content=[
                    ChatToken(
                        **self._describe(token_id, logprob),
                        top_logprobs=[self._describe(*x) for x in alternatives],
                    )
                    for token_id, logprob, alternatives in part.tokens
                ]
            )
        if self._body.return_token_ids:
            choice["token_ids"] = [token.token_id for token in part.tokens]
        return choice

    def extras(self, part: Part) -> Json:
        extras: Json = {}
        if self._body.return_token_ids and part.is_first:
            extras["prompt_token_ids"] = part.request.prompt
        count = self._body.prompt_logprobs
        if count is not None and part.is_first and part.request.sampling.choice_index == 0:
            extras["prompt_logprobs"] = prompt_logprobs(self._service, part, count)
        return extras

    def usage(self) -> Usage:
        usage = super().usage()
        if count := self._num_reasoning_tokens:
            usage["completion_tokens_details"] = ReasoningTokens(reasoning_tokens=count)
        return usage

    def _describe(self, token_id: int, logprob: float) -> Alternative:
        described = describe_token(self._token_bytes, token_id, logprob)
        if self._body.return_tokens_as_token_ids:
            described["token"] = self._name(token_id)
        return described

    def _message(self, index: int, piece: TurnPart) -> Json:
        part = piece.part
        calls = [self._call(index, part, delta) for delta in piece.deltas if delta.kind == "call"]
        message: Json = {"role": "assistant"} if part.is_first or self._is_text_generation else {}
        message["content"] = None if self._calls[index] and not part.text else part.text
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if self._is_text_generation and self.is_streamed:
            message["tool_calls"] = next(iter(calls), None)
        elif calls:
            message["tool_calls"] = calls
        return message

    def _call(self, index: int, part: Part, delta: Delta) -> Json:
        """Returns a tool call's delta. Clients join the strings, so only the first has the name."""
        indices = self._calls[index]
        is_new = delta.item not in indices
        place = indices.setdefault(delta.item, len(indices))
        is_custom = delta.name in self._custom_tools
        kind, key = ("custom", "input") if is_custom else ("function", "arguments")
        call: Json = {"index": place} if self.is_streamed else {}
        if is_new or self._is_text_generation:
            call |= {"id": call_id(part.request, delta.item), "type": kind}
            return call | {kind: {"name": delta.name if is_new else None, key: delta.text}}
        return call | {kind: {key: delta.text}}
