"""SmolLM3: a decoder in which every fourth layer has no position encoding (NoPE)."""

from typing import Any

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.models.blocks import Decoder
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.settings import read_windows

_DEFAULTS = {"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2_000_000}


def smollm3(config: Config) -> Graph:
    config = config.with_defaults(**_DEFAULTS, tie_word_embeddings=True)
    model = Decoder(config)
    has_rope = _read_has_rope(config, len(model.layers))
    is_windowed = config.flag("use_sliding_window", False)
    windows = read_windows(config, lambda index: is_windowed and not has_rope[index])

    x = model.embed()
    for index, layer in enumerate(model.layers):
        h = model.rms_norm(x, f"{layer}.input_layernorm")
        rope = model.rope if has_rope[index] else None
        x += model.attention(h, f"{layer}.self_attn", rope, window=windows[index])
        h = model.rms_norm(x, f"{layer}.post_attention_layernorm")
        x += model.mlp(h, f"{layer}.mlp")
    return model.predict(model.rms_norm(x, "model.norm"))


def _read_has_rope(config: Config, num_layers: int) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer with RoPE."""
    if "no_rope_layers" not in config:
        interval = config.size("no_rope_layer_interval", 4)
        return [(index + 1) % interval > 0 for index in range(num_layers)]
    if len(flags := config.array("no_rope_layers", int)) < num_layers:
        raise ModelError(f"no_rope_layers in {config.filename} is shorter than num_hidden_layers")
    return [flag != 0 for flag in flags]


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    flags = metadata.array("attention.rope_pattern", bool, [])  # which older files lack
    return metadata.config() | {"no_rope_layers": [int(flag) for flag in flags] or None}


FAMILIES = [Family("smollm3", smollm3, GgufMap("smollm3", _from_gguf, permutes_rope=True))]
