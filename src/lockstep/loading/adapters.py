"""Reads a LoRA adapter into memory, and checks that it suits the model."""

import hashlib
import os
from typing import NamedTuple

from lockstep import _native
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError, OptionError
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.files import open_model
from lockstep.checkpoint.peft import Module, read_modules
from lockstep.engine.adapter import Adapter, Factors
from lockstep.graph.adapting import Shapes, adaptable_modules
from lockstep.graph.graph import Graph

# A GGUF file has no such renames, but its adapter may have been trained beside a vision tower.
_BESIDE_VISION = ("model.", "model.language_model.")
# "all-linear" and "dense" adapt BERT's pooler too, which only a reranker uses.
_POOLER = "pooler.dense"


class Targets(NamedTuple):
    """What a model offers an adapter."""

    shapes: Shapes
    renames: tuple[tuple[str, str], ...] = ()
    unused: tuple[str, ...] = ()  # modules whose change would change no result

    @classmethod
    def of(cls, graph: Graph) -> "Targets":
        uses_pooler = any(x.parts[0].module.endswith(_POOLER) for x in graph.matrices)
        unused = (_POOLER,) if graph.pool and not uses_pooler else ()
        return cls(adaptable_modules(graph), (*graph.renames, _BESIDE_VISION), unused)

    def suit(self, adapter: Adapter) -> bool:
        return all(
            self.shapes.get(name) == (len(b) // (4 * rank), len(a) // (4 * rank))
            for name, (rank, a, b) in adapter.modules.items()
        )


def read_adapter(
    name: str, path: str | os.PathLike[str], targets: Targets, options: EngineOptions
) -> Adapter:
    """Takes a folder or a hub id. Nothing reads the files again, so they may change or go."""
    if options.device != "cpu":
        raise OptionError("the GPU back end has no LoRA adapters; use --device cpu")
    spellings = {x.replace(*pair, 1): x for pair in targets.renames for x in targets.shapes}
    spellings |= {x: x for x in targets.shapes}
    modules: dict[str, Factors] = {}
    try:
        files = open_model(path, None, DiskCache())
        with _native.StandardFloatMode():
            for module in (x for x in read_modules(files) if x.name not in targets.unused):
                own = spellings.get(module.name, "")
                _check_shape(module, targets.shapes.get(own))
                if own in modules:
                    raise ModelError(f"it has {own} under two names")
                modules[own] = Factors(len(module.a), module.a.tobytes(), module.b.tobytes())
        files.remember()
    except (ModelError, OSError) as error:
        raise ModelError(f"cannot load the adapter {name!r}: {error}") from None
    return Adapter(_digest(modules), modules)


def _check_shape(module: Module, wanted: tuple[int, int] | None) -> None:
    if wanted is None:
        raise ModelError(
            f"it changes {module.name!r:.200}, which this model lacks or Lockstep cannot adapt; "
            "docs/embeddings.md lists what it can"
        )
    if (shape := (len(module.b), module.a.shape[1])) != wanted:
        raise ModelError(
            f"its {module.name} has shape {shape}, and the model's {wanted}; "
            "it was trained for another model"
        )


def _digest(modules: dict[str, Factors]) -> str:
    """It is part of fingerprints, so the way to compute it must never change."""
    digest = hashlib.sha256()
    for name, (rank, a, b) in sorted(modules.items()):
        for data in (f"{name} {rank} {len(a)} {len(b)}\n".encode(), a, b):
            digest.update(data)
    return digest.hexdigest()[:32]
