"""Finds whether a model takes images, and how. Whatever is wrong there leaves its text as it is."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from lockstep.base.errors import ModelError
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import ModelFiles
from lockstep.checkpoint.tensors import Tensors
from lockstep.graph.graph import Graph
from lockstep.media.tiling import Tiling
from lockstep.models.family import all_families
from lockstep.models.vision.common import Given, Vision
from lockstep.text.tokenizers.base import Tokenizer

# Their fingerprints were released without the processor's settings, so only the published count.
_RELEASED_FOR_TEXT = "gemma3", "gemma4", "qwen3_5", "qwen3_5_moe"


@dataclass(frozen=True)
class Sight:
    tiling: Tiling | None = None
    why_not: str = "this model reads only text"  # if there is no tiling
    identity: dict[str, Any] = field(default_factory=dict)  # its part of the fingerprint


def read_vision(
    files: ModelFiles, graph: Graph, tokenizer: Tokenizer, tensors: Tensors, options: EngineOptions
) -> tuple[Graph, Sight]:
    """Returns the graph with its tower, if it can run one."""
    config = files.config("config.json")
    model_type, identity = config.text("model_type"), {}
    if "vision_config" not in config or graph.pool:
        return graph, Sight()
    if not (build := all_families()[model_type].vision):
        return graph, Sight(why_not=f"Lockstep does not run the vision tower of {model_type}")

    def piece(token_id: int) -> str:
        if token_id not in tokenizer.special_token_ids:  # or a user's text could spell it
            raise ModelError(f"id {token_id} is for images, and is no special token")
        return tokenizer.piece(token_id)

    def read(processor: Config) -> Vision:
        return build(Given(graph, config, processor, piece))

    try:
        vision = read(processor := _read_processor(files))
        _check_stored(vision, tokenizer, tensors)
        if model_type in _RELEASED_FOR_TEXT:
            _check_published(vision, read, processor.filename)
        else:
            identity = {"images": _settings_of(vision)}
    except ModelError as error:
        return graph, Sight(why_not=f"this model's files cannot serve images: {error}")
    if options.device != "cpu":
        return graph, Sight(None, "images are read only with --device cpu", identity)
    return vision.graph, Sight(vision.tiling, identity=identity)


def _read_processor(files: ModelFiles) -> Config:
    """Newer versions of transformers save both files as one."""
    whole = files.config("processor_config.json")
    if not (own := whole.section("image_processor")).values:
        files.require(name := "preprocessor_config.json")
        own = files.config(name)
    return own.with_defaults(**whole.values)


def _check_stored(vision: Vision, tokenizer: Tokenizer, tensors: Tensors) -> None:
    tower = vision.graph.tower
    assert tower
    if missing := set(vision.tiling.tokens) - tokenizer.special_ids.keys():
        raise ModelError(f"{min(missing)} is no special token")
    if (name := tower.table.module + tower.table.suffix) not in tensors.view(tower.graph.renames):
        raise ModelError(f"the weights lack {name}")


def _check_published(vision: Vision, read: Callable[[Config], Vision], filename: str) -> None:
    given, published = _settings_of(vision), _settings_of(read(Config(filename, {})))
    if key := next((key for key in given if given[key] != published[key]), None):
        raise ModelError(
            f"{filename} sets {key} to {given[key]}, and only the family's {published[key]} "
            "is under the fingerprint"
        )


def _settings_of(vision: Vision) -> dict[str, Any]:
    assert vision.graph.tower
    return asdict(vision.tiling) | vision.graph.tower.patches._asdict()
