"""Finds what a graph names among a checkpoint's tensors, for any back end to lay out."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lockstep.backends.ngrams import NgramTable
from lockstep.base import exact
from lockstep.checkpoint.quantized import Quantized
from lockstep.checkpoint.quantizers import is_quantized, read_quantized
from lockstep.checkpoint.tensors import Tensor, Tensors
from lockstep.graph.ops import Convolve, EmbedNgrams
from lockstep.graph.weights import Matrix, Part, Vector

# A large tensor is read in slices, so that the file and its packed copy are not both in memory.
_SLICE = 8 << 20  # weights
_MAX_LOG = 88  # of a float


class StoredWeights:
    """A column is an output's place once packed. There, runs of gates alternate with values."""

    def __init__(self, tensors: Tensors, gate_run: int, *, keeps_levels: bool = True) -> None:
        """Without `keeps_levels`, quantised safetensors are widened to floats."""
        self.tensors, self._gate_run, self._keeps_levels = tensors, gate_run, keeps_levels
        self._quantized: dict[tuple[str, tuple[int, int] | None], Quantized] = {}
        # What is small is kept, so that a second program needs none of the files.
        self.types, self.ngrams = functools.cache(self._types), functools.cache(self._ngrams)
        self.bias, self.vector = functools.cache(self._bias), functools.cache(self._vector)

    def count_columns(self, matrix: Matrix) -> int:
        padding = -matrix.num_kept % (2 * self._gate_run) if matrix.gated else 0
        return matrix.num_kept + padding

    def parts(self, matrix: Matrix) -> list[Tensor | Quantized]:
        """Returns the stored tensors, with a row for each output."""
        if not matrix.transposed:
            return [self._weight(x, (x.num_stored, matrix.num_inputs)) for x in matrix.parts]
        return [self._by_inputs(matrix, part).transposed() for part in matrix.parts]

    def slices(self, matrix: Matrix) -> Iterator[tuple[Tensor, NDArray[np.int32]]]:
        """Yields some stored rows at a time, with each one's column, or -1 for another rank's."""
        columns, rows_per_slice = self.columns_of(matrix), max(1, _SLICE // matrix.num_inputs)
        for tensor in self.parts(matrix):
            own, columns = columns[: len(tensor)], columns[len(tensor) :]
            if len(kept := np.flatnonzero(own >= 0)):
                for start in range(kept[0], kept[-1] + 1, rows_per_slice):
                    rows = slice(start, min(start + rows_per_slice, kept[-1] + 1))
                    yield tensor[rows], own[rows]
                    tensor.release()

    def _types(self, matrix: Matrix) -> list[str]:
        return [tensor.dtype for tensor in self.parts(matrix)]

    def _ngrams(self, op: EmbedNgrams) -> NgramTable:
        return NgramTable(op, self.tensors)

    def _bias(self, matrix: Matrix) -> NDArray[np.float32]:
        """Returns the bias in the order of the columns, or an empty one."""
        if not matrix.has_bias:
            return np.zeros(0, np.float32)
        tensors = [self._get(p, p.suffixes[1], (p.num_stored,)) for p in matrix.parts]
        columns, values = self.columns_of(matrix), np.concatenate([*map(_take_floats, tensors)])
        bias = np.zeros(self.count_columns(matrix), np.float32)
        bias[columns[columns >= 0]] = values[columns >= 0]
        return bias

    def _vector(self, vector: Vector) -> NDArray[np.float32]:
        """Returns the values that the model uses. A convolution's are [taps, channels], flat."""
        if not vector.is_stored:
            values = np.full(vector.size * vector.num_taps, float(vector.form), np.float32)
            return values * np.float32(vector.factor)
        shape = (vector.size, vector.num_taps) if vector.num_taps > 1 else (vector.size,)
        values = _take_floats(self.tensors.get(vector.module + vector.suffix, shape)).T.ravel()
        if vector.form == "-exp(w)":
            values = np.array([-exact.exp(min(x, _MAX_LOG)) for x in values.tolist()], np.float32)
        elif vector.form == "1 + w":
            values += np.float32(1)
        return values * np.float32(vector.factor)

    def convolution(self, op: Convolve) -> NDArray[np.float32]:
        """Returns [bias and taps, channels], flat."""
        bias = op.bias or Vector("", op.width, form="0")
        return np.concatenate([self.vector(bias), self.vector(op.taps)])

    def scalar(self, factor: float | Vector) -> float:
        return float(self.vector(factor)[0]) if isinstance(factor, Vector) else factor

    def _weight(self, part: Part, shape: tuple[int, int]) -> Tensor | Quantized:
        name = part.module + part.suffixes[0]
        if not is_quantized(self.tensors, name):
            tensor = self._get(part, part.suffixes[0], shape)
            return self._with_factor(tensor, part) if tensor.dtype == "nvfp4" else tensor
        if (key := (name, part.expert)) not in self._quantized:
            found = read_quantized(self.tensors, name, shape, part.expert)
            self._quantized[key] = replace(found, may_keep_levels=self._keeps_levels)
        return self._quantized[key]

    def _by_inputs(self, matrix: Matrix, part: Part) -> Tensor:
        if not (rows := matrix.input_rows):
            return self._get(part, part.suffixes[0], (matrix.num_inputs, part.num_stored))
        whole = self._weight(part, (rows.num_stored, part.num_stored))
        if isinstance(whole, Quantized):  # its blocks lie along the other axis
            whole = replace(whole, may_keep_levels=False)
        return whole[rows.start : rows.start + rows.size]

    def _with_factor(self, tensor: Tensor, part: Part) -> Tensor:
        """In GGUF, NVFP4's factor is a tensor of its own, with one for each expert."""
        self.tensors.unused.discard(f"{part.module}.input_scale")
        if (name := f"{part.module}.scale") not in self.tensors:
            return tensor
        index, count = part.expert or (0, 1)
        return replace(tensor, factor=self.tensors.get(name, (count,)).to_floats().item(index))

    def _get(self, part: Part, suffix: str, shape: tuple[int, ...]) -> Tensor:
        if part.expert is None:
            return self.tensors.get(part.module + suffix, shape)
        index, count = part.expert
        return self.tensors.get(part.module + suffix, (count, *shape))[index]

    def columns_of(self, matrix: Matrix) -> NDArray[np.int32]:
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
