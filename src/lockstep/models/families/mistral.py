"""Mistral, whose older releases have a sliding window. Its GGUF files call it llama."""

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.models.blocks import Decoder
from lockstep.models.family import Family
from lockstep.models.settings import read_windows

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}


def mistral(config: Config) -> Graph:
    config = config.with_defaults(**_DEFAULTS)
    model = Decoder(config)
    x = model.embed()
    for layer, window in zip(model.layers, read_windows(config, lambda _: True), strict=True):
        h = model.rms_norm(x, f"{layer}.input_layernorm")
        x += model.attention(h, f"{layer}.self_attn", model.rope, window=window)
        h = model.rms_norm(x, f"{layer}.post_attention_layernorm")
        x += model.mlp(h, f"{layer}.mlp")
    return model.predict(model.rms_norm(x, "model.norm"))


FAMILIES = [Family("mistral", mistral)]
