"""Rewrites a grammar so that more of it is regular. The language stays the same."""

from collections import defaultdict

from lockstep.text.grammars.gbnf.graph import (
    Budget,
    Graph,
    Node,
    before_cycles,
    choice,
    reachable,
    repeat,
    sequence,
)

# What a node stands for: for each node that it can end with, what comes before that. None is for
# the ways to end with none of them.
_Endings = dict[Node | None, Node]


def simplify(root: Node, budget: Budget) -> Graph:
    budget.spend(sum(30 + 3 * len(node.children) for node in reachable(root)))  # for all passes
    root = _unwrap(root)
    _loop_tails(reachable(root), budget)
    graph = Graph(_unwrap(root))
    _gather_runs(graph, budget)
    return Graph(graph.root)


def _unwrap(root: Node) -> Node:
    """Replaces each group that has just one child by that child."""
    inner: dict[Node, Node] = {}
    wrappers = {
        node: node.children
        for node in reachable(root)
        if node.kind != "repeat" and len(node.children) == 1
    }
    for node in before_cycles(wrappers):
        inner[node] = inner[node.children[0]] if node in wrappers else node
    for node in reachable(root):
        node.children = [inner.get(child, child) for child in node.children]
    return inner.get(root, root)


def _tails(node: Node) -> list[Node]:
    if node.kind == "sequence":
        return node.children[-1:]
    return node.children if node.kind == "choice" or node.most == 1 else []


def _loop_tails(nodes: list[Node], budget: Budget) -> None:
    """Turns `a ::= x a | y` into `x* y`, by Arden's rule, also across several rules.

    The parser's work for a character grows with the depth of such recursion.
    """
    ending = set(before_cycles({node: _tails(node) for node in nodes}))
    equations = {node: _Endings() for node in reversed(nodes) if node not in ending}
    users: defaultdict[Node | None, dict[Node, None]] = defaultdict(dict)

    def add(node: Node, tail: Node | None, head: Node) -> None:
        budget.spend(10)  # for the nodes that this adds
        earlier = equations[node].get(tail)
        equations[node][tail] = head if earlier is None else choice(earlier, head)
        users[tail][node] = None

    for node in equations:
        head = sequence(*node.children[:-1]) if node.kind == "sequence" else sequence()
        exits = [tail for tail in _tails(node) if tail in ending]
        if node.kind == "repeat" and node.least == 0:
            exits.append(sequence())
        if exits:
            add(node, None, choice(*exits))
        for tail in _tails(node):
            if tail not in ending:
                add(node, tail, head)
    for node in list(equations):
        endings = equations.pop(node)
        if len(endings) > 1 and (loop := endings.pop(node, None)) is not None:
            star = repeat(loop)
            endings = {tail: sequence(star, head) for tail, head in endings.items()}
        node.kind, node.most = "choice", None
        node.children = [sequence(head, tail) if tail else head for tail, head in endings.items()]
        for user in users[node]:
            if user in equations and node not in endings:  # else it never ends, and is left so
                before = equations[user].pop(node)
                for after, head in endings.items():
                    add(user, after, sequence(before, head))


def _gather_runs(graph: Graph, budget: Budget) -> None:
    """Turns `(text | nested)*` into `text* (nested text*)*`, where each `text*` is one lexeme."""
    for node in graph.nodes:
        if (
            node.kind != "repeat"
            or node.most is not None
            or node.least > 1
            or node in graph.weights
        ):
            continue
        options, regular, others = [*node.children], [], []
        seen = set(options)
        for option in options:
            if option in graph.weights:
                regular.append(option)
            elif option.kind == "choice":
                budget.spend(len(option.children))
                options += [child for child in option.children if child not in seen]
                seen.update(option.children)
            else:
                others.append(option)
        if regular and others:
            text = choice(*regular)
            nested = sequence(choice(*others), repeat(text))
            first = choice(repeat(text, 1), nested) if node.least else repeat(text)
            node.kind, node.children = "sequence", [first, repeat(nested)]
