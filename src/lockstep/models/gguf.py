"""A spec from GGUF, which names settings and tensors alike for every architecture."""

import math
from dataclasses import dataclass, replace

from lockstep.checkpoint.config import Config
from lockstep.checkpoint.gguf import Gguf
from lockstep.models.gguf_rope import read_gguf_rope
from lockstep.models.gguf_settings import Settings
from lockstep.models.rope import make_rope
from lockstep.models.settings import MAX_LAYERS, read_experts, read_heads
from lockstep.models.spec import (
    Attention,
    Layer,
    Matrix,
    Mixture,
    Mlp,
    ModelSpec,
    Norm,
    Part,
    single,
)


@dataclass(frozen=True)
class _Architecture:
    """What a file leaves unsaid. The defaults are Qwen2's."""

    activation: str = "silu"
    gated: bool = True
    centered_norms: bool = False
    mlp_norm: str = "ffn_norm"
    has_head_norms: bool = False
    has_sinks: bool = False
    has_experts: bool = False
    has_rope: bool = True  # otherwise positions are learned
    pairs_side_by_side: bool = False  # the converter reordered q and k for its own RoPE
    yarn_truncates: bool = True
    # Of so many layers, the last has no window. With 0 all have it, and with None there is none.
    window_period: int | None = None
    is_gemma: bool = False  # a scaled embedding, norms on outputs, and a RoPE for windows
    may_be_parallel: bool = False
    kv_dtype: str = "f16"


_GPT2 = _Architecture("gelu_tanh", gated=False, centered_norms=True, has_rope=False)
_ARCHITECTURES = {
    "gemma3": _Architecture("gelu_tanh", has_head_norms=True, window_period=6, is_gemma=True),
    "gpt-oss": _Architecture(
        "capped_silu",
        mlp_norm="post_attention_norm",
        has_sinks=True,
        has_experts=True,
        yarn_truncates=False,
        window_period=2,
    ),
    "gpt2": _GPT2,
    "gptneox": replace(
        _GPT2, activation="gelu", has_rope=True, may_be_parallel=True, kv_dtype="f32"
    ),
    "llama": _Architecture(pairs_side_by_side=True),
    "phi3": _Architecture(window_period=0),
    "qwen2": _Architecture(),
    "qwen3": _Architecture(has_head_norms=True),
    "qwen3moe": _Architecture(has_head_norms=True, has_experts=True),
}
# Gemma 3 27B scales its scores by another size than its heads', and only its depth tells.
_GEMMA_27B_LAYERS = 62


def describe_gguf(gguf: Gguf) -> ModelSpec:
    return _Reader(gguf).spec()


