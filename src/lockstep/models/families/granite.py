"""Granite 3: a decoder with four constant multipliers, and a gated MLP or experts in each layer."""

import math
from functools import partial
from typing import Any

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Op
from lockstep.models.blocks import Decoder, router, stacked_experts
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.settings import read_experts

# transformers can also save the experts under the names that it holds them by.
_RENAMES = (
    ("input_linear.weight", "experts.gate_up_proj"),
    ("output_linear.weight", "experts.down_proj"),
    ("router.layer.", "router."),
)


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
            x += _experts(model, config, h, f"{layer}.block_sparse_moe") * residual_scale
        else:
            x += model.mlp(h, f"{layer}.mlp") * residual_scale
    # The head is linear, so scaling its input scales the logits, which are far more.
    x = model.rms_norm(x, "model.norm") * (1 / config.positive("logits_scaling", 1))
    return model.predict(x, _RENAMES)


def _experts(model: Decoder, config: Config, x: Op, module: str) -> Op:
    config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    count, top = read_experts(config, "num_local_experts", "num_experts_per_tok", len(model.layers))
    up, down = f"{module}.input_linear", f"{module}.output_linear"
    mlps = stacked_experts(up, down, count, model.width, config.size("intermediate_size"))
    return model.experts(x, router(x, f"{module}.router.layer", count), mlps, top)


def _from_gguf(metadata: Metadata, has_experts: bool = False) -> dict[str, Any]:
    metadata.require("rope.scaling.finetuned", True)  # llama.cpp takes False for no RoPE
    return metadata.config(has_experts=has_experts) | {
        "embedding_multiplier": metadata.positive("embedding_scale", 1),
        "attention_multiplier": 1 / math.sqrt(metadata.heads.size),  # unless attention.scale is set
        "residual_multiplier": metadata.positive("residual_scale", 1),
        "logits_scaling": metadata.positive("logit_scale"),
    }


_NAMES = {"block_sparse_moe.router.layer": "ffn_gate_inp"}
_MOE = GgufMap("granitemoe", partial(_from_gguf, has_experts=True), _NAMES, permutes_rope=True)
FAMILIES = [
    Family("granite", granite, GgufMap("granite", _from_gguf, permutes_rope=True)),
    Family("granitemoe", granite, _MOE),
]
