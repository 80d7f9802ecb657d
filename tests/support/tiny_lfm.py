"""What llama.cpp's converter makes of LFM, for `tiny_gguf`."""

import re

import numpy as np

from support import tiny_gemma4


def settings(config):
    width = config.intermediate_size
    if getattr(config, "block_auto_adjust_ff_dim", False):
        width = int(config.block_ffn_dim_multiplier * (2 * width // 3))
        width += -width % config.block_multiple_of
    counts = [0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types]
    rope = config.rope_parameters
    values = {
        "feed_forward_length": width,
        "attention.head_count_kv": counts,
        "attention.layer_norm_rms_epsilon": config.norm_eps,
        "shortconv.l_cache": config.conv_L_cache,
        "rope.freq_base": rope.get("full_attention", rope)["rope_theta"],
    }
    if config.model_type == "lfm2_moe":
        values["expert_count"] = config.num_experts
        values["expert_used_count"] = config.num_experts_per_tok
        values["expert_feed_forward_length"] = config.moe_intermediate_size
        values["leading_dense_block_count"] = config.num_dense_layers
        values["expert_gating_func"] = 2
    if config.model_type == "lfm3":
        values["attention.key_length"] = values["attention.value_length"] = config.head_dim
        values["attention.sliding_window"] = config.sliding_window
        windowed = [kind == "sliding_attention" for kind in config.layer_types]
        values["attention.sliding_window_pattern"] = windowed
        values["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
    return values


def take_tensors(arrays, config):
    """Takes all of the arrays out, and returns them under GGUF's names."""
    is_third = config.model_type == "lfm3"
    names = {
        "model.embed_tokens": "token_embd",
        "model.embedding_norm": "output_norm" if is_third else "token_embd_norm",
        "lm_head": "output",
        "model.layers": "blk",
        r"\.operator_norm": ".attn_norm",
        "post_operator_norm": "post_attention_norm",
        "post_ffn_norm": "post_ffw_norm",
        r"self_attn.([qk])_(layer)?norm": r"attn_\1_norm",
        r"self_attn.([qkv])_proj": r"attn_\1",
        r"self_attn.o(ut)?_proj": "attn_output",
        r"self_attn.g(ate)?_proj": "attn_gate",
        r"\.conv\.(?=conv|in_|out_)": ".shortconv.",
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
    }
    for number, role in enumerate(["gate", "down", "up"], 1):
        names[rf"feed_forward.w{number}"] = f"ffn_{role}"
        names[rf"feed_forward.experts.\d+.w{number}"] = f"ffn_{role}_exps"
    stacks = {}
    for name in sorted(arrays, key=lambda name: (len(name), name)):
        array = arrays.pop(name)
        for old, new in names.items():
            name = re.sub(old, new, name)
        stacks.setdefault(name, []).append(array[:, 0] if array.ndim == 3 else array)
    tensors = {k: np.stack(x) if "_exps" in k else x[0] for k, x in stacks.items()}
    return tensors | (tiny_gemma4.rope_divisors(config, config.head_dim) if is_third else {})
