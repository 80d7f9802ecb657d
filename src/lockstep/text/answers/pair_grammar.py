"""Builds the grammar of arguments that are keys and values, from their JSON schema."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from lockstep.base.checks import shown
from lockstep.text.answers.bare_values import CONSTANTS, FIRST_CHARACTERS, literal_types
from lockstep.text.answers.rules import ANY, SPACE, Rules, either, literal
from lockstep.text.answers.syntax import Pairs
from lockstep.text.grammars.branches import Branches, member, unenforceable
from lockstep.text.grammars.rewrites import Object
from lockstep.text.grammars.strings import FORMAT_PATTERNS, whole_text_regex
from lockstep.text.tokenizers.base import Tokenizer

_LAYOUT = r"/\x20|\n[\x20\t]{0,32}/?"  # within arrays and objects, as in any JSON answer
_KEY_WORD = r"""[^\s\x00-\x1f<>"'=:,(){}\[\]]+"""
_UNLISTED_KEY = f"/{_KEY_WORD}( {_KEY_WORD})*/"
_UNLISTED_QUOTED_KEY = r"""/"[^"\\\x00-\x1f]*"|'[^'\\\x00-\x1f]*'/"""
_QUOTED = r"""/"([^"\\]|\\[nrtbf\\"'])*"|'([^'\\]|\\[nrtbf\\"'])*'/"""
_NEEDS_NO_ESCAPE = re.compile(r"[^'\\]*").fullmatch
_JSON_OPTIONS = {"whitespace_flexible": False, "json_allowed_escapes": 'nrbtf\\"'}
_CONSTANT_TYPES = {"null": [None], "boolean": [True, False]}


@dataclass(frozen=True)
class PairNotation:
    """The `Notation` of a tool's arguments in one format and one vocabulary."""

    tokenizer: Tokenizer
    pairs: Pairs

    @property
    def key(self) -> str:
        return repr(self.pairs)

    def lark(self, schema: Object) -> str:
        try:
            return _Builder(Rules(self.tokenizer), self.pairs, schema).build()
        except RecursionError:
            raise unenforceable("$refs that go so deep, or in a circle") from None


class _Run(NamedTuple):
    """The rules for some neighbouring properties of an object."""

    first: str  # for one or more of them at the object's start
    later: str  # for them after another property, each with a separator before it
    is_optional: bool  # none of them is required


class _Builder:
    def __init__(self, rules: Rules, pairs: Pairs, root: Object) -> None:
        self._rules, self._pairs, self._root = rules, pairs, root
        self._branches = Branches(root)
        self._names: dict[object, str] = {}  # the rule for each branch
        self._pending: list[tuple[str, Object]] = []

    def build(self) -> str:
        if len(branches := self._branches.of(self._root)) != 1:
            raise unenforceable("parameters that are not one kind of object")
        separator = self._rules.phrase(self._pairs.separator)
        # Room for any other parameter would repeat the rules for any value in every tool.
        closed = {"additionalProperties": False} if _listed(branches[0]) else {}
        listed = {key: member(branches[0], key) for key in _listed(branches[0])}
        start = self._members(
            closed | branches[0] | {"properties": listed}, self._argument, separator
        )
        while self._pending:
            name, branch = self._pending.pop()
            self._rules.define(name, self._body(branch))
        return str(self._rules.grammar(start).source)

    def _members(
        self, branch: Object, pair: Callable[[Object, str | None], str], separator: str
    ) -> str:
        """Returns a rule for the listed properties in their order, and then for any others."""
        rule, required = self._rules.rule, set(branch.get("required", ()))
        keys = _listed(branch)
        if self._pairs.is_sorted:
            keys.sort(key=str.lower)
        runs = []
        for key in keys:
            if self._values(branch, key):
                own, is_optional = rule(pair(branch, key)), key not in required
                later = f"({separator} {own})?" if is_optional else f"{separator} {own}"
                runs.append(_Run(own, later, is_optional))
            elif key in required:
                raise unenforceable(f"the required property {shown(key)}, which no value fits")
        if self._values(branch, None):
            other = rule(pair(branch, None))
            runs.append(_Run(f"{other} ({separator} {other})*", f"({separator} {other})*", True))
        if not runs:
            return '""'
        whole = self._joined(runs)
        return f"({whole.first})?" if whole.is_optional else whole.first

    def _joined(self, runs: list[_Run]) -> _Run:
        """Joins by halves, since llguidance's stack has no room for a long chain of rules."""
        if len(runs) == 1:
            return runs[0]
        left, right = self._joined(runs[: len(runs) // 2]), self._joined(runs[len(runs) // 2 :])
        skipping = f" | {right.first}" if left.is_optional else ""
        first = self._rules.rule(f"{left.first} {right.later}{skipping}")
        later = self._rules.rule(f"{left.later} {right.later}")
        return _Run(first, later, left.is_optional and right.is_optional)

    def _argument(self, branch: Object, key: str | None) -> str:
        """Returns a rule for one of the call's own pairs. With no `key`, it is an unlisted one."""
        pairs, phrase = self._pairs, self._rules.phrase
        start = f"{phrase(pairs.before_key)} {self._bare_key(branch, key, pairs.after_key[0][0])}"
        branches = self._values(branch, key)
        if not pairs.closer:
            return f"{start} {phrase(pairs.after_key)} {self._value(branches)}"

        strings = [each for each in branches if each["type"] == "string"]
        others = [each for each in branches if each["type"] != "string"]
        # No listed key has a line break, so that one stands for the unlisted keys.
        tried = frozenset() if pairs.after_key_of_string else literal_types(self._root, key or "\n")
        padding, choices = literal(pairs.padding) if pairs.padding else "", []
        if strings:
            text, others = self._bare_text(strings, others, tried)
            is_padded = padding and text != ANY  # the parser takes the padding off if it is there
            ending = self._rules.closed(text, pairs.closer, padding if is_padded else "")
            choices.append(f"{phrase(pairs.before_string)} {padding} {ending}")
        if others:
            ending = f"{self._value(others)} {padding} {self._rules.tag(pairs.closer)}"
            choices.append(f"{phrase(pairs.after_key)} {padding} {ending}")
        return f"{start} {either(choices)}"

    def _bare_text(
        self, strings: list[Object], others: list[Object], tried: frozenset[str]
    ) -> tuple[str, list[Object]]:
        """Returns a pattern for a bare string, and the other branches that it does not cover.

        The parser first tries a value as the types in `tried`, and the lexer never backtracks. So
        the pattern takes in the constants, and bars a string from starting as the other types do.
        """
        types = {each["type"] for each in others}
        types |= {"integer"} if "number" in types else set()
        if all(len(each) == 1 for each in [*strings, *others]) and tried <= types:
            return ANY, [] if tried else others
        text = either(map(_raw_string, strings))
        if not tried:
            return text, others
        starts = {x for name in tried - _CONSTANT_TYPES.keys() for x in FIRST_CHARACTERS[name]}
        if starts:
            text = f"({text} & ~({SPACE} {either(map(literal, sorted(starts)))} {ANY}))"
        constants = [_constants(each) for each in others if each["type"] in _CONSTANT_TYPES]
        return either([text, *constants]), [x for x in others if x["type"] not in _CONSTANT_TYPES]

    def _property(self, branch: Object, key: str | None) -> str:
        """Returns a rule for a pair in an object that is itself a value."""
        if self._pairs.quote:
            name = self._bare_key(branch, key, ":")
        elif key is None:
            listed = [form for each in _listed(branch) for form in _spellings(each)]
            name = self._all_but(_UNLISTED_QUOTED_KEY, listed)
        else:
            name = either(map(literal, _spellings(key)))
        return f'{name} ":" " "? {self._value(self._values(branch, key))}'

    def _bare_key(self, branch: Object, key: str | None, end: str) -> str:
        if key is None:
            return self._all_but(_UNLISTED_KEY, _listed(branch))
        if not key or key != key.strip() or key[0] in "})" or {end, "<", "\n"} & set(key):
            raise unenforceable(f"the property {shown(key)}, whose name cannot be written")
        return literal(key)

    def _all_but(self, pattern: str, texts: list[str]) -> str:
        barred = [f"~{either(map(literal, texts))}"] if texts else []
        return self._rules.terminal(" & ".join([pattern, *barred]))

    def _values(self, branch: Object, key: str | None) -> list[Object]:
        schema = branch.get("additionalProperties", True) if key is None else member(branch, key)
        return self._branches.of(schema)

    def _value(self, branches: list[Object]) -> str:
        """Returns a choice of rules, which are defined later, since a schema may be recursive."""
        names = []
        for branch in branches:
            key = id(branch) if branch["type"] in ("array", "object") else json.dumps(branch)
            if key not in self._names:
                self._names[key] = self._rules.declare()
                self._pending.append((self._names[key], branch))
            names.append(self._names[key])
        return either(names)

    def _body(self, branch: Object) -> str:
        comma, quote = f'"," {_LAYOUT}', self._pairs.quote
        match branch["type"]:
            case "null" | "boolean":
                return _constants(branch)
            case "object":
                members = self._members(branch, self._property, comma)
                return f'"{{" {_LAYOUT} {members} {_LAYOUT} "}}"'
            case "array":
                return f'"[" {_LAYOUT} {self._items(branch, comma)} {_LAYOUT} "]"'
            case "string" if quote:
                return f"{self._rules.tag(quote)} {self._rules.closed(_raw_string(branch), quote)}"
            case "string" if len(branch) == 1:
                return _QUOTED
            case "string" if branch.keys() == {"type", "enum"}:
                return either(literal(form) for x in branch["enum"] for form in _spellings(x))
        # What is left is written as in JSON, whose constraints llguidance knows.
        own = {key: value for key, value in branch.items() if key not in ("pattern", "format")}
        also = [{key: x} for key in ("pattern", "format") for x in branch.get(key, ())]
        return f"%json {json.dumps({'allOf': [own, *also], 'x-guidance': _JSON_OPTIONS})}"

    def _items(self, branch: Object, comma: str) -> str:
        least, most = branch.get("minItems", 0), branch.get("maxItems")
        others = self._branches.of(branch.get("items", True))
        # The first item has no comma, so it is always written out.
        prefix = [self._branches.of(each) for each in branch.get("prefixItems", ())] or [others]
        if (count := [*prefix, others, []].index([])) <= len(prefix):
            most = count if most is None else min(most, count)
        if most is not None and least > most:
            raise unenforceable("an array that no length fits")
        prefix, rest = prefix[:most], ""
        if most is None or most > len(prefix):
            limit = "" if most is None else most - len(prefix)
            rest = f"({comma} {self._value(others)}){{{max(0, least - len(prefix))},{limit}}}"
        for index, item in reversed(list(enumerate(prefix))):
            body = f"({comma if index else ''} {self._value(item)} {rest})"
            rest = self._rules.rule(body if index < least else f"{body}?")
        return rest


def _listed(branch: Object) -> list[str]:
    return list(dict.fromkeys([*branch.get("properties", ()), *branch.get("required", ())]))


def _constants(branch: Object) -> str:
    values = branch.get("enum", _CONSTANT_TYPES[branch["type"]])
    return either(literal(word) for value in values for word in CONSTANTS[value])


def _spellings(text: str) -> list[str]:
    """Returns a string as JSON writes it, and in single quotes if that needs no escape."""
    return [literal(text), f"'{text}'"] if _NEEDS_NO_ESCAPE(text) else [literal(text)]


def _raw_string(branch: Object) -> str:
    """Returns a pattern for a string that has no escapes."""
    from llguidance import regex_to_lark  # slow to import, and most requests have no grammar

    patterns = [*branch.get("pattern", ()), *(FORMAT_PATTERNS[x] for x in branch.get("format", ()))]
    terms = [f"/{regex_to_lark(whole_text_regex(pattern), 'dw')}/" for pattern in patterns]
    if "enum" in branch:
        terms.append(either(map(literal, branch["enum"])))
    if branch.keys() & {"minLength", "maxLength"}:
        terms.append(f"/(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})/")
    return f"({' & '.join(terms)})" if terms else ANY
