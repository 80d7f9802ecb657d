"""GGUF's keys and names for GLM-4.7-Flash, which has DeepSeek's architecture there."""

from typing import Any

from lockstep.base.errors import ModelError
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.rope import GGUF_ROPE
from lockstep.models.settings import Heads

GLM_NAMES: dict[str, str | tuple[str, ...]] = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": ("attn_k_b", "attn_v_b"),
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.shared_experts.gate_proj": "ffn_up_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
}


def glm_config(metadata: Metadata) -> dict[str, Any]:
    turned_size, rank = (
        metadata.size(x) for x in ("rope.dimension_count", "attention.kv_lora_rank")
    )
    metadata.require("attention.head_count_kv", 1)
    metadata.require("attention.key_length", rank + turned_size)
    metadata.require("attention.value_length", rank)
    metadata.heads = Heads(metadata.size("attention.head_count"), 1, turned_size)
    num_dense = min(metadata.count("leading_dense_block_count", 0), metadata.num_layers)
    # The first files do not name their gating function, and only sigmoids have this bias.
    if not metadata.has_tensor(f"blk.{num_dense}.exp_probs_b", ".bias"):
        raise ModelError(f"{metadata.filename} does not route by sigmoids, as GLM-4.7-Flash does")
    return (
        metadata.sizes()
        | metadata.sigmoid_routing()
        | {
            GGUF_ROPE: metadata.rope(),
            "rms_norm_eps": metadata.positive("attention.layer_norm_rms_epsilon"),
            "intermediate_size": metadata.size("feed_forward_length"),
            "mlp_layer_types": ["dense"] * num_dense
            + ["sparse"] * (metadata.num_layers - num_dense),
            "n_shared_experts": metadata.size("expert_shared_count"),
            "q_lora_rank": metadata.count("attention.q_lora_rank", 0) or None,
            "kv_lora_rank": rank,
            "qk_rope_head_dim": turned_size,
            "qk_nope_head_dim": metadata.size("attention.key_length_mla") - turned_size,
            "v_head_dim": metadata.size("attention.value_length_mla"),
        }
    )
