"""One turn of a conversation: its prompt, its grammar, and the reading of its answers."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from lockstep.api.answers import ChoiceReader, Part, PartReader
from lockstep.api.images import ChatPrompt
from lockstep.api.params import SamplingParams, grammar_of
from lockstep.api.requests import RequestBuilder
from lockstep.api.results import Completion, ToolCall
from lockstep.engine.request import Request, Tile, TokenScore, Update
from lockstep.loading.model import Model
from lockstep.text.answers.parsing import Parser, merge
from lockstep.text.answers.tool_schemas import enforceable_grammar
from lockstep.text.conversation import Conversation, Delta
from lockstep.text.detokenizer import Detokenizer, StopFinder
from lockstep.text.grammars.grammar import Grammar


class TurnPart(NamedTuple):
    """A piece of an assistant's turn, parsed into text, reasoning and tool calls."""

    part: Part  # it has every token, but only the message's text
    deltas: list[Delta]
    num_reasoning_tokens: int  # among this part's tokens
    reasoning: str  # as in the part's text, a line break separates two items
    is_cut_off: bool  # the answer has ended inside a tool call
    stop_string: str | None  # that has ended the answer


def parts_in(piece: object) -> Iterator[Part]:
    """Yields the `Part`s in any reader's piece or list of pieces. Beams and scores have none."""
    match piece:
        case Part():
            yield piece
        case TurnPart():
            yield piece.part
        case list():
            for one in piece:
                yield from parts_in(one)


class Turn:
    """The assistant's next turn in a conversation: its prompt, grammar and parser."""

    def __init__(self, builder: RequestBuilder, model: Model, conversation: Conversation) -> None:
        template = model.chat_template
        date = conversation.date or template.default_date
        conversation = replace(conversation, date=date)
        self._written = ChatPrompt(model, conversation, builder.check_text_length)
        self._answers, self._count_memory = self._written.answers, builder.count_memory
        # The answer reports the date if the prompt depends on it.
        self.date = date.isoformat()[:10] if template.reads_date else None
        self._model = model
        self._compiler, self._conversation = builder.grammars, conversation
        self.prompt = builder.prompt_ids(self._written.ids)

    @cached_property
    def tiles(self) -> tuple[Tile, ...]:
        return self._written.tiles(self._count_memory)

    @cached_property
    def grammar(self) -> Grammar | None:
        return enforceable_grammar(self._answers, self._conversation, self._compiler)

    def reader(self, parts: PartReader) -> "TurnReader":
        """Returns a reader to use in place of `parts`, which also parses the answer."""
        is_free = self._conversation.grammar is None and grammar_of(parts.params) is None
        return TurnReader(self._model, parts, self._answers.parser(), is_free)


