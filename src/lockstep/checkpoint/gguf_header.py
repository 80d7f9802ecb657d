"""Reads the header of one GGUF file: its metadata, and where each tensor is.

The gguf package makes an array of every string, which takes seconds for a vocabulary, and it
believes whatever counts a file gives. So this is our own, and the tests compare the two.
"""

import math
import mmap
import struct
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.contents import refuse_failed_download
from lockstep.checkpoint.files import GGUF_MAGIC, starts_as_gguf
from lockstep.checkpoint.tensors import BLOCKS, Entry
from lockstep.checkpoint.weight_file import WeightFile

# Several times what the largest models have.
_MAX_HEADER_BYTES = 256 << 20
_MAX_NAMES = 1 << 16
_MAX_ARRAY_ITEMS = 1 << 22  # in all arrays together

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # as struct spells them
_TENSOR_TYPES = dict(
    enumerate(
        "F32 F16 Q4_0 Q4_1 Q4_2 Q4_3 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K "  # noqa: SIM905
        "IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 "
        "Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0 TQ2_0 IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8 MXFP4 NVFP4 "
        "Q1_0 Q2_0 F8_E4M3".split()
    )
)
_SIZES = {"F32": (1, 4), "F16": (1, 2), "BF16": (1, 2)} | BLOCKS
READABLE_TYPES = ", ".join(_SIZES)


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Entry], WeightFile]:
    file = WeightFile(path)
    if not starts_as_gguf(path):
        refuse_failed_download(path)
        raise ModelError(f"{path} is not a GGUF file: it does not start with GGUF")
    reader = _Reader(path, file.map())
    version = reader.number("I")
    if version and not version & 0xFFFF:
        raise ModelError(f"{path} is big-endian; Lockstep reads little-endian GGUF")
    if version not in (2, 3):
        raise ModelError(f"{path} is GGUF version {version}; Lockstep reads versions 2 and 3")
    num_tensors, num_keys = reader.count("tensors", _MAX_NAMES), reader.count("keys", _MAX_NAMES)
    metadata: dict[str, Any] = {}
    for _ in range(num_keys):
        key = reader.new_name(metadata)
        metadata[key] = reader.value(key)
    return metadata, reader.tensors(num_tensors, metadata.get("general.alignment", 32)), file


class _Reader:
    def __init__(self, path: Path, mapping: mmap.mmap) -> None:
        self._path = path
        self._mapping = mapping
        self._position = len(GGUF_MAGIC)
        self._end = min(len(mapping), _MAX_HEADER_BYTES)
        self._items_left = _MAX_ARRAY_ITEMS

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        if (count := int(self.number(code))) > limit:
            raise self._damaged(f"it claims {count} {what}")
        return count

    def new_name(self, earlier: dict[str, Any]) -> str:
        name = self._take(self.count("bytes for a name", 1024)).decode(errors="replace")
        if not name.isprintable():
            raise self._damaged(f"{shown(name)} is not a name")
        if name in earlier:
            raise self._damaged(f"it has {shown(name)} twice")
        return name

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self._take(self.number("Q")).decode(errors="replace")
        if kind != _ARRAY:
            code = self._number_code(key, kind)
            value = self.number(code)
            # The shortest decimal that gives this fp32 is what the model's config said.
            return float(np.format_float_scientific(np.float32(value))) if code == "f" else value
        kind, count = self.number("I"), self.count(f"items for {key}", self._items_left)
        self._items_left -= count
        if kind == _STRING:
            return self._strings(key, count)
        layout = f"<{count}{self._number_code(key, kind)}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def tensors(self, count: int, alignment: object) -> dict[str, Entry]:
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"general.alignment is {shown(alignment)}, not a power of two")
        listed: dict[str, tuple[list[int], int, int]] = {}
        for _ in range(count):
            name = self.new_name(listed)
            sizes = [self.number("Q") for _ in range(self.count(f"axes for {name}", 4, "I"))]
            listed[name] = sizes, self.number("I"), self.number("Q")
        data_start = self._position + -self._position % alignment
        entries = {}
        for name, (sizes, type_id, offset) in listed.items():
            dtype = _TENSOR_TYPES.get(type_id, f"type {type_id}")
            if dtype not in _SIZES:
                raise ModelError(
                    f"{name} in {self._path} is stored as {dtype}; Lockstep reads {READABLE_TYPES}"
                )
            block_weights, block_bytes = _SIZES[dtype]
            if math.prod(sizes[:1]) % block_weights:
                raise self._damaged(f"the rows of {name} are not whole blocks of {dtype}")
            if offset % alignment:
                raise self._damaged(f"{name} is not aligned")
            num_bytes = math.prod(sizes) // block_weights * block_bytes
            if data_start + offset + num_bytes > len(self._mapping):
                raise self._damaged(f"{name} reaches past the end of the file")
            # GGUF gives a row's length first.
            entries[name] = Entry(self._mapping, data_start + offset, dtype, tuple(sizes[::-1]))
        return entries

    def _strings(self, key: str, count: int) -> list[str]:
        """Reads an array of strings. This is the hot loop, so its reads are inlined."""
        mapping, position, end = self._mapping, self._position, self._end
        read_length = struct.Struct("<Q").unpack_from
        strings = []
        try:
            for _ in range(count):
                start = position + 8
                if start > end or (position := start + read_length(mapping, position)[0]) > end:
                    raise self._overrun()
                strings.append(mapping[start:position].decode())
        except UnicodeDecodeError:
            raise self._damaged(f"item {len(strings)} of {key} is not UTF-8") from None
        self._position = position
        return strings

    def _number_code(self, key: str, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._damaged(f"{key} holds values of type {kind}")
        return _NUMBERS[kind]

    def _take(self, size: int) -> bytes:
        start, self._position = self._position, self._position + size
        if self._position > self._end:
            raise self._overrun()
        return self._mapping[start : self._position]

    def _overrun(self) -> ModelError:
        return self._damaged(f"its header reaches past byte {self._end}")

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._path} is truncated or damaged: {cause}")
