"""Builds the grammar of an answer in harmony, and parses one, forgiving a model's mistakes."""

import json
import re
from collections.abc import Collection, Sequence

from lockstep.text.answers.parsing import Kind, Parser
from lockstep.text.answers.rules import (
    Rules,
    arguments_grammar,
    either,
    holding,
    literal,
    restricts_calls,
)
from lockstep.text.conversation import Conversation, Phase, Tool
from lockstep.text.grammars.grammar import Grammar, Notation
from lockstep.text.prompts.harmony import (
    CALL,
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    NAMESPACE,
    RETURN,
    SPECIAL_TOKENS,
    START,
)
from lockstep.text.prompts.messages import TOOL_NAME
from lockstep.text.tokenizers.base import Tokenizer

_KINDS: dict[str, Kind] = {"analysis": "reasoning", "commentary": "text", "final": "text"}
_PHASES: dict[str, Phase] = {"commentary": "commentary", "final": "final_answer"}
_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*({'|'.join(_KINDS)})")
_RECIPIENT = re.compile(rf"(?<![\w=])to=(?!(?:assistant|user|all)\b)({TOOL_NAME.pattern})")
# The start of a header whose author is not the assistant.
_OTHER_AUTHOR = re.compile(
    r"\s*(?:(?:user|system|developer|tool|python|browser|functions)\b"
    r"|(?!assistant)[\w.:/-]+ to=assistant\b)"
)
_HEADER_WORDS = ("assistant", "to=", CONSTRAIN, "json", *_KINDS)
# The longest prefix that can be a header. A special token that is spelt out counts too.
_HEADER = re.compile(
    rf"(?:assistant)?(?:\s*(?:{_CHANNEL.pattern}|{re.escape(CHANNEL)}|to=[\w.:/-]*"
    rf"|{re.escape(CONSTRAIN)}\s*(?:json)?|json(?=\s*(?:[{{<]|$))))*\s*"
)


