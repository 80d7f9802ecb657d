"""Mistral, whose older releases have a sliding window, and Ministral 3, whose queries grow."""

from dataclasses import replace
from typing import Any

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Rope
from lockstep.models.blocks import Decoder
from lockstep.models.family import Family, GgufMap, text_model_of
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.gguf.rope import ORIGINAL_CONTEXT
from lockstep.models.rope import GGUF_ROPE, gguf_rope
from lockstep.models.settings import read_shared_window, read_windows

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
_THIRD = {"num_key_value_heads": 8, "max_position_embeddings": 262144, "head_dim": 128}


def mistral(config: Config) -> Graph:
    if config.text("model_type") == "ministral3":
        model = Decoder(config := config.with_defaults(**_THIRD, rms_norm_eps=1e-5))
        windows, rope = read_shared_window(config), gguf_rope(config) or _read_rope(model, config)
    else:
        model = Decoder(config := config.with_defaults(**_DEFAULTS))
        windows, rope = read_windows(config, lambda _: True), model.rope

    x = model.embed()
    for layer, window in zip(model.layers, windows, strict=True):
        h = model.rms_norm(x, f"{layer}.input_layernorm")
        x += model.attention(h, f"{layer}.self_attn", rope, window=window)
        h = model.rms_norm(x, f"{layer}.post_attention_layernorm")
        x += model.mlp(h, f"{layer}.mlp")
    return model.predict(model.rms_norm(x, "model.norm"))


def _read_rope(model: Decoder, config: Config) -> Rope:
    config.require("rope_scaling", None)
    config.require("original_max_position_embeddings", None)
    if "rope_parameters" not in config:
        raise ModelError(f"{config.filename} lacks rope_parameters")
    settings = config.section("rope_parameters")
    return _growing(
        model.rope, settings, "llama_4_scaling_beta", "original_max_position_embeddings"
    )


def _growing(rope: Rope, settings: Config, growth_key: str, period_key: str) -> Rope:
    if not settings.values.get(growth_key):
        return rope
    growth = settings.positive(growth_key)
    return replace(rope, query_growth=growth, growth_period=settings.size(period_key))


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    config, keys = metadata.config(), ("attention.temperature_scale", ORIGINAL_CONTEXT)
    return config | {GGUF_ROPE: _growing(config[GGUF_ROPE], metadata, *keys)}


FAMILIES = [
    Family("mistral", mistral),  # its GGUF files call it llama
    Family("ministral3", mistral, GgufMap("mistral3", _from_gguf, permutes_rope=True)),
    Family("mistral3", text_model_of(mistral, "mistral", "ministral3", is_tied=True)),
]
