"""Olmo 3: norms after each block and over all of a token's queries and keys, and windows."""

from typing import Any

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.models.blocks import Decoder
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.gguf.names import SANDWICH_NAMES
from lockstep.models.rope import read_global_and_local_rope
from lockstep.models.settings import read_windows

_THETA = 5e5


def olmo3(config: Config) -> Graph:
    config = _without_flat_rope(config.with_defaults(rms_norm_eps=1e-5, sliding_window=4096))
    model, theta = Decoder(config), config.positive("rope_theta", _THETA)
    windows = read_windows(config, lambda index: (index + 1) % 4 > 0)
    global_rope, local_rope = read_global_and_local_rope(config, model.heads.size, theta, theta)

    x = model.embed()
    for layer, window in zip(model.layers, windows, strict=True):
        rope = local_rope if window else global_rope
        h = model.attention(x, f"{layer}.self_attn", rope, window=window, qk_norm=model.rms_norm)
        x += model.rms_norm(h, f"{layer}.post_attention_layernorm")
        x += model.rms_norm(model.mlp(x, f"{layer}.mlp"), f"{layer}.post_feedforward_layernorm")
    return model.predict(model.rms_norm(x, "model.norm"))


def _without_flat_rope(config: Config) -> Config:
    """Early versions of transformers 5 saved `rope_scaling` and the base as `rope_parameters`."""
    flat = config.section("rope_parameters")
    if "rope_type" not in flat or "full_attention" in flat or "rope_scaling" in config:
        return config
    theta = flat.positive("rope_theta", config.positive("rope_theta", _THETA))
    return config.with_values(rope_parameters=None, rope_scaling=flat.values, rope_theta=theta)


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    metadata.require("rope.dimension_count", metadata.heads.size)
    theta = metadata.positive("rope.freq_base_swa", metadata.positive("rope.freq_base", 1e4))
    return metadata.config() | metadata.windows(period=4) | {"rope_theta": theta}


FAMILIES = [Family("olmo3", olmo3, GgufMap("olmo2", _from_gguf, SANDWICH_NAMES))]
