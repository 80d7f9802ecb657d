"""Qwen3-Next and Qwen3.5 to 3.8: gated delta nets in three of four layers, and gated attention."""

from dataclasses import replace

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Gate, Op
from lockstep.models.blocks import Decoder, router
from lockstep.models.delta_net import gated_delta_net, read_delta_layout
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.delta_net import DELTA_NAMES, delta_config
from lockstep.models.rope import read_rope
from lockstep.models.settings import read_experts, read_layer_types, read_text_config

_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32768, "linear_conv_kernel_dim": 4}
_DEFAULTS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
_DEFAULTS |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}


def qwen3_5_text(config: Config) -> Graph:
    version = config.text("model_type")
    is_next, is_dense = version == "qwen3_next", version == "qwen3_5_text"
    config = config.with_defaults(**_DEFAULTS, num_key_value_heads=4 if is_dense else 2)
    config.require("attn_output_gate", True)
    config.choice("output_gate_type", ["swish", "silu"], "silu")
    model, layout = Decoder(config, norms_add_one=True), read_delta_layout(config, is_next)
    # For text, the three positions of M-RoPE are equal, so it is plain RoPE.
    share = config.positive("partial_rotary_factor", 0.25)
    rope = read_rope(config, model.heads.size, model.max_context, rotated_share=share)
    period = config.size("full_attention_interval", 4)
    is_linear = read_layer_types(config, "linear_attention", lambda i: (i + 1) % period > 0)
    dense = config.array("mlp_only_layers", int, []) if is_next else []
    step = config.size("decoder_sparse_step", 1) if is_next else 1

    x = model.embed()
    for index, layer in enumerate(model.layers):
        h = model.rms_norm(x, f"{layer}.input_layernorm")
        if is_linear[index]:
            x += gated_delta_net(h, f"{layer}.linear_attn", config, layout)
        else:
            x += model.attention(h, f"{layer}.self_attn", rope, has_qk_norm=True, has_gate=True)
        h = model.rms_norm(x, f"{layer}.post_attention_layernorm")
        if is_dense or index in dense or (index + 1) % step:
            x += model.mlp(h, f"{layer}.mlp")
        else:
            x = _add_experts(x, model, config, h, f"{layer}.mlp")
    return model.predict(model.rms_norm(x, "model.norm"))


def _add_experts(x: Op, model: Decoder, config: Config, h: Op, module: str) -> Op:
    count, num_active = read_experts(
        config, "num_experts", "num_experts_per_tok", len(model.layers)
    )
    width = config.size("moe_intermediate_size", 512)
    mlps = [model.mlp_weights(f"{module}.experts.{index}", width) for index in range(count)]
    renormalizes = config.text("model_type") != "qwen3_next" or config.flag("norm_topk_prob", True)
    x += model.experts(h, router(h, f"{module}.gate", count), mlps, num_active, renormalizes)
    width = config.size("shared_expert_intermediate_size", 512)
    shared = model.mlp(h, f"{module}.shared_expert", inner_width=width)
    return x + Gate(shared, router(h, f"{module}.shared_expert_gate", 1), "sigmoid")


def qwen3_5(config: Config) -> Graph:
    """Finds the text model beside a vision tower."""
    is_tied = config.section("text_config").flag("tie_word_embeddings", False)
    graph = qwen3_5_text(read_text_config(config, f"{config.text('model_type')}_text", is_tied))
    return replace(graph, renames=(("model.", "model.language_model."), *graph.renames))


FAMILIES = [
    Family("qwen3_5", qwen3_5),
    Family("qwen3_5_moe", qwen3_5),
    Family("qwen3_5_text", qwen3_5_text, GgufMap("qwen35", delta_config, DELTA_NAMES)),
    Family("qwen3_5_moe_text", qwen3_5_text, GgufMap("qwen35moe", delta_config, DELTA_NAMES)),
    Family("qwen3_next", qwen3_5_text, GgufMap("qwen3next", delta_config, DELTA_NAMES)),
]
