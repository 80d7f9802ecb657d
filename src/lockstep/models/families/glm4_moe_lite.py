"""GLM-4.7-Flash: latent attention, and experts beside a shared one in all but the first layer."""

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Op
from lockstep.models.blocks import Decoder
from lockstep.models.experts import sigmoid_experts
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.glm import GLM_NAMES, glm_config
from lockstep.models.latent_attention import latent_attention
from lockstep.models.mtp import mtp_layer
from lockstep.models.rope import read_rope

_DEFAULTS = {"max_position_embeddings": 202752, "q_lora_rank": 768, "kv_lora_rank": 512}
_DEFAULTS |= {"qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256}
_DEFAULTS |= {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}


def glm4_moe_lite(config: Config) -> Graph:
    config = config.with_defaults(**_DEFAULTS, rms_norm_eps=1e-5, routed_scaling_factor=1.8)
    config.require("head_dim", turned_size := config.size("qk_rope_head_dim"))
    for key in ("rope_scaling", "rope_parameters"):
        config.section(key).require("mscale_all_dim", 0)  # which would scale the scores too
    model = Decoder(config.with_values(head_dim=turned_size, num_key_value_heads=1, mlp_bias=None))
    rope, num_layers = read_rope(config, turned_size, model.max_context), len(model.layers)
    kinds = ["dense"] + ["sparse"] * (num_layers - 1)
    if "mlp_layer_types" in config:
        config.require("num_hidden_layers", len(config.array("mlp_layer_types", str)))
        kinds = config.choices("mlp_layer_types", ["dense", "sparse"], num_layers)

    def block(x: Op, layer: str, kind: str = "sparse") -> Op:
        h = model.rms_norm(x, f"{layer}.input_layernorm")
        x += latent_attention(h, f"{layer}.self_attn", config, rope)
        h = model.rms_norm(x, f"{layer}.post_attention_layernorm")
        if kind == "dense":
            return x + model.mlp(h, f"{layer}.mlp")
        x += sigmoid_experts(model, config, h, f"{layer}.mlp", model.mlp_weights)
        width = config.size("moe_intermediate_size") * config.size("n_shared_experts", 1)
        return x + model.mlp(h, f"{layer}.mlp.shared_experts", inner_width=width)

    x = model.embed()
    for layer, kind in zip(model.layers, kinds, strict=True):
        x = block(x, layer, kind)
    mtp = mtp_layer(model, block, {}) if "sparse" in kinds else None
    return model.predict(model.rms_norm(x, "model.norm"), mtp=mtp)


FAMILIES = [Family("glm4_moe_lite", glm4_moe_lite, GgufMap("deepseek2", glm_config, GLM_NAMES))]
