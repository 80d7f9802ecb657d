"""Llama: RMS norms, RoPE, grouped KV heads and a gated MLP."""

import math

from lockstep.checkpoint.config import Config
from lockstep.models.rope import read_rope
from lockstep.models.spec import (
    MAX_LAYERS,
    Layer,
    Matrix,
    ModelSpec,
    Norm,
    Part,
    read_activation,
    read_heads,
    single,
)


def describe(config: Config) -> ModelSpec:
    width, mlp_width = config.size("hidden_size"), config.size("intermediate_size")
    num_heads, num_kv_heads, head_size = read_heads(
        config, "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"
    )
    query_width, kv_width = num_heads * head_size, num_kv_heads * head_size
    epsilon = config.positive("rms_norm_eps", 1e-6)
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)

    def layer(name: str) -> Layer:
        qkv = (
            Part(f"{name}.self_attn.q_proj", query_width),
            Part(f"{name}.self_attn.k_proj", kv_width),
            Part(f"{name}.self_attn.v_proj", kv_width),
        )
        up = (Part(f"{name}.mlp.gate_proj", mlp_width), Part(f"{name}.mlp.up_proj", mlp_width))
        return Layer(
            attention_norm=Norm(f"{name}.input_layernorm", epsilon, centered=False),
            qkv=Matrix(qkv, width, attention_bias),
            attention_scale=1 / math.sqrt(head_size),
            attention_output=single(f"{name}.self_attn.o_proj", width, query_width, attention_bias),
            mlp_norm=Norm(f"{name}.post_attention_layernorm", epsilon, centered=False),
            up=Matrix(up, width, mlp_bias, gated=True),
            down=single(f"{name}.mlp.down_proj", width, mlp_width, mlp_bias),
        )

    num_layers = config.size("num_hidden_layers", limit=MAX_LAYERS)
    vocab_size, max_context = (
        config.size("vocab_size"),
        config.size("max_position_embeddings", 2048),
    )
    embedding = single("model.embed_tokens", vocab_size, width)
    tied = config.flag("tie_word_embeddings", False)
    theta = config.positive("rope_theta", 10000)
    return ModelSpec(
        max_context=max_context,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        activation=read_activation(config, "hidden_act", "silu"),
        embedding=embedding,
        layers=tuple(layer(f"model.layers.{index}") for index in range(num_layers)),
        final_norm=Norm("model.norm", epsilon, centered=False),
        head=embedding if tied else single("lm_head", vocab_size, width),
        # A tied pair is saved under one of its two names.
        renames=(("model.", ""), *([("model.embed_tokens.", "lm_head.")] if tied else [])),
        rope=read_rope(config, head_size, max_context, theta=theta, rotated_share=None),
    )
