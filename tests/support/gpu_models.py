"""The tiny models made smaller still, since the interpreter takes milliseconds for each tile."""

from lockstep.base.options import EngineOptions
from lockstep.loading.model import load
from support import tensor_cores, tiny  # noqa: F401

_SIZES = {"hidden_size": 48, "intermediate_size": 27, "n_embd": 27, "n_inner": 40}
_DELTA = {"num_hidden_layers": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 36}
_OWN_SIZES = {
    "gemma3": {"num_hidden_layers": 2, "sliding_window_pattern": 2, "sliding_window": 5},
    "gemma4": {"sliding_window": 5, "num_attention_heads": 2},
    "gemma4-moe": {"sliding_window": 5, "num_attention_heads": 4, "num_experts": 4},
    "lfm2-moe": {"num_hidden_layers": 2, "layer_types": ["full_attention", "conv"]},
    "lfm3": {"sliding_window": 5, "num_attention_heads": 2},
    "gpt-oss": {"hidden_size": 32, "intermediate_size": 96, "sliding_window": 5},
    "smollm3-windowed": {"num_hidden_layers": 2, "no_rope_layers": [0, 1]},
    "qwen3.5": _DELTA,
    "qwen3-next": _DELTA,
    "nemotron-moe": {"num_hidden_layers": 3, "mamba_num_heads": 4, "num_attention_heads": 2}
    | {"layers_block_type": ["linear_attention", "moe", "full_attention"]},
    "glm4-moe-lite": {"num_attention_heads": 3, "num_key_value_heads": 3, "n_routed_experts": 4},
    "qwen4": _DELTA | {"num_hidden_layers": 1, "full_attention_interval": 1, "indexer_budget": 260},
    "qwen4-exp": _DELTA | {"ple_layer_ids": [1], "num_experts": 4, "num_attention_heads": 4},
    "olmo3": {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    | {"sliding_window": 5},
    "muse-glimmer": {"sliding_window": 5},
    "neox": {"hidden_size": 40},
    "phi3-longrope": {"hidden_size": 84, "num_attention_heads": 3, "num_key_value_heads": 1},
    "qwen3-moe-sparser": {"num_hidden_layers": 2, "mlp_only_layers": []},
}


def save(variant, dtype, folder):
    """Writes the model and returns its folder. With mxfp4, all but the experts are bf16."""
    is_gpt2 = "n_embd" in tiny.VARIANTS[variant]
    sizes = {key: size for key, size in _SIZES.items() if key.startswith("n_") == is_gpt2}
    sizes |= _OWN_SIZES.get(variant, {}) | {"dtype": dtype.replace("mxfp4", "bfloat16")}
    tiny.save(variant, folder, sizes)
    return tiny.pack_experts(folder) if dtype == "mxfp4" else folder


def load_on_gpu(folder, **options):
    return load(folder, EngineOptions.parse(on_gpu(**options)))


def on_gpu(**options):
    """Returns options with which several models fit one card, and few kernels are compiled."""
    return {"device": "cuda", "kv_cache_size": "1MiB", "max_batch_tokens": 16} | options
