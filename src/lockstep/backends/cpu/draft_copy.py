"""A q4 copy of a model, which drafts for it on the model's own KV cache and states."""

from lockstep import _native
from lockstep.backends.cpu.calibration import calibrate
from lockstep.backends.cpu.lowering import Lowering
from lockstep.backends.cpu.steps import Steps
from lockstep.backends.cpu.team import Team
from lockstep.backends.cpu.weights import PackedWeights
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Embed
from lockstep.graph.weights import Matrix

_CALIBRATION_TOKENS = 32  # enough to show which inputs are large


class DraftCopy:
    """Takes no time and no memory until it is built. That reads none of the model's files."""

    def __init__(
        self,
        graph: Graph,
        original: PackedWeights,
        runtime: _native.Runtime,
        program: _native.Program,
    ) -> None:
        self.stored = original.stored
        self._graph, self._original = graph, original
        self._runtime, self._program = runtime, program
        self._shrunk: dict[Matrix, _native.Matrix] = {}

    def pieces(self, matrix: Matrix) -> list[Matrix]:
        return self._original.pieces(matrix)

    def table(self, matrix: Matrix) -> _native.Matrix:
        return self._original[matrix]

    def __getitem__(self, matrix: Matrix) -> _native.Matrix:
        return self._shrunk.get(matrix) or self._original[matrix]

    def build(self) -> Steps:
        graph, original, runtime = self._graph, self._original, self._runtime
        products = [x for op in graph.ops if not isinstance(op, Embed) for x in op.matrices]
        small = graph.small_matrices
        shapes = {}
        for piece in (piece for x in products if x not in small for piece in self.pieces(x)):
            if original.format_of(piece).holds_floats:
                # The head's errors go straight into the logits.
                format = _native.Format["q8" if piece == graph.head.matrix else "q4"]
                shapes[piece] = format, self.stored.count_columns(piece), piece.num_inputs
        sizes = {piece: _native.Matrix.packed_bytes(*shape) for piece, shape in shapes.items()}
        free = _native.allocate(sum(sizes.values()))
        for piece, size in sizes.items():
            self._shrunk[piece], free = _native.Matrix(*shapes[piece], free[:size]), free[size:]

        def fill(piece: Matrix) -> None:
            self._shrunk[piece].shrink_from(runtime, original[piece])

        if graph.head.matrix in shapes:  # calibration fills only those that scale their inputs
            fill(graph.head.matrix)
        calibrate(graph, self, runtime, Team(), fill, _CALIBRATION_TOKENS)
        return Steps(Lowering(graph, self, _native.Program(self._program), num_states=0))
