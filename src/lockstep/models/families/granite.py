"""Granite 3: a decoder with four constant multipliers, and a gated MLP or experts in each layer."""

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.models.blocks import Decoder
from lockstep.models.experts import GRANITE_RENAMES, granite_experts
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.granite import GRANITE_NAMES, granite_config


def granite(config: Config) -> Graph:
    model = Decoder(config)
    config.refuse_null("attention_multiplier")
    scale = config.positive("attention_multiplier", 1)
    residual_scale = config.positive("residual_multiplier", 1)

    x = model.embed() * config.positive("embedding_multiplier", 1)
    for layer in model.layers:
        h = model.rms_norm(x, f"{layer}.input_layernorm")
        x += model.attention(h, f"{layer}.self_attn", model.rope, scale=scale) * residual_scale
        h = model.rms_norm(x, f"{layer}.post_attention_layernorm")
        if config.text("model_type") == "granitemoe":
            x += granite_experts(model, config, h, f"{layer}.block_sparse_moe") * residual_scale
        else:
            x += model.mlp(h, f"{layer}.mlp") * residual_scale
    # The head is linear, so scaling its input scales the logits, which are far more.
    x = model.rms_norm(x, "model.norm") * (1 / config.positive("logits_scaling", 1))
    return model.predict(x, GRANITE_RENAMES)


FAMILIES = [
    Family(name, granite, GgufMap(name, granite_config, GRANITE_NAMES, permutes_rope=True))
    for name in ("granite", "granitemoe")
]
