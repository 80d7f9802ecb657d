"""A model in GGUF, in one file or split over several: its metadata and its tensors."""

from dataclasses import dataclass

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import ModelFiles
from lockstep.checkpoint.gguf_header import read_header
from lockstep.checkpoint.gguf_names import shards_of
from lockstep.checkpoint.tensors import Tensors


@dataclass(frozen=True)
class Gguf:
    metadata: Config
    tensors: Tensors


def read_gguf(files: ModelFiles, filename: str) -> Gguf:
    shards = shards_of(filename)
    headers = []
    for index, shard in enumerate(shards):
        headers.append(header := read_header(path := files.require(shard)))
        number, count = header[0].get("split.no", 0), header[0].get("split.count") or 1
        if (number, count) != (index, len(shards)):
            raise ModelError(
                f"{path} has split.no {shown(number)} and split.count {shown(count)}, "
                "which its name does not match; split files end in -00001-of-00003.gguf and so on"
            )
    values, _, first = headers[0]
    metadata = Config(first.path.name, values)
    metadata.choice("general.type", ["model"], "model")  # not an adapter or a projector
    entries = {file: own for _, own, file in headers}
    names = metadata.filename, "its metadata"
    return Gguf(metadata, Tensors(files.cache, entries, *names, owner=files.full_name))
