"""What a family says about a model: its sizes, and where in the checkpoint each weight is."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.checkpoint.config import Config
from lockstep.errors import ModelError
from lockstep.models.rope import Rope

MAX_LAYERS = 4096

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Part(NamedTuple):
    module: str  # its tensors are <module>.weight and <module>.bias
    num_outputs: int
    # If set, the stored outputs go head by head, each as query, key and value of this size.
    interleaved_head_size: int | None = None
    # If set, each head of this size is stored with the two outputs that RoPE pairs side by side.
    paired_head_size: int | None = None

    def output_order(self) -> NDArray[np.int32]:
        outputs = np.arange(self.num_outputs, dtype=np.int32)
        if self.interleaved_head_size is not None:
            return outputs.reshape(3, -1, self.interleaved_head_size).swapaxes(0, 1).ravel()
        if self.paired_head_size is not None:
            return outputs.reshape(-1, 2, self.paired_head_size // 2).swapaxes(1, 2).ravel()
        return outputs


@dataclass(frozen=True)
class Matrix:
    """One or more stored matrices, whose outputs are laid side by side."""

    parts: tuple[Part, ...]
    num_inputs: int
    has_bias: bool = False
    transposed: bool = False  # stored as [inputs, outputs]
    gated: bool = False  # the first half of the outputs, once activated, multiplies the second

    @property
    def num_outputs(self) -> int:
        return sum(part.num_outputs for part in self.parts)

    @property
    def num_weights(self) -> int:
        return self.num_outputs * self.num_inputs

    def output_order(self) -> NDArray[np.int32]:
        """Which output each stored row is, across the parts in order."""
        orders, start = [], 0
        for part in self.parts:
            orders.append(part.output_order() + start)
            start += part.num_outputs
        return np.concatenate(orders)


@dataclass(frozen=True)
class Norm:
    module: str
    epsilon: float
    centered: bool  # a layer norm, with a bias; otherwise an RMS norm


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    attention_scale: float
    attention_output: Matrix
    mlp_norm: Norm
    up: Matrix
    down: Matrix


@dataclass(frozen=True)
class ModelSpec:
    max_context: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    activation: str
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix
    renames: tuple[tuple[str, str], ...]  # (old, new) prefixes of other spellings of the names
    position_embedding: Matrix | None = None
    rope: Rope | None = None
    parallel_residual: bool = False
    kv_dtype: str = "f16"

    @property
    def vocab_size(self) -> int:
        return self.embedding.num_outputs


def single(module: str, num_outputs: int, num_inputs: int, has_bias: bool = False) -> Matrix:
    return Matrix((Part(module, num_outputs),), num_inputs, has_bias)


def read_activation(config: Config, key: str, default: str) -> str:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, default)]


def read_heads(
    config: Config, width_key: str, count_key: str, kv_count_key: str, size_key: str
) -> tuple[int, int, int]:
    """The numbers of query heads and of KV heads, and their size. The last two may be unsaid."""
    num_heads = num_kv_heads = config.size(count_key)
    if kv_count_key in config:
        num_kv_heads //= divide(config, count_key, kv_count_key)
    size = config.size(size_key) if size_key in config else divide(config, width_key, count_key)
    return num_heads, num_kv_heads, size


def divide(config: Config, total_key: str, parts_key: str) -> int:
    total, num_parts = config.size(total_key), config.size(parts_key)
    if total % num_parts:
        raise ModelError(
            f"{total_key} ({total}) in {config.filename} "
            f"is not a multiple of {parts_key} ({num_parts})"
        )
    return total // num_parts
