"""Llama: RMS norms, RoPE, grouped-query attention and a gated MLP."""

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.models.blocks import Decoder
from lockstep.models.family import Family, GgufMap


def llama(config: Config) -> Graph:
    model = Decoder(config)
    x = model.embed()
    for layer in model.layers:
        h = model.rms_norm(x, f"{layer}.input_layernorm")
        x += model.attention(h, f"{layer}.self_attn", model.rope)
        h = model.rms_norm(x, f"{layer}.post_attention_layernorm")
        x += model.mlp(h, f"{layer}.mlp")
    return model.predict(model.rms_norm(x, "model.norm"))


FAMILIES = [Family("llama", llama, GgufMap("llama", permutes_rope=True))]
