"""What a family's file declares, and how the family of a config is found."""

import difflib
import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.scheme import read_scheme
from lockstep.graph.graph import Graph
from lockstep.models import families
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.settings import check_common
from lockstep.models.vision.common import Given, Vision


@dataclass(frozen=True)
class GgufMap:
    """How llama.cpp's converter writes a family, where that differs from the usual."""

    architecture: str
    config: Callable[[Metadata], dict[str, Any]] = Metadata.config  # in transformers' keys
    # More for `gguf/tensors.py`'s table. A tensor that the converter cuts up has several names.
    names: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    permutes_rope: bool = False  # the pairs that RoPE turns lie side by side in queries and keys
    also: tuple[str, ...] = ()  # further architectures


@dataclass(frozen=True)
class Family:
    model_type: str
    build: Callable[[Config], Graph]
    gguf: GgufMap | None = None
    reads_per_layer: bool = False  # whether it reads `per_layer_config`
    vision: Callable[[Given], Vision] | None = None  # adds the tower, if it reads images


# Where the versions of transformers save a text model beside one for images.
_BESIDE_VISION = (
    ("model.", "model.language_model."),
    ("model.", "language_model.model."),
    ("lm_head.", "language_model.lm_head."),
)


def text_model_of(
    build: Callable[[Config], Graph], *text_types: str, is_tied: bool | None = None
) -> Callable[[Config], Graph]:
    """Returns the `build` of a model that also reads images. It finds the text model in that.

    The text model's type ends in `_text`, unless `text_types` are given. `is_tied` is the default
    for the whole, unless the text model's own setting is.
    """

    def build_text(config: Config) -> Graph:
        text, types = config.section("text_config"), text_types
        types = types or (f"{config.text('model_type')}_text",)
        model_type = text.choice("model_type", types, types[0])
        own = all_families().get(model_type)
        check_common(text, own is not None and own.reads_per_layer)
        usual = text.flag("tie_word_embeddings", False) if is_tied is None else is_tied
        tied = config.flag("tie_word_embeddings", usual)
        graph = build(text.with_values(model_type=model_type, tie_word_embeddings=tied))
        return replace(graph, renames=(*_BESIDE_VISION, *graph.renames))

    return build_text


@functools.cache
def all_families() -> dict[str, Family]:
    """Returns the families by their `model_type`."""
    files = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    found = [x for file in files for x in importlib.import_module(file.name).FAMILIES]
    return {family.model_type: family for family in sorted(found, key=lambda x: x.model_type)}


def build_graph(config: Config) -> Graph:
    """Returns the graph that a `config.json` describes."""
    model_type = config.text("model_type")
    if not (family := all_families().get(model_type)):
        nearest = ", ".join(difflib.get_close_matches(model_type[:60], all_families(), 5, 0))
        raise ModelError(
            f"Lockstep does not run model_type {model_type!r:.60}; the nearest names are {nearest}"
        )
    check_common(config, family.reads_per_layer)
    read_scheme(config)
    return family.build(config)