class HarmonyFormat:
    notation: Notation | None = None

    def __init__(
        self, tokenizer: Tokenizer, conversation: Conversation, prompt: Sequence[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._conversation = conversation
        # Where the prompt leaves off: between messages, in a header, or in a message of this kind.
        boundaries = {tokenizer.added_ids[m]: m for m in (START, MESSAGE, END, CALL, RETURN)}
        places = (i for i in reversed(range(len(prompt))) if prompt[i] in boundaries)
        last, before = next(places, 0), next(places, 0)
        self._is_between = boundaries.get(prompt[last]) not in (START, MESSAGE)
        self._open_kind: Kind | None = None
        if boundaries.get(prompt[last]) == MESSAGE:
            channel = _CHANNEL.search(tokenizer.decode(prompt[before:last]))
            self._open_kind = _KINDS[channel[1]] if channel else "text"

    def parser(self) -> Parser:
        custom_tools = {tool.name for tool in self._conversation.tools if tool.is_custom}
        return _HarmonyParser(self._open_kind, custom_tools)

    def grammar(self) -> Grammar | None:
        conversation = self._conversation
        if self._open_kind == "text":
            return conversation.grammar
        # A call ends the answer, so there is never a second one.
        if conversation.grammar is None and not restricts_calls(conversation):
            return None
        rules = Rules(self._tokenizer)
        start, channel, message, end = map(rules.tag, (START, CHANNEL, MESSAGE, END))
        text = rules.text_without(*(holding(m) for m in SPECIAL_TOKENS if self._is_text(m)))
        author = f'{start} "assistant"'
        rest = rules.rule(f"{text} {end} {author}")
        json_type = rules.rule(f'" "? {rules.tag(CONSTRAIN)} "json" | " json" | " {CONSTRAIN}json"')

        endings = []
        if conversation.tool_choice != "required":
            own = text if conversation.grammar is None else rules.part(conversation.grammar)
            endings.append(f'{channel} "final" {json_type}? {message} {own}')
        if tools := conversation.callable_tools:
            calls = rules.any_of(self._call(rules, tool, text, json_type) for tool in tools)
            # A preamble would become part of the message, which has to match its grammar.
            may_announce = conversation.tool_choice == "auto" and conversation.grammar is None
            preamble = f'({channel} "commentary" {message} {rest})? ' if may_announce else ""
            endings.append(preamble + calls)
        reasoning = rest if self._open_kind else f'({channel} "analysis" {message} {rest})?'
        return rules.grammar(f"{author if self._is_between else ''} {reasoning} {either(endings)}")

    def _call(self, rules: Rules, tool: Tool, text: str, json_type: str) -> str:
        to = literal(f" to={NAMESPACE}{tool.name}")
        channel = f'{rules.tag(CHANNEL)} ("commentary" | "analysis")'
        if not tool.is_custom:
            content = rules.part(arguments_grammar(tool, self._conversation))
        else:
            content = text if tool.grammar is None else rules.part(tool.grammar)
        return f"({channel} {to} | {to} {channel}) {json_type}? {rules.tag(MESSAGE)} {content}"

    def _is_text(self, token: str) -> bool:
        """Returns whether the token is not special, so that a grammar would take it for text."""
        return token not in self._tokenizer.special_ids


class _HarmonyParser(Parser):
    tags = SPECIAL_TOKENS
    end_tags = (END, CALL, RETURN)

    def __init__(self, open_kind: Kind | None, custom_tools: Collection[str]) -> None:
        super().__init__()
        self._custom_tools = custom_tools
        self._header: list[str] | None = None if open_kind else []  # None: in the message's content
        self._kind = open_kind  # None: this message's channel is unknown
        self._phase: Phase | None = None
        self._has_author = False  # this header follows <|start|>
        self._arguments: list[str] | None = None  # of the function call that is being read
        # Text of no known channel. It is reasoning if a proper message follows, or else the answer.
        self._strays: list[str] = []
        self._has_answered = False
        self.is_reasoning = open_kind == "reasoning"

    def add_text(self, text: str) -> None:
        if self.has_ended:
            return
        if self._header is not None:
            self._header.append(text)
        elif self._kind is None:
            self._strays.append(text)
        else:
            self._emit(self._kind, text, self._phase)
            if self._arguments is not None:
                self._arguments.append(text)

    def add_tag(self, tag: str) -> None:
        if self.has_ended:
            return
        if tag in (RETURN, CALL):
            self._end_message(is_closed=tag == CALL)
            self._end_answer()
        elif tag in (START, END):
            self._end_message()
            self._has_author = tag == START
        elif self._header is None:
            if tag == CHANNEL:  # a new message that lacks its start
                self._end_message()
                self.add_text(tag)
        elif tag == MESSAGE:
            self._begin_message("".join(self._header))
        else:
            self._header.append(tag)

    def finish(self, is_cut: bool) -> None:
        if not self.has_ended:
            self._end_message(is_closed=False, is_cut=is_cut)
            self._end_answer()

    def _end_answer(self) -> None:
        if not (self._has_answered or self.has_ended):
            self._emit("text", "".join(self._strays).strip())
        self.has_ended = True

    def _begin_message(self, header: str) -> None:
        if _OTHER_AUTHOR.match(header):  # the model is making up a result, or the user's reply
            self._end_answer()
            return
        recipient, channel = _RECIPIENT.search(header), _CHANNEL.search(header)
        self._header = self._kind = None
        if recipient or channel or header.strip() in ("", "assistant"):
            self._kind = "call" if recipient else _KINDS[channel[1]] if channel else "text"
            self._emit("reasoning", "".join(self._strays).strip())
            self._strays, self._item = [], None
        self._phase = _PHASES.get(channel[1]) if channel else None
        if recipient:
            self._begin("call", name := recipient[1].removeprefix(NAMESPACE))
            self._arguments = None if name in self._custom_tools else []
        if self._kind in ("text", "call"):
            self._has_answered = True
        self.is_reasoning = self._kind == "reasoning"

    def _end_message(self, *, is_closed: bool = True, is_cut: bool = False) -> None:
        if self._header is not None:
            self._recover("".join(self._header), is_cut)
        if self._kind == "call":
            self._end_call(is_closed)
        if self._strays:
            self._strays.append("\n")
        self._header, self._item, self.is_reasoning = [], None, False
        self._has_author = False

    def _end_call(self, is_closed: bool) -> None:
        """Ends the call and the answer, since more would rest on a result that has not come."""
        if self._arguments is not None:
            arguments = "".join(self._arguments)
            self.is_cut_off = not (is_closed or _is_json(arguments))
            if is_closed and not arguments.strip():
                self._emit("call", "{}")
        self._end_answer()

    def _recover(self, text: str, is_cut: bool) -> None:
        """Splits a message that lacks <|message|> into its header and its content."""
        if self._has_author and _OTHER_AUTHOR.match(text):
            self._end_answer()
            return
        match = _HEADER.match(text)
        assert match is not None
        header, content = match[0], text[match.end() :]
        if is_cut and any(word.startswith(content) for word in _HEADER_WORDS):
            return
        if not (content or _RECIPIENT.search(header)):
            return
        if _RECIPIENT.search(header) or _CHANNEL.search(header):
            self._begin_message(header)
        else:
            self._header = self._kind = None
        self.add_text(content)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
