"""GGUF's keys and names for Qwen4."""

from typing import Any

from lockstep.base.errors import ModelError
from lockstep.graph.ops import NgramHash
from lockstep.models.gguf.delta_net import DELTA_NAMES, delta_config
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.gguf.names import under
from lockstep.models.qwen4_blocks import GGUF_HASH


def _streams(module: str, start: str) -> dict[str, str]:
    names = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
    names["block_inject_weight"] = "inject"
    return under(module, {ours: f"{start}_{theirs}" for ours, theirs in names.items()})


QWEN4_NAMES: dict[str, str | tuple[str, ...]] = {
    **DELTA_NAMES,
    **_streams("attn_hyper_connection", "hc_attn"),
    **_streams("mlp_hyper_connection", "hc_ffn"),
    **_streams("model.hyper_connection_mixer", "output_hc"),
    **_streams("hyper_connection_mixer", "nextn.hc_head"),
    **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "self_attn.indexer.index_qk_proj": ("indexer.q_proj", "indexer.k_proj"),
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
}


def qwen4_config(metadata: Metadata) -> dict[str, Any]:
    pools = set(metadata.sizes_by_layer("attention.compress_ratios")) - {0}
    if len(pools) != 1:
        raise ModelError(f"attention.compress_ratios in {metadata.filename} must have one ratio")
    config = delta_config(metadata) | {
        "output_gate_type": "sigmoid",
        "hc_count": metadata.size("hyper_connection.count"),
        "hc_lowrank": metadata.size("hyper_connection.low_rank"),
        "indexer_n_heads": metadata.size("attention.indexer.head_count"),
        "indexer_head_dim": metadata.size("attention.indexer.key_length"),
        "indexer_budget": metadata.size("attention.indexer.top_k"),
        "indexer_compress_ratio": pools.pop(),
    }
    if not (layers := metadata.array("ple.layers", int, [])):
        return config
    if len(layers) > 1:
        raise ModelError(f"ple.layers in {metadata.filename} has several layers, and one table")
    metadata.skip("ple.image_token_id")
    keys = "layer_multipliers", "head_offsets", "head_vocab_sizes"
    hash = NgramHash(*(tuple(metadata.array(f"ple.{key}", int)) for key in keys))
    return config | {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": metadata.size("ple.ngram_size"),
        "heads_per_ngram": metadata.size("ple.heads_per_ngram"),
        "ple_conv_kernel_size": metadata.size("ple.conv_kernel"),
        "ple_embed_dim": len(hash.sizes) * metadata.size("embedding_length_per_layer_input"),
        "eos_token_id": metadata.token_ids("ple.eos_token_id"),
        GGUF_HASH: hash,
    }
