"""LFM2, 2.5 and 3: gated short convolutions in most layers, and attention in the others."""

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Activate, Convolve, Gate, Linear, Op
from lockstep.graph.weights import Matrix, Vector, runs_of
from lockstep.models.blocks import Decoder, linear, router
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.lfm import LFM2_NAMES, LFM_NAMES, lfm_config
from lockstep.models.lfm_settings import RENAMES, read_lfm_config
from lockstep.models.rope import read_rope_by_layer_type
from lockstep.models.settings import read_experts


def lfm(config: Config) -> Graph:
    config = read_lfm_config(config)
    model, is_third = Decoder(config, "silu"), config.text("model_type") == "lfm3"
    has_gates = is_third and config.flag("use_attention_gate", True)
    is_sandwiched = is_third and config.flag("use_sandwich_norm", True)
    num_dense = config.count("num_dense_layers", 2)

    x = model.embed()
    for index, kind in enumerate(config.array("layer_types", str)):
        layer = model.layers[index]
        h = model.rms_norm(x, f"{layer}.operator_norm")
        if kind == "conv":
            h = _short_convolution(h, f"{layer}.conv", config.size("conv_L_cache"))
        else:
            window = config.size("sliding_window") if kind == "sliding_attention" else None
            size, name = model.heads.size, f"{layer}.self_attn"
            rope = read_rope_by_layer_type(config, size, bool(window)) if is_third else model.rope
            gates = router(h, f"{name}.g_proj", model.heads.num_queries) if has_gates else None
            h = model.attention(h, name, rope, window=window, has_qk_norm=True, gates=gates)
        x += model.rms_norm(h, f"{layer}.post_operator_norm") if is_sandwiched else h
        h, name = model.rms_norm(x, f"{layer}.ffn_norm"), f"{layer}.feed_forward"
        h = model.mlp(h, name) if index < num_dense else _experts(h, name, model, config)
        x += model.rms_norm(h, f"{layer}.post_ffn_norm") if is_sandwiched else h
    return model.predict(model.rms_norm(x, "model.embedding_norm"), RENAMES)


def _short_convolution(x: Op, module: str, num_taps: int) -> Op:
    """Convolves values that one gate has scaled, and scales the result by another."""
    before, after, values = runs_of(f"{module}.in_proj", [x.width] * 3, 1)
    h: Op = Activate(Linear(x, Matrix((before, values), x.width)), "identity", gated=True)
    h = Convolve(h, Vector(f"{module}.conv", x.width, num_taps=num_taps), "identity")
    h = Gate(h, Linear(x, Matrix((after,), x.width)), "identity")
    return linear(h, f"{module}.out_proj", x.width)


def _experts(x: Op, module: str, model: Decoder, config: Config) -> Op:
    count, active = read_experts(config, "num_experts", "num_experts_per_tok", len(model.layers))
    width = config.size("moe_intermediate_size", 1792)
    mlps = [model.mlp_weights(f"{module}.experts.{index}", width) for index in range(count)]
    scores = Activate(router(x, f"{module}.gate", count), "sigmoid")
    has_biases = config.flag("use_expert_bias", True)
    biases = Vector(f"{module}.expert_bias", count, suffix="", form="w" if has_biases else "0")
    renormalizes = config.flag("norm_topk_prob", True)
    x = model.experts(x, scores, mlps, active, renormalizes, biases=biases, epsilon=1e-6)
    return x * config.positive("routed_scaling_factor", 1)


FAMILIES = [
    Family("lfm2", lfm, GgufMap("lfm2", lfm_config, LFM2_NAMES)),
    Family("lfm2_moe", lfm, GgufMap("lfm2moe", lfm_config, LFM2_NAMES)),
    Family("lfm3", lfm, GgufMap("lfm3", lfm_config, LFM_NAMES)),
]
