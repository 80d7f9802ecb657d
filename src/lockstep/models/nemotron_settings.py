"""Reads Nemotron-H's config, whose keys have changed from release to release."""

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.models.mamba import Mamba, read_mamba_heads
from lockstep.models.settings import read_activation, read_hybrid_layer_types

RENAMES = (
    ("model.embed_tokens.", "backbone.embeddings."),
    ("model.embed_tokens.", "model.embeddings."),
    ("model.", "backbone."),
)
# The MTP layer is stored as two: its attention, and then its experts.
STORED_MTP = {
    "post_attention_layernorm.": "mtp.layers.1.norm.",
    "shared_head.norm.": "mtp.layers.1.final_layernorm.",
    "mixer.": "mtp.layers.1.mixer.",
    "": "mtp.layers.0.",
}
_DEFAULTS = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096}
_DEFAULTS |= {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
_DEFAULTS |= {"conv_kernel": 4, "num_experts_per_tok": 2, "routed_scaling_factor": 1}
_OLDER_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "layer_types": "layers_block_type",
}
_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}


def read_nemotron_config(config: Config) -> Config:
    """Returns it in the keys that `Decoder` reads, with each layer's kind in `layer_types`."""
    older = {new: config.values[old] for old, new in _OLDER_KEYS.items() if old in config}
    config, key = config.with_defaults(**_DEFAULTS).with_values(**older), "layers_block_type"
    if key not in config:
        if "hybrid_override_pattern" not in config:
            raise ModelError(f"{config.filename} lacks {key}")
        letters = [*config.text(key := "hybrid_override_pattern")]
        config = config.with_values(**{key: [_LETTERS.get(x, x) for x in letters]})
    kinds = read_hybrid_layer_types(config, key, len(config.array(key, str)), "mlp", "moe")
    epsilon = config.positive("layer_norm_epsilon", 1e-5)
    return config.with_values(
        layer_types=kinds, num_hidden_layers=len(kinds), rms_norm_eps=epsilon, attention_bias=False
    )


def read_nemotron_mamba(config: Config) -> Mamba:
    keys = "mamba_num_heads", "n_groups", "ssm_state_size"
    return Mamba(
        read_mamba_heads(config, *keys, config.size("mamba_head_dim")),
        config.size("conv_kernel"),
        read_activation(config, "mamba_hidden_act", "silu"),
        config.positive("rms_norm_eps"),
        has_conv_bias=config.flag("use_conv_bias", True),
        has_bias=config.flag("use_bias", False),
    )
