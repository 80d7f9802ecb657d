"""The pass that says which format each matrix of floats is to be multiplied in."""

from lockstep.graph.graph import Graph
from lockstep.graph.ops import Embed, Experts
from lockstep.graph.weights import Matrix


def choose_formats(graph: Graph, wanted: str) -> dict[Matrix, str]:
    """Returns the format of each matrix that does not stay as it is stored."""
    formats = dict.fromkeys(graph.matrices, wanted)
    for op in graph.all(Experts):  # a router is small, and a little error picks another expert
        for router in op.scores.matrices:
            del formats[router]
    for embed in graph.all(Embed):  # a table takes no time, so only q4 is worth its error
        if embed.positions:
            del formats[embed.positions]
        if wanted != "q4" and not graph.is_tied:
            del formats[embed.table]
    if wanted == "q4":  # the head's errors go straight into the logits
        formats[graph.head.matrix] = "q6"
    return formats
