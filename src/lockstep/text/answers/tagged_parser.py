"""Takes apart an answer in the Hermes, Llama 3 or Mistral format.

What may be a call is held back until it names a tool and its arguments begin. If it never gets so
far, it is text, unless the answer was cut short there.
"""

import itertools
import json
import re
from collections.abc import Collection
from dataclasses import replace

from lockstep.text.answers.parsing import Parser
from lockstep.text.answers.symbols import MismatchError, Step, SymbolParser
from lockstep.text.answers.tagged import ARGUMENTS, CALL_END, CALL_ID, INPUT, Calls, Expected
from lockstep.text.answers.tagged_grammar import needs_grammar, tagged_grammar
from lockstep.text.conversation import Tool
from lockstep.text.grammars.grammar import Grammar
from lockstep.text.tokenizers.base import Tokenizer

_IN_NAME = re.compile(r"[\w.:/-]").fullmatch


class TaggedFormat:
    def __init__(self, tokenizer: Tokenizer, expected: Expected) -> None:
        self._tokenizer = tokenizer
        self._expected = expected

    def grammar(self, loose_tools: Collection[str] = ()) -> Grammar | None:
        conversation = self._expected.conversation.loosened(loose_tools)
        return tagged_grammar(self._tokenizer, replace(self._expected, conversation=conversation))

    def parser(self) -> Parser:
        return _TaggedParser(self._tokenizer, self._expected)


