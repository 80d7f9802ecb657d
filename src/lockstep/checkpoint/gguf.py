"""A model in GGUF, in one file or split over several: its metadata and its tensors."""

from dataclasses import dataclass

from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import ModelFiles
from lockstep.checkpoint.gguf_header import read_header
from lockstep.checkpoint.gguf_names import shards_of
from lockstep.checkpoint.tensors import Tensors
from lockstep.checks import shown
from lockstep.errors import ModelError


@dataclass(frozen=True)
class Gguf:
    metadata: Config
    tensors: Tensors


def read_gguf(files: ModelFiles, filename: str) -> Gguf:
    shards = shards_of(filename)
    paths, headers = [], []
    for index, shard in enumerate(shards):
        paths.append(path := files.require(shard))
        headers.append(header := read_header(path))
        number, count = header[0].get("split.no", 0), header[0].get("split.count") or 1
        if (number, count) != (index, len(shards)):
            raise ModelError(
                f"{path} has split.no {shown(number)} and split.count {shown(count)}, "
                "which its name does not match; split files end in -00001-of-00003.gguf and so on"
            )
    metadata = Config(paths[0].name, headers[0][0])
    metadata.choice("general.type", ["model"], "model")  # not an adapter or a projector
    entries = {path: header[1] for path, header in zip(paths, headers, strict=True)}
    return Gguf(metadata, Tensors(files, entries, metadata.filename, "its metadata"))
