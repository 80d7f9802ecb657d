"""GGUF's keys and names for Qwen's models with gated delta nets."""

from typing import Any

from lockstep.models.delta_net import GGUF_LAYOUT, DeltaLayout
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.settings import divide

DELTA_NAMES = {
    "linear_attn.in_proj_qkvz": "ssm_in",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "post_attention_layernorm": "post_attention_norm",
    "mlp.shared_expert.gate_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}


def delta_config(metadata: Metadata) -> dict[str, Any]:
    is_next, is_dense = metadata.architecture == "qwen3next", metadata.architecture == "qwen35"
    metadata.skip("rope.dimension_sections")  # M-RoPE's, which text does not need
    config = metadata.config(has_experts=not is_dense) | {
        "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel"),
        "linear_num_key_heads": metadata.size("ssm.group_count"),
        "linear_num_value_heads": metadata.size("ssm.time_step_rank"),
        "linear_key_head_dim": metadata.size("ssm.state_size"),
        "linear_value_head_dim": divide(metadata, "ssm.inner_size", "ssm.time_step_rank"),
        "full_attention_interval": metadata.size("full_attention_interval", 4),
        # The converter reorders Qwen3.5's value heads, and its recent versions split Qwen3-Next's
        # qkvz tensor.
        GGUF_LAYOUT: DeltaLayout(metadata.has_tensor("blk.0.ssm_in"), is_next, not is_next),
    }
    divide(metadata, "ssm.time_step_rank", "ssm.group_count")
    if flags := metadata.array("attention.recurrent_layers", bool, [])[: metadata.num_layers]:
        config["layer_types"] = ["linear_attention" if x else "full_attention" for x in flags]
    if not is_dense:
        config["num_experts"] = config["num_local_experts"]
        config["shared_expert_intermediate_size"] = metadata.size(
            "expert_shared_feed_forward_length"
        )
    return config
