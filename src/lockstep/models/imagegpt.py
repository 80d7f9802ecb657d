"""ImageGPT: GPT-2 over pixels, with RMS norms and a start token that it never predicts."""

from dataclasses import replace

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.models import gpt2
from lockstep.models.spec import Matrix, ModelSpec, Norm, Part, single

_DEFAULTS = {
    "vocab_size": 513,
    "n_embd": 512,
    "n_layer": 24,
    "n_head": 8,
    "activation_function": "quick_gelu",
}


def describe(config: Config) -> ModelSpec:
    config.require("tie_word_embeddings", False)  # the head has a row less
    spec = gpt2.describe(config.with_defaults(**_DEFAULTS))
    if spec.vocab_size < 2:
        raise ModelError(f"vocab_size in {config.filename} leaves no id beside the start token")
    width, num_pixels = spec.embedding.num_inputs, spec.max_context

    def rms(norm: Norm) -> Norm:
        return replace(norm, centered=False)

    spec = spec.with_layers(
        lambda _, layer: replace(
            layer, attention_norm=rms(layer.attention_norm), mlp_norm=rms(layer.mlp_norm)
        )
    )
    # A picture and its start token are one more than the positions. Nothing follows the last
    # pixel, so when a whole picture is scored any row will do for it: the table comes twice.
    positions = Part("transformer.wpe", num_pixels)
    return replace(
        spec,
        max_context=num_pixels + 1,
        position_embedding=Matrix((positions, positions), width),
        final_norm=rms(spec.final_norm),
        head=single("lm_head", spec.vocab_size - 1, width),
        layout="imagegpt",
    )
