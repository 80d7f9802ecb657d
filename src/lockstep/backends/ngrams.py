"""Embeds n-grams on the host, from a table that is too large to load and is read by row."""

import itertools
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from lockstep import _native
from lockstep.base.errors import ModelError
from lockstep.checkpoint.tensors import BLOCKS, FLOATS, Tensor, Tensors
from lockstep.graph.ops import EmbedNgrams, NgramHash

Span = tuple[Sequence[int], int, int]  # a sequence's tokens, and the positions to embed

_HASH_TENSORS = "layer_multipliers", "ngram_heads_offsets", "ngram_heads_vocab_sizes"


class NgramTable:
    def __init__(self, op: EmbedNgrams, tensors: Tensors) -> None:
        self._op = op
        module = op.module if op.hash else f"{op.module}.ngram_embedding"
        names = (f"{module}.shard_{index}.weight" for index in itertools.count())
        shards = [*itertools.takewhile(tensors.__contains__, names)] or [f"{module}.weight"]
        self._shards = [tensors.get_raw(x, [*FLOATS, "F8_E4M3", *BLOCKS]) for x in shards]
        self._check_shapes(module)
        self._places = [tensors.place_of(x) for x in self._shards]
        self._first_rows = [*itertools.accumulate(map(len, self._shards), initial=0)]
        self._scale = np.float32(1)
        if self._shards[0].dtype == "f8_e4m3":
            self._scale = tensors.get(f"{module}.weight_scale", (1,)).to_floats()[0]
        stored = (tensors.get_raw(f"{op.module}.{x}", ["I64"]).array for x in _HASH_TENSORS)
        self._hash = op.hash or NgramHash(*(tuple(x.ravel().tolist()) for x in stored))
        self._check_hash(module)

    def read(self, spans: Iterable[Span]) -> NDArray[np.float32]:
        """Returns a row for each position."""
        rows = [row for span in spans for row in self._rows_of(*span)]
        by_shard: defaultdict[int, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            by_shard[bisect_right(self._first_rows, row) - 1].append(index)
        shard = self._shards[0]
        stored = np.empty((len(rows), shard.array.shape[1]), shard.array.dtype)
        size = shard.array.strides[0]
        for number, indices in by_shard.items():
            file, start = self._places[number]
            offsets = [start + (rows[i] - self._first_rows[number]) * size for i in indices]
            pieces = np.frombuffer(file.read_pieces(offsets, size), stored.dtype)
            stored[indices] = pieces.reshape(len(indices), -1)
        if shard.dtype.upper() in BLOCKS:
            floats = np.empty((len(rows), self._op.head_size), np.float32)
            _native.decode(_native.Format[shard.dtype], stored, floats)
        else:
            floats = Tensor(shard.dtype, stored, shard.mapping, shard.name).to_floats()
        with _native.StandardFloatMode():
            return (floats * self._scale).reshape(-1, self._op.width)

    def _rows_of(self, tokens: Sequence[int], start: int, stop: int) -> list[int]:
        op, (multipliers, offsets, sizes) = self._op, self._hash
        rows, per_length = [], op.num_heads // (op.length - 1)
        for position in range(start, stop):
            mixed, has_ended = tokens[position] * multipliers[0], False
            for back in range(1, op.length):
                token = op.boundary_id if has_ended or back > position else tokens[position - back]
                has_ended = token == op.boundary_id
                mixed ^= token * multipliers[back]
                heads = range((back - 1) * per_length, back * per_length)
                rows += [offsets[head] + mixed % sizes[head] for head in heads]
        return rows

    def _check_shapes(self, module: str) -> None:
        op, dtype = self._op, self._shards[0].dtype
        block_weights, block_bytes = BLOCKS.get(dtype.upper(), (1, 1))
        row_shape = (op.head_size / block_weights * block_bytes,)
        if any((x.dtype, x.array.shape[1:]) != (dtype, row_shape) for x in self._shards):
            raise ModelError(f"{module}.weight must have rows of {op.head_size}, all of one type")

    def _check_hash(self, module: str) -> None:
        op, (multipliers, offsets, sizes) = self._op, self._hash
        if (len(multipliers), len(offsets), len(sizes)) != (op.length, op.num_heads, op.num_heads):
            raise ModelError(f"the hash of {module} does not suit ngram_size and heads_per_ngram")
        pairs = zip(offsets, sizes, strict=True)
        if not all(0 <= start < start + size <= self._first_rows[-1] for start, size in pairs):
            raise ModelError(
                f"{module}.weight has {self._first_rows[-1]} rows, too few for its hash"
            )