class TurnReader:
    """Parses an answer. Stop strings end only the message, and not reasoning or a tool call."""

    def __init__(self, model: Model, parts: PartReader, parser: Parser, is_free: bool) -> None:
        """Applies stop strings only if the message `is_free` of a grammar, which they break."""
        self.request = parts.request
        tokenizer, params = model.tokenizer, parts.params
        self._silent_ids = parts.silent_ids
        self._ignores_ends = params.ignore_eos
        self._parser = parser
        self._tags = {tokenizer.added_ids[tag]: tag for tag in parser.tags}
        self._detokenizer = Detokenizer(
            tokenizer, keep_special_tokens=not params.skip_special_tokens
        )
        self._stops = StopFinder(params.stop if is_free else (), params.include_stop_str_in_output)
        self._last_text: Delta | None = None  # the stop finder may hold back more of its item
        self._last_kind = ""
        self._last_items: dict[str, int] = {}  # the latest item of each kind
        self._num_tokens = self._num_cached_tokens = 0

    def read(self, update: Update) -> TurnPart:
        if is_first := self._num_tokens == 0:
            self._num_cached_tokens = update.num_cached_tokens
        tokens: list[TokenScore] = []
        deltas: list[Delta] = []
        num_reasoning_tokens = 0
        for token in update.tokens:
            tokens.append(token)
            self._num_tokens += 1
            was_reasoning = self._parser.is_reasoning
            self._parse(token.token_id)
            if was_reasoning or self._parser.is_reasoning:
                num_reasoning_tokens += 1
            deltas += self._until_stop()
            if self._has_stopped():
                break
        finish_reason = "stop" if self._has_stopped() else update.finish_reason
        if finish_reason is not None and not self._stops.has_stopped:
            self._parser.add_text(self._detokenizer.flush())
            self._parser.finish(is_cut=finish_reason == "length")
            deltas += self._until_stop() + self._rest_of_text()
        deltas = [delta for delta in merge(deltas) if delta.text or delta.kind == "call"]
        part = Part(
            self.request,
            self._text_of("text", deltas),
            tokens,
            "stop" if self._stops.has_stopped else finish_reason,
            is_first,
            update.prompt_scores,
            self._num_cached_tokens,
        )
        ends_in_call = part.finish_reason == "length" and self._last_kind == "call"
        is_cut_off = self._parser.is_cut_off or ends_in_call
        reasoning = self._text_of("reasoning", deltas)
        return TurnPart(
            part, deltas, num_reasoning_tokens, reasoning, is_cut_off, self._stops.found
        )

    @staticmethod
    def is_last(piece: TurnPart) -> bool:
        return piece.part.finish_reason is not None

    @staticmethod
    def join(pieces: Sequence[TurnPart]) -> TurnPart:
        return TurnPart(
            PartReader.join([piece.part for piece in pieces]),
            merge([delta for piece in pieces for delta in piece.deltas]),
            sum(piece.num_reasoning_tokens for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            pieces[-1].is_cut_off,
            pieces[-1].stop_string,
        )

    def _has_stopped(self) -> bool:
        """Returns whether the answer has ended, though the engine may still be generating."""
        may_end = not self._ignores_ends and self._num_tokens > self.request.sampling.min_tokens
        return self._stops.has_stopped or (may_end and self._parser.has_ended)

    def _parse(self, token_id: int) -> None:
        if token_id in self._silent_ids and self._tags.get(token_id) not in self._parser.end_tags:
            return
        if token_id in self._tags:
            self._parser.add_text(self._detokenizer.flush())
            self._parser.add_tag(self._tags[token_id])
        else:
            self._parser.add_text(self._detokenizer.add(token_id))

    def _until_stop(self) -> list[Delta]:
        deltas = []
        for delta in self._parser.take():
            if self._last_text is not None and self._last_text.item != delta.item:
                deltas += self._rest_of_text()
            if delta.kind == "text":
                may_stop = self._num_tokens > self.request.sampling.min_tokens
                text = self._stops.add(delta.text, may_stop=may_stop)
                delta = self._last_text = delta._replace(text=text)
            deltas.append(delta)
            self._last_kind = delta.kind
            if self._stops.has_stopped:
                break
        return deltas

    def _rest_of_text(self) -> list[Delta]:
        last, self._last_text = self._last_text, None
        return [] if last is None else [last._replace(text=self._stops.flush())]

    def _text_of(self, kind: str, deltas: list[Delta]) -> str:
        text = ""
        for delta in deltas:
            if delta.kind == kind:
                if self._last_items.get(kind, delta.item) != delta.item:
                    text += "\n"
                text += delta.text
                self._last_items[kind] = delta.item
        return text


class ChatChoiceReader(ChoiceReader):
    def __init__(
        self, model: Model, request: Request, prompt_index: int, params: SamplingParams, turn: Turn
    ) -> None:
        super().__init__(model, request, prompt_index, params)
        self._turn, self._date = turn.reader(self._parts), turn.date
        self._calls: list[Delta] = []

    def read(self, update: Update) -> Completion:
        piece = self._turn.read(update)
        completion = self._completion(piece.part, update)
        self._calls += [delta for delta in piece.deltas if delta.kind == "call"]
        calls = [
            ToolCall(id=call_id(self.request, call.item), name=call.name, arguments=call.text)
            for call in (merge(self._calls) if self.is_last(completion) else [])
        ]
        return replace(completion, reasoning=piece.reasoning, tool_calls=calls, date=self._date)


def call_id(request: Request, item: int) -> str:
    """Returns a tool call's id, which is a hash so that a repeated run gives the same one."""
    key = request.sampling.seed, request.sampling.choice_index, item, list(request.prompt)
    return f"call_{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"
