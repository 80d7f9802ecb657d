"""Reads calls in any `CallFormat`."""

import itertools
import json
import re
from dataclasses import dataclass, field

from lockstep.text.answers.pair_parser import PairParser
from lockstep.text.answers.symbols import MismatchError, Step
from lockstep.text.answers.syntax import NAME, Syntax
from lockstep.text.answers.tagged import (
    ARGUMENTS,
    CALL_END,
    CALL_ID,
    INPUT,
    Expected,
    Shape,
)
from lockstep.text.answers.tagged_grammar import needs_grammar
from lockstep.text.conversation import Tool
from lockstep.text.tokenizers.base import Tokenizer

_IN_NAME = re.compile(r"[\w.:/-]").fullmatch


class EndOfAnswerError(Exception):
    """Raised where the answer ends although the model goes on, as when it repeats a call."""


@dataclass
class Call:
    tool: Tool
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False
    is_shown: bool = False

    @property
    def key(self) -> tuple[str, str]:
        """Returns a key that is equal for calls that differ only in how their JSON is written."""
        text = "".join(self.pieces)
        value = None if self.tool.is_custom else _as_object(text)
        return self.tool.name, text if value is None else json.dumps(value, sort_keys=True)

    @property
    def is_valid(self) -> bool:
        text = "".join(self.pieces)
        return self.is_whole and (self.tool.is_custom or _as_object(text) is not None)


