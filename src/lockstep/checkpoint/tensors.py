"""The named tensors of a model's safetensors files, mapped and not copied."""

import hashlib
import json
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from lockstep.checkpoint.files import ModelFiles
from lockstep.errors import ModelError, one_line

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_ROWS_PER_COMPARISON = 2048
# NumPy has no bf16, so those tensors are handed on as their bits.
_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Tensor:
    dtype: str  # f32, f16 or bf16
    array: NDArray[Any]
    mapping: mmap.mmap

    def to_floats(self) -> NDArray[np.float32]:
        if self.dtype == "bf16":
            return (self.array.astype(np.uint32) << 16).view(np.float32)
        return self.array.astype(np.float32)

    def release(self) -> None:
        """Lets go of the file's pages that were read, so that the model is not held twice."""
        self.mapping.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True)
class _Entry:
    mapping: mmap.mmap
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Tensors:
    def __init__(self, files: ModelFiles, renames: Sequence[tuple[str, str]]) -> None:
        """A name that is absent is tried again with each (old, new) prefix of `renames`."""
        self._model_name = files.name
        self._renames = renames
        self._entries: dict[str, _Entry] = {}
        paths = _weight_paths(files)
        for path in paths:
            entries = _read_header(path)
            if repeated := entries.keys() & self._entries.keys():
                raise ModelError(f"{files.name} has {min(repeated)} in two of its files")
            self._entries |= entries
        self.unused = set(self._entries)
        self.digest = hashlib.sha256(" ".join(map(files.digest, paths)).encode()).hexdigest()

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def are_equal(self, names: Sequence[str], shape: tuple[int, ...]) -> bool:
        first, second = (self.get(name, shape) for name in names)
        for start in range(0, shape[0], _ROWS_PER_COMPARISON):
            rows = slice(start, start + _ROWS_PER_COMPARISON)
            is_equal = np.array_equal(first.array[rows], second.array[rows])
            first.release()
            second.release()
            if not is_equal:
                return False
        return True

    def _find(self, name: str) -> str | None:
        others = [
            new + name.removeprefix(old) for old, new in self._renames if name.startswith(old)
        ]
        return next((each for each in [name, *others] if each in self._entries), None)

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        found = self._find(name)
        if found is None:
            raise ModelError(f"the weights of {self._model_name} lack {name}")
        entry = self._entries[found]
        if entry.dtype not in _NUMPY_TYPES:
            raise ModelError(
                f"{found} is stored as {entry.dtype}; Lockstep reads BF16, F16 and F32"
            )
        if entry.shape != shape:
            raise ModelError(f"{found} has shape {entry.shape}, but config.json implies {shape}")
        self.unused.discard(found)
        array = np.ndarray(shape, _NUMPY_TYPES[entry.dtype], entry.mapping, entry.offset)
        return Tensor(entry.dtype.lower(), array, entry.mapping)


def _weight_paths(files: ModelFiles) -> list[Path]:
    if single := files.find(_SINGLE):
        return [single]
    shards = files.config(_INDEX).section("weight_map").values.values()
    if not shards:
        raise ModelError(
            f"{files.name} has neither {_SINGLE} nor {_INDEX}; pickle files are never loaded"
        )
    for shard in shards:
        if not isinstance(shard, str) or Path(shard).name != shard or "\0" in shard:
            raise ModelError(f"{_INDEX} names {shard!r}, which is not a file beside it")
    return [files.require(shard) for shard in sorted(set(shards))]


def _read_header(path: Path) -> dict[str, _Entry]:
    try:
        # The library checks the header against the file, but cannot give bf16 data to NumPy.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except safetensors.SafetensorError as error:
        raise ModelError(f"{path} is truncated or damaged: {one_line(error)}") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {one_line(error)}") from None
    data_start = 8 + int.from_bytes(mapping[:8], "little")
    return {
        name: _Entry(
            mapping, data_start + info["data_offsets"][0], info["dtype"], tuple(info["shape"])
        )
        for name, info in json.loads(mapping[8:data_start]).items()
        if name != "__metadata__"
    }
