"""GPT-NeoX and Pythia: attention and MLP side by side, and RoPE on a part of each head."""

import math

from lockstep.checkpoint.config import Config
from lockstep.models.rope import read_rope
from lockstep.models.settings import MAX_LAYERS, divide, read_activation
from lockstep.models.spec import Attention, Layer, Matrix, Mlp, ModelSpec, Norm, Part, single


def describe(config: Config) -> ModelSpec:
    width, mlp_width = config.size("hidden_size"), config.size("intermediate_size")
    num_heads = config.size("num_attention_heads")
    head_size = divide(config, "hidden_size", "num_attention_heads")
    config.require("head_dim", head_size)
    epsilon = config.positive("layer_norm_eps", 1e-5)
    attention_bias = config.flag("attention_bias", True)
    max_context = config.size("max_position_embeddings", 2048)
    theta, share = config.positive("rotary_emb_base", 10000), config.positive("rotary_pct", 0.25)
    rope = read_rope(config, head_size, max_context, theta=theta, rotated_share=share)

    def layer(name: str) -> Layer:
        qkv = Part(f"{name}.attention.query_key_value", 3 * width, interleaved_head_size=head_size)
        return Layer(
            attention_norm=Norm(f"{name}.input_layernorm", epsilon, centered=True),
            qkv=Matrix((qkv,), width, attention_bias),
            attention=Attention(1 / math.sqrt(head_size), rope),
            attention_output=single(f"{name}.attention.dense", width, width, attention_bias),
            mlp_norm=Norm(f"{name}.post_attention_layernorm", epsilon, centered=True),
            mlp=Mlp(
                up=single(f"{name}.mlp.dense_h_to_4h", mlp_width, width, has_bias=True),
                down=single(f"{name}.mlp.dense_4h_to_h", width, mlp_width, has_bias=True),
            ),
        )

    num_layers = config.size("num_hidden_layers", limit=MAX_LAYERS)
    vocab_size = config.size("vocab_size")
    embedding = single("gpt_neox.embed_in", vocab_size, width)
    tied = config.flag("tie_word_embeddings", False)
    return ModelSpec(
        max_context=max_context,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=head_size,
        activation=read_activation(config, "hidden_act", "gelu"),
        embedding=embedding,
        layers=tuple(layer(f"gpt_neox.layers.{index}") for index in range(num_layers)),
        final_norm=Norm("gpt_neox.final_layer_norm", epsilon, centered=True),
        head=embedding if tied else single("embed_out", vocab_size, width),
        renames=(("gpt_neox.", ""), ("embed_out.", "lm_head.")),
        parallel_residual=config.flag("use_parallel_residual", True),
        # Pythia's keys are so large that fp16 moves a logprob by up to 0.5.
        kv_dtype="f32",
    )
