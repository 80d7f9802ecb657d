"""The named tensors of a model's files, mapped and not copied."""

import hashlib
import math
import mmap
from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError
from lockstep.checkpoint.scheme import NO_SCHEME, Scheme
from lockstep.checkpoint.weight_file import WeightFile

_ROWS_PER_COMPARISON = 2048
FLOATS = "F32", "F16", "BF16"
# NumPy has no bf16 and no FP8, so those tensors are handed on as their bits. The rest are bytes.
_NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I8": "i1", "I32": "<i4", "I64": "<i8"}
# GGUF's quantised types: the weights in a block, and its bytes.
BLOCKS = {
    "Q8_0": (32, 34),
    "Q4_0": (32, 18),
    "Q4_1": (32, 20),
    "Q5_0": (32, 22),
    "Q5_1": (32, 24),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
    "MXFP4": (32, 17),
    "IQ4_NL": (32, 18),
    "IQ4_XS": (256, 136),
    "Q3_K": (256, 110),
    "Q2_K": (256, 84),
    "IQ3_S": (256, 110),
    "IQ3_XXS": (256, 98),
    "IQ2_S": (256, 82),
    "IQ2_XS": (256, 74),
    "IQ2_XXS": (256, 66),
    "NVFP4": (64, 36),
}
# In safetensors, an MXFP4 tensor is two of bytes, with these after its name.
_CODES, _EXPONENTS = "_blocks", "_scales"


def _small_floats() -> dict[str, NDArray[np.float32]]:
    """Returns the value of each byte. A bare byte is an exponent, as MXFP4's scales are."""
    bits = np.arange(256, dtype=np.uint16)
    e4m3 = (bits >> 7 << 15 | (bits & 127) << 7).view(np.float16).astype(np.float32) * 256
    e4m3[[0x7F, 0xFF]] = np.nan
    powers = np.array([*(2.0 ** (n - 127) for n in range(255)), np.nan], np.float32)
    e5m2 = np.where(bits & 0x7C == 0x7C, 0x7E00, bits << 8).astype(np.uint16).view(np.float16)
    return {"f8_e4m3": e4m3, "f8_e5m2": e5m2.astype(np.float32), "f8_e8m0": powers, "u8": powers}


_SMALL_FLOATS = _small_floats()


@dataclass(frozen=True)
class Tensor:
    dtype: str  # f32, f16, bf16, or a block type such as q4_0
    array: NDArray[Any]  # for a block type, the bytes of each row
    mapping: mmap.mmap
    name: str
    scales: NDArray[np.uint8] | None = None  # if they are apart, and `array` has only the levels
    factor: float = 1.0  # on every weight of NVFP4
    is_widened: bool = False  # the checkpoint has these floats in fewer bits

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int | slice) -> "Tensor":
        scales = None if self.scales is None else self.scales[index]
        return replace(self, array=self.array[index], scales=scales)

    def transposed(self) -> "Tensor":
        if self.dtype.upper() in BLOCKS:
            raise ModelError(f"{self.name} is quantised, which the config does not say")
        return replace(self, array=self.array.T)

    def to_floats(self) -> NDArray[np.float32]:
        if self.dtype.upper() in BLOCKS:
            raise ModelError(f"{self.name} is stored as {self.dtype.upper()}, and must be floats")
        if self.dtype == "bf16":
            return (self.array.astype(np.uint32) << 16).view(np.float32)
        if self.dtype in _SMALL_FLOATS:
            return np.asarray(_SMALL_FLOATS[self.dtype][self.array])
        return self.array.astype(np.float32)

    def release(self) -> None:
        """Lets go of the file's pages that were read, so that the model is not held twice."""
        self.mapping.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True)
