"""Reads GBNF.

A rule ends where the next begins, and not at a line break as in llama.cpp. That changes no grammar
that llama.cpp takes, and lets a rule go on over lines.
"""

import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from lockstep.base.checks import shown
from lockstep.base.errors import RequestError
from lockstep.text.grammars.gbnf.graph import Node, Ranges, choice, repeat, sequence

if TYPE_CHECKING:
    from lockstep.text.grammars.vocabulary import Vocabulary

_TOKEN = re.compile(
    r"""
      (?P<space> [\s\ufeff;]+ | (?:\#|//)[^\r\n]* )
    | (?P<definition> [\w-]+ ) \s* ::=
    | (?P<name> [\w-]+ )
    | (?P<literal> "(?:\\.|[^"\\])*+" | '(?:\\.|[^'\\])*+' )
    | (?P<chars> \[ (?P<except>\^?) (?P<members>(?:\\.|[^\]\\])*+) \] | \\[dswDSW] | \. )
    | (?P<tokens> (?P<not>!?) (?: <\[ (?P<ids>[^\]]*) \]> | (?P<text><[^>]*>) ) )
    | (?P<repeat> [*+?] | \{\s*+ (?P<least>[0-9]*+)\s*+ (?P<comma>,?)\s*+ (?P<most>[0-9]*+)\s*+ \} )
    | (?P<mark> [(|)] )
    """,
    re.VERBOSE | re.DOTALL,
)
_CHAR = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|."
_CHARS = re.compile(_CHAR, re.DOTALL)
_MEMBERS = re.compile(rf"\\([dswDSW])|({_CHAR})(?:-(?!\\[dswDSW])({_CHAR}))?", re.DOTALL)
_IDS = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")

