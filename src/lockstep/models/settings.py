"""Reads the settings that many families share, from a config or from GGUF's metadata."""

from collections.abc import Callable
from typing import NamedTuple

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config

MAX_LAYERS = 4096
MAX_EXPERTS = 65536  # in all layers together

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu_squared",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Heads(NamedTuple):
    num_queries: int
    num_kv: int
    size: int

    @property
    def query_width(self) -> int:
        return self.num_queries * self.size

    @property
    def kv_width(self) -> int:
        return self.num_kv * self.size


def check_common(config: Config, reads_per_layer: bool) -> None:
    """Refuses the keys by which transformers changes a model of any family."""
    config.refuse_null("is_causal")
    config.require("is_causal", True)
    config.require("is_encoder_decoder", False)
    config.require("configuration_files", None)  # which would stand in for this one
    if config.values.get("per_layer_config") and not reads_per_layer:
        config.require("per_layer_config", None)
    if config.values.get("transformers_weights") != "model.safetensors.index.json":
        config.require("transformers_weights", "model.safetensors")


def read_activation(config: Config, key: str, default: str) -> str:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, default)]


def read_heads(
    config: Config, width_key: str, count_key: str, kv_count_key: str, size_key: str
) -> Heads:
    """Reads the numbers of query and KV heads, and their size. The last two may be left out."""
    num_heads = num_kv_heads = config.size(count_key)
    if kv_count_key in config:
        num_kv_heads //= divide(config, count_key, kv_count_key)
    size = config.size(size_key) if size_key in config else divide(config, width_key, count_key)
    return Heads(num_heads, num_kv_heads, size)


def read_experts(
    config: Config, count_key: str, active_key: str, num_layers: int
) -> tuple[int, int]:
    """Returns how many experts a layer has, and how many of them a token passes."""
    count = config.size(count_key, limit=MAX_EXPERTS // num_layers)
    return count, config.size(active_key, limit=count)


def read_layer_types(config: Config, kind: str, by_default: Callable[[int], bool]) -> list[bool]:
    """Returns which layers are of that kind, and not full attention, as `layer_types` has it."""
    num_layers = config.size("num_hidden_layers", limit=MAX_LAYERS)
    if "layer_types" not in config:
        return [by_default(index) for index in range(num_layers)]
    return [x == kind for x in config.choices("layer_types", ["full_attention", kind], num_layers)]


def read_hybrid_layer_types(config: Config, key: str, count: int, *others: str) -> list[str]:
    """Reads the types of a model with Mamba-2, which older configs spell in another way."""
    older = {"mamba": "linear_attention", "attention": "full_attention"}
    kinds = config.choices(key, [*older.values(), *others, *older], count)
    return [older.get(kind, kind) for kind in kinds]


def read_windows(config: Config, is_windowed: Callable[[int], bool]) -> list[int | None]:
    """Returns each layer's window. `is_windowed` says which have one, unless `layer_types` does."""
    windowed = read_layer_types(
        config, "sliding_attention", lambda index: "sliding_window" in config and is_windowed(index)
    )
    return [config.size("sliding_window") if each else None for each in windowed]


def read_shared_window(config: Config) -> list[int | None]:
    """Reads the one window that a family gives every layer, whatever `layer_types` says."""
    windows = read_windows(config.with_values(layer_types=None), lambda _: True)
    if read_windows(config, lambda _: True) != windows:
        raise ModelError(
            f"layer_types in {config.filename} leaves some layers without the window, "
            "but in this family all of them have it"
        )
    return windows


def divide(config: Config, total_key: str, parts_key: str) -> int:
    total, num_parts = config.size(total_key), config.size(parts_key)
    if total % num_parts:
        raise ModelError(
            f"{total_key} ({total}) in {config.filename} "
            f"is not a multiple of {parts_key} ({num_parts})"
        )
    return total // num_parts
