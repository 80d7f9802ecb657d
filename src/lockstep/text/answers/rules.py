"""Builds the rules of the Lark grammars that hold an answer to its format."""

import json
from collections.abc import Iterable, Mapping, Sequence

from lockstep.text.conversation import Conversation, Tool
from lockstep.text.grammars.grammar import Grammar, Notation
from lockstep.text.tokenizers.base import Tokenizer

ANY = "/(?s:.*)/"
SPACE = r"/[\s\x1c-\x1f]*/"  # what str.isspace accepts, as in the parser
# Bounded, or a model that has lost its way would write nothing else.
GAP = r"/[ \n]{1,2}/?"


class Rules:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._token_ids = tokenizer.added_ids
        self._lines: list[str] = []
        self._terminals: dict[str, str] = {}  # by their bodies
        self._parts: dict[str, Grammar] = {}
        self._part_names: dict[str, str] = {}

    def is_token(self, tag: str) -> bool:
        return tag in self._token_ids

    def tag(self, tag: str) -> str:
        return " ".join(map(self._piece, self._pieces(tag)))

    def _piece(self, text: str) -> str:
        return f"<[{self._token_ids[text]}]>" if self.is_token(text) else literal(text)

    def _pieces(self, tag: str) -> list[str]:
        """Splits a tag that has no token at the special tokens in it, which match no text."""
        pieces = [tag] if self.is_token(tag) else self.tokenizer.special_pattern.split(tag)
        return list(filter(None, pieces))

    def phrase(self, pieces: Iterable[str]) -> str:
        return " ".join(GAP if piece.isspace() else self.tag(piece) for piece in pieces)

    def any_tag(self, tags: Sequence[str]) -> str:
        return self.tag(tags[0]) if len(tags) == 1 else either(map(self.tag, tags))

    def part(self, grammar: Grammar) -> str:
        """Returns a reference to a nested grammar. Equal ones are compiled once."""
        name = self._part_names.setdefault(grammar.key, f"part_{len(self._parts)}")
        self._parts[name] = grammar
        return f"@{name}"

    def rule(self, body: str) -> str:
        self._lines.append(f"{(name := f'rule_{len(self._lines)}')}: {body}")
        return name

    def declare(self) -> str:
        """Returns the name of a rule that `define` is to give a body."""
        return self.rule("")

    def define(self, name: str, body: str) -> None:
        self._lines[int(name.removeprefix("rule_"))] += body

    def any_of(self, bodies: Iterable[str]) -> str:
        """Returns a choice with a rule for each body, since the size of one rule is limited."""
        return self.rule(either([self.rule(body) for body in bodies]))

    def terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = f"TEXT_{len(self._lines)}"
            self._lines.append(f"{self._terminals[body]}: {body}")
        return self._terminals[body]

    def closed(self, text: str, tag: str, padding: str = "") -> str:
        """Returns a rule for what matches `text` and lacks the tag, and then for the tag."""
        pieces = self._pieces(tag)
        # The lexer never backtracks, so what is spelt of the tag belongs to the same lexeme.
        spelt = "" if self.is_token(pieces[0]) else literal(pieces.pop(0))
        lexeme = self.terminal(f"({text} & ~({holding(tag)})) {padding} {spelt}")
        return " ".join([lexeme, *map(self._piece, pieces)])

    def text_without(self, *patterns: str) -> str:
        return self.terminal(" & ".join([ANY, *(f"~({pattern})" for pattern in patterns)]))

    def text_until(self, tag: str, *barred: str) -> str:
        """Returns a rule for text that matches none of `barred`, and the first `tag` after it."""
        if self.is_token(tag):
            return f"{self.text_without(holding(tag), *barred)} {self.tag(tag)}"
        if len(self._pieces(tag)) > 1:
            return self.closed(self.text_without(*barred), tag)
        # A lexer that is not lazy would take the start of the tag for more of the text.
        whole = " & ".join([f"({ANY} {literal(tag)})", *(f"~({pattern})" for pattern in barred)])
        terminal = self.terminal(whole)
        self._lines.append(f"{(name := f'rule_{len(self._lines)}')}[lazy]: {terminal}")
        return name

    def text_until_any(self, tags: Sequence[str], *barred: str) -> str:
        """Does the same as `text_until`, up to whichever of the tags comes first."""
        choices = [
            self.text_until(tag, *(holding(other) for other in tags if other != tag), *barred)
            for tag in tags
        ]
        return choices[0] if len(choices) == 1 else either(choices)

    def grammar(self, start: str) -> Grammar:
        return Grammar("lark", "\n".join([f"start: {start}", *self._lines]), self._parts)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def holding(text: str) -> str:
    return f"{ANY} {literal(text)} {ANY}"


def either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def restricts_calls(conversation: Conversation) -> bool:
    """Returns whether only a grammar can ensure which tools are called, and with what."""
    return (
        conversation.tool_choice == "required"
        or len(conversation.callable_tools) < len(conversation.tools)
        or any(tool.is_strict or tool.grammar for tool in conversation.tools)
    )


def arguments_grammar(
    tool: Tool, conversation: Conversation, notation: Notation | None = None
) -> Grammar:
    schema: Mapping[str, object] = {}
    if tool.is_strict or conversation.tool_choice == "required":
        schema = tool.parameters or {"additionalProperties": False}
    return Grammar("json_schema", {"type": "object", **schema}, {}, tool.is_strict, notation)
