"""gpt-oss: experts in MXFP4, attention sinks, and a window in every other layer."""

from dataclasses import replace

from lockstep.checkpoint.config import Config
from lockstep.models import llama
from lockstep.models.settings import read_experts, read_windows
from lockstep.models.spec import Layer, Matrix, Mixture, Mlp, ModelSpec, Part, single

_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "sliding_window": 128,
}


def describe(config: Config) -> ModelSpec:
    if not config.section("rope_scaling").values:
        config.refuse_null("rope_parameters")
    config = config.with_defaults(**_DEFAULTS)
    config.require("swiglu_alpha", 1.702)
    config.require("swiglu_limit", 7)
    spec = llama.describe(config, read_windows(config, lambda index: index % 2 == 0))
    width, inner_width = config.size("hidden_size"), config.size("intermediate_size")
    count, num_active = read_experts(
        config, "num_local_experts", "num_experts_per_tok", len(spec.layers)
    )
    transposed = "quantization_config" not in config  # as floats, the experts are stored so

    def expert(module: str, number: int) -> Mlp:
        stacked = Part("", 0, expert=(number, count), suffixes=("", "_bias"))
        size = 2 * inner_width
        up = stacked._replace(module=f"{module}.gate_up_proj", num_outputs=size, paired_size=size)
        down = stacked._replace(module=f"{module}.down_proj", num_outputs=width)
        return Mlp(
            Matrix((up,), width, has_bias=True, transposed=transposed, gated=True),
            Matrix((down,), inner_width, has_bias=True, transposed=transposed),
        )

    def change(index: int, layer: Layer) -> Layer:
        name = llama.layer_name(index)
        experts = tuple(expert(f"{name}.mlp.experts", number) for number in range(count))
        router = single(f"{name}.mlp.router", count, width, has_bias=True)
        layer = replace(layer, mlp=Mixture(router, experts, num_active))
        return layer.with_attention(sinks=f"{name}.self_attn.sinks")

    return replace(spec.with_layers(change), activation="capped_silu")
