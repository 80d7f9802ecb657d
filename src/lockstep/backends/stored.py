"""Finds what a graph names among a checkpoint's tensors, for any back end to lay out."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from lockstep.base import exact
from lockstep.checkpoint.tensors import Tensor, Tensors
from lockstep.graph.weights import Matrix, Part, Vector

# A large tensor is read in slices, so that the file and its packed copy are not both in memory.
_SLICE_BYTES = 32 << 20
_MAX_LOG = 88  # of a float


class StoredWeights:
    """A column is an output's place once packed. There, runs of gates alternate with values."""

    def __init__(self, tensors: Tensors, gate_run: int) -> None:
        self._tensors = tensors
        self._gate_run = gate_run

    def count_columns(self, matrix: Matrix) -> int:
        padding = -matrix.num_kept % (2 * self._gate_run) if matrix.gated else 0
        return matrix.num_kept + padding

    def parts(self, matrix: Matrix) -> list[Tensor]:
        """Returns the stored tensors, with a row for each output."""
        order = -1 if matrix.transposed else 1
        tensors = [
            self._get(part, part.suffixes[0], (part.num_stored, matrix.num_inputs)[::order])
            for part in matrix.parts
        ]
        return [tensor.transposed() if matrix.transposed else tensor for tensor in tensors]

    def slices(self, matrix: Matrix) -> Iterator[tuple[Tensor, NDArray[np.int32]]]:
        """Yields some stored rows at a time, with each one's column, or -1 for another rank's."""
        columns = self._columns_of(matrix)
        for tensor in self.parts(matrix):
            rows_per_slice = max(1, _SLICE_BYTES // tensor.array[0].nbytes)
            for start in range(0, len(tensor.array), rows_per_slice):
                some = tensor[start : start + rows_per_slice]
                own, columns = columns[: len(some.array)], columns[len(some.array) :]
                yield some, own
                tensor.release()

    def bias(self, matrix: Matrix) -> NDArray[np.float32]:
        """Returns the bias in the order of the columns, or an empty one."""
        if not matrix.has_bias:
            return np.zeros(0, np.float32)
        tensors = [self._get(p, p.suffixes[1], (p.num_stored,)) for p in matrix.parts]
        columns, values = self._columns_of(matrix), np.concatenate([*map(_take_floats, tensors)])
        bias = np.zeros(self.count_columns(matrix), np.float32)
        bias[columns[columns >= 0]] = values[columns >= 0]
        return bias

    def vector(self, vector: Vector) -> NDArray[np.float32]:
        """Returns the values that the model uses. A convolution's are [taps, channels], flat."""
        if not vector.is_stored:
            return np.full(vector.size, float(vector.form), np.float32)
        shape = (vector.size, vector.num_taps) if vector.num_taps > 1 else (vector.size,)
        stored = _take_floats(self._tensors.get(vector.module + vector.suffix, shape)).T.ravel()
        if vector.form == "-exp(w)":
            return np.array([-exact.exp(min(x, _MAX_LOG)) for x in stored.tolist()], np.float32)
        return stored + np.float32(1) if vector.form == "1 + w" else stored

    def scalar(self, factor: float | Vector) -> float:
        return float(self.vector(factor)[0]) if isinstance(factor, Vector) else factor

    def _get(self, part: Part, suffix: str, shape: tuple[int, ...]) -> Tensor:
        if part.expert is None:
            return self._tensors.get(part.module + suffix, shape)
        index, count = part.expert
        return self._tensors.get(part.module + suffix, (count, *shape))[index]

    def _columns_of(self, matrix: Matrix) -> NDArray[np.int32]:
        outputs = matrix.output_order()
        if not matrix.gated:
            return outputs
        is_value, index = np.divmod(outputs, matrix.num_kept // 2)
        run, lane = np.divmod(index, self._gate_run)
        columns = (2 * run + is_value) * self._gate_run + lane
        return np.where(outputs < 0, -1, columns).astype(np.int32)


def _take_floats(tensor: Tensor) -> NDArray[np.float32]:
    floats = tensor.to_floats()
    tensor.release()
    return floats
