"""Packs a model's matrices for the kernels, as stored or quantised."""

import numpy as np
from numpy.typing import NDArray

from lockstep import _native
from lockstep.checkpoint.tensors import Tensor, Tensors
from lockstep.disk_cache import DiskCache
from lockstep.errors import OptionError
from lockstep.models.spec import Matrix, ModelSpec
from lockstep.options import EngineOptions
from lockstep.progress import progress_bar

# A large tensor is read in pieces, so that the file and its packed copy are not both in memory.
_PIECE_BYTES = 32 << 20


def matrices_of(spec: ModelSpec) -> list[Matrix]:
    """Each matrix once, in the order of use."""
    in_layers = [m for x in spec.layers for m in (x.qkv, x.attention_output, x.up, x.down)]
    every = [spec.embedding, spec.position_embedding, *in_layers, spec.head]
    return [matrix for matrix in dict.fromkeys(every) if matrix is not None]


class PackedWeights:
    """Knows its size at once, and takes the memory in `pack`."""

    def __init__(self, spec: ModelSpec, tensors: Tensors, options: EngineOptions) -> None:
        self._tensors = tensors
        self._formats: dict[Matrix, _native.Format] = {}
        self._packed: dict[Matrix, _native.Matrix] = {}
        self.sizes: dict[Matrix, int] = {}  # in bytes
        for matrix in matrices_of(spec):
            stored = {tensor.dtype for tensor in self._stored_parts(matrix)}
            name = stored.pop() if len(stored) == 1 else "f32"
            # A table that is only looked up costs no time, so it keeps its precision.
            is_table = matrix in (spec.embedding, spec.position_embedding) and matrix != spec.head
            format = _native.Format[name] if is_table else _format_to_multiply(name, options)
            self._formats[matrix] = format
            num_columns = _count_columns(matrix)
            self.sizes[matrix] = _native.Matrix.packed_bytes(format, num_columns, matrix.num_inputs)
        self.num_bytes = sum(self.sizes.values())

    def __getitem__(self, matrix: Matrix) -> _native.Matrix:
        return self._packed[matrix]

    def pack(self, runtime: _native.Runtime, cache: DiskCache) -> None:
        # One allocation for all, since only whole 2 MiB runs become huge pages.
        free = _native.allocate(self.num_bytes)
        with progress_bar("Loading weights", self.num_bytes) as advance:
            for matrix, size in self.sizes.items():
                storage, free = free[:size], free[size:]
                format = self._formats[matrix]
                packed = _native.Matrix(format, _count_columns(matrix), matrix.num_inputs, storage)
                self._packed[matrix] = packed
                if format is not _native.Format.q8:
                    self._fill(runtime, matrix)
                else:
                    key = f"q8 {_native.ARITHMETIC_VERSION} {self._tensors.digest} {matrix}"
                    if not cache.read_into(key, storage.data):
                        storage.fill(0)
                        self._fill(runtime, matrix)
                        cache.write(key, storage.data)
                advance(size)

    def bias(self, matrix: Matrix) -> NDArray[np.float32]:
        """In the order of the packed columns; empty if there is none."""
        bias = np.zeros(_count_columns(matrix) * matrix.has_bias, np.float32)
        if matrix.has_bias:
            parts = [self.vector(f"{module}.bias", size) for module, size, *_ in matrix.parts]
            bias[_columns_of(matrix)] = np.concatenate(parts)
        return bias

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        tensor = self._tensors.get(name, (size,))
        floats = tensor.to_floats()
        tensor.release()
        return floats

    def _stored_parts(self, matrix: Matrix) -> list[Tensor]:
        order = -1 if matrix.transposed else 1
        return [
            self._tensors.get(f"{module}.weight", (size, matrix.num_inputs)[::order])
            for module, size, *_ in matrix.parts
        ]

    def _fill(self, runtime: _native.Runtime, matrix: Matrix) -> None:
        columns = _columns_of(matrix)
        for tensor in self._stored_parts(matrix):
            rows = tensor.array.T if matrix.transposed else tensor.array
            rows_per_piece = max(1, _PIECE_BYTES // rows[0].nbytes)
            for start in range(0, len(rows), rows_per_piece):
                piece = rows[start : start + rows_per_piece]
                own, columns = columns[: len(piece)], columns[len(piece) :]
                self._packed[matrix].fill(runtime, piece, _native.Format[tensor.dtype], own)
                tensor.release()


def _format_to_multiply(stored: str, options: EngineOptions) -> _native.Format:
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
