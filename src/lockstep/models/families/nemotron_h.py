"""Nemotron-H and 3: each layer is one block of Mamba-2, attention, an MLP or experts. No RoPE."""

from functools import partial

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Op
from lockstep.graph.weights import single
from lockstep.models.blocks import Decoder, MlpWeights, linear
from lockstep.models.experts import sigmoid_experts
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.nemotron import NEMOTRON_NAMES, nemotron_config
from lockstep.models.mtp import mtp_layer
from lockstep.models.nemotron_settings import (
    RENAMES,
    STORED_MTP,
    read_nemotron_config,
    read_nemotron_mamba,
)
from lockstep.models.settings import read_activation


def nemotron_h(config: Config) -> Graph:
    config = read_nemotron_config(config)
    model = Decoder(config, read_activation(config, "mlp_hidden_act", "relu2"))
    mamba, has_bias = read_nemotron_mamba(config), config.flag("mlp_bias", False)

    def mlp(x: Op, module: str, width_key: str) -> Op:
        return model.apply_mlp(x, _ungated(module, config.size(width_key), x.width, has_bias))

    def experts(x: Op, module: str) -> Op:
        """With a latent size, the experts work in a narrower space."""
        if "moe_latent_size" not in config:
            return sigmoid_experts(model, config, x, module, partial(_ungated, width=x.width))
        h = linear(x, f"{module}.fc1_latent_proj", config.size("moe_latent_size"), has_bias)
        h = sigmoid_experts(model, config, x, module, partial(_ungated, width=h.width), h)
        return linear(h, f"{module}.fc2_latent_proj", x.width, has_bias)

    def block(x: Op, layer: str, kind: str, norm: str = "norm") -> Op:
        h, name = model.rms_norm(x, f"{layer}.{norm}"), f"{layer}.mixer"
        if kind == "linear_attention":
            return x + mamba(h, name)
        if kind == "full_attention":
            return x + model.attention(h, name, rope=None)
        if kind == "mlp":
            return x + mlp(h, name, "intermediate_size")
        x += experts(h, name)
        return x + mlp(h, f"{name}.shared_experts", "moe_shared_expert_intermediate_size")

    def both(x: Op, layer: str) -> Op:
        return block(block(x, layer, "full_attention"), layer, "moe", "post_attention_layernorm")

    x, kinds = model.embed(), config.array("layer_types", str)
    for layer, kind in zip(model.layers, kinds, strict=True):
        x = block(x, layer, kind)
    mtp = mtp_layer(model, both, STORED_MTP) if "moe" in kinds else None
    return model.predict(model.rms_norm(x, "model.norm_f"), RENAMES, mtp=mtp)


def _ungated(module: str, inner_width: int, width: int, has_bias: bool = False) -> MlpWeights:
    up = single(f"{module}.up_proj", inner_width, width, has_bias)
    return MlpWeights(up, single(f"{module}.down_proj", width, inner_width, has_bias))


_GGUF = GgufMap("nemotron_h", nemotron_config, NEMOTRON_NAMES, True, also=("nemotron_h_moe",))
FAMILIES = [Family("nemotron_h", nemotron_h, _GGUF)]
