"""Gemma 3's text model: norms on both sides of each block, and sliding windows in most layers."""

import math
from typing import Any

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.models.blocks import Decoder
from lockstep.models.family import Family, GgufMap, text_model_of
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.gguf.names import SANDWICH_NAMES
from lockstep.models.rope import read_global_and_local_rope
from lockstep.models.settings import read_activation, read_windows
from lockstep.models.vision.siglip import gemma3

# The published configs leave out whatever has these values.
_DEFAULTS = {"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216}
_DEFAULTS |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_DEFAULTS |= {"num_hidden_layers": 26, "max_position_embeddings": 131072, "sliding_window": 4096}


def gemma3_text(config: Config) -> Graph:
    config = config.with_defaults(**_DEFAULTS, tie_word_embeddings=True)
    config.require("final_logit_softcapping", None)
    config.require("attn_logit_softcapping", None)
    config.require("use_bidirectional_attention", False)
    activation = read_activation(config, "hidden_activation", "gelu_pytorch_tanh")
    model = Decoder(config, activation, norms_add_one=True)
    period = config.size("sliding_window_pattern", 6)
    windows = read_windows(config, lambda index: (index + 1) % period > 0)
    global_rope, local_rope = read_global_and_local_rope(config, model.heads.size, 1e6, 1e4)
    scale = 1 / math.sqrt(config.positive("query_pre_attn_scalar", 256))

    x = model.embed() * math.sqrt(model.width)
    for layer, window in zip(model.layers, windows, strict=True):
        rope = local_rope if window else global_rope
        h, name = model.rms_norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn"
        h = model.attention(h, name, rope, scale=scale, window=window, has_qk_norm=True)
        x += model.rms_norm(h, f"{layer}.post_attention_layernorm")
        h = model.mlp(model.rms_norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp")
        x += model.rms_norm(h, f"{layer}.post_feedforward_layernorm")
    return model.predict(model.rms_norm(x, "model.norm"))


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    heads = metadata.heads
    metadata.require("rope.dimension_count", heads.size)
    metadata.require("rope.scaling.attn_factor", 1)
    # The 27B model scales its scores by another size than its heads', and only its depth tells.
    scalar = metadata.width / heads.num_queries if metadata.num_layers == 62 else heads.size
    theta = metadata.positive("rope.freq_base_swa", 1e4)
    own = {"query_pre_attn_scalar": scalar, "rope_local_base_freq": theta}
    return metadata.config() | metadata.windows(period=6) | own


FAMILIES = [
    Family("gemma3", text_model_of(gemma3_text, is_tied=True), vision=gemma3),
    Family("gemma3_text", gemma3_text, GgufMap("gemma3", _from_gguf, SANDWICH_NAMES)),
]
