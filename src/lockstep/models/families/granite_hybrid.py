"""Granite 4: Granite's multipliers, Mamba-2 in most layers, and any experts beside an MLP."""

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.weights import single
from lockstep.models.blocks import Decoder, MlpWeights
from lockstep.models.experts import GRANITE_RENAMES, granite_experts
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.granite import GRANITE_NAMES, granite_hybrid_config
from lockstep.models.mamba import Mamba, read_mamba_heads
from lockstep.models.settings import divide, read_hybrid_layer_types

_DEFAULTS = {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4}


def granite_hybrid(config: Config) -> Graph:
    for key in ("attention_multiplier", "mamba_conv_bias"):
        config.refuse_null(key)
    model = Decoder(config)
    kinds = read_hybrid_layer_types(config, "layer_types", len(model.layers))
    mamba = _read_mamba(model, config.with_defaults(**_DEFAULTS))
    has_rope = config.choice("position_embedding_type", ["rope", "nope"], "nope") == "rope"
    rope, scale = model.rope if has_rope else None, config.positive("attention_multiplier", 1)
    residual_scale = config.positive("residual_multiplier", 1)
    width = config.size("shared_intermediate_size", 1024)

    x = model.embed() * config.positive("embedding_multiplier", 1)
    for layer, kind in zip(model.layers, kinds, strict=True):
        h = model.rms_norm(x, f"{layer}.input_layernorm")
        if kind == "linear_attention":
            x += mamba(h, f"{layer}.mamba") * residual_scale
        else:
            x += model.attention(h, f"{layer}.self_attn", rope, scale=scale) * residual_scale
        h = model.rms_norm(x, f"{layer}.post_attention_layernorm")
        up = single(f"{layer}.shared_mlp.input_linear", 2 * width, model.width)
        down = single(f"{layer}.shared_mlp.output_linear", model.width, width)
        y = model.apply_mlp(h, MlpWeights(up, down))
        if config.count("num_local_experts", 8):
            y += granite_experts(model, config, h, f"{layer}.block_sparse_moe")
        x += y * residual_scale
    x = model.rms_norm(x, "model.norm") * (1 / config.positive("logits_scaling", 1))
    return model.predict(x, GRANITE_RENAMES)


def _read_mamba(model: Decoder, config: Config) -> Mamba:
    if config.values.get("mamba_d_head", "auto") == "auto":
        key = "mamba_expand times hidden_size"
        config = config.with_values(**{key: config.size("mamba_expand", 2) * model.width})
        config = config.with_values(mamba_d_head=divide(config, key, "mamba_n_heads"))
    keys = "mamba_n_heads", "mamba_n_groups", "mamba_d_state"
    heads = read_mamba_heads(config, *keys, config.size("mamba_d_head"))
    biases = config.flag("mamba_conv_bias", True), config.flag("mamba_proj_bias", False)
    return Mamba(heads, config.size("mamba_d_conv"), model.activation, model.epsilon, *biases)


_GGUF = GgufMap("granitehybrid", granite_hybrid_config, GRANITE_NAMES, permutes_rope=True)
FAMILIES = [Family("granitemoehybrid", granite_hybrid, _GGUF)]
