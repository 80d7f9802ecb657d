"""Provides the base of parsers that are generators, and pause when their input runs out.

It reads symbols: one character, a whole tag, or "" at the end.
"""

import re
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

from lockstep.text.answers.parsing import Parser
from lockstep.text.detokenizer import start_of_prefix
from lockstep.text.tokenizers.base import Tokenizer, any_of

Result = TypeVar("Result")
Step = Generator[None, None, Result]
Sink = Callable[[str], object]

_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", '"': '"', "\\": "\\", "/": "/"}
_HEX = frozenset("0123456789abcdefABCDEF")
IN_SCALAR = re.compile(r"[\w.+-]").fullmatch


class MismatchError(Exception):
    """Raised when the next symbol does not fit what is being parsed."""


class SymbolParser(Parser):
    """Reads symbols, and the JSON that they spell."""

    def __init__(self, tokenizer: Tokenizer, tags: list[str], pieces: Iterable[str]) -> None:
        """Takes the tags, and the pieces of fixed text that `_phrase` may be asked for."""
        super().__init__()
        pieces = dict.fromkeys(pieces)
        tags = [*tags, *(piece for piece in pieces if piece in tokenizer.added_ids)]
        self._tag_pattern = any_of(tags)
        self._spellings: dict[str, list[str]] = {}
        # A model that has a token for a tag and spells it out is quoting it.
        self.tags = [tag for tag in tags if tag in tokenizer.added_ids]
        self._spelt = [tag for tag in tags if tag not in self.tags]
        # These special tokens are only parts of tags, as DeepSeek's DSML is, so they count as text.
        specials = tokenizer.special_pattern.findall(" ".join([*self._spelt, *pieces]))
        self._parts = set(specials).difference(tags)
        self.tags += self._parts
        self._spelt_pattern = any_of(self._spelt)
        self._unsure = ""  # text that may be the start of a spelt-out tag
        self._symbols: deque[str] = deque()
        self._held: list[str] = []  # consumed, but not yet emitted or dropped
        self._is_cut = False
        self._steps = self._answer()

    @abstractmethod
    def _answer(self) -> Step[None]:
        """Parses the whole answer."""

    def add_text(self, text: str) -> None:
        *parts, last = self._spelt_pattern.split(self._unsure + text)
        for index, part in enumerate(parts):
            self._symbols += [part] if index % 2 else part
        certain = min((start_of_prefix(last, tag) for tag in self._spelt), default=len(last))
        self._symbols += last[:certain]
        self._unsure = last[certain:]
        next(self._steps, None)

    def add_tag(self, tag: str) -> None:
        if tag in self._parts:
            self.add_text(tag)
            return
        self._symbols += [*self._unsure, tag]
        self._unsure = ""
        next(self._steps, None)

    def finish(self, is_cut: bool) -> None:
        self._is_cut = is_cut
        self.add_tag("")

    def _peek(self) -> Step[str]:
        while not self._symbols:
            yield
        return self._symbols[0]

    def _next(self) -> str:
        """Consumes the symbol that `_peek` has returned."""
        self._held.append(symbol := self._symbols.popleft())
        return symbol

    def _release(self) -> str:
        text, self._held = "".join(self._held), []
        return text

    def _span(self, wanted: Callable[[str], object]) -> Step[str]:
        symbols = []
        while wanted((yield from self._peek())):
            symbols.append(self._next())
        return "".join(symbols)

    def _ahead(self) -> Step[str]:
        """Consumes any white space, and peeks at the symbol after it."""
        yield from self._span(str.isspace)
        return self._symbols[0]

    def _accept(self, symbol: str) -> Step[bool]:
        is_there = (yield from self._ahead()) == symbol
        if is_there:
            self._next()
        return is_there

    def _expect(self, symbol: str) -> Step[None]:
        if not (yield from self._accept(symbol)):
            raise MismatchError

    def _spelling(self, text: str) -> list[str]:
        """Returns the symbols of a fixed text."""
        if text not in self._spellings:
            parts = enumerate(self._tag_pattern.split(text))
            self._spellings[text] = [x for i, part in parts for x in ([part] if i % 2 else part)]
        return self._spellings[text]

    def _sees(self, text: str) -> Step[bool]:
        """Returns whether the text comes next. A start of it that the limit cut off is dropped."""
        for index, symbol in enumerate(self._spelling(text)):
            while len(self._symbols) <= index:
                yield
            if self._symbols[index] != symbol:
                if self._is_cut_in(text):
                    yield from self._span(len)
                return False
        return True

    def _is_cut_in(self, text: str) -> bool:
        is_near_end = self._is_cut and len(self._symbols) <= len(text)
        return is_near_end and text.startswith("".join(self._symbols))

    def _mark(self, text: str) -> Step[bool]:
        """Consumes the text if it comes next, with no white space before it."""
        if is_there := (yield from self._sees(text)):
            for _ in self._spelling(text):
                self._next()
        return is_there

    def _is_at(self, phrase: Sequence[str]) -> Step[bool]:
        """Consumes any white space, and returns whether the phrase's first piece comes next."""
        yield from self._ahead()
        return (yield from self._sees(next(filter(str.strip, phrase), "")))

    def _phrase(self, phrase: Sequence[str]) -> Step[bool]:
        """Consumes as many of the pieces as come, and returns whether that was all of them."""
        for piece in filter(str.strip, phrase):
            yield from self._ahead()
            if not (yield from self._mark(piece)):
                return False
        return True

    def _inside(self) -> Step[str]:
        """Consumes the next symbol, or raises MismatchError at the end of the answer."""
        if not (yield from self._peek()):
            raise MismatchError
        return self._next()

    def _string(self, sink: Sink) -> Step[None]:
        """Decodes a JSON string into `sink`. A bad escape stays as it is."""
        yield from self._expect('"')
        yield from self._unescaped(sink, lambda: self._mark('"'), self._inside)

    def _unescaped(
        self,
        sink: Sink,
        closes: Callable[[], Step[bool]],
        read: Callable[[], Step[str]],
        quote: str = '"',
    ) -> Step[None]:
        """Decodes what `read` gives until `closes`. The `quote` may be escaped, as JSON's may."""
        high = ""  # the first half of a surrogate pair
        while not (yield from closes()):
            if (text := (yield from read())) == "\\":
                text = quote if (yield from self._mark(quote)) else (yield from self._escape())
            pair, high = (high, text) if "\ud800" <= text < "\udc00" else (high + text, "")
            sink(pair.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace"))
        sink("\ufffd" if high else "")

    def _escape(self) -> Step[str]:
        if (letter := (yield from self._inside())) != "u":
            return _ESCAPES.get(letter, f"\\{letter}")
        digits = ""
        while len(digits) < 4 and (yield from self._peek()) in _HEX:
            digits += self._next()
        return chr(int(digits, 16)) if len(digits) == 4 else f"\\u{digits}"

    def _whole_string(self) -> Step[str]:
        characters: list[str] = []
        yield from self._string(characters.append)
        return "".join(characters)

    def _value(self, sink: Sink, depth: int = 0) -> Step[None]:
        """Copies a JSON value, or the rest of one, to `sink`. It only counts the brackets."""
        if depth == 0 and (yield from self._ahead()) not in ("{", "[", '"'):
            sink((yield from self._span(IN_SCALAR)))
            return
        in_string = False
        while True:
            if len((yield from self._peek())) != 1 and not in_string:
                raise MismatchError
            sink(symbol := (yield from self._inside()))
            if symbol == '"':
                in_string = not in_string
            elif in_string:
                if symbol == "\\":
                    sink((yield from self._inside()))
            elif symbol in "{[":
                depth += 1
            elif symbol in "}]":
                depth -= 1
            if depth == 0 and not in_string:
                return
