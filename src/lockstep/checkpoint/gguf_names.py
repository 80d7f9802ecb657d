"""Chooses among a model's GGUF files by their names."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.files import ModelFiles
from lockstep.checkpoint.gguf_header import READABLE_TYPES
from lockstep.checkpoint.safetensors_files import has_safetensors

_SHARD = re.compile(r"-\d{5}-of-(?!00000)(\d{5})(?=\.gguf$)", re.IGNORECASE)
_TYPE = re.compile(r"(?<![a-z0-9])(?:[it]?q\d(?:_\w+)?|b?fp?(?:16|32)|(?:mx|nv)fp4\w*)\b", re.I)
_UNREADABLE_TYPE = re.compile(r"iq1|tq|q1|q2_0|nv|q4_0_\d", re.IGNORECASE)


def choose_gguf(files: ModelFiles) -> str | None:
    """Returns the GGUF file that was asked for, or the only one, or None for safetensors."""
    if files.filename is not None:
        return files.filename
    if files.tag is None and has_safetensors(files):
        return None
    names = sorted({_first_shard(name) for name in files.gguf_filenames() if _is_model(name)})
    if not names:
        if files.tag is None:
            return None
        raise ModelError(f"{files.name} has no GGUF files, so none for {shown(files.tag)}")
    matches = names if files.tag is None else _matching(names, files.tag)
    if len(matches) != 1:
        wanted = "" if files.tag is None else f" for {shown(files.tag)}"
        raise ModelError(
            f"{files.name} has {len(matches) or 'no'} GGUF files{wanted}; give {files.name}:TYPE "
            f"with one of {', '.join(_tags_for(matches or names, names))}"
        )
    label = _type_in(matches[0])
    if files.commit and label and _UNREADABLE_TYPE.match(label):  # spare the download
        raise ModelError(f"{matches[0]} is stored as {label}; Lockstep reads {READABLE_TYPES}")
    return matches[0]


def shards_of(filename: str) -> list[str]:
    """Returns all the files of a split model, given any one of them."""
    if not (shard := _SHARD.search(filename)):
        return [filename]
    numbers = range(1, int(shard[1]) + 1)
    return [_SHARD.sub(f"-{number:05}-of-{shard[1]}", filename) for number in numbers]


def _first_shard(name: str) -> str:
    return _SHARD.sub(r"-00001-of-\1", name)


def _stem(name: str) -> str:
    return _SHARD.sub("", name)[: -len(".gguf")]


def _type_in(name: str) -> str | None:
    labels = _TYPE.findall(_stem(name))
    return labels[-1].upper() if labels else None


def _is_model(name: str) -> bool:
    """Returns False for vision projectors, importance matrices and macOS's ._ files."""
    base = PurePosixPath(name).name.lower()
    is_matrix = "imatrix" in base and _type_in(base) is None
    return not (base.startswith(".") or "mmproj" in base or is_matrix)


def _matching(names: Sequence[str], tag: str) -> list[str]:
    """Returns the names that match the tag: as a whole, or else by ending, or else by a word."""
    word = rf"(?<![a-z0-9]){re.escape(tag)}"
    whole = [name for name in names if name.lower() == tag.lower()]
    ending = [name for name in names if re.search(f"{word}$", _stem(name), re.IGNORECASE)]
    within = [name for name in names if re.search(rf"{word}(?!\w)", name, re.IGNORECASE)]
    return whole or ending or within


def _tags_for(choices: Sequence[str], names: Sequence[str]) -> list[str]:
    """Returns each choice's type, or its name where the type would not single it out."""
    labels = {name: _type_in(name) or name for name in choices}
    return [label if _matching(names, label) == [name] else name for name, label in labels.items()]
