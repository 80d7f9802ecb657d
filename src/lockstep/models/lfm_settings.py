"""Puts the configs and the tensor names of LFM's three versions into the usual keys."""

from typing import Any

from lockstep.checkpoint.config import Config
from lockstep.models.settings import MAX_LAYERS

RENAMES = (
    *(("o_proj", "out_proj"), ("q_norm", "q_layernorm"), ("k_norm", "k_layernorm")),
    *(("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"), ("g_proj", "gate_proj")),
)
_COMMON = {"max_position_embeddings": 128000, "tie_word_embeddings": True}
_SECOND = {"num_attention_heads": 32, "num_key_value_heads": 8, "conv_L_cache": 3}
_SECOND |= {"rope_theta": 1_000_000}
_THIRD = {"num_attention_heads": 16, "num_key_value_heads": 4, "conv_L_cache": 7}
_THIRD |= {"head_dim": 128, "sliding_window": 256}
_THIRD_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.5,
        "rope_theta": 1e6,
    },
}


def read_lfm_config(config: Config) -> Config:
    version = config.text("model_type")
    config = config.with_defaults(**_COMMON, **(_THIRD if version == "lfm3" else _SECOND))
    config.require("conv_bias", False)
    num_layers = config.size("num_hidden_layers", limit=MAX_LAYERS)
    values: dict[str, Any] = {"rms_norm_eps": config.positive("norm_eps", 1e-5), "mlp_bias": False}
    if version == "lfm3":
        values["rope_parameters"] = config.values.get("rope_parameters", _THIRD_ROPES)
        config.require("rms_norm_eps", values["rms_norm_eps"])  # which is another name for it
    else:
        is_tied = config.flag("tie_embedding", config.flag("tie_word_embeddings", False))
        values |= {"attention_bias": False, "tie_word_embeddings": is_tied}
    if version == "lfm2":
        values["intermediate_size"] = _read_mlp_width(config)
    if version != "lfm2_moe":
        values["num_dense_layers"] = num_layers
    return config.with_values(**values, layer_types=_read_layer_types(config, num_layers))


def _read_layer_types(config: Config, num_layers: int) -> list[str]:
    version = config.text("model_type")
    if "layer_types" not in config and version == "lfm2":
        attending = config.array("full_attn_idxs", int, [*range(num_layers)])
        return ["full_attention" if index in attending else "conv" for index in range(num_layers)]
    if "layer_types" not in config and version == "lfm3":
        cycle = ["sliding_attention", "conv", "full_attention", "conv"]
        return ["conv", *(cycle[index % 4] for index in range(1, num_layers))]
    kinds = ["conv", "full_attention", *(["sliding_attention"] if version == "lfm3" else [])]
    return config.choices("layer_types", kinds, num_layers)


def _read_mlp_width(config: Config) -> int:
    width = config.size("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = int(config.positive("block_ffn_dim_multiplier", 1) * (2 * width // 3))
    return max(1, width + -width % config.size("block_multiple_of", 256))
