"""Muse Glimmer's text model: gated attention, with RoPE in the layers that have a window."""

from typing import Any

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Norm, Op
from lockstep.graph.weights import Vector
from lockstep.models.blocks import Decoder, linear
from lockstep.models.family import Family, GgufMap, text_model_of
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.gguf.names import SANDWICH_NAMES
from lockstep.models.settings import read_activation, read_windows

_DEFAULTS = {"num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072}
_DEFAULTS |= {"sliding_window": 2048}


def muse_glimmer_text(config: Config) -> Graph:
    config = config.with_defaults(**_DEFAULTS, rms_norm_eps=1e-5)
    activation = read_activation(config, "hidden_activation", "silu")
    model = Decoder(config, activation, norms_add_one=True)
    usual = [back % 4 > 0 for back in reversed(range(len(model.layers)))]
    windows = read_windows(config, usual.__getitem__)
    has_rope = config.nonzeros("layer_rope_theta", usual)  # transformers ignores their values

    def qk_norm(x: Op, module: str) -> Op:
        factor = config.positive("qk_scale_factor", 3.87) if module.endswith("q_norm") else 1
        return Norm(x, Vector(module, model.heads.size, form="1", factor=factor), model.epsilon)

    def post_norm(x: Op, module: str) -> Op:
        gains = Vector(module, x.width, form="1 + w")
        return Norm(x, gains, config.positive("post_norm_eps", 1e-8))

    x = model.plain_norm(model.embed(), model.width)
    for layer, window, turns in zip(model.layers, windows, has_rope, strict=True):
        h, name = model.rms_norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn"
        rope = model.rope if turns else None
        gates = linear(h, f"{name}.gate_proj", model.heads.query_width)
        h = model.attention(h, name, rope, window=window, qk_norm=qk_norm, gates=gates)
        x += post_norm(h, f"{layer}.post_attention_layernorm")
        h = model.mlp(model.rms_norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp")
        x += post_norm(h, f"{layer}.post_feedforward_layernorm")
    gains = Vector("model.norm", x.width, factor=config.positive("output_multiplier", 26**-0.5))
    cap = config.positive("final_logit_softcapping", 20)
    return model.predict(Norm(x, gains, model.epsilon), cap=cap)


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    metadata.require("rope.freq_base_swa", metadata.positive("rope.freq_base", 1e4))
    config = metadata.config() | metadata.windows(period=4)
    return config | {
        "layer_rope_theta": [int(x == "sliding_attention") for x in config.get("layer_types", [])],
        "output_multiplier": metadata.positive("logit_scale"),
        "final_logit_softcapping": metadata.positive("final_logit_softcapping"),
    }


_NAMES = SANDWICH_NAMES | {"self_attn.gate_proj": "attn_gate"}
_GGUF = GgufMap("muse-glimmer", _from_gguf, _NAMES, permutes_rope=True)
FAMILIES = [
    Family("muse_glimmer", text_model_of(muse_glimmer_text)),
    Family("muse_glimmer_text", muse_glimmer_text, _GGUF),
]
