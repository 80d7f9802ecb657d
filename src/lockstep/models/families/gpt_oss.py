"""gpt-oss: experts in MXFP4, attention sinks, and a sliding window in every other layer."""

from typing import Any

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.weights import Matrix, Part
from lockstep.models.blocks import Decoder, MlpWeights, router
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.settings import read_experts, read_windows

_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}
_DEFAULTS = {
    "attention_bias": True,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_parameters": _YARN | {"truncate": False},
    "sliding_window": 128,
}


def gpt_oss(config: Config) -> Graph:
    if not config.section("rope_scaling").values:
        config.refuse_null("rope_parameters")
    config = config.with_defaults(**_DEFAULTS)
    config.require("swiglu_alpha", 1.702)
    config.require("swiglu_limit", 7)
    model = Decoder(config, "capped_silu")
    windows = read_windows(config, lambda index: index % 2 == 0)
    count, active = read_experts(config, "num_local_experts", "num_experts_per_tok", len(windows))

    x = model.embed()
    for layer, window in zip(model.layers, windows, strict=True):
        h = model.rms_norm(x, f"{layer}.input_layernorm")
        x += model.attention(h, f"{layer}.self_attn", model.rope, window=window, has_sinks=True)
        h = model.rms_norm(x, f"{layer}.post_attention_layernorm")
        scores = router(h, f"{layer}.mlp.router", count, has_bias=True)
        mlps = [_expert(config, f"{layer}.mlp.experts", (index, count)) for index in range(count)]
        x += model.experts(h, scores, mlps, active)
    return model.predict(model.rms_norm(x, "model.norm"))


def _expert(config: Config, module: str, place: tuple[int, int]) -> MlpWeights:
    """Gates and values alternate. As floats, the matrices are stored transposed."""
    width, size = config.size("hidden_size"), 2 * config.size("intermediate_size")
    transposed, suffixes = "quantization_config" not in config, ("", "_bias")
    up = Part(f"{module}.gate_up_proj", size, paired_size=size, expert=place, suffixes=suffixes)
    down = Part(f"{module}.down_proj", width, expert=place, suffixes=suffixes)
    return MlpWeights(
        Matrix((up,), width, has_bias=True, transposed=transposed),
        Matrix((down,), size // 2, has_bias=True, transposed=transposed),
    )


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    return metadata.config(has_experts=True, yarn_truncates=False) | metadata.windows(period=2)


_NAMES = {"post_attention_layernorm": "post_attention_norm", "mlp.router": "ffn_gate_inp"}
FAMILIES = [Family("gpt_oss", gpt_oss, GgufMap("gpt-oss", _from_gguf, _NAMES))]
