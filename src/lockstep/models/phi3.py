"""Phi-3: Llama with its matrices stored fused, a window, and LongRoPE."""

from dataclasses import replace

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.models import llama
from lockstep.models.settings import read_shared_window
from lockstep.models.spec import Layer, Matrix, Mlp, ModelSpec, Part

_USUAL_SHORT_CONTEXT = 4096  # transformers puts it in the place of the one among RoPE's settings


def describe(config: Config) -> ModelSpec:
    config = config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5)
    scaling = config.section("rope_scaling").values
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # its first two names
        config = config.with_values(rope_scaling=scaling | {"rope_type": "longrope"})
    elif not scaling:  # transformers would take the old name for LongRoPE here too
        parameters = config.section("rope_parameters")
        key = "rope_type" if "rope_type" in parameters else "type"
        parameters.choice(key, ["default", "longrope"], "default")
    share = config.positive("partial_rotary_factor", 1)
    spec = llama.describe(config, read_shared_window(config), share)
    key, length = "original_max_position_embeddings", spec.ropes[0].short_context
    if key not in config and length not in (0, _USUAL_SHORT_CONTEXT):
        raise ModelError(
            f"{config.filename} lacks {key} at its top level, "
            f"so LongRoPE could switch at {_USUAL_SHORT_CONTEXT} tokens or at {length}"
        )
    return spec.with_layers(_fused)


def _fused(index: int, layer: Layer) -> Layer:
    def whole(module: str, matrix: Matrix) -> Matrix:
        part = Part(f"{llama.layer_name(index)}.{module}", matrix.num_outputs)
        return replace(matrix, parts=(part,))

    up, down = layer.mlp.matrices
    qkv = whole("self_attn.qkv_proj", layer.qkv)
    return replace(layer, qkv=qkv, mlp=Mlp(whole("mlp.gate_up_proj", up), down))
