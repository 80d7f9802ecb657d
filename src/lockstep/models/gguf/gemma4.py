"""GGUF's keys and names for Gemma 4."""

from typing import Any

from lockstep.base.errors import ModelError
from lockstep.models.gguf.metadata import Metadata

GEMMA4_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}


def gemma4_config(metadata: Metadata) -> dict[str, Any]:
    kv_counts = metadata.sizes_by_layer("attention.head_count_kv")
    widths = metadata.sizes_by_layer("feed_forward_length")
    windowed = metadata.flags_by_layer("attention.sliding_window_pattern")
    if windowed[-1]:
        raise ModelError(
            f"{metadata.filename} gives the last layer a window, which Gemma 4's lacks"
        )
    near_size = metadata.size("attention.key_length_swa")
    metadata.require("attention.value_length_swa", near_size)
    metadata.require("rope.dimension_count_swa", near_size)
    metadata.require("rope.dimension_count", metadata.heads.size)
    has_experts = metadata.count("expert_count", 0) > 0
    metadata.skip("expert_feed_forward_length")
    config = metadata.config(has_experts=has_experts)
    near = {"rope_theta": metadata.positive("rope.freq_base_swa", 1e4)}
    heads = [
        {"num_key_value_heads": count, "head_dim": near_size if is_near else metadata.heads.size}
        for count, is_near in zip(kv_counts, windowed, strict=True)
    ]
    has_cap = bool(metadata.values.get(cap := "final_logit_softcapping"))
    return config | {
        "rope_parameters": {"sliding_attention": near},
        "layer_types": ["sliding_attention" if x else "full_attention" for x in windowed],
        "sliding_window": metadata.size("attention.sliding_window"),
        "per_layer_config": {str(index): own for index, own in enumerate(heads)},
        "attention_k_eq_v": not any(
            metadata.has_tensor(f"blk.{windowed.index(False)}.attn_{x}") for x in ("v", "qkv")
        ),
        "num_kv_shared_layers": metadata.count("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": metadata.count("embedding_length_per_layer_input", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": has_experts,
        "num_experts": config.get("num_local_experts"),
        "top_k_experts": config.get("num_experts_per_tok"),
        cap: metadata.positive(cap) if has_cap else None,
    }
