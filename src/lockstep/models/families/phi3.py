"""Phi-3: fused projections, a sliding window, and LongRoPE on some or all of each head."""

from typing import Any

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Rope
from lockstep.models.blocks import Decoder
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.rope import gguf_rope, read_rope
from lockstep.models.settings import read_shared_window

_USUAL_SHORT_CONTEXT = 4096  # transformers puts it in the place of the one among RoPE's settings


def phi3(config: Config) -> Graph:
    config = config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5)
    model = Decoder(config)
    rope = gguf_rope(config) or _read_rope(config, model)
    x = model.embed()
    for layer, window in zip(model.layers, read_shared_window(config), strict=True):
        h = model.rms_norm(x, f"{layer}.input_layernorm")
        x += model.attention(h, f"{layer}.self_attn", rope, window=window, is_fused=True)
        h = model.rms_norm(x, f"{layer}.post_attention_layernorm")
        x += model.mlp(h, f"{layer}.mlp", is_fused=True)
    return model.predict(model.rms_norm(x, "model.norm"))


def _read_rope(config: Config, model: Decoder) -> Rope:
    scaling = config.section("rope_scaling").values
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # its first two names
        config = config.with_values(rope_scaling=scaling | {"rope_type": "longrope"})
    elif not scaling:  # transformers would take the old name for LongRoPE here too
        parameters = config.section("rope_parameters")
        key = "rope_type" if "rope_type" in parameters else "type"
        parameters.choice(key, ["default", "longrope"], "default")
    share = config.positive("partial_rotary_factor", 1)
    rope = read_rope(config, model.heads.size, model.max_context, rotated_share=share)
    key = "original_max_position_embeddings"
    if key not in config and rope.short_context not in (0, _USUAL_SHORT_CONTEXT):
        raise ModelError(
            f"{config.filename} lacks {key} at its top level, "
            f"so LongRoPE could switch at {_USUAL_SHORT_CONTEXT} tokens or at {rope.short_context}"
        )
    return rope


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    return metadata.config() | metadata.windows(period=0)


FAMILIES = [Family("phi3", phi3, GgufMap("phi3", _from_gguf))]
