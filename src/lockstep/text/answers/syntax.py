"""Describes as data how a family writes a call whose name stands outside any JSON.

The parser, the grammar and the recognition of templates all follow from this description.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# Fixed text, in pieces. A tag that may have a token is a piece of its own. A piece of white space
# is what the template prints there: a model may write other white space, or none.
Phrase = tuple[str, ...]
NAME = "{name}"  # the piece that stands for the tool's name


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written as keys and values, and not as a JSON object.

    With a `closer`, a string is bare and any other value is JSON. With a `quote`, a string stands
    unescaped between two of them, and no key is quoted. With neither, values are Python's.
    """

    before_key: Phrase
    after_key: Phrase
    separator: Phrase = ()
    closer: str = ""
    padding: str = ""  # on both sides of a bare value
    after_key_of_string: Phrase = ()  # if the markup tells strings apart, and not the schema
    quote: str = ""
    is_sorted: bool = False  # keys come in alphabetical order, and not in the schema's

    @property
    def before_string(self) -> Phrase:
        return self.after_key_of_string or self.after_key

    def up_to_string(self, key: str) -> Phrase:
        return *self.before_key, key, *self.before_string

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "".join(self.separator).join(self._pair(*pair) for pair in arguments.items())

    def _pair(self, key: str, value: object) -> str:
        after_key, text = self.after_key, _json(value)
        if isinstance(value, str) and (self.closer or self.quote):
            after_key, text = self.before_string, f"{self.quote}{value}{self.quote}"
        pieces = *self.before_key, key, *after_key, self.padding, text, self.padding, self.closer
        return "".join(pieces)


@dataclass(frozen=True)
class Addressing:
    """An answer that is several messages, each to the model itself, to the user or to a tool."""

    separator: Phrase
    to_user: tuple[Phrase, ...]  # any of these opens a message of text
    to_self: Phrase = ()  # opens a message of reasoning


@dataclass(frozen=True)
class Syntax:
    """After the opener come `start`, the calls and `end`. A call is `head`, arguments, `tail`."""

    head: Phrase
    pairs: Pairs | None  # None: the arguments are a JSON object
    tail: Phrase
    start: Phrase = ()
    between: Phrase | None = None  # None: each call has an opener and an end of its own
    end: Phrase = ()
    addressing: Addressing | None = None

    def write(self, opener: str, functions: Sequence[Mapping[str, Any]]) -> str:
        """Returns the text of calls, each of which is given as its `name` and its `arguments`."""
        calls = []
        for function in functions:
            arguments = (self.pairs.write if self.pairs else _json)(function["arguments"])
            calls.append("".join([*named(self.head, function["name"]), arguments, *self.tail]))
        blocks = calls if self.between is None else ["".join(self.between).join(calls)]
        return "".join("".join([opener, *self.start, block, *self.end]) for block in blocks)

    def pieces(self) -> Iterator[str]:
        """Yields all of its fixed text."""
        phrases = [self.start, self.head, self.tail, self.between or (), self.end]
        if pairs := self.pairs:
            phrases += [pairs.before_key, pairs.after_key, pairs.before_string]
            phrases.append((pairs.closer, pairs.quote))
        if addressing := self.addressing:
            phrases += [addressing.separator, addressing.to_self, *addressing.to_user]
        return (piece for phrase in phrases for piece in phrase if piece.strip() and piece != NAME)


def named(phrase: Phrase, name: str) -> Phrase:
    return tuple(name if piece == NAME else piece for piece in phrase)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
