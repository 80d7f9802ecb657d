"""What llama.cpp's converter makes of Mamba-2 and of the families that have it, for `tiny_gguf`."""

import re

import numpy as np

_NAMES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "dt_bias": "ssm_dt.bias",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}


def settings(config):
    kinds = config.layer_types
    if config.model_type == "nemotron_h":
        count, size = config.mamba_num_heads, config.mamba_head_dim
        sizes = config.conv_kernel, config.ssm_state_size, config.n_groups
        width = config.moe_intermediate_size if "moe" in kinds else config.intermediate_size
        values = {"feed_forward_length": [width * (kind in ("mlp", "moe")) for kind in kinds]}
        values["attention.key_length"] = values["attention.value_length"] = config.head_dim
        values["attention.layer_norm_rms_epsilon"] = config.layer_norm_epsilon
        if "moe" in kinds:
            values |= sigmoid_routing(config) | {"moe_latent_size": config.moe_latent_size}
            width = config.moe_shared_expert_intermediate_size
            values["expert_shared_feed_forward_length"] = width
    else:
        count, size = config.mamba_n_heads, config.mamba_d_head
        sizes = config.mamba_d_conv, config.mamba_d_state, config.mamba_n_groups
        values = {"expert_shared_feed_forward_length": config.shared_intermediate_size}
        values["expert_count"] = config.num_local_experts
        values["expert_used_count"] = config.num_experts_per_tok
    keys = "ssm.conv_kernel", "ssm.state_size", "ssm.group_count"
    return (
        values
        | dict(zip(keys, sizes, strict=True))
        | {
            "ssm.inner_size": count * size,
            "ssm.time_step_rank": count,
            "attention.head_count_kv": [config.num_key_value_heads * ("full" in x) for x in kinds],
            "rope.scaling.finetuned": getattr(config, "position_embedding_type", None) == "rope",
        }
    )


def sigmoid_routing(config):
    return {
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": config.n_shared_experts,
        "expert_weights_norm": config.norm_topk_prob,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_group_count": 1,
    }


def take_tensors(arrays, config):
    """Takes out the arrays that the gguf package cannot name, and returns them under GGUF's."""
    tensors, num_groups = {}, settings(config)["ssm.group_count"]
    ending = "_shexp" if getattr(config, "num_local_experts", 0) else ""
    for name in [*arrays]:
        if "mixer.experts" in name:
            arrays[re.sub(r"backbone(.*)mixer", r"model\1mlp", name)] = arrays.pop(name)
        if not (found := re.search(r"(\d+)\.(?:mixer|mamba|shared_mlp)\.(\w+)(.*)", name)):
            continue
        layer, role, rest = f"blk.{found[1]}.", found[2], found[3]
        if role == "input_linear":
            halves = zip(["gate", "up"], np.split(arrays.pop(name), 2), strict=True)
            tensors |= {f"{layer}ffn_{half}{ending}.weight": x for half, x in halves}
        elif role == "output_linear":
            tensors[f"{layer}ffn_down{ending}.weight"] = arrays.pop(name)
        elif role in _NAMES:
            x = arrays.pop(name)
            x = -np.exp(x) if role == "A_log" else x[:, 0] if x.ndim == 3 else x
            x = x[:, None] if role in ("A_log", "D") else x
            tensors[layer + _NAMES[role] + rest] = (
                x.reshape(num_groups, -1) if role == "norm" else x
            )
    return tensors
