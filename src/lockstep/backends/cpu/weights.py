"""Packs a model's matrices for the kernels, as stored or quantised."""

import hashlib
import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lockstep import _native
from lockstep.checkpoint.tensors import Tensor, Tensors
from lockstep.disk_cache import DiskCache
from lockstep.errors import OptionError
from lockstep.models.spec import Matrix, ModelSpec
from lockstep.options import EngineOptions
from lockstep.progress import progress_bar

# A large tensor is read in slices, so that the file and its packed copy are not both in memory.
_SLICE_BYTES = 32 << 20

Fill = Callable[[Matrix], None]


def matrices_of(spec: ModelSpec) -> list[Matrix]:
    """Each matrix once, in the order of use."""
    in_layers = [m for x in spec.layers for m in (x.qkv, x.attention_output, x.up, x.down)]
    every = [spec.embedding, spec.position_embedding, *in_layers, spec.head]
    return [matrix for matrix in dict.fromkeys(every) if matrix is not None]


class PackedWeights:
    """Knows its size at once, and takes the memory in `pack`."""

    def __init__(self, spec: ModelSpec, tensors: Tensors, options: EngineOptions) -> None:
        self._tensors = tensors
        self._spec = spec
        self._formats: dict[Matrix, _native.Format] = {}
        self._packed: dict[Matrix, _native.Matrix] = {}
        self.sizes: dict[Matrix, int] = {}  # in bytes
        for matrix in matrices_of(spec):
            for piece in self.pieces(matrix):
                stored = self._stored_parts(piece)[0].dtype
                format = self._formats[piece] = _choose_format(piece, stored, spec, options)
                num_columns = _count_columns(piece)
                self.sizes[piece] = _native.Matrix.packed_bytes(
                    format, num_columns, piece.num_inputs
                )
        self.num_bytes = sum(self.sizes.values())
        self.formats = frozenset(self._formats.values())
        # Of the products that take the time.
        self.main_format = self._formats[self.pieces(spec.layers[0].up)[0]]

    def pieces(self, matrix: Matrix) -> list[Matrix]:
        """The matrix itself or, if its parts are stored in several types, each run of one type."""
        types = [tensor.dtype for tensor in self._stored_parts(matrix)]
        if len(set(types)) == 1:
            return [matrix]
        runs = itertools.groupby(zip(types, matrix.parts, strict=True), lambda pair: pair[0])
        return [
            replace(matrix, parts=tuple(part for _, part in run), gated=False) for _, run in runs
        ]

    def __getitem__(self, matrix: Matrix) -> _native.Matrix:
        return self._packed[matrix]

    def pack(
        self, runtime: _native.Runtime, cache: DiskCache, calibrate: Callable[[Fill], None]
    ) -> None:
        """`calibrate` runs the model, and has each matrix filled when its turn comes."""
        # One allocation for all, since only whole 2 MiB runs become huge pages.
        free = _native.allocate(self.num_bytes)
        storage = {}
        for matrix, size in self.sizes.items():
            storage[matrix], free = free[:size], free[size:]
            self._start(matrix, storage[matrix])
        calibrated = [matrix for matrix in self.sizes if self._formats[matrix].scales_inputs]

        def is_cached(matrix: Matrix) -> bool:
            key = self._cache_key(matrix)
            return key is not None and cache.read_into(key, storage[matrix].data)

        def clear(matrix: Matrix) -> None:
            if self._cache_key(matrix):  # a miss may have left anything
                storage[matrix].fill(0)
                self._start(matrix, storage[matrix])

        with progress_bar("Loading weights", self.num_bytes) as advance:

            def fill(matrix: Matrix) -> None:
                self._fill(runtime, matrix)
                if key := self._cache_key(matrix):
                    cache.write(key, storage[matrix].data)
                advance(self.sizes[matrix])

            # Each of these depends on those before it, so one miss makes them all again.
            must_calibrate = not all(map(is_cached, calibrated))
            for matrix in self.sizes:
                is_ready = not must_calibrate if matrix in calibrated else is_cached(matrix)
                if is_ready:
                    advance(self.sizes[matrix])
                    continue
                clear(matrix)
                if matrix not in calibrated or _is_table(matrix, self._spec):
                    fill(matrix)
                elif matrix == self._spec.embedding:  # looked up first, and multiplied last
                    self._fill(runtime, matrix)
            if must_calibrate:
                calibrate(fill)

    def bias(self, matrix: Matrix) -> NDArray[np.float32]:
        """In the order of the packed columns; empty if there is none."""
        bias = np.zeros(_count_columns(matrix) * matrix.has_bias, np.float32)
        if matrix.has_bias:
            parts = [self.vector(f"{part.module}.bias", part.num_outputs) for part in matrix.parts]
            bias[_columns_of(matrix)] = np.concatenate(parts)
        return bias

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        tensor = self._tensors.get(name, (size,))
        floats = tensor.to_floats()
        tensor.release()
        return floats

    def _start(self, matrix: Matrix, storage: NDArray[np.uint8]) -> None:
        num_columns, format = _count_columns(matrix), self._formats[matrix]
        self._packed[matrix] = _native.Matrix(format, num_columns, matrix.num_inputs, storage)

    @cached_property
    def _spec_digest(self) -> str:
        return hashlib.sha256(repr(self._spec).encode()).hexdigest()

    def _cache_key(self, matrix: Matrix) -> str | None:
        """None for what is only repacked, which is as fast as reading it back."""
        format = self._formats[matrix]
        if format.holds_floats or format.is_gguf:
            return None
        # Calibration runs the whole model, so all of its settings count.
        settings = self._spec_digest if format.scales_inputs else ""
        return f"{format} {_native.ARITHMETIC_VERSION} {self._tensors.digest} {settings} {matrix}"

    def _stored_parts(self, matrix: Matrix) -> list[Tensor]:
        order = -1 if matrix.transposed else 1
        return [
            self._tensors.get(
                f"{part.module}.weight", (part.num_outputs, matrix.num_inputs)[::order]
            )
            for part in matrix.parts
        ]

    def _fill(self, runtime: _native.Runtime, matrix: Matrix) -> None:
        columns = _columns_of(matrix)
        for tensor in self._stored_parts(matrix):
            rows = tensor.array.T if matrix.transposed else tensor.array
            rows_per_slice = max(1, _SLICE_BYTES // rows[0].nbytes)
            for start in range(0, len(rows), rows_per_slice):
                some = rows[start : start + rows_per_slice]
                own, columns = columns[: len(some)], columns[len(some) :]
                self._packed[matrix].fill(runtime, some, _native.Format[tensor.dtype], own)
                tensor.release()


def _is_table(matrix: Matrix, spec: ModelSpec) -> bool:
    return matrix in (spec.embedding, spec.position_embedding) and matrix != spec.head


def _choose_format(
    matrix: Matrix, stored: str, spec: ModelSpec, options: EngineOptions
) -> _native.Format:
    if options.quantize == "q4" and matrix != spec.position_embedding:
        # The head's errors go straight into the logits.
        return _native.Format.q6 if matrix == spec.head else _native.Format.q4
    # A table that is only looked up costs no time, so it keeps its precision.
    if _is_table(matrix, spec):
        return _native.Format[stored]
    if options.activations != "bf16":
        return _native.Format[options.quantize or stored]
    if stored != "bf16":
        raise OptionError(f"activations bf16 needs bf16 weights, and this model has {stored} ones")
    return _native.Format.bf16x2


def _count_columns(matrix: Matrix) -> int:
    return matrix.num_outputs + (-matrix.num_outputs % _native.PANEL_COLUMNS) * matrix.gated


def _columns_of(matrix: Matrix) -> NDArray[np.int32]:
    """The packed column of each stored output."""
    outputs = matrix.output_order()
    if matrix.gated:
        # Each panel is half gates and half values, so that one task has both.
        half = _native.PANEL_COLUMNS // 2
        is_value, index = np.divmod(outputs, matrix.num_outputs // 2)
        panel, lane = np.divmod(index, half)
        return np.asarray((2 * panel + is_value) * half + lane, np.int32)
    return outputs
