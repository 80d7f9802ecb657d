"""The ways of routing to experts that several families have."""

from collections.abc import Callable

from lockstep.checkpoint.config import Config
from lockstep.graph.ops import Activate, Gate, Op
from lockstep.graph.weights import Vector
from lockstep.models.blocks import Decoder, MlpWeights, router, stacked_experts
from lockstep.models.settings import read_experts

# transformers can also save Granite's experts under the names that it holds them by.
GRANITE_RENAMES = (
    ("input_linear.weight", "experts.gate_up_proj"),
    ("output_linear.weight", "experts.down_proj"),
    ("router.layer.", "router."),
)


def granite_experts(model: Decoder, config: Config, x: Op, module: str) -> Op:
    config = config.with_defaults(num_local_experts=8, num_experts_per_tok=2)
    count, top = read_experts(config, "num_local_experts", "num_experts_per_tok", len(model.layers))
    up, down = f"{module}.input_linear", f"{module}.output_linear"
    mlps = stacked_experts(up, down, count, model.width, config.size("intermediate_size"))
    return model.experts(x, router(x, f"{module}.router.layer", count), mlps, top)


def qwen_experts(model: Decoder, config: Config, x: Op, module: str) -> tuple[Op, Op]:
    """Returns what the routed experts give, and what the gated shared one does."""
    count, top = read_experts(config, "num_experts", "num_experts_per_tok", len(model.layers))
    width = config.size("moe_intermediate_size", 512)
    mlps = [model.mlp_weights(f"{module}.experts.{index}", width) for index in range(count)]
    scores, renormalizes = router(x, f"{module}.gate", count), config.flag("norm_topk_prob", True)
    width = config.size("shared_expert_intermediate_size", 512)
    shared = model.mlp(x, f"{module}.shared_expert", inner_width=width)
    shared = Gate(shared, router(x, f"{module}.shared_expert_gate", 1), "sigmoid")
    return model.experts(x, scores, mlps, top, renormalizes), shared


def sigmoid_experts(
    model: Decoder,
    config: Config,
    x: Op,
    module: str,
    weights_of: Callable[[str, int], MlpWeights],
    inputs: Op | None = None,
) -> Op:
    """Routes `x` as DeepSeek-V3 does. The experts multiply `inputs`, if they are given."""
    config.require("n_group", 1)
    config.require("topk_group", 1)
    count, top = read_experts(config, "n_routed_experts", "num_experts_per_tok", len(model.layers))
    width = config.size("moe_intermediate_size")
    mlps = [weights_of(f"{module}.experts.{index}", width) for index in range(count)]
    scores = Activate(router(x, f"{module}.gate", count), "sigmoid")
    gains = Vector("", count, form="1", factor=config.positive("routed_scaling_factor"))
    biases = Vector(f"{module}.gate.e_score_correction_bias", count, suffix="")
    config.refuse_null("norm_topk_prob")
    renormalizes = config.flag("norm_topk_prob", True)
    return model.experts(inputs or x, scores, mlps, top, renormalizes, gains, biases, 1e-20)
