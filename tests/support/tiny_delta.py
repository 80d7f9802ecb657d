"""What llama.cpp's converter makes of gated delta nets, for `tiny_gguf`."""

import numpy as np


def settings(config):
    values = {
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "attention.recurrent_layers": [x == "linear_attention" for x in config.layer_types],
        "rope.dimension_sections": [11, 11, 10, 0],
    }
    if not hasattr(config, "num_experts"):
        return values
    return values | {
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
    }


def take_tensors(arrays, config):
    """Takes those layers' arrays out, and returns them under GGUF's names."""
    count, key_size = config.linear_num_key_heads, config.linear_key_head_dim
    is_next, tensors = config.model_type == "qwen3_next", {}

    def tiled(x, axis=0):
        """Qwen3.5's value heads go round the key heads."""
        x = np.moveaxis(x, axis, 0)
        grouped = x.reshape(count, config.linear_num_value_heads // count, -1, *x.shape[1:])
        return np.moveaxis(x if is_next else grouped.swapaxes(0, 1).reshape(x.shape), 0, axis)

    def with_tiled_values(x):
        return np.concatenate([x[: 2 * count * key_size], tiled(x[2 * count * key_size :])])

    for layer in (i for i, kind in enumerate(config.layer_types) if kind == "linear_attention"):
        start = f"layers.{layer}.linear_attn."
        names = [name for name in arrays if start in name]
        own = {x.partition(start)[2].removesuffix(".weight"): arrays.pop(x) for x in names}
        if is_next:
            rows = own["in_proj_qkvz"].reshape(count, -1, config.hidden_size)
            ends = [key_size, 2 * key_size, key_size + rows.shape[1] // 2]
            *qkv, z = (x.reshape(-1, config.hidden_size) for x in np.split(rows, ends, 1))
            own |= {"in_proj_qkv": np.concatenate(qkv), "in_proj_z": z}
            gates = {"ssm_ba.weight": own["in_proj_ba"]}
        else:
            gates = {"ssm_beta.weight": tiled(own["in_proj_b"])}
            gates["ssm_alpha.weight"] = tiled(own["in_proj_a"])
        named = gates | {
            "attn_qkv.weight": with_tiled_values(own["in_proj_qkv"]),
            "attn_gate.weight": tiled(own["in_proj_z"]),
            "ssm_conv1d.weight": with_tiled_values(own["conv1d"][:, 0]),
            "ssm_a": tiled(-np.exp(own["A_log"])),
            "ssm_dt.bias": tiled(own["dt_bias"]),
            "ssm_norm.weight": own["norm"],
            "ssm_out.weight": tiled(own["out_proj"], axis=1),
        }
        tensors |= {f"blk.{layer}.{name}": np.ascontiguousarray(x) for name, x in named.items()}
    return tensors
