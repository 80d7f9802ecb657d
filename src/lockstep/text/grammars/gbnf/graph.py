"""Represents a grammar as a graph of nodes. A rule's name is an edge, so recursion is a cycle."""

import bisect
import contextlib
import graphlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from lockstep.text.grammars.grammar import GrammarLimitError

# In groups, repeats and options. The lexer's work for one mask can grow with its square.
MAX_LEXEME_WEIGHT = 500
MAX_STEPS = 2_000_000  # of about a microsecond

Ranges = tuple[tuple[int, int], ...]  # both ends are included


@dataclass(eq=False, slots=True)
class Node:
    kind: Literal["chars", "tokens", "sequence", "choice", "repeat"]
    children: list["Node"] = field(default_factory=list)
    ranges: Ranges = ()  # of code points or of token ids
    is_negated: bool = False  # the tokens were given as those that are barred
    least: int = 0
    most: int | None = None

    @property
    def is_literal(self) -> bool:
        """Returns whether it is a fixed number of characters, with no group among them."""
        parts = self.children if self.kind == "sequence" else [self]
        return all(part.kind == "chars" for part in parts)


def sequence(*parts: Node) -> Node:
    return Node("sequence", list(parts))


def choice(*options: Node) -> Node:
    return Node("choice", list(options))


def repeat(node: Node, least: int = 0, most: int | None = None) -> Node:
    return sequence() if most == 0 else Node("repeat", [node], least=least, most=most)


class Budget:
    """Counts work and not time, so that a grammar is refused on every machine or on none."""

    def __init__(self) -> None:
        self._left = MAX_STEPS

    def spend(self, num_steps: int) -> None:
        self._left -= num_steps
        if self._left < 0:
            raise GrammarLimitError(
                f"the grammar is too complex: reading it takes more than {MAX_STEPS} steps"
            )


def reachable(root: Node) -> list[Node]:
    nodes, seen = [root], {root}
    for node in nodes:
        for child in node.children:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def before_cycles(edges: Mapping[Node, Iterable[Node]]) -> Iterator[Node]:
    """Yields the nodes that lead to no cycle, each after those that it leads to."""
    order = graphlib.TopologicalSorter(edges)
    with contextlib.suppress(graphlib.CycleError):
        order.prepare()
    while ready := order.get_ready():
        yield from ready
        order.done(*ready)


class Graph:
    def __init__(self, root: Node) -> None:
        self.root = root
        self.nodes = reachable(root)
        self.uses: defaultdict[Node, list[tuple[Node, int]]] = defaultdict(list)
        for node in self.nodes:
            for index, child in enumerate(node.children):
                self.uses[child].append((node, index))
        self.weights = self._weigh()
        self.nullable = self._find_nullable()
        # Between two of these, all token ids are alike to the grammar. That is a span.
        ranges = [ids for node in self.nodes if node.kind == "tokens" for ids in node.ranges]
        self.id_bounds = sorted({bound for low, high in ranges for bound in (low, high + 1)})

    def spans(self, tokens: Node) -> Iterator[range]:
        """Yields the numbers of the spans in each of its ranges."""
        for low, high in tokens.ranges:
            yield range(
                bisect.bisect_left(self.id_bounds, low), bisect.bisect(self.id_bounds, high)
            )

    def count_first(self, node: Node) -> int:
        """Returns how many of the node's children it can start with."""
        if node.kind == "sequence":
            for count, child in enumerate(node.children, 1):
                if child not in self.nullable:
                    return count
        return len(node.children)

    def _weigh(self) -> dict[Node, int]:
        """Returns the weight of each node that can be one lexeme: the small, regular ones."""
        weights: dict[Node, int] = {}
        for node in before_cycles({node: dict.fromkeys(node.children) for node in self.nodes}):
            if node.is_literal:
                weights[node] = 0
            elif node.kind != "tokens" and all(child in weights for child in node.children):
                weight = 1 + sum(weights[child] for child in node.children)
                if weight <= MAX_LEXEME_WEIGHT:
                    weights[node] = weight
        return weights

    def _find_nullable(self) -> set[Node]:
        missing = {
            node: len(node.children) if node.kind == "sequence" else 1 for node in self.nodes
        }
        missing |= {node: 0 for node in self.nodes if node.kind == "repeat" and node.least == 0}
        found = [node for node, count in missing.items() if count == 0]
        for node in found:
            for parent, _ in self.uses[node]:
                missing[parent] -= 1
                if missing[parent] == 0:
                    found.append(parent)
        return set(found)
