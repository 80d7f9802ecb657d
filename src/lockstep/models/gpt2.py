"""GPT-2: layer norms, learned positions and matrices stored transposed."""

import math

from lockstep.checkpoint.config import Config
from lockstep.models.settings import MAX_LAYERS, divide, read_activation
from lockstep.models.spec import Attention, Layer, Matrix, Mlp, ModelSpec, Norm, Part, single


def describe(config: Config) -> ModelSpec:
    width, num_heads = config.size("n_embd"), config.size("n_head")
    head_size = divide(config, "n_embd", "n_head")
    mlp_width = config.size("n_inner", 4 * width)
    epsilon = config.positive("layer_norm_epsilon", 1e-5)
    scale = 1 / math.sqrt(head_size) if config.flag("scale_attn_weights", True) else 1.0
    scales_by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)

    def convolution(module: str, num_outputs: int, num_inputs: int) -> Matrix:
        return Matrix((Part(module, num_outputs),), num_inputs, has_bias=True, transposed=True)

    def layer(index: int) -> Layer:
        name = f"transformer.h.{index}"
        return Layer(
            attention_norm=Norm(f"{name}.ln_1", epsilon, centered=True),
            qkv=convolution(f"{name}.attn.c_attn", 3 * width, width),
            attention=Attention(scale / (index + 1) if scales_by_depth else scale),
            attention_output=convolution(f"{name}.attn.c_proj", width, width),
            mlp_norm=Norm(f"{name}.ln_2", epsilon, centered=True),
            mlp=Mlp(
                up=convolution(f"{name}.mlp.c_fc", mlp_width, width),
                down=convolution(f"{name}.mlp.c_proj", width, mlp_width),
            ),
        )

    vocab_size, max_context = config.size("vocab_size"), config.size("n_positions", 1024)
    num_layers = config.size("n_layer", limit=MAX_LAYERS)
    # transformers also takes the usual names, and prefers them.
    config.require("hidden_size", width)
    config.require("num_attention_heads", num_heads)
    config.require("num_hidden_layers", num_layers)
    config.require("max_position_embeddings", max_context)
    embedding = single("transformer.wte", vocab_size, width)
    tied = config.flag("tie_word_embeddings", True)
    return ModelSpec(
        max_context=max_context,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=head_size,
        activation=read_activation(config, "activation_function", "gelu_new"),
        embedding=embedding,
        position_embedding=single("transformer.wpe", max_context, width),
        layers=tuple(map(layer, range(num_layers))),
        final_norm=Norm("transformer.ln_f", epsilon, centered=True),
        head=embedding if tied else single("lm_head", vocab_size, width),
        renames=(("transformer.", ""),),
    )
