"""Finds a model's safetensors files, and reads their headers."""

import json
from collections.abc import Sequence
from pathlib import Path

import safetensors

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError, one_line
from lockstep.checkpoint.contents import refuse_failed_download
from lockstep.checkpoint.files import ModelFiles
from lockstep.checkpoint.scheme import NO_SCHEME, Scheme
from lockstep.checkpoint.tensors import Entry, Tensors
from lockstep.checkpoint.weight_file import WeightFile

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_MAX_NAME_BYTES = 255


def has_safetensors(files: ModelFiles) -> bool:
    return files.has("config.json") and (files.has(_SINGLE) or files.has(_INDEX))


def read_safetensors(
    files: ModelFiles,
    renames: Sequence[tuple[str, str]],
    scheme: Scheme = NO_SCHEME,
    folders: Sequence[str] = (),
) -> Tensors:
    """Each of `folders` has one more file, whose tensors are named `folder/name`."""
    entries = dict(map(read_header, _weight_paths(files)))
    for folder in folders:
        file, own = read_header(files.require(f"{folder}/{_SINGLE}"))
        entries[file] = {f"{folder}/{name}": entry for name, entry in own.items()}
    return Tensors(
        files.cache, entries, files.name, "config.json", renames, scheme, files.full_name
    )


def _weight_paths(files: ModelFiles) -> list[Path]:
    if single := files.find(_SINGLE):
        return [single]
    shards = files.config(_INDEX).section("weight_map").values.values()
    if not shards:
        raise ModelError(
            f"{files.name} has neither {_SINGLE} nor {_INDEX}; pickle files are never loaded"
        )
    for shard in shards:
        if not (isinstance(shard, str) and is_file_name(shard)):
            raise ModelError(f"{_INDEX} names {shown(shard)}, which is not a file beside it")
    return [files.require(shard) for shard in sorted(set(shards))]


def is_file_name(name: str) -> bool:
    is_plain = name.isprintable() and "/" not in name and name not in ("", ".", "..")
    return is_plain and len(name.encode()) <= _MAX_NAME_BYTES


def read_header(path: Path) -> tuple[WeightFile, dict[str, Entry]]:
    try:
        file = WeightFile(path)
        # The library checks the header against the file, but cannot give bf16 data to NumPy.
        with safetensors.safe_open(path, "numpy"):
            file.check_unchanged()
            mapping = file.map()
    except safetensors.SafetensorError as error:
        refuse_failed_download(path)
        raise ModelError(f"{path} is truncated or damaged: {one_line(error)}") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {one_line(error)}") from None
    data_start = 8 + int.from_bytes(mapping[:8], "little")
    entries = {}
    for name, info in json.loads(mapping[8:data_start]).items():
        match info:
            case _ if name == "__metadata__":
                pass
            case {"dtype": str() as dtype, "shape": [*shape], "data_offsets": [start, _]}:
                entries[name] = Entry(mapping, data_start + start, dtype, tuple(shape))
            case _:  # the library also takes a list for an entry, and an object for a type
                raise ModelError(f"{path} is damaged: the entry for {shown(name)} is malformed")
    return file, entries
