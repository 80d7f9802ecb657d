"""What a family's file declares, and how the family of a config is found."""

import functools
import importlib
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.models import families
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.settings import check_common

_NAME = re.compile(r"[\w -]{1,64}")


@dataclass(frozen=True)
class GgufMap:
    """How llama.cpp's converter writes a family, where that differs from the usual."""

    architecture: str
    config: Callable[[Metadata], dict[str, Any]] = Metadata.config  # in transformers' keys
    names: Mapping[str, str] = field(default_factory=dict)  # more for `gguf/tensors.py`'s table
    permutes_rope: bool = False  # the pairs that RoPE turns lie side by side in queries and keys


@dataclass(frozen=True)
class Family:
    model_type: str
    build: Callable[[Config], Graph]
    gguf: GgufMap | None = None
    quant_method: str | None = None  # of a `quantization_config` that it reads
    reads_per_layer: bool = False  # whether it reads `per_layer_config`


@functools.cache
def all_families() -> dict[str, Family]:
    """Returns the families by their `model_type`."""
    files = pkgutil.iter_modules(families.__path__, f"{families.__name__}.")
    found = [x for file in files for x in importlib.import_module(file.name).FAMILIES]
    return {family.model_type: family for family in sorted(found, key=lambda x: x.model_type)}


def build_graph(config: Config) -> Graph:
    """Returns the graph that a `config.json` describes."""
    family = all_families()[config.choice("model_type", all_families())]
    check_common(config, family.reads_per_layer)
    if "quantization_config" in config:
        method = config.section("quantization_config").values.get("quant_method", "another tool")
        if method != family.quant_method:
            tool = method if isinstance(method, str) and _NAME.fullmatch(method) else shown(method)
            raise ModelError(
                f"the weights are quantised with {tool}; "
                "Lockstep reads BF16, F16 and F32, and gpt-oss's MXFP4"
            )
    return family.build(config)
