"""Qwen3-Next and Qwen3.5 to 3.8: gated delta nets in three of four layers, and gated attention."""

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Op
from lockstep.models.blocks import Decoder
from lockstep.models.delta_net import DELTA_DEFAULTS, gated_delta_net, read_delta_layout
from lockstep.models.experts import qwen_experts
from lockstep.models.family import Family, GgufMap, text_model_of
from lockstep.models.gguf.delta_net import DELTA_NAMES, delta_config
from lockstep.models.mtp import QWEN_MTP, mtp_layer
from lockstep.models.rope import read_rope
from lockstep.models.settings import read_layer_types
from lockstep.models.vision.qwen import qwen_vision


def qwen3_5_text(config: Config) -> Graph:
    version = config.text("model_type")
    is_next, is_dense = version == "qwen3_next", version == "qwen3_5_text"
    config = config.with_defaults(**DELTA_DEFAULTS, num_key_value_heads=4 if is_dense else 2)
    config = config if is_next else config.with_values(norm_topk_prob=True)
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

    def block(x: Op, layer: str, is_linear: bool = False, has_mlp: bool = False) -> Op:
        h = model.rms_norm(x, f"{layer}.input_layernorm")
        if is_linear:
            x += gated_delta_net(h, f"{layer}.linear_attn", config, layout)
        else:
            x += model.attention(h, f"{layer}.self_attn", rope, has_qk_norm=True, has_gate=True)
        h = model.rms_norm(x, f"{layer}.post_attention_layernorm")
        if is_dense or has_mlp:
            return x + model.mlp(h, f"{layer}.mlp")
        routed, shared = qwen_experts(model, config, h, f"{layer}.mlp")
        return x + routed + shared

    x = model.embed()
    for index, layer in enumerate(model.layers):
        x = block(x, layer, is_linear[index], index in dense or (index + 1) % step > 0)
    return model.predict(model.rms_norm(x, "model.norm"), mtp=mtp_layer(model, block, QWEN_MTP))


FAMILIES = [
    Family("qwen3_5", text_model_of(qwen3_5_text), vision=qwen_vision),
    Family("qwen3_5_moe", text_model_of(qwen3_5_text), vision=qwen_vision),
    Family("qwen3_5_text", qwen3_5_text, GgufMap("qwen35", delta_config, DELTA_NAMES)),
    Family("qwen3_5_moe_text", qwen3_5_text, GgufMap("qwen35moe", delta_config, DELTA_NAMES)),
    Family("qwen3_next", qwen3_5_text, GgufMap("qwen3next", delta_config, DELTA_NAMES)),
]