_ESCAPES = dict(zip("tnrfvba0e", "\t\n\r\f\v\b\a\0\x1b", strict=True))
_SHORTHANDS: dict[str, Ranges] = {
    "d": ((0x30, 0x39),),
    "s": ((0x09, 0x0D), (0x20, 0x20)),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_MAX_CODE_POINT = 0x10FFFF
_SURROGATES = (0xD800, 0xDFFF)
_MAX_COUNT_DIGITS = 9  # llguidance counts in 32 bits


def is_gbnf(text: str) -> bool:
    """Returns whether a line starts with `name ::=`, as none does in Lark."""
    return re.search(r"(?:^|[\r\n])[ \t\ufeff]*+[\w<>-]++[ \t]*+::=", text) is not None


def parse(text: str, vocabulary: "Vocabulary") -> Node:
    """Returns the rule `root`."""
    parser, position = _Parser(vocabulary), 0
    try:
        while position < len(text):
            if (token := _TOKEN.match(text, position)) is None:
                raise _SyntaxError(f"it cannot go on with {shown(text[position : position + 20])}")
            parser.add(token)
            position = token.end()
        return parser.finish()
    except _SyntaxError as error:
        line = text.count("\n", 0, position) + 1
        where = f"in line {line}, " if position < len(text) else ""
        raise RequestError(f"the grammar is neither Lark nor GBNF: {where}{error}") from None


class _SyntaxError(Exception):
    pass


class _Parser:
    def __init__(self, vocabulary: "Vocabulary") -> None:
        self._vocabulary = vocabulary
        self._rules: dict[str, Node] = {}
        self._open: list[Node] = []  # the rule and the groups within it, each a choice of sequences
        self._chars = functools.cache(lambda ranges: Node("chars", ranges=ranges))
        self._char = functools.cache(lambda text: self._class([(_code_point(text),) * 2]))

    def add(self, token: re.Match[str]) -> None:
        if token["space"]:
            return
        if token["definition"]:
            self._end_rule()
            rule = self._rule(token["definition"])
            rule.children = [sequence()]  # a later definition replaces an earlier one
            self._open = [rule]
        elif not self._open:
            raise _SyntaxError("it must start with a rule, like root ::=")
        elif token["mark"] == "|":
            self._open[-1].children.append(sequence())
        elif token["mark"] == ")":
            if len(self._open) == 1:
                raise _SyntaxError("a ) has no (")
            self._open.pop()
        else:
            items = self._open[-1].children[-1].children
            if token["mark"] == "(":
                self._open.append(choice(sequence()))
                items.append(self._open[-1])
            elif not token["repeat"]:
                items.append(self._item(token))
            elif items:
                items.append(repeat(items.pop(), *_counts(token)))
            else:
                raise _SyntaxError(f"{shown(token[0])} has nothing to repeat")

    def finish(self) -> Node:
        self._end_rule()
        root = self._rule("root")
        for name, rule in self._rules.items():
            if not rule.children:
                raise _SyntaxError(f"the rule {shown(name)} is not defined")
        return root

    def _end_rule(self) -> None:
        if len(self._open) > 1:
            raise _SyntaxError("a ( has no )")

    def _rule(self, name: str) -> Node:
        return self._rules.setdefault(name, choice())

    def _item(self, token: re.Match[str]) -> Node:
        if token["name"]:
            return self._rule(token["name"])
        if token["literal"]:
            return sequence(*map(self._char, _CHARS.findall(token[0][1:-1])))
        if token["tokens"]:
            return self._tokens(token)
        if token[0] == ".":
            return self._class([(0, _MAX_CODE_POINT)])
        if token["members"] == "":  # in llama.cpp, [] and [^] stand for no text
            return sequence()
        ranges: list[tuple[int, int]] = []
        for letter, low, high in _MEMBERS.findall(token["members"] or token[0]):
            if letter:
                named = _SHORTHANDS[letter.lower()]
                ranges += named if letter.islower() else _others(named, _MAX_CODE_POINT)
            else:
                ranges.append((_code_point(low), _code_point(high or low)))
        return self._class(_others(ranges, _MAX_CODE_POINT) if token["except"] else ranges)

    def _class(self, ranges: Iterable[tuple[int, int]]) -> Node:
        barred = [*_others(ranges, _MAX_CODE_POINT), _SURROGATES]
        if not (allowed := _others(barred, _MAX_CODE_POINT)):
            raise _SyntaxError("an escape or a class stands for no character that text can hold")
        return self._chars(allowed)

    def _tokens(self, token: re.Match[str]) -> Node:
        last_id, ranges = self._vocabulary.size - 1, []
        if token["text"]:
            if (id := self._vocabulary.find_token(token["text"])) is None:
                raise _SyntaxError(f"{shown(token['text'])} is not one of the model's tokens")
            ranges.append((id, id))
        else:
            for part in token["ids"].split(","):
                ids = _IDS.fullmatch(part)
                if ids is None or not int(ids[1]) <= min(int(ids[2] or ids[1]), last_id):
                    raise _SyntaxError(f"{shown(part)} is no token id up to {last_id}, nor a range")
                ranges.append((int(ids[1]), int(ids[2] or ids[1])))
        others = _others(ranges, last_id)
        if not (allowed := others if token["not"] else _others(others, last_id)):
            raise _SyntaxError(f"{shown(token[0])} bars every token")
        return Node("tokens", ranges=allowed, is_negated=bool(token["not"]))


def _counts(token: re.Match[str]) -> tuple[int, int | None]:
    if token[0] in _REPEATS:
        return _REPEATS[token[0]]
    least, most = token["least"], token["most"] if token["comma"] else token["least"]
    if len(most) > _MAX_COUNT_DIGITS:  # no answer is that long
        most = ""
    is_written_well = token["comma"] or (least and not token["most"])
    if (
        not is_written_well
        or len(least) > _MAX_COUNT_DIGITS
        or (most and int(most) < int(least or 0))
    ):
        raise _SyntaxError(f"{shown(token[0])} is no number of repeats")
    return int(least or 0), int(most) if most else None


def _code_point(text: str) -> int:
    if len(text) > 2:
        return int(text[2:], 16)
    if len(text) == 2 and text[1].isalnum():
        if text[1] not in _ESCAPES:
            raise _SyntaxError(f"{text} is no escape")
        return ord(_ESCAPES[text[1]])
    return ord(text[-1])


def _others(ranges: Iterable[tuple[int, int]], last: int) -> Ranges:
    """Returns what the ranges leave of 0 to `last`, in order. One that runs backwards is empty."""
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low <= min(high, last):
            if start < low:
                gaps.append((start, low - 1))
            start = max(start, high + 1)
    return (*gaps, (start, last)) if start <= last else tuple(gaps)
