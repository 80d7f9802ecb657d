"""Gemma 4's text model: two kinds of attention, shared keys, and an embedding for each layer."""

import math
from dataclasses import replace

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Gate, Norm, Op
from lockstep.graph.weights import Vector
from lockstep.models.blocks import Decoder, linear, router
from lockstep.models.family import Family, GgufMap, text_model_of
from lockstep.models.gemma4_blocks import Attention, embed_by_layer, with_gemma4_defaults
from lockstep.models.gguf.gemma4 import GEMMA4_NAMES, gemma4_config
from lockstep.models.settings import read_activation, read_experts
from lockstep.models.vision.gemma4 import gemma4


def gemma4_text(config: Config) -> Graph:
    config = with_gemma4_defaults(config)
    model = Decoder(config, read_activation(config, "hidden_activation", "gelu_pytorch_tanh"))
    attention = Attention(model, config)

    x = model.embed() * math.sqrt(model.width)
    x = gemma4_layers(x, model, config, attention, embed_by_layer(x, model, config))
    cap = config.positive(key) if (key := "final_logit_softcapping") in config else None
    return replace(model.predict(x, cap=cap), ignored=attention.ignored)


def gemma4_layers(
    x: Op, model: Decoder, config: Config, attention: Attention, embeddings: list[Op]
) -> Op:
    for index, layer in enumerate(model.layers):
        h = attention(model.rms_norm(x, f"{layer}.input_layernorm"), index)
        x += model.rms_norm(h, f"{layer}.post_attention_layernorm")
        is_wide = attention.is_shared(index) and config.flag("use_double_wide_mlp", False)
        width = config.size("intermediate_size") * (2 if is_wide else 1)
        h = model.rms_norm(x, f"{layer}.pre_feedforward_layernorm")
        h = model.mlp(h, f"{layer}.mlp", inner_width=width)
        if config.flag("enable_moe_block", False):
            h = model.rms_norm(h, f"{layer}.post_feedforward_layernorm_1")
            h += _experts(x, model, config, layer)
        x += model.rms_norm(h, f"{layer}.post_feedforward_layernorm")
        if embeddings:
            gates = linear(x, f"{layer}.per_layer_input_gate", embeddings[index].width)
            h = Gate(embeddings[index], gates, model.activation)
            h = linear(h, f"{layer}.per_layer_projection", model.width)
            x += model.rms_norm(h, f"{layer}.post_per_layer_input_norm")
        x *= Vector(f"{layer}.layer_scalar", 1, suffix="")
    return model.rms_norm(x, "model.norm")


def _experts(x: Op, model: Decoder, config: Config, layer: str) -> Op:
    count, num_active = read_experts(config, "num_experts", "top_k_experts", len(model.layers))
    width = config.size("moe_intermediate_size")
    mlps = [model.mlp_weights(f"{layer}.experts.{index}", width) for index in range(count)]
    h = Norm(x, Vector(f"{layer}.router.scale", x.width, suffix=""), model.epsilon)
    scores = router(h * (1 / math.sqrt(x.width)), f"{layer}.router.proj", count)
    gains = Vector(f"{layer}.router.per_expert_scale", count, suffix="")
    y = model.rms_norm(x, f"{layer}.pre_feedforward_layernorm_2")
    y = model.experts(y, scores, mlps, num_active, gains=gains)
    return model.rms_norm(y, f"{layer}.post_feedforward_layernorm_2")


_GGUF = GgufMap("gemma4", gemma4_config, GEMMA4_NAMES)
FAMILIES = [
    Family("gemma4", text_model_of(gemma4_text, is_tied=True), vision=gemma4),
    Family("gemma4_unified", text_model_of(gemma4_text, is_tied=True)),
    Family("gemma4_text", gemma4_text, _GGUF, reads_per_layer=True),
    Family("gemma4_unified_text", gemma4_text, reads_per_layer=True),
]
