"""A spec from GGUF, which names settings and tensors alike for every architecture."""

import math
from dataclasses import dataclass, replace
from typing import Any

from lockstep.checkpoint.config import Config
from lockstep.checkpoint.gguf import Gguf
from lockstep.checkpoint.tensors import Tensors
from lockstep.checks import shown
from lockstep.errors import ModelError
from lockstep.models.rope import Rope, make_rope
from lockstep.models.spec import MAX_LAYERS, Layer, Matrix, ModelSpec, Norm, Part, read_heads


@dataclass(frozen=True)
class _Architecture:
    """What a file leaves unsaid. The defaults are Llama's."""

    activation: str = "silu"
    gated: bool = True
    centered_norms: bool = False
    fused_qkv: bool = False
    has_rope: bool = True  # otherwise positions are learned
    pairs_side_by_side: bool = False  # the converter reordered q and k for its own RoPE
    may_be_parallel: bool = False
    kv_dtype: str = "f16"


_GPT2 = _Architecture("gelu_tanh", gated=False, centered_norms=True, fused_qkv=True, has_rope=False)
_ARCHITECTURES = {
    "llama": _Architecture(pairs_side_by_side=True),
    "gpt2": _GPT2,
    "gptneox": replace(
        _GPT2, activation="gelu", has_rope=True, may_be_parallel=True, kv_dtype="f32"
    ),
}
# A setting that nothing reads is refused, unless it is here with a value that changes nothing.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "pooling_type": (0,),
    "rope.scaling.finetuned": (False, True),
    "rope.scaling.yarn_ext_factor": (1,),
    "tensor_data_layout": ("Meta AI original pth",),
}
# Files that carry these hold rotated weights.
_ROTATION_PREFIX = "prism."
# With transformers' names for them.
_YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_ROPE_DIVISORS = "rope_freqs.weight"


class _Settings(Config):
    """Takes keys without the architecture before them, and notes which were read."""

    def __init__(self, metadata: Config, architecture: str) -> None:
        self._prefix = f"{architecture}."
        own = (self._prefix, _ROTATION_PREFIX)
        super().__init__(
            metadata.filename,
            {
                k.removeprefix(self._prefix): v
                for k, v in metadata.values.items()
                if k.startswith(own)
            },
        )
        self._unread = set(self.values)

    def require(self, key: str, value: int) -> None:
        if (given := self.size(key, value)) != value:
            raise ModelError(f"{self._prefix}{key} in {self.filename} is {given}, not {value}")

    def skip(self, *keys: str) -> None:
        self._unread -= set(keys)

    def refuse_unread(self) -> None:
        for key in sorted(self._unread):
            if self.values[key] not in _HARMLESS.get(key, ()):
                raise ModelError(
                    f"{self.filename} sets {key} to {shown(self.values[key])}, "
                    "which Lockstep does not support"
                )

    def _field(self, key: str, default: object) -> tuple[str, object]:
        self._unread.discard(key)
        if key not in self and default is None:
            raise ModelError(f"{self.filename} lacks {self._prefix}{key}")
        name, value = super()._field(key, default)
        return self._prefix + name, value


