"""Packs a model's matrices for the kernels, as stored or quantised."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from lockstep import _native
from lockstep.backends.cpu.team import Team
from lockstep.backends.stored import StoredWeights
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import OptionError
from lockstep.base.options import EngineOptions
from lockstep.base.progress import progress_bar
from lockstep.checkpoint.tensors import Tensors
from lockstep.graph.graph import Graph
from lockstep.graph.quantization import choose_formats
from lockstep.graph.weights import Matrix

Fill = Callable[[Matrix], None]
_floats = partial(np.array, dtype=np.float32)


class PackedWeights:
    """Knows its size at once, and takes the memory in `pack`."""

    def __init__(
        self,
        graph: Graph,
        tensors: Tensors,
        options: EngineOptions,
        borrowed: "Mapping[Matrix, PackedWeights] | None" = None,
    ) -> None:
        """`borrowed` has the matrices that other weights have packed already."""
        self._tensors, self._borrowed = tensors, borrowed or {}
        self._graph = graph
        # Each panel is half gates and half values, so that one task has both.
        self.stored = StoredWeights(tensors, gate_run=_native.PANEL_COLUMNS // 2)
        wanted = "bf16x2" if options.activations == "bf16" else options.quantize
        formats = choose_formats(graph, wanted) if wanted else {}
        self._formats = {
            piece: self._choose_format(piece, formats.get(matrix))
            for matrix in graph.matrices
            if matrix not in self._borrowed
            for piece in self.pieces(matrix)
        }
        self._storage: dict[Matrix, NDArray[np.uint8]] = {}
        self._packed = {matrix: owner[matrix] for matrix, owner in self._borrowed.items()}
        self.sizes = {  # in bytes
            piece: _native.Matrix.packed_bytes(
                format, self.stored.count_columns(piece), piece.num_inputs
            )
            for piece, format in self._formats.items()
        }
        self.num_bytes = sum(self.sizes.values())
        self.formats = frozenset(self._formats.values())

        *active, head = (matrix for op in graph.ops for matrix in op.active_matrices)
        pieces = [piece for matrix in active for piece in self.pieces(matrix)]
        # What one token reads.
        self.step_bytes: int = self._borrowed.get(head, self).sizes[head]
        self.step_bytes += sum(self.sizes[piece] for piece in pieces)
        num_weights: Counter[_native.Format] = Counter()
        for piece in pieces:
            num_weights[self._formats[piece]] += piece.num_weights
        # Of most of the layers' products.
        self.main_format = num_weights.most_common()[0][0]

    def format_of(self, piece: Matrix) -> _native.Format:
        return self._formats[piece]

    def pieces(self, matrix: Matrix) -> list[Matrix]:
        """Returns the matrix or, if its parts are stored in several types, each run of one type."""
        if matrix in self._borrowed or len(set(types := self.stored.types(matrix))) == 1:
            return [matrix]
        runs = itertools.groupby(zip(types, matrix.parts, strict=True), lambda pair: pair[0])
        return [
            replace(matrix, parts=tuple(part for _, part in run), gated=False) for _, run in runs
        ]

    def __getitem__(self, matrix: Matrix) -> _native.Matrix:
        return self._packed[matrix]

    table = __getitem__

    def unpack(self, piece: Matrix, depth: int) -> dict[str, NDArray[np.generic]]:
        """Returns a quantised matrix as plain arrays, padded to that depth, for another device."""
        packed, format = self._packed[piece], self._formats[piece]
        num_columns = self.stored.count_columns(piece)
        values = np.zeros((num_columns, depth // (2 if format.table else 1)), np.int8)
        scales = np.zeros((1 + format.has_minimum, depth // format.run, num_columns), np.float32)
        packed.unpack(self._runtime, values, scales)
        bias, offsets = self.stored.bias(piece), _floats(packed.output_offsets)
        arrays = {
            "values": values,
            **dict(zip(("scales", "minimums"), scales, strict=False)),
            "bias": bias + offsets if bias.size and offsets.size else max(bias, offsets, key=len),
            "input_centres": _floats(packed.input_centres),
            "input_scales": _floats(packed.input_scales),
            "output_scales": _floats(packed.output_scales),
        }
        return {name: array for name, array in arrays.items() if array.size}

    def pack(
        self,
        runtime: _native.Runtime,
        cache: DiskCache,
        team: Team,
        calibrate: Callable[[Fill], None],
    ) -> None:
        """`calibrate` runs the model, and has each matrix that scales its inputs filled in turn."""
        self._runtime = runtime
        # One allocation for all, since only whole 2 MiB runs become huge pages.
        free = _native.allocate(self.num_bytes)
        for matrix, size in self.sizes.items():
            self._storage[matrix], free = free[:size], free[size:]
            self._start(matrix)
        calibrated = [matrix for matrix in self.sizes if self._formats[matrix].scales_inputs]

        made: list[Matrix] = []
        with progress_bar("Loading weights", self.num_bytes) as advance:

            def fill(matrix: Matrix) -> None:
                self._fill(runtime, matrix)
                made.append(matrix)
                advance(self.sizes[matrix])

            for matrix, format in self._formats.items():
                if format.scales_inputs:
                    continue
                if self._read_cached(matrix, cache):
                    advance(self.sizes[matrix])
                else:
                    fill(matrix)
            # Each of these depends on those before it, so one miss makes them all again.
            hits = list(itertools.takewhile(lambda m: self._read_cached(m, cache), calibrated))
            if all(team.collect(len(hits) == len(calibrated))):
                advance(sum(self.sizes[matrix] for matrix in calibrated))
            else:
                for matrix in hits:
                    self._clear(matrix)
                for table in self._graph.tables:
                    if self._graph.is_tied and table == self._graph.head.matrix:
                        self._fill(runtime, table)  # looked up first, and multiplied last
                    elif table in calibrated:
                        fill(table)
                calibrate(fill)
        if entries := {key: matrix for matrix in made if (key := self._cache_key(matrix))}:
            self._tensors.check_unchanged()
            for key, matrix in entries.items():
                cache.write(key, self._storage[matrix].data, self._tensors.owner)

    def _choose_format(self, piece: Matrix, wanted: str | None) -> _native.Format:
        first = self.stored.parts(piece)[0]
        if first.is_widened:  # q8 is as small as FP8, and errs far less
            return _native.Format["q8" if wanted in (None, "bf16x2") else wanted]
        stored = _native.Format[first.dtype]
        if wanted is None or not stored.holds_floats:
            return stored
        if wanted == "bf16x2" and stored is not _native.Format.bf16:
            raise OptionError(
                f"activations bf16 needs bf16 weights, and this model has {stored.name} ones"
            )
        return _native.Format[wanted]

    def _start(self, matrix: Matrix) -> None:
        shape = self.stored.count_columns(matrix), matrix.num_inputs
        self._packed[matrix] = _native.Matrix(self._formats[matrix], *shape, self._storage[matrix])

    def _clear(self, matrix: Matrix) -> None:
        self._storage[matrix].fill(0)
        self._start(matrix)

    def _read_cached(self, matrix: Matrix, cache: DiskCache) -> bool:
        if (key := self._cache_key(matrix)) is None:
            return False
        if not (is_hit := cache.read_into(key, self._storage[matrix].data)):
            self._clear(matrix)  # a miss may have left anything
        return is_hit

    @cached_property
    def _graph_digest(self) -> str:
        return hashlib.sha256(str(self._graph).encode()).hexdigest()

    def _cache_key(self, matrix: Matrix) -> str | None:
        """Returns None for a trainer's step, and for what is as fast to repack as to read back."""
        format = self._formats[matrix]
        if format.holds_floats or format.is_gguf or self._tensors.are_temporary:
            return None
        # Calibration runs the whole model, so all of its settings count.
        settings = self._graph_digest if format.scales_inputs else ""
        made_of = f"{self._tensors.digest} {self._tensors.scheme} {settings} {matrix}"
        return f"packed {format} {_native.ARITHMETIC_VERSION} {made_of}"

    def _fill(self, runtime: _native.Runtime, matrix: Matrix) -> None:
        packed = self._packed[matrix]
        for some, columns in self.stored.slices(matrix):
            if some.scales is None:
                packed.fill(runtime, some.array, _native.Format[some.dtype], columns, some.factor)
            else:
                packed.fill_apart(runtime, some.array, some.scales, columns, some.factor)