class CallParser(PairParser):
    def __init__(self, tokenizer: Tokenizer, expected: Expected, tags: list[str]) -> None:
        self._expected = expected
        self._tools = expected.tools
        self._is_constrained = needs_grammar(expected)
        self._is_called = False  # the current call has reached its arguments
        self._is_announced = False  # the current call has an opener, or has named a tool
        self._made: dict[tuple[str, str], Call] = {}  # by key
        self._called_names: set[str] = set()
        calls = expected.calls
        # A grammar would not have checked a call that lacks its opener.
        strays = [calls.stray_opener] if calls.stray_opener and not self._is_constrained else []
        self._call_openers = (*calls.openers, *strays)
        if calls.pairs is not None:
            self._pairs = calls.pairs
        if self._tools:
            tags = [*tags, *self._call_openers, *calls.inner_tags]
        super().__init__(tokenizer, tags, calls.pieces if self._tools or calls.addressing else ())

    def _calls(self) -> Step[bool]:
        """Reads from an opener on, and returns whether all that it read was calls."""
        calls = self._expected.calls
        self._is_called = False
        self._is_announced = has_tag = yield from self._openers()
        try:
            if calls.syntax is not None:
                yield from self._written_calls(calls.syntax)
            # Models write a list or a single call, whichever their template has.
            elif calls.shape in (Shape.LIST, Shape.NAMED) and (yield from self._accept("[")):
                yield from self._list()
            elif ARGUMENTS in calls.inner_tags:
                yield from self._named()
            else:
                yield from self._object(has_tag=has_tag and calls.shape is not Shape.BARE)
        except MismatchError:
            if not self._is_called:
                return False
        self._release()
        if calls.syntax is not None:
            return True
        while (yield from self._ahead()) in ("}", "]"):  # a list's end, or one too many
            self._next()
            self._release()
        if (yield from self._accept(calls.closer or ";")):
            self._release()
        elif self._is_cut and (calls.closer or CALL_END).startswith("".join(self._symbols)):
            yield from self._span(len)
            self._release()
        return True

    def _openers(self) -> Step[bool]:
        """Reads an opener, and returns whether there was one. Granite may write both of its own."""
        openers = self._expected.calls.openers
        unread = set(openers)
        while unread and (symbol := (yield from self._ahead())) in unread:
            unread.remove(symbol)
            self._next()
        return len(unread) < len(openers)

    def _written_calls(self, syntax: Syntax) -> Step[None]:
        if not (yield from self._phrase(syntax.start)):
            raise MismatchError
        while True:
            yield from self._written_call()
            self._release()
            if not (yield from self._is_at(syntax.end)):
                yield from self._phrase(syntax.between or ())
            is_last = (yield from self._is_at(syntax.end)) or syntax.between is None
            if is_last or not self._symbols[0]:
                yield from self._phrase(syntax.end)
                return
            self._release()
            self._is_called = False

    def _written_call(self) -> Step[None]:
        syntax, name = self._expected.calls.syntax, ""
        assert syntax is not None
        for piece in syntax.head:
            if piece == NAME:
                yield from self._ahead()
                name = yield from self._span(_IN_NAME)
            elif not (yield from self._phrase((piece,))):
                raise MismatchError
        if (tool := self._tools.get(name)) is None:
            raise MismatchError
        self._is_announced, pairs = True, syntax.pairs
        if tool.grammar is not None:
            key = pairs.up_to_string(INPUT) if pairs else ()
            if not ((yield from self._phrase(key)) and (yield from self._mark("\n"))):
                raise MismatchError
            return (yield from self._bare_input(tool))
        if pairs is None:
            yield from self._arguments(tool)
        elif (yield from self._is_at_pair(syntax.tail)) or (yield from self._is_at(syntax.tail)):
            yield from self._call_from(tool, self._read_pairs(self._add_to_call, tool, syntax.tail))
        else:
            raise MismatchError
        yield from self._phrase(syntax.tail)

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

    def _object(self, has_tag: bool = True) -> Step[None]:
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
                is_typed = (place, key) == (0, "type") and self._expected.calls.shape is Shape.BARE
                if not (is_typed and (yield from self._word()) == "function"):
                    raise MismatchError  # the grammar took this for text, and did not check it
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
            if tool is None or (early is None and not has_tag):
                raise MismatchError
            self._whole_call(tool, "".join(early or "{}"))

    def _tool(self) -> Step[Tool]:
        if (tool := self._tools.get((yield from self._word()))) is None:
            raise MismatchError
        self._is_announced = True
        return tool

    def _word(self) -> Step[str]:
        """Reads a JSON string with no escapes, which is the only spelling that a grammar allows."""
        yield from self._expect('"')
        word = yield from self._span(_IN_NAME)
        if (yield from self._peek()) != '"':
            raise MismatchError
        self._next()
        return word

    def _arguments(self, tool: Tool) -> Step[None]:
        if (first := (yield from self._ahead())) not in ("{", '"'):
            raise MismatchError
        # Arguments that come as a string were JSON-encoded twice.
        steps = self._string(self._add_to_call) if first == '"' else self._inside_call(tool)
        yield from self._call_from(tool, steps)

    def _call_from(self, tool: Tool, arguments: Step[None]) -> Step[None]:
        self._begin_call(tool)
        try:
            yield from arguments
        except MismatchError:
            self._end_call(is_whole=False)
            self.is_cut_off = self._call.is_shown and not self._symbols[0]
            raise
        self._end_call()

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
        self._begin_call(tool)
        while (yield from self._peek()):
            self._add_to_call(self._next())
        self._end_call(is_whole=not self._is_cut)

    def _whole_call(self, tool: Tool, arguments: str) -> None:
        if (value := _as_object(arguments)) is None:
            raise MismatchError
        if tool.is_custom and isinstance(text := value.get(INPUT, None if value else ""), str):
            arguments = text.encode(errors="replace").decode()
        self._begin_call(tool)
        self._add_to_call(arguments)
        self._end_call()

    def _begin_call(self, tool: Tool) -> None:
        """Starts a call. A tool's second call may be a repeat, so it waits until it is whole."""
        self._call, self._is_called = Call(tool), True
        if not self.is_reasoning and tool.name not in self._called_names:
            self._show(self._call)

    def _add_to_call(self, text: str) -> None:
        self._call.pieces.append(text)
        if self._call.is_shown:
            self._emit("call", text)

    def _end_call(self, is_whole: bool = True) -> None:
        call = self._call
        call.is_whole = is_whole
        if self._made.setdefault(call.key, call) is not call:
            raise EndOfAnswerError  # a model that has begun to loop seldom stops
        if not (self.is_reasoning or call.is_shown):
            self._show(call)

    def _show(self, call: Call) -> None:
        self._begin("call", call.tool.name)
        self._emit("call", "".join(call.pieces))
        self._called_names.add(call.tool.name)
        call.is_shown = True


def _as_object(text: str) -> dict[str, object] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
