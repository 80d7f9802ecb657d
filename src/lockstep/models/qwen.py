"""Qwen2 adds biases to Llama's queries, keys and values. Qwen3 has norms on them, and experts."""

from dataclasses import replace

from lockstep.checkpoint.config import Config
from lockstep.checkpoint.tensors import Tensors
from lockstep.models import llama
from lockstep.models.settings import read_experts, read_shared_window, read_windows
from lockstep.models.spec import Layer, Matrix, Mixture, Mlp, ModelSpec, Norm, Part, single


def describe_qwen2(config: Config) -> ModelSpec:
    spec = _like_llama(
        config.with_values(attention_bias=False), config.count("max_window_layers", 28)
    )
    return spec.with_layers(lambda _, layer: replace(layer, qkv=replace(layer.qkv, has_bias=True)))


def describe_qwen3(config: Config) -> ModelSpec:
    spec = _like_llama(config.with_defaults(head_dim=128), config.count("max_window_layers", 28))
    return spec.with_layers(_with_head_norms)


def describe_qwen3_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(num_key_value_heads=4)
    spec = _like_llama(config, first_with_window=None).with_layers(_with_head_norms)
    count_key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    count, num_active = read_experts(config, count_key, "num_experts_per_tok", len(spec.layers))
    width, inner_width = config.size("hidden_size"), config.size("moe_intermediate_size")
    dense, period = config.array("mlp_only_layers", int, []), config.size("decoder_sparse_step", 1)
    renormalizes = config.flag("norm_topk_prob", False)

    def with_experts(index: int, layer: Layer) -> Layer:
        if index in dense or (index + 1) % period:
            return layer
        name = f"{llama.layer_name(index)}.mlp"
        experts = (llama.gated_mlp(f"{name}.experts.{i}", width, inner_width) for i in range(count))
        router = single(f"{name}.gate", count, width)
        return replace(layer, mlp=Mixture(router, tuple(experts), num_active, renormalizes))

    return spec.with_layers(with_experts)


def stack_if_stored_so(spec: ModelSpec, tensors: Tensors) -> ModelSpec:
    """transformers can save a layer's experts as it holds them, in two tensors."""

    def stacked(index: int, layer: Layer) -> Layer:
        name, mixture = f"{llama.layer_name(index)}.mlp.experts", layer.mlp
        if (
            not isinstance(mixture, Mixture)
            or mixture.experts[0].up.parts[0].expert
            or f"{name}.gate_up_proj" not in tensors
        ):
            return layer

        def slice_of(tensor: str, number: int, apart: Matrix) -> Matrix:
            place = number, len(mixture.experts)
            part = Part(f"{name}.{tensor}", apart.num_outputs, expert=place, suffixes=("", ""))
            return replace(apart, parts=(part,))

        experts = (
            Mlp(slice_of("gate_up_proj", number, mlp.up), slice_of("down_proj", number, mlp.down))
            for number, mlp in enumerate(mixture.experts)
        )
        return replace(layer, mlp=replace(mixture, experts=tuple(experts)))

    return spec.with_layers(stacked)


def _like_llama(config: Config, first_with_window: int | None) -> ModelSpec:
    """With None, the layers cannot differ."""
    config = config.with_defaults(max_position_embeddings=32768, sliding_window=4096)
    if not config.flag("use_sliding_window", False):
        return llama.describe(config)
    if first_with_window is None:
        return llama.describe(config, read_shared_window(config))
    return llama.describe(config, read_windows(config, lambda index: index >= first_with_window))


def _with_head_norms(index: int, layer: Layer) -> Layer:
    name, epsilon = f"{llama.layer_name(index)}.self_attn", layer.attention_norm.epsilon
    return layer.with_attention(
        head_norms=(Norm(f"{name}.q_norm", epsilon), Norm(f"{name}.k_norm", epsilon))
    )
