"""What llama.cpp's converter makes of Gemma 4, for `tiny_gguf`."""

import re

import numpy as np

_OWN_NAMES = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
}


def settings(config):
    layers = [config.per_layer_config[index] for index in range(config.num_hidden_layers)]
    windowed = [kind == "sliding_attention" for kind in config.layer_types]
    near, far = layers[windowed.index(True)].head_dim, layers[-1].head_dim
    is_wide = [config.use_double_wide_mlp and x == "reuse" for x in config.kv_sharing_modes]
    values = {
        "feed_forward_length": [config.intermediate_size * (2 if x else 1) for x in is_wide],
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": windowed,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
        "final_logit_softcapping": config.final_logit_softcapping,
        "rope.freq_base": config.rope_parameters["full_attention"]["rope_theta"],
        "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
        "expert_count": getattr(config, "num_experts", None),
        "expert_used_count": getattr(config, "top_k_experts", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        values |= {key: far, f"{key}_swa": near}
    return values


def rope_divisors(config, head_size):
    share = config.rope_parameters["full_attention"]["partial_rotary_factor"]
    is_turned = np.arange(head_size // 2) < int(head_size // 2 * share)
    return {"rope_freqs.weight": np.where(is_turned, 1, 1e30).astype(np.float32)}


def take_tensors(arrays, config):
    """Takes out the arrays that the converter names by hand, and returns them with RoPE's."""
    tensors = rope_divisors(config, config.per_layer_config[config.num_hidden_layers - 1].head_dim)
    for name in list(arrays):
        if (found := re.search(r"layers\.(\d+)\.(.*)", name)) and found[2] in _OWN_NAMES:
            tensors[f"blk.{found[1]}.{_OWN_NAMES[found[2]]}"] = arrays.pop(name)
    return tensors