class Entry:
    mapping: mmap.mmap
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def view(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if self.dtype in BLOCKS:
            block_weights, block_bytes = BLOCKS[self.dtype]
            shape = (*shape[:-1], shape[-1] // block_weights * block_bytes)
        array = np.ndarray(shape, _NUMPY_TYPES.get(self.dtype, "u1"), self.mapping, self.offset)
        return Tensor(self.dtype.lower(), array, self.mapping, name)


class Tensors:
    def __init__(
        self,
        cache: DiskCache,
        entries: Mapping[WeightFile, Mapping[str, Entry]],
        model_name: str,
        settings_name: str,
        renames: Sequence[tuple[str, str]] = (),
        scheme: Scheme = NO_SCHEME,
        owner: str | None = None,
    ) -> None:
        """A name that is absent is tried again with each (old, new) of `renames` replaced in it."""
        self.owner = owner  # the model's name in the disk cache
        self._model_name = model_name
        self._settings_name = settings_name
        self._renames = renames
        self._entries: dict[str, Entry] = {}
        for own in entries.values():
            if repeated := own.keys() & self._entries.keys():
                raise ModelError(f"{model_name} has {min(repeated)} in two of its files")
            self._entries |= own
        self.unused = set(self._entries)
        self.are_temporary = False  # a trainer's step, whose quantised copy is not worth keeping
        self._used: dict[str, Tensor] = {}
        self._cache, self._files, self.scheme = cache, entries, scheme

    @cached_property
    def digest(self) -> str:
        """On first use, so that a refusal does not wait for gigabytes to be hashed."""
        digests = [file.digest(self._cache) for file in self._files]
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()

    def check_unchanged(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def check_same_bytes(self) -> None:
        for file in self._files:
            file.check_same_bytes()

    @property
    def block_types(self) -> set[str]:
        return {entry.dtype for entry in self._entries.values()} & BLOCKS.keys()

    @property
    def are_quantized(self) -> bool:
        """Beyond experts in MXFP4, which were trained so."""
        return bool(self.block_types - {"MXFP4"})

    def pass_over(self, prefixes: tuple[str, ...]) -> None:
        """Forgets the tensors whose names start so."""
        self._entries = {k: x for k, x in self._entries.items() if not k.startswith(prefixes)}
        self.unused &= self._entries.keys()

    def view(self, renames: Sequence[tuple[str, str]]) -> Self:
        """Returns all of the files' tensors for another graph. What that uses is counted apart."""
        view = copy(self)
        view._entries = {name: x for own in self._files.values() for name, x in own.items()}
        view._renames, view._used, view.unused = renames, {}, set()
        return view

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    def used(self) -> list[Tensor]:
        """Returns those that `get` was asked for."""
        return list(self._used.values())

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

    def find(self, name: str) -> str | None:
        """Returns the name that a tensor is stored under."""
        if name in self._entries:
            return name
        others = (name.replace(old, new, 1) for old, new in self._renames)
        return next((other for other in others if other in self._entries), None)

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns floats, GGUF's blocks, or gpt-oss's MXFP4."""
        if name not in self and name + _CODES in self:
            tensor = self._get_mxfp4(name, shape)
        else:
            found, entry = self._take(name, shape, [*FLOATS, *BLOCKS], "BF16, F16 and F32")
            tensor = entry.view(found, shape)
        self._used[tensor.name] = tensor
        return tensor

    def get_raw(self, name: str, dtypes: Collection[str]) -> Tensor:
        """Returns a tensor in the shape that it has, which is the caller's to check."""
        found, entry = self._take(name, None, dtypes, f"it as {' or '.join(dtypes)}")
        return entry.view(found, entry.shape)

    def entry(self, name: str) -> Entry | None:
        return self._entries.get(self.find(name) or name)

    def place_of(self, tensor: Tensor) -> tuple[WeightFile, int]:
        """Returns its file, and where it starts there."""
        file = next(file for file, names in self._files.items() if tensor.name in names)
        return file, self._entries[tensor.name].offset

    def _get_mxfp4(self, name: str, shape: tuple[int, ...]) -> Tensor:
        *rows, depth = shape
        block_weights, _ = BLOCKS["MXFP4"]
        if depth % block_weights:
            raise ModelError(f"the rows of {name} are not whole blocks of MXFP4")

        def rows_of_bytes(suffix: str, *sizes: int) -> Tensor:
            found, entry = self._take(name + suffix, (*rows, *sizes), ["U8"], "it as U8")
            return entry.view(found.removesuffix(suffix), (*rows, math.prod(sizes)))

        codes = rows_of_bytes(_CODES, depth // block_weights, block_weights // 2)
        exponents = rows_of_bytes(_EXPONENTS, depth // block_weights)
        return replace(codes, dtype="mxfp4", scales=exponents.array)

    def _take(
        self,
        name: str,
        shape: tuple[int, ...] | None,
        dtypes: Collection[str],
        dtypes_in_words: str,
    ) -> tuple[str, Entry]:
        found = self.find(name)
        if found is None:
            raise ModelError(f"the weights of {self._model_name} lack {name}")
        entry = self._entries[found]
        if entry.dtype not in dtypes:
            raise ModelError(
                f"{found} is stored as {entry.dtype}; Lockstep reads {dtypes_in_words}"
            )
        # GGUF drops axes of length 1, and cuts some vectors into rows. A patch's kernel is a row.
        stored = entry.shape
        if len(stored) > 3 and len(shape or ()) == 2:
            stored = stored[0], math.prod(stored[1:])
        if shape and shape != (math.prod(stored),) and _long(shape) != _long(stored):
            raise ModelError(
                f"{found} has shape {entry.shape}, but {self._settings_name} implies {shape}"
            )
        self.unused.discard(found)
        return found, entry


def _long(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