class _TaggedParser(SymbolParser):
    def __init__(self, tokenizer: Tokenizer, expected: Expected) -> None:
        self._expected = expected
        self._tools = expected.tools
        self._is_constrained = needs_grammar(expected)
        self._is_called = False  # the call that is being read has been reported
        self._is_announced = False  # it has a tag before it, or has named a tool
        self.is_reasoning = expected.is_thinking
        tags = list(expected.thinking[:2]) if expected.thinking else []
        if self._tools:
            more = {Calls.HERMES: [CALL_END], Calls.LLAMA: []}
            tags += [expected.calls.opener, *more.get(expected.calls, [CALL_ID, ARGUMENTS])]
        super().__init__(tokenizer, tags)

    def _answer(self) -> Step[None]:
        if (thinking := self._expected.thinking) is not None:
            yield from self._reasoning(*thinking)
        calls, conversation = self._expected.calls, self._expected.conversation
        # Text that has a grammar is never broken up, and Llama's calls stand alone.
        calls_come_first = conversation.grammar is not None or calls is Calls.LLAMA
        openers = (calls.opener, "{") if calls is Calls.LLAMA else (calls.opener,)
        while self._tools and (symbol := (yield from self._ahead())):
            self._is_called = self._is_announced = False
            if symbol not in openers:
                self._next()
            elif (yield from self._calls()):
                continue
            follows_call = self._item is not None and self._item.kind == "call"
            is_due = follows_call or conversation.tool_choice == "required"
            if self._is_cut and (self._is_announced or is_due):
                return  # all that is left is the start of a call
            if follows_call:
                self._held = [self._release().lstrip()]
            self._emit("text", self._release())
            if calls_come_first:
                break
        while (yield from self._peek()):
            self._next()
            self._emit("text", self._release())
        if self._item is None or self._item.kind != "call":
            self._emit("text", self._release())

    def _reasoning(self, opener: str, closer: str, gap: str) -> Step[None]:
        has_grammar = self._expected.conversation.grammar is not None
        if not self.is_reasoning and not (yield from self._accept(opener)):
            return
        self.is_reasoning = True
        yield from self._ahead()
        self._release()
        while (yield from self._ahead()) not in (closer, ""):
            self._next()
            self._emit("reasoning", self._release())
        yield from self._accept(closer)
        self.is_reasoning = False
        if has_grammar:  # any more white space is the text's own
            for character in gap:
                if (yield from self._peek()) == character:
                    self._next()
        else:
            yield from self._ahead()
        self._release()

    def _calls(self) -> Step[bool]:
        """Reads from an opener on. Says whether all that it read was calls."""
        calls = self._expected.calls
        self._is_announced = yield from self._accept(calls.opener)
        try:
            if calls is Calls.HERMES or calls is Calls.LLAMA:
                yield from self._object()
            elif (yield from self._accept("[")):  # models write either form, whatever the template
                yield from self._list()
            else:
                yield from self._named()
        except MismatchError:
            if not self._is_called:
                return False
        self._release()
        while (yield from self._ahead()) in ("}", "]"):  # a list's end, or one too many
            self._next()
            self._release()
        if (yield from self._accept(CALL_END if calls is Calls.HERMES else ";")):
            self._release()
        elif self._is_cut and CALL_END.startswith("".join(self._symbols)):
            yield from self._span(len)
            self._release()
        return True

    def _list(self) -> Step[None]:
        yield from self._object()
        while True:
            self._release()
            if not (yield from self._accept(",")):
                return
            self._release()
            self._is_called = False
            yield from self._object()

    def _named(self) -> Step[None]:
        tool = self._tools.get((yield from self._span(_IN_NAME)))
        if (yield from self._accept(CALL_ID)):
            yield from self._span(_IN_NAME)
        if tool is None or not (yield from self._accept(ARGUMENTS)):
            raise MismatchError
        if tool.grammar is not None:
            yield from self._bare_input(tool)
        else:
            yield from self._arguments(tool)

    def _object(self) -> Step[None]:
        yield from self._expect("{")
        tool: Tool | None = None
        early: list[str] | None = None  # arguments that came before the name
        for place in itertools.count():
            key = yield from self._whole_string() if self._is_called else self._word()
            yield from self._expect(":")
            if self._is_called:
                yield from self._value(len)
            elif key == "name":
                tool = yield from self._tool()
            elif tool is None and self._is_constrained:
                is_typed = (place, key) == (0, "type") and self._expected.calls is Calls.LLAMA
                if not (is_typed and (yield from self._word()) == "function"):
                    raise MismatchError  # the grammar saw no call in this
            elif tool is not None and tool.grammar is not None and key == INPUT:
                if (yield from self._peek()) == "\n":
                    self._next()
                return (yield from self._bare_input(tool))
            elif key in ("arguments", "parameters") and tool is not None:
                yield from self._arguments(tool)
            elif key in ("arguments", "parameters"):
                early = []
                yield from self._value(early.append)
            elif key in ("type", "id"):
                yield from self._value(len)
            else:
                raise MismatchError
            if not (yield from self._accept(",")):
                break
        yield from self._expect("}")
        if not self._is_called:
            # With no tag before it, a name alone is only data.
            if tool is None or (early is None and self._expected.calls is Calls.LLAMA):
                raise MismatchError
            self._report_whole(tool, "".join(early or "{}"))

    def _tool(self) -> Step[Tool]:
        if (tool := self._tools.get((yield from self._word()))) is None:
            raise MismatchError
        self._is_announced = True
        return tool

    def _word(self) -> Step[str]:
        """A string with no escapes, which is how a grammar would know it."""
        yield from self._expect('"')
        word = yield from self._span(_IN_NAME)
        if (yield from self._peek()) != '"':
            raise MismatchError
        self._next()
        return word

    def _arguments(self, tool: Tool) -> Step[None]:
        if (first := (yield from self._ahead())) not in ("{", '"'):
            raise MismatchError
        self._report(tool)
        try:
            # A string has been encoded once too often.
            yield from self._string(self._add_to_call) if first == '"' else self._inside_call(tool)
        except MismatchError:
            self.is_cut_off = not self._symbols[0]
            raise

    def _inside_call(self, tool: Tool) -> Step[None]:
        if not tool.is_custom:
            return (yield from self._value(self._add_to_call))
        self._release()
        self._next()
        is_usual = (
            (yield from self._ahead()) == '"'
            and (yield from self._whole_string()) == INPUT
            and (yield from self._accept(":"))
            and (yield from self._ahead()) == '"'
        )
        if is_usual:
            yield from self._string(self._add_to_call)
        else:  # then the JSON itself is the input
            self._add_to_call(self._release())
        yield from self._value(len if is_usual else self._add_to_call, depth=1)

    def _bare_input(self, tool: Tool) -> Step[None]:
        self._report(tool)
        while (yield from self._peek()):
            self._add_to_call(self._next())

    def _report(self, tool: Tool) -> None:
        self._begin("call", tool.name)
        self._is_called = True

    def _report_whole(self, tool: Tool, arguments: str) -> None:
        try:
            value = json.loads(arguments)
        except (ValueError, RecursionError):
            raise MismatchError from None
        if not isinstance(value, dict):
            raise MismatchError
        if tool.is_custom and isinstance(text := value.get(INPUT, None if value else ""), str):
            arguments = text.encode(errors="replace").decode()
        self._report(tool)
        self._add_to_call(arguments)

    def _add_to_call(self, text: str) -> None:
        self._emit("call", text)
