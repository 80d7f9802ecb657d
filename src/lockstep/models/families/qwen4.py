"""Qwen4: Qwen3.5's layers on several residual streams, with sparse attention and n-grams."""

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.models.blocks import Decoder
from lockstep.models.delta_net import DELTA_DEFAULTS, gated_delta_net, read_delta_layout
from lockstep.models.experts import qwen_experts
from lockstep.models.family import Family, GgufMap, text_model_of
from lockstep.models.gguf.qwen4 import QWEN4_NAMES, qwen4_config
from lockstep.models.qwen4_blocks import Streams, indexer
from lockstep.models.rope import read_rope

_INDEXER = {"indexer_head_dim": 256, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_DEFAULTS = {
    "qwen4_text": _INDEXER | {"indexer_n_heads": 16, "intermediate_size": 12288},
    "qwen4_moe_text": _INDEXER | {"indexer_n_heads": 4},
}
# All but the first are the same.
_KINDS = "linear_attention", "indexed_attention", "full_attention", "qwen_sparse_attention"


def qwen4_text(config: Config) -> Graph:
    version = config.text("model_type")
    defaults, is_dense = DELTA_DEFAULTS | _DEFAULTS.get(version, {}), version == "qwen4_text"
    config = config.with_defaults(**defaults, num_key_value_heads=2, num_experts_per_tok=10)
    model, layout = Decoder(config, norms_add_one=True), read_delta_layout(config, False)
    gate = config.choice("output_gate_type", ["sigmoid", "silu"], model.activation)
    # For text, the three positions of M-RoPE are equal, so it is plain RoPE.
    share = config.positive("partial_rotary_factor", 1)
    rope = read_rope(config, model.heads.size, model.max_context, rotated_share=share)
    period, num_layers = config.size("full_attention_interval", 4), len(model.layers)
    usual = [_KINDS[(index + 1) % period == 0] for index in range(num_layers)]
    kinds = config.choices("layer_types", _KINDS, num_layers) if "layer_types" in config else usual
    with_ngrams = [] if is_dense else config.array("ple_layer_ids", int, [])  # counted from 1

    def block(streams: Streams, layer: str, is_linear: bool = False) -> None:
        h, name = streams.read(f"{layer}.attn_hyper_connection"), f"{layer}.self_attn"
        if is_linear:
            h = gated_delta_net(h, f"{layer}.linear_attn", config, layout, gate)
        else:
            chosen = indexer(h, f"{name}.indexer", model, config, rope)
            h = model.attention(h, name, rope, has_qk_norm=True, has_gate=True, selection=chosen)
        streams.write(h)
        h = streams.read(f"{layer}.mlp_hyper_connection")
        if is_dense:
            streams.write(model.mlp(h, f"{layer}.mlp"))
        else:
            routed, shared = qwen_experts(model, config, h, f"{layer}.mlp")
            streams.write(routed + shared)

    streams = Streams(model, config)
    for index, layer in enumerate(model.layers):
        if index + 1 in with_ngrams:
            streams.add_ngrams(f"{layer}.ple")
        block(streams, layer, kinds[index] == "linear_attention")
    x = streams.read("model.hyper_connection_mixer")
    return model.predict(x, hidden=streams.all, mtp=Streams(model, config).mtp_layer(block))


FAMILIES = [
    *(Family(name, text_model_of(qwen4_text)) for name in ("qwen4", "qwen4_moe", "qwen4_exp")),
    Family("qwen4_text", qwen4_text),
    Family("qwen4_moe_text", qwen4_text),
    Family("qwen4_exp_text", qwen4_text, GgufMap("qwen4exp", qwen4_config, QWEN4_NAMES)),
]
