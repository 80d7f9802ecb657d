"""Qwen2 has biases on its queries, keys and values. Qwen3 has QK norm, and may have experts."""

from typing import Any

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Op
from lockstep.models.blocks import Decoder, router
from lockstep.models.family import Family, GgufMap, text_model_of
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.settings import read_experts, read_shared_window, read_windows
from lockstep.models.vision.qwen import qwen_vision

_DEFAULTS = {
    "qwen2": {},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4},
}


def qwen(config: Config) -> Graph:
    version = config.text("model_type")
    config = config.with_defaults(
        max_position_embeddings=32768, sliding_window=4096, **_DEFAULTS[version]
    )
    is_qwen2, has_experts = version == "qwen2", version == "qwen3_moe"
    model = Decoder(config.with_values(attention_bias=False) if is_qwen2 else config)
    dense = config.array("mlp_only_layers", int, []) if has_experts else range(len(model.layers))
    windows = _read_windows(config, has_experts) or [None] * len(model.layers)

    x = model.embed()
    for index, (layer, window) in enumerate(zip(model.layers, windows, strict=True)):
        h, name = model.rms_norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn"
        x += model.attention(
            h, name, model.rope, window=window, has_qkv_bias=is_qwen2, has_qk_norm=not is_qwen2
        )
        h = model.rms_norm(x, f"{layer}.post_attention_layernorm")
        if index in dense or (index + 1) % config.size("decoder_sparse_step", 1):
            x += model.mlp(h, f"{layer}.mlp")
        else:
            x += _experts(model, config, h, f"{layer}.mlp")
    return model.predict(model.rms_norm(x, "model.norm"))


def _experts(model: Decoder, config: Config, x: Op, module: str) -> Op:
    count_key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    count, num_active = read_experts(config, count_key, "num_experts_per_tok", len(model.layers))
    width = config.size("moe_intermediate_size")
    mlps = [model.mlp_weights(f"{module}.experts.{index}", width) for index in range(count)]
    scores = router(x, f"{module}.gate", count)
    return model.experts(x, scores, mlps, num_active, config.flag("norm_topk_prob", False))


def _read_windows(config: Config, is_shared: bool) -> list[int | None]:
    if not config.flag("use_sliding_window", False):
        return []
    if is_shared:
        return read_shared_window(config)
    return read_windows(config, lambda index: index >= config.count("max_window_layers", 28))


def _text_of_vl(config: Config) -> Graph:
    """For text, the three positions of M-RoPE are equal, so it is plain RoPE."""
    config = config.with_defaults(max_position_embeddings=128000, rope_theta=5e5)
    return qwen(config.with_values(model_type="qwen3", use_sliding_window=False))


def _moe_from_gguf(metadata: Metadata) -> dict[str, Any]:
    return metadata.config(has_experts=True) | {"norm_topk_prob": True}


FAMILIES = [
    Family("qwen2", qwen, GgufMap("qwen2")),
    Family("qwen3", qwen, GgufMap("qwen3")),
    Family("qwen3_vl", text_model_of(_text_of_vl, is_tied=False), vision=qwen_vision),
    Family("qwen3_moe", qwen, GgufMap("qwen3moe", _moe_from_gguf)),
]
