"""What llama.cpp's converter makes of GLM-4.7-Flash, for `tiny_gguf`."""

import numpy as np

from support import tiny_mamba


def settings(config):
    return tiny_mamba.sigmoid_routing(config) | {
        "leading_dense_block_count": config.mlp_layer_types.count("dense"),
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
    }


def take_tensors(arrays, config):
    tensors = {}
    for layer in range(config.num_hidden_layers):
        both = arrays.pop(f"model.layers.{layer}.self_attn.kv_b_proj.weight")
        both = both.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
        keys, values = np.split(both, [config.qk_nope_head_dim], 1)
        tensors[f"blk.{layer}.attn_k_b.weight"] = np.ascontiguousarray(keys.swapaxes(1, 2))
        tensors[f"blk.{layer}.attn_v_b.weight"] = np.ascontiguousarray(values)
    return tensors
