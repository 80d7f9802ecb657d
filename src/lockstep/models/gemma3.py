"""Gemma 3's text model: norms around every block, and another RoPE in layers with a window."""

import math
from dataclasses import replace

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.models import llama
from lockstep.models.rope import Rope, read_rope
from lockstep.models.settings import check_common, read_activation, read_windows
from lockstep.models.spec import Layer, ModelSpec, Norm

# The published configs leave out whatever has these values.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
# Where the text model is in a checkpoint that also reads images, as two versions save it.
_RENAMES = (
    ("model.", "language_model.model."),
    ("model.", "model.language_model."),
    ("lm_head.", "language_model.lm_head."),
)


def describe_beside_vision(config: Config) -> ModelSpec:
    tied = config.flag("tie_word_embeddings", True)
    text = config.section("text_config").with_values(tie_word_embeddings=tied)
    text.require("model_type", "gemma3_text")
    check_common(text)
    return replace(describe(text), renames=_RENAMES)


def describe(config: Config) -> ModelSpec:
    config = config.with_defaults(**_DEFAULTS)
    config.require("final_logit_softcapping", None)
    config.require("attn_logit_softcapping", None)
    config.require("use_bidirectional_attention", False)
    period = config.size("sliding_window_pattern", 6)
    windows = read_windows(config, lambda index: (index + 1) % period > 0)
    spec = llama.describe(config.with_values(rope_parameters=None, hidden_act=None), windows)
    scale = 1 / math.sqrt(config.positive("query_pre_attn_scalar", 256))
    far, near = _read_ropes(config, spec)

    def norm(module: str) -> Norm:
        return replace(spec.final_norm, module=module, adds_one=True)

    def change(index: int, layer: Layer) -> Layer:
        name = llama.layer_name(index)
        return replace(
            layer,
            attention_norm=norm(f"{name}.input_layernorm"),
            mlp_norm=norm(f"{name}.pre_feedforward_layernorm"),
            output_norms=(
                norm(f"{name}.post_attention_layernorm"),
                norm(f"{name}.post_feedforward_layernorm"),
            ),
        ).with_attention(
            scale=scale,
            rope=near if windows[index] else far,
            head_norms=(norm(f"{name}.self_attn.q_norm"), norm(f"{name}.self_attn.k_norm")),
        )

    return replace(
        spec.with_layers(change),
        activation=read_activation(config, "hidden_activation", "gelu_pytorch_tanh"),
        embedding_scale=math.sqrt(spec.embedding.num_inputs),
        final_norm=norm(spec.final_norm.module),
    )


def _read_ropes(config: Config, spec: ModelSpec) -> tuple[Rope, Rope]:
    """For the layers without a window, and for those with one."""

    def rope_of(settings: Config, theta: float) -> Rope:
        if not settings.flag("truncate", True):  # which transformers would not find there
            raise ModelError(
                f"truncate is false in rope_scaling or rope_parameters in {config.filename}, "
                "and this family always truncates"
            )
        own = Config(config.filename, {"rope_scaling": settings.values})
        rope = read_rope(own, spec.head_size, spec.max_context, theta=theta, rotated_share=None)
        return replace(rope, stretched_context=0)  # its context is given as stretched

    parameters, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    parameters.refuse_null("truncate")
    parameters.require("truncate", True)
    full, theta = parameters.section("full_attention"), config.positive("rope_theta", 1e6)
    far = rope_of(scaling if scaling.values else full, theta)
    if scaling.values:  # transformers lays the old layout over the new, or else over plain RoPE
        merged = (full.values or {"rope_type": "default"}) | scaling.values
        if far != rope_of(Config(config.filename, merged), theta):
            raise ModelError(
                f"rope_scaling in {config.filename} disagrees with rope_parameters, "
                "or lacks rope_type"
            )
    local_theta = config.positive("rope_local_base_freq", 1e4)
    near = rope_of(parameters.section("sliding_attention"), local_theta)
    if near.long_frequencies:  # a sequence switches at one length
        raise ModelError(f"rope_parameters in {config.filename} has longrope for sliding_attention")
    return far, near
