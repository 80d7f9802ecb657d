"""The pass that finds the modules to which a LoRA adapter can be added."""

from lockstep.graph.graph import Graph, ancestors
from lockstep.graph.ops import Linear, Op

Shapes = dict[str, tuple[int, int]]  # each module's outputs and inputs


def adaptable_products(graph: Graph) -> list[Linear]:
    """Returns the products that have a row for each token. That leaves out a reranker's head."""
    return [op for op in ancestors([graph.pool or graph.last]) if isinstance(op, Linear)]


def adaptable_modules(graph: Graph) -> Shapes:
    """Leaves out a module that any other op uses too, since that would miss the adapter."""
    products = adaptable_products(graph)
    others: set[Op] = set(graph.ops).difference(products)
    taken = {part.module for op in others for x in op.matrices for part in x.modules}
    return {
        part.module: (part.num_stored, op.matrix.num_inputs)
        for op in products
        for part in op.matrix.modules
        if part.module and part.module not in taken
    }
