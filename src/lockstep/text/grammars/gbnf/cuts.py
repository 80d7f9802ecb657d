"""Finds where a grammar's text must be cut into lexemes.

Long lexemes make masks cheap. But llguidance's lexer never goes back: while any lexeme can take the
next byte, none ends. So wherever two parses of one text take the same byte, either both start a
lexeme with it or neither may. This follows all parses side by side, as a subset construction does,
and spreads the cuts that recursion needs until that holds. At worst each character is a lexeme.

It takes a counted repeat for an endless one, and lets a recursive rule return to any of its uses.
That finds more parses than there are, so it errs only towards more cuts.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from lockstep.base.errors import RequestError
from lockstep.text.grammars.gbnf.graph import MAX_LEXEME_WEIGHT, Budget, Graph, Node

# The gap before a child of a sequence, or with 0, the gap between two turns of a repeat.
Gap = tuple[Node, int]
# A node with a cut in it is a rule of the parser. None stands for a cut that is certain.
Cut = Gap | Node | None


@dataclass(eq=False, slots=True)
class _Place:
    """A child of a node. A rule has no `outer` place, since it may be used from anywhere."""

    node: Node
    index: int
    outer: "_Place | None"


# Going on to a place, across a gap.
_Move = tuple[_Place, Cut]


def find_cuts(graph: Graph, budget: Budget) -> set[Cut]:
    if graph.root in graph.weights:
        return set()
    implied = _structural_cuts(graph)
    for first, *others in _Parses(graph, budget).gaps_crossed_together():
        for other in others:
            implied[first].append(other)
            implied[other].append(first)
    cuts: set[Cut] = set()
    pending: list[Cut] = [None]
    while pending:
        if (cut := pending.pop()) not in cuts:
            cuts.add(cut)
            pending += implied[cut]
    return cuts


def _structural_cuts(graph: Graph) -> defaultdict[Cut, list[Cut]]:
    """Returns the cuts that each one brings with it, whatever the text."""
    implied: defaultdict[Cut, list[Cut]] = defaultdict(list)
    for node in graph.nodes:
        if node not in graph.weights:
            implied[None].append(node)
        for child in node.children:
            implied[child].append(node)
        if node.kind == "repeat":
            implied[node].append((node, 0))
            implied[node, 0].append(node)
        elif node.kind == "sequence":
            weights = [graph.weights.get(child, 0) for child in node.children]
            is_heavy = sum(weights) > MAX_LEXEME_WEIGHT
            for index in range(1, len(node.children)):
                before, after = node.children[index - 1 : index + 1]
                implied[node, index].append(node)
                implied[before].append((node, index))
                implied[after].append((node, index))
                if is_heavy and weights[index]:
                    implied[None].append((node, index))
                if index > 1 and before in graph.nullable:  # one step may cross both gaps
                    implied[node, index - 1].append((node, index))
                    implied[node, index].append((node, index - 1))
    return implied


class _Parses:
    def __init__(self, graph: Graph, budget: Budget) -> None:
        self._graph, self._budget = graph, budget
        self._place = functools.cache(_Place)
        self._starts = functools.cache(self._find_starts)

    def gaps_crossed_together(self) -> Iterator[set[Cut]]:
        """Yields, for each text and each next byte, the gaps that lie before that byte."""
        start: list[_Move] = [(place, None) for place in self._first_places(self._graph.root, None)]
        pending = [start]
        seen: set[frozenset[_Place]] = set()
        while pending:
            for moves in self._by_start(self._enter(pending.pop())):
                yield {gap for _, gap in moves}
                places = frozenset(self._last_open(place) for place, _ in moves)
                if places not in seen:
                    seen.add(places)
                    pending.append(self._leave(places))

    def _first_places(self, node: Node, outer: _Place | None) -> list[_Place]:
        return [self._place(node, index, outer) for index in range(self._graph.count_first(node))]

    def _outer_places(self, place: _Place) -> list[_Place]:
        if place.outer is not None:
            return [place.outer]
        return [self._place(node, index, None) for node, index in self._graph.uses[place.node]]

    def _last_open(self, place: _Place) -> _Place:
        """Steps out of the nodes that end here, so that parses with one future are one."""
        while True:
            node = place.node
            is_last = node.kind == "sequence" and place.index == len(node.children) - 1
            has_one_way_out = place.outer is not None or len(self._graph.uses[node]) == 1
            if node.kind == "choice" and not has_one_way_out:
                return self._place(node, 0, None)
            if not (is_last or node.kind == "choice" or node.most == 1):
                return place
            if not has_one_way_out or node is self._graph.root:
                return place
            self._budget.spend(1)
            (place,) = self._outer_places(place)

    def _leave(self, places: frozenset[_Place]) -> list[_Move]:
        """Returns the places that can come after these, each with the gap on the way."""
        pending, seen, after = list(places), set(), list[_Move]()
        while pending:
            self._budget.spend(1)
            if (place := pending.pop()) in seen:
                continue
            seen.add(place)
            node, index = place.node, place.index + 1
            if node.kind == "sequence" and index < len(node.children):
                after.append((following := self._place(node, index, place.outer), (node, index)))
                if node.children[index] in self._graph.nullable:
                    pending.append(following)
                continue
            if node.kind == "repeat" and node.most != 1:
                after.append((place, (node, 0)))
            pending += self._outer_places(place)
        return after

    def _enter(self, pending: list[_Move]) -> list[_Move]:
        """Returns the characters and tokens with which these places can start."""
        seen, leaves = set(), []
        while pending:
            self._budget.spend(1)
            if (move := pending.pop()) in seen:
                continue
            seen.add(move)
            place, gap = move
            if (node := place.node.children[place.index]).ranges:
                leaves.append(move)
            elif node in self._graph.weights:
                pending += [(inner, gap) for inner in self._first_places(node, place)]
            else:
                pending += [(inner, None) for inner in self._first_places(node, None)]
        return leaves

    def _by_start(self, moves: list[_Move]) -> Iterator[list[_Move]]:
        """Yields the moves that take one byte or token, for each."""
        by_starts: defaultdict[int, list[_Move]] = defaultdict(list)
        leaves = [place.node.children[place.index] for place, _ in moves]
        for leaf, move in zip(leaves, moves, strict=True):
            by_starts[self._starts(leaf)].append(move)
        # llguidance never reads a token as text if it can take it by its id.
        if any(leaf.is_negated for leaf in leaves) and any(leaf.kind == "chars" for leaf in leaves):
            raise RequestError("Lockstep cannot enforce a !<token> where text may come instead")
        classes: list[int] = []  # of bytes and tokens that the same moves take
        for mask in by_starts:
            self._budget.spend(len(classes) // 4)
            rest = mask & ~sum(classes)
            classes = [part for c in classes for part in (c & mask, c & ~mask) if part]
            if rest:
                classes.append(rest)
        for starts in classes:
            group = [move for mask, own in by_starts.items() if mask & starts for move in own]
            self._budget.spend(len(group) + len(by_starts) // 8)
            yield group

    def _find_starts(self, leaf: Node) -> int:
        """Returns a bit for each first byte of its characters, or from 256 on, for each span."""
        mask = 0
        if leaf.kind == "chars":
            for low, high in leaf.ranges:
                mask |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
        else:
            for spans in self._graph.spans(leaf):
                mask |= (1 << 256 + spans.stop) - (1 << 256 + spans.start)
        return mask
