"""What llama.cpp's converter makes of Qwen4, beyond its gated delta nets, for `tiny_gguf`."""

import re

import numpy as np

_HASH = {
    "layer_multipliers": "layer_multipliers",
    "ngram_heads_offsets": "head_offsets",
    "ngram_heads_vocab_sizes": "head_vocab_sizes",
}
_NAMES = {
    "model.hyper_connection_mixer.": "output_hc_",
    "model.layers": "blk",
    "attn_hyper_connection.": "hc_attn_",
    "mlp_hyper_connection.": "hc_ffn_",
    "(attn|ffn|hc)_hc_norm": r"\1_norm",
    "input_mix_weight_|block_|_weight": "",
    r"ple\.(key|value)_proj": r"ple_\1",
    r"ple\.": "ple_",
    r"self_attn.indexer.(.)_layernorm": r"indexer.\1_norm",
}


def settings(config, arrays):
    pools = [config.indexer_compress_ratio * (x != "linear_attention") for x in config.layer_types]
    values = {
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "attention.compress_ratios": pools,
    }
    for name in [x for x in arrays if x.rpartition(".")[2] in _HASH]:
        values[f"ple.{_HASH[name.rpartition('.')[2]]}"] = arrays.pop(name)
    if not config.ple_layer_ids:
        return values
    return values | {
        "ple.layers": [number - 1 for number in config.ple_layer_ids],
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": config.eos_token_id,
        "embedding_length_per_layer_input": config.ple_embed_dim // len(values["ple.head_offsets"]),
    }


def take_tensors(arrays, config):
    """Takes those arrays out, and returns them under GGUF's names."""
    shards = sorted((x for x in arrays if ".shard_" in x), key=lambda name: (len(name), name))
    tensors = {}
    if shards:
        tensors["per_layer_token_embd.weight"] = np.concatenate([*map(arrays.pop, shards)])
    for name in [x for x in arrays if re.search(r"hyper_connection|\.ple\.|indexer", x)]:
        x = arrays.pop(name)
        for old, new in _NAMES.items():
            name = re.sub(old, new, name)
        if "index_qk" in name:
            halves = zip("qk", np.split(x, [-config.indexer_head_dim]), strict=True)
            tensors |= {f"{name.split('.self')[0]}.indexer.{k}_proj.weight": y for k, y in halves}
        else:
            tensors[name] = x + 1 if x.ndim == 1 else x[:, 0] if x.ndim == 3 else x
    for name in [x for x in tensors if "_inject" in x]:
        rows = tensors.pop(name.replace("inject", "down")), tensors.pop(name)
        tensors[name.replace("inject", "down_inject")] = np.concatenate(rows)
    return tensors
