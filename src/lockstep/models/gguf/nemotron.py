"""GGUF's keys and names for Nemotron-H."""

from typing import Any

from lockstep.models.gguf.metadata import Metadata
from lockstep.models.gguf.names import MAMBA_NAMES, under
from lockstep.models.settings import divide

_BLOCKS = MAMBA_NAMES | {
    "q_proj": "attn_q",
    "o_proj": "attn_output",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "gate": "ffn_gate_inp",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "shared_experts.up_proj": "ffn_up_shexp",
    "shared_experts.down_proj": "ffn_down_shexp",
    "fc1_latent_proj": "ffn_latent_down",
    "fc2_latent_proj": "ffn_latent_up",
}
NEMOTRON_NAMES = under("mixer", _BLOCKS) | {"norm": "attn_norm", "model.norm_f": "output_norm"}
NEMOTRON_NAMES["post_attention_layernorm"] = "post_attention_norm"  # in the MTP layer


def nemotron_config(metadata: Metadata) -> dict[str, Any]:
    counts = metadata.sizes_by_layer("attention.head_count_kv")
    widths = metadata.sizes_by_layer("feed_forward_length")
    mlp = "E" if metadata.architecture == "nemotron_h_moe" else "-"
    kinds = [
        mlp if width else "*" if count else "M" for count, width in zip(counts, widths, strict=True)
    ]
    metadata.skip("expert_count", "expert_used_count", "expert_shared_count")
    metadata.skip("rope.dimension_count", "rope.freq_base")  # written, though nothing turns
    key = "attention.layer_norm_rms_epsilon"
    config = metadata.sizes() | {
        "hybrid_override_pattern": "".join(kinds),
        "layer_norm_epsilon": metadata.positive(
            key if key in metadata else key.replace("_rms", "")
        ),
        "intermediate_size": metadata.count("feed_forward_length", 0),
        "mamba_num_heads": metadata.size("ssm.time_step_rank"),
        "n_groups": metadata.size("ssm.group_count"),
        "ssm_state_size": metadata.size("ssm.state_size"),
        "mamba_head_dim": divide(metadata, "ssm.inner_size", "ssm.time_step_rank"),
        "conv_kernel": metadata.size("ssm.conv_kernel"),
        "use_conv_bias": metadata.has_tensor(f"blk.{''.join(kinds).find('M')}.ssm_conv1d", ".bias"),
    }
    if mlp == "-":
        return config
    return (
        config
        | metadata.sigmoid_routing()
        | {
            "moe_shared_expert_intermediate_size": metadata.size(
                "expert_shared_feed_forward_length"
            ),
            "moe_latent_size": metadata.count("moe_latent_size", 0) or None,
        }
    )