class _Reader:
    def __init__(self, gguf: Gguf) -> None:
        name = gguf.metadata.choice("general.architecture", _ARCHITECTURES)
        self._kind, self._metadata, self._tensors = (
            _ARCHITECTURES[name],
            gguf.metadata,
            gguf.tensors,
        )
        self._settings = settings = Settings(gguf.metadata, name)
        self._width = settings.size("embedding_length")
        self._num_layers = settings.size("block_count", limit=MAX_LAYERS)
        self._max_context = settings.size("context_length")
        self._num_heads, self._num_kv_heads, self._head_size = read_heads(
            settings,
            "embedding_length",
            "attention.head_count",
            "attention.head_count_kv",
            "attention.key_length",
        )
        settings.require("attention.value_length", self._head_size)
        self._epsilon = settings.positive(
            f"attention.layer_norm_{'epsilon' if self._kind.centered_norms else 'rms_epsilon'}"
        )
        # Some converters write both.
        settings.skip("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")

    def spec(self) -> ModelSpec:
        kind, settings, width = self._kind, self._settings, self._width
        num_tokens = len(self._metadata.array("tokenizer.ggml.tokens", str))
        vocab_size = settings.size("vocab_size", num_tokens)
        head = "output" if "output.weight" in self._tensors else "token_embd"
        positions = None if kind.has_rope else single("position_embd", self._max_context, width)
        spec = ModelSpec(
            max_context=self._max_context,
            num_heads=self._num_heads,
            num_kv_heads=self._num_kv_heads,
            head_size=self._head_size,
            activation=kind.activation,
            embedding=single("token_embd", vocab_size, width),
            embedding_scale=math.sqrt(width) if kind.is_gemma else 1.0,
            position_embedding=positions,
            layers=tuple(self._layer(f"blk.{i}", x) for i, x in enumerate(self._attentions())),
            final_norm=self._norm("output_norm"),
            head=single(head, vocab_size, width),
            renames=(),
            parallel_residual=kind.may_be_parallel and settings.flag("use_parallel_residual", True),
            kv_dtype=kind.kv_dtype,
        )
        settings.refuse_unread()
        return spec

    def _attentions(self) -> list[Attention]:
        kind, settings, size = self._kind, self._settings, self._head_size
        is_27b = kind.is_gemma and self._num_layers == _GEMMA_27B_LAYERS
        usual_scale = 1 / math.sqrt(self._width / self._num_heads if is_27b else size)
        scale = settings.positive("attention.scale", usual_scale)
        if not kind.has_rope:
            return [Attention(scale)] * self._num_layers
        if kind.pairs_side_by_side or kind.is_gemma:
            settings.require("rope.dimension_count", size)
        far = near = read_gguf_rope(
            settings, self._tensors, size, self._max_context, kind.yarn_truncates
        )
        if kind.is_gemma:
            settings.require("rope.scaling.attn_factor", 1)
            far = replace(far, stretched_context=0)  # its context is given as stretched
            theta = settings.positive("rope.freq_base_swa", 10000)
            near = make_rope(Config(settings.filename, {}), size, size, theta, self._max_context)
        return [Attention(scale, near if window else far, window) for window in self._windows()]

    def _windows(self) -> list[int | None]:
        settings, period = self._settings, self._kind.window_period
        if period is None or not settings.values.get("attention.sliding_window"):
            return [None] * self._num_layers
        window = settings.size("attention.sliding_window")
        period = settings.count("attention.sliding_window_pattern", period)
        return [
            None if period and (i + 1) % period == 0 else window for i in range(self._num_layers)
        ]

    def _layer(self, name: str, attention: Attention) -> Layer:
        kind, width, size = self._kind, self._width, self._head_size
        query_width, kv_width = self._num_heads * size, self._num_kv_heads * size
        paired = size if kind.pairs_side_by_side else None
        qkv = [
            Part(f"{name}.attn_q", query_width, paired_size=paired),
            Part(f"{name}.attn_k", kv_width, paired_size=paired),
            Part(f"{name}.attn_v", kv_width),
        ]
        if f"{name}.attn_qkv.weight" in self._tensors:
            total = query_width + 2 * kv_width
            qkv = [Part(f"{name}.attn_qkv", total, paired_size=paired, num_unpaired=kv_width)]
        if kind.has_head_norms:
            norms = self._norm(f"{name}.attn_q_norm"), self._norm(f"{name}.attn_k_norm")
            attention = replace(attention, head_norms=norms)
        if kind.has_sinks:
            attention = replace(attention, sinks=f"{name}.attn_sinks.weight")
        layer = Layer(
            attention_norm=self._norm(f"{name}.attn_norm"),
            qkv=self._matrix(width, *qkv),
            attention=attention,
            attention_output=self._matrix(query_width, Part(f"{name}.attn_output", width)),
            mlp_norm=self._norm(f"{name}.{kind.mlp_norm}"),
            mlp=self._mixture(name) if kind.has_experts else self._mlp(name),
        )
        if kind.is_gemma:
            norms = self._norm(f"{name}.post_attention_norm"), self._norm(f"{name}.post_ffw_norm")
            return replace(layer, output_norms=norms)
        return layer

    def _mlp(self, name: str, expert: tuple[int, int] | None = None) -> Mlp:
        size = self._settings.size(
            "expert_feed_forward_length" if expert else "feed_forward_length"
        )

        def part(tensor: str, num_outputs: int) -> Part:
            return Part(
                f"{name}.ffn_{tensor}{'_exps' if expert else ''}", num_outputs, expert=expert
            )

        up = [part("gate", size), part("up", size)]
        if not self._kind.gated:
            up = up[1:]
        elif f"{up[0].module}.weight" not in self._tensors:  # it is the first half of another
            up = [part("gate_up" if expert else "up", 2 * size)]
        return Mlp(
            replace(self._matrix(self._width, *up), gated=self._kind.gated),
            self._matrix(size, part("down", self._width)),
        )

    def _mixture(self, name: str) -> Mixture:
        self._settings.skip("feed_forward_length")
        count, num_active = read_experts(
            self._settings, "expert_count", "expert_used_count", self._num_layers
        )
        experts = tuple(self._mlp(name, (index, count)) for index in range(count))
        router = self._matrix(self._width, Part(f"{name}.ffn_gate_inp", count))
        return Mixture(router, experts, num_active)

    def _matrix(self, num_inputs: int, *parts: Part) -> Matrix:
        has_bias = any(f"{part.module}.bias" in self._tensors for part in parts)
        return Matrix(parts, num_inputs, has_bias)

    def _norm(self, module: str) -> Norm:
        return Norm(module, self._epsilon, self._kind.centered_norms)
