"""The pass that says which format each matrix of floats is to be multiplied in."""

from lockstep.graph.graph import Graph
from lockstep.graph.ops import Embed
from lockstep.graph.weights import Matrix


def choose_formats(graph: Graph, wanted: str) -> dict[Matrix, str]:
    """Returns the format of each matrix that does not stay as it is stored."""
    small = graph.small_matrices  # a little error in a router picks another expert
    formats = {matrix: wanted for matrix in graph.matrices if matrix not in small}
    for embed in graph.all(Embed):
        for table in embed.matrices[1:]:
            del formats[table]
    # A lookup takes no time, so only q4 is worth its error. Further tables are too large to spare.
    if wanted != "q4" and graph.tables and not graph.is_tied:
        del formats[graph.embedding]
    if wanted == "q4" and not graph.pool:  # the head's errors go straight into the logits
        formats[graph.head.matrix] = "q6"
    return formats
