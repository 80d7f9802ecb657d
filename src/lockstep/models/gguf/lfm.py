"""GGUF's keys and names for LFM."""

from typing import Any

from lockstep.models.gguf.metadata import SIGMOID, Metadata

LFM_NAMES = {
    "operator_norm": "attn_norm",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.g_proj": "attn_gate",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "feed_forward.gate_proj": "ffn_up",
    "feed_forward.down_proj": "ffn_down",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "model.embedding_norm": "output_norm",
}
LFM2_NAMES = LFM_NAMES | {"model.embedding_norm": "token_embd_norm"}


def lfm_config(metadata: Metadata) -> dict[str, Any]:
    kv_counts = metadata.sizes_by_layer("attention.head_count_kv")
    kinds = ["full_attention" if count else "conv" for count in kv_counts]
    config = metadata.config(has_experts=metadata.architecture == "lfm2moe")
    config |= {
        "layer_types": kinds,
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": metadata.size("shortconv.l_cache"),
        "intermediate_size": metadata.size("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
    }
    if metadata.architecture == "lfm2moe":
        metadata.require("expert_gating_func", SIGMOID)
        config["num_experts"] = config["num_local_experts"]
        config["num_dense_layers"] = metadata.count("leading_dense_block_count", 0)
    if metadata.architecture == "lfm3":
        for index, flag in enumerate(metadata.flags_by_layer("attention.sliding_window_pattern")):
            kinds[index] = "sliding_attention" if flag else kinds[index]
        near = {"rope_theta": metadata.positive("rope.freq_base_swa")}
        config["rope_parameters"] = {"sliding_attention": near}
        config["sliding_window"] = metadata.size("attention.sliding_window")
        config["use_sandwich_norm"] = metadata.has_tensor("blk.0.post_attention_norm")
    return config
