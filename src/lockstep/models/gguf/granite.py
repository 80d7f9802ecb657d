"""GGUF's keys and names for Granite."""

import math
from typing import Any

from lockstep.models.gguf.metadata import Metadata
from lockstep.models.gguf.names import MAMBA_NAMES, under
from lockstep.models.settings import divide

GRANITE_NAMES = under("mamba", MAMBA_NAMES) | {
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "shared_mlp.input_linear": "ffn_up_shexp",
    "shared_mlp.output_linear": "ffn_down_shexp",
}
_SHARED_WIDTH = "expert_shared_feed_forward_length"


def granite_config(metadata: Metadata) -> dict[str, Any]:
    metadata.require("rope.scaling.finetuned", True)  # llama.cpp takes False for no RoPE
    has_experts = metadata.architecture == "granitemoe"
    if not has_experts and _SHARED_WIDTH in metadata:  # Granite 4 with no Mamba-2 and no experts
        metadata.skip(*(key for key in metadata.values if key.startswith("ssm.")))
        metadata.skip("feed_forward_length", "expert_used_count")
        if len(set(metadata.sizes_by_layer("attention.head_count_kv"))) == 1:
            metadata.values["feed_forward_length"] = metadata.size(_SHARED_WIDTH)
    return _common(metadata, has_experts)


def granite_hybrid_config(metadata: Metadata) -> dict[str, Any]:
    counts = metadata.sizes_by_layer("attention.head_count_kv")
    has_experts = metadata.count("expert_count", 0) > 0
    metadata.skip("expert_used_count")
    return (
        {"num_local_experts": 0}
        | _common(metadata, has_experts)
        | {
            "layer_types": ["attention" if count else "mamba" for count in counts],
            "position_embedding_type": "rope"
            if metadata.flag("rope.scaling.finetuned", True)
            else None,
            "shared_intermediate_size": metadata.size(_SHARED_WIDTH),
            "mamba_n_heads": metadata.size("ssm.time_step_rank"),
            "mamba_n_groups": metadata.size("ssm.group_count"),
            "mamba_d_state": metadata.size("ssm.state_size"),
            "mamba_d_head": divide(metadata, "ssm.inner_size", "ssm.time_step_rank"),
            "mamba_d_conv": metadata.size("ssm.conv_kernel"),
            "mamba_conv_bias": metadata.has_tensor(
                f"blk.{counts.index(min(counts))}.ssm_conv1d", ".bias"
            ),
        }
    )


def _common(metadata: Metadata, has_experts: bool) -> dict[str, Any]:
    return metadata.config(has_experts=has_experts) | {
        "embedding_multiplier": metadata.positive("embedding_scale", 1),
        "attention_multiplier": 1 / math.sqrt(metadata.heads.size),  # unless attention.scale is set
        "residual_multiplier": metadata.positive("residual_scale", 1),
        "logits_scaling": metadata.positive("logit_scale"),
    }
