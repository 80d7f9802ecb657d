"""Reads arguments that are keys and values, and turns them into a JSON object as they come."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from lockstep.text.answers.bare_values import (
    ALL_BUT_STRING,
    CONSTANTS,
    FIRST_CHARACTERS,
    literal_types,
)
from lockstep.text.answers.symbols import IN_SCALAR, MismatchError, Sink, Step, SymbolParser
from lockstep.text.answers.syntax import Pairs, Phrase
from lockstep.text.conversation import Tool

_BRACKETS = {"[": "]", "{": "}"}
_JSON_WORDS = {word: words[0] for words in CONSTANTS.values() for word in words}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?").fullmatch
_FRACTION = re.compile(r"-?[0-9]+[.eE]").match


class PairParser(SymbolParser):
    _pairs: Pairs
    _is_constrained: bool
    _call_openers: tuple[str, ...]

    def _read_pairs(self, sink: Sink, tool: Tool, tail: Phrase) -> Step[None]:
        """Reads up to `tail`. Of a custom tool, `sink` gets only the first value, as it stands."""
        pairs = self._pairs
        markup: Sink = len if tool.is_custom else sink
        markup("{")
        types: dict[str, frozenset[str]] = {}
        while (yield from self._is_at_pair(tail)):
            yield from self._phrase(pairs.before_key)
            key = yield from self._key(self._spelling(pairs.after_key[0])[0])
            markup(f"{', ' if types else ''}{_quoted(key)}: ")
            own: Sink = len if tool.is_custom and types else sink
            if key not in types:
                types[key] = literal_types(tool.parameters or {}, key)
            yield from self._pair_value(own, None if tool.is_custom else types[key])
            yield from self._phrase(pairs.separator)
        if not self._symbols[0] and self._is_cut:
            raise MismatchError
        markup("}")

    def _is_at_pair(self, tail: Phrase) -> Step[bool]:
        if self._pairs.before_key:
            return (yield from self._is_at(self._pairs.before_key))
        return len((yield from self._ahead())) == 1 and not (yield from self._is_at(tail))

    def _key(self, end: str) -> Step[str]:
        key = yield from self._span(lambda symbol: len(symbol) == 1 and symbol not in (end, "\n"))
        if self._symbols[0] != end:
            raise MismatchError
        return key.strip()

    def _pair_value(self, sink: Sink, types: frozenset[str] | None) -> Step[None]:
        """Reads from the key's end on. With no `types`, a string is given without JSON's quotes."""
        pairs = self._pairs
        if pairs.after_key_of_string and (yield from self._phrase(pairs.after_key_of_string)):
            tried: frozenset[str] = frozenset()
        elif (yield from self._phrase(pairs.after_key)):
            tried = ALL_BUT_STRING if pairs.after_key_of_string else types or frozenset()
        else:
            raise MismatchError
        if pairs.closer:
            yield from self._mark(pairs.padding)
            self._release()
            if tried and (text := (yield from self._bare_literal(tried))):
                sink(text)
            elif types is None:
                yield from self._bare_string(sink)
            else:
                yield from _as_json(self._bare_string, sink)
        elif types is None and (yield from self._is_at_quote()):
            yield from self._quoted_string(sink)
        else:
            yield from self._literal(sink)

    def _bare_literal(self, types: frozenset[str]) -> Step[str]:
        """Returns a value of one of the types as JSON, or else "" with what it has read held."""
        first, pieces = (yield from self._ahead()), list[str]()
        if len(first) == 1 and any(first in FIRST_CHARACTERS[name] for name in types):
            with suppress(MismatchError):
                yield from self._literal(pieces.append)
                is_wanted = "number" in types or not _FRACTION(pieces[0])
                if is_wanted and (yield from self._phrase((self._pairs.closer,))):
                    return "".join(pieces)
        if not (yield from self._peek()):
            raise MismatchError
        return ""

    def _bare_string(self, sink: Sink) -> Step[None]:
        """Reads the rest of a string whose start may be held."""
        start, closer, padding = self._release(), self._pairs.closer, self._pairs.padding
        if (yield from self._mark(closer)):
            sink(start.removesuffix(padding))
        else:
            sink(start)
            yield from self._raw(sink, closer, padding)

    def _raw(self, sink: Sink, closer: str, padding: str = "") -> Step[None]:
        while not ((yield from self._mark(padding + closer)) or (yield from self._mark(closer))):
            sink((yield from self._in_value()))

    def _in_value(self) -> Step[str]:
        """Consumes a symbol of a string, unless it shows that the string was never closed."""
        symbol = yield from self._peek()
        if not self._is_constrained:
            # A broken draft is read again, so it must not reach past the next one.
            is_next_draft = self.is_reasoning and symbol in self._call_openers
            closer = self._pairs.closer
            if is_next_draft or (closer and (yield from self._sees(closer))):
                raise MismatchError
        return (yield from self._inside())

    def _literal(self, sink: Sink) -> Step[None]:
        """Reads a value in Python's or JSON's notation, or with the format's own quote."""
        closers: list[str] = []
        while True:
            if is_empty := (yield from self._ahead()) in _BRACKETS:
                sink(bracket := self._next())
                closers.append(_BRACKETS[bracket])
            else:
                yield from self._scalar(sink)
            while closers:
                may_go_on = is_empty or (yield from self._accept(","))
                if (yield from self._accept(closers[-1])):
                    sink(closers.pop())
                    is_empty = False
                elif may_go_on:
                    break
                else:
                    raise MismatchError
            if not closers:
                return
            sink("" if is_empty else ", ")
            if closers[-1] == "}":
                if (yield from self._is_at_quote()):
                    yield from _as_json(self._quoted_string, sink)
                elif self._pairs.quote:
                    sink(_quoted((yield from self._key(":"))))
                else:
                    raise MismatchError
                yield from self._expect(":")
                sink(": ")

    def _scalar(self, sink: Sink) -> Step[None]:
        if (yield from self._is_at_quote()):
            return (yield from _as_json(self._quoted_string, sink))
        word = yield from self._span(IN_SCALAR)
        if word in _JSON_WORDS or _NUMBER(word):
            sink(_JSON_WORDS.get(word, word))
        elif word[:1].isalpha() and not self._pairs.closer:
            # A model may leave out the quotes, as vLLM's template for Llama 3.2 does.
            word += yield from self._span(lambda symbol: len(symbol) == 1 and symbol not in ",)]}")
            if not self._symbols[0]:
                raise MismatchError
            sink(_quoted(word.rstrip()))
        else:
            raise MismatchError

    def _is_at_quote(self) -> Step[bool]:
        if (yield from self._ahead()) in ("'", '"'):
            return True
        return bool(self._pairs.quote) and (yield from self._sees(self._pairs.quote))

    def _quoted_string(self, sink: Sink) -> Step[None]:
        if (quote := self._symbols[0]) in ("'", '"'):
            self._next()
            yield from self._unescaped(sink, partial(self._closes, quote), self._in_value, "'")
        else:
            yield from self._mark(self._pairs.quote)
            yield from self._raw(sink, self._pairs.quote)

    def _closes(self, quote: str) -> Step[bool]:
        """Consumes a closing quote. LFM's template escapes none, so one in a word is text."""
        if (yield from self._peek()) != quote:
            return False
        while len(self._symbols) < 2:
            yield
        return not self._symbols[1].isalnum() and bool(self._next())


def _as_json(read: Callable[[Sink], Step[None]], sink: Sink) -> Step[None]:
    """Gives `sink` the string that `read` reads, as JSON."""
    sink('"')
    yield from read(lambda text: sink(_quoted(text)[1:-1]))
    sink('"')


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