def describe_gguf(gguf: Gguf) -> ModelSpec:
    name = gguf.metadata.choice("general.architecture", _ARCHITECTURES)
    kind, settings, tensors = _ARCHITECTURES[name], _Settings(gguf.metadata, name), gguf.tensors
    width, mlp_width = settings.size("embedding_length"), settings.size("feed_forward_length")
    num_heads, num_kv_heads, head_size = read_heads(
        settings,
        "embedding_length",
        "attention.head_count",
        "attention.head_count_kv",
        "attention.key_length",
    )
    settings.require("attention.value_length", head_size)
    query_width, kv_width = num_heads * head_size, num_kv_heads * head_size
    epsilon = settings.positive(
        f"attention.layer_norm_{'epsilon' if kind.centered_norms else 'rms_epsilon'}"
    )
    # Some converters write both.
    settings.skip("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")
    scale = settings.positive("attention.scale", 1 / math.sqrt(head_size))

    def matrix(num_inputs: int, *parts: Part, gated: bool = False) -> Matrix:
        has_bias = any(f"{part.module}.bias" in tensors for part in parts)
        return Matrix(parts, num_inputs, has_bias, gated=gated)

    def layer(name: str) -> Layer:
        paired = head_size if kind.pairs_side_by_side else None
        qkv = [
            Part(f"{name}.attn_q", query_width, paired_head_size=paired),
            Part(f"{name}.attn_k", kv_width, paired_head_size=paired),
            Part(f"{name}.attn_v", kv_width),
        ]
        if kind.fused_qkv:
            qkv = [Part(f"{name}.attn_qkv", query_width + 2 * kv_width)]
        gate = [Part(f"{name}.ffn_gate", mlp_width)] if kind.gated else []
        return Layer(
            attention_norm=Norm(f"{name}.attn_norm", epsilon, kind.centered_norms),
            qkv=matrix(width, *qkv),
            attention_scale=scale,
            attention_output=matrix(query_width, Part(f"{name}.attn_output", width)),
            mlp_norm=Norm(f"{name}.ffn_norm", epsilon, kind.centered_norms),
            up=matrix(width, *gate, Part(f"{name}.ffn_up", mlp_width), gated=kind.gated),
            down=matrix(mlp_width, Part(f"{name}.ffn_down", width)),
        )

    def table(module: str, num_rows: int) -> Matrix:
        return Matrix((Part(module, num_rows),), width)

    num_layers, max_context = (
        settings.size("block_count", limit=MAX_LAYERS),
        settings.size("context_length"),
    )
    vocab_size = settings.size("vocab_size", len(gguf.metadata.array("tokenizer.ggml.tokens", str)))
    if kind.pairs_side_by_side:
        settings.require("rope.dimension_count", head_size)
    spec = ModelSpec(
        max_context=max_context,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        activation=kind.activation,
        embedding=table("token_embd", vocab_size),
        position_embedding=None if kind.has_rope else table("position_embd", max_context),
        layers=tuple(layer(f"blk.{index}") for index in range(num_layers)),
        final_norm=Norm("output_norm", epsilon, kind.centered_norms),
        head=table("output" if "output.weight" in tensors else "token_embd", vocab_size),
        renames=(),
        rope=_read_rope(settings, tensors, head_size, max_context) if kind.has_rope else None,
        parallel_residual=kind.may_be_parallel and settings.flag("use_parallel_residual", True),
        kv_dtype=kind.kv_dtype,
    )
    settings.refuse_unread()
    return spec


def _read_rope(settings: _Settings, tensors: Tensors, head_size: int, max_context: int) -> Rope:
    size = settings.size("rope.dimension_count", head_size)
    theta = settings.positive("rope.freq_base", 10000)
    scaling = Config(settings.filename, _read_scaling(settings, max_context))
    rope = make_rope(scaling, size, head_size, theta, max_context)
    amplitude = rope.amplitude * settings.positive("rope.scaling.attn_factor", 1)
    if _ROPE_DIVISORS not in tensors:
        return replace(rope, amplitude=amplitude)
    # Llama 3's scaling, as the converter worked it out. Each is 1 or more, but for rounding.
    divisors = tensors.get(_ROPE_DIVISORS, (size // 2,)).to_floats().tolist()
    if bad := [divisor for divisor in divisors if not 0.5 < divisor < math.inf]:
        raise ModelError(f"{_ROPE_DIVISORS} in {settings.filename} cannot hold {bad[0]:g}")
    frequencies = tuple(f / divisor for f, divisor in zip(rope.frequencies, divisors, strict=True))
    return replace(rope, frequencies=frequencies, amplitude=amplitude)


def _read_scaling(settings: _Settings, max_context: int) -> dict[str, Any]:
    """As transformers would have it."""
    kind = settings.choice("rope.scaling.type", ["none", "linear", "yarn"], "linear")
    trained_context = settings.size("rope.scaling.original_context_length", max_context)
    factor_keys = ["rope.scaling.factor", "rope.scale_linear"]  # the second is the older
    settings.skip(*factor_keys)
    factor_key = next((key for key in factor_keys if settings.values.get(key)), None)
    if kind == "none" or factor_key is None:
        return {}
    scaling: dict[str, Any] = {"rope_type": kind, "factor": settings.positive(factor_key)}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = trained_context
        scaling["truncate"] = settings.flag("rope.scaling.yarn_truncate", True)
        for ours, theirs in _YARN_KEYS.items():
            if (key := f"rope.scaling.{ours}") in settings:
                scaling[theirs] = settings.positive(key)
    return scaling
