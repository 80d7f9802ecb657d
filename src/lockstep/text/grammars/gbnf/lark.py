"""Writes GBNF as Lark: what has a cut in it as a rule, and the rest as terminals."""

import itertools
import json

from lockstep.text.grammars.gbnf.cuts import Cut, find_cuts
from lockstep.text.grammars.gbnf.graph import Budget, Graph, Node, choice, sequence
from lockstep.text.grammars.gbnf.loops import simplify
from lockstep.text.grammars.gbnf.parsing import parse
from lockstep.text.grammars.vocabulary import Vocabulary

_MAX_INLINED = 25  # nodes in one rule; each adds to the items with which the rule starts


def gbnf_as_lark(text: str, vocabulary: Vocabulary) -> str:
    """Returns the grammar as Lark, or raises RequestError if it cannot be enforced."""
    budget = Budget()
    return _Writer(simplify(parse(text, vocabulary), budget), budget).write()


class _Writer:
    def __init__(self, graph: Graph, budget: Budget) -> None:
        self._graph, self._budget = graph, budget
        self._cuts = find_cuts(graph, budget)
        self._inlined = _starting_with_loops(graph, self._cuts)
        self._num_inlined = 0  # in the rule that is being written
        self._names: dict[Node, str] = {}
        self._pending: list[Node] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def write(self) -> str:
        self._define(self._name(self._graph.root), "start")
        for node in self._pending:
            self._num_inlined = 0
            body = self._rule("", node, {node}) if node in self._cuts else self._terminal(node)
            self._define(body, self._names[node])
        return "\n".join(self._lines)

    def _define(self, body: str, name: str = "") -> str:
        name = name or f"r{next(self._numbers)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _name(self, node: Node) -> str:
        if node not in self._names:
            self._names[node] = f"{'r' if node in self._cuts else 'T'}{next(self._numbers)}"
            self._pending.append(node)
        return self._names[node]

    def _terminal(self, node: Node) -> str:
        items = (_string(child) or self._name(child) for child in node.children)
        match node.kind:
            case "chars":
                members = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.ranges)
                return f"/[{members}]/"
            case "repeat":
                return next(items) + _count(node.least, node.most)
            case "choice":
                return " | ".join(items)
        return _string(node) or " ".join(items)

    def _rule(self, before: str, node: Node, around: set[Node]) -> str:
        """Returns the options for `before` and then the node. `around` is being written out."""
        children = node.children
        match node.kind:
            case "tokens":
                return self._tokens(node)
            case "choice":
                # One terminal for all the literals, since the parser keeps an item for each option.
                literals = dict.fromkeys(
                    c for c in children if c.is_literal and c not in self._cuts
                )
                options = [child for child in children if child not in literals]
                if literals:
                    options.append(choice(*literals))
                return " | ".join(self._part(before, option, around) for option in options)
            case "sequence":
                inner = (index for index in range(1, len(children)) if (node, index) in self._cuts)
                for start, stop in itertools.pairwise([0, *inner, len(children)]):
                    part = children[start] if stop == start + 1 else sequence(*children[start:stop])
                    if part in self._inlined:
                        head = before and self._define(before)  # each option repeats it
                        before = self._define(self._part(head, part, around))
                    else:
                        before += f" {self._name(part)}"
                return before
        if node.most == 1 and node.least == 0:
            return f'{before} "" | {self._part(before, children[0], around)}'
        if node.most is None and node.least <= 1:
            loop = f"r{next(self._numbers)}"
            turn = self._define(self._part(loop, children[0], around))
            self._define(f'{before} "" | {turn}', loop)
            return turn if node.least else loop
        return f"{before} {self._name(children[0])}{_count(node.least, node.most)}"

    def _part(self, before: str, node: Node, around: set[Node]) -> str:
        if node not in self._inlined or node in around or self._num_inlined >= _MAX_INLINED:
            return f"{before} {self._name(node)}"
        self._num_inlined += 1
        self._budget.spend(10 * len(node.children))
        return self._rule(before, node, around | {node})

    def _tokens(self, node: Node) -> str:
        """Returns disjoint ranges of ids, since llguidance gives a token to only one range."""
        bounds, options = self._graph.id_bounds, []
        for spans in self._graph.spans(node):
            self._budget.spend(10 * len(spans))
            options += [f"<[{bounds[span]}-{bounds[span + 1] - 1}]>" for span in spans]
        return " | ".join(options)


def _starting_with_loops(graph: Graph, cuts: set[Cut]) -> set[Node]:
    """Returns the nodes that start with an endless repeat of short lexemes.

    In `(text " "?)*`, a rule for `text` could have started at any earlier character, and the parser
    would keep an item for each. Written out, as `loop: loop CHAR`, it takes one.
    """
    found = [n for n in graph.weights if n.kind == "repeat" and n.most is None and n in cuts]
    seen = set(found)
    firsts = {node: graph.count_first(node) for node in graph.nodes}
    for node in found:
        for parent, index in graph.uses[node]:
            if parent not in seen and (parent in graph.weights or index < firsts[parent]):
                seen.add(parent)
                found.append(parent)
    return seen


def _string(node: Node) -> str | None:
    """Returns Lark's string for a node that matches just one text."""
    if not node.is_literal:
        return None
    parts = [part.ranges for part in (node.children if node.kind == "sequence" else [node])]
    if any(ranges[0][0] != ranges[-1][1] for ranges in parts):
        return None
    return json.dumps("".join(chr(ranges[0][0]) for ranges in parts))


def _count(least: int, most: int | None) -> str:
    short = {(0, None): "*", (1, None): "+", (0, 1): "?"}
    return short.get((least, most)) or f"{{{least},{most or ''}}}"
