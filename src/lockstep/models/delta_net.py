"""The gated delta net: a short convolution, and then a matrix that each head keeps as its state."""

from typing import NamedTuple

from lockstep.checkpoint.config import Config
from lockstep.graph.ops import Convolve, Gate, Linear, Norm, Op, Scan, ScanHeads
from lockstep.graph.weights import Matrix, Part, Vector, runs_of
from lockstep.models.blocks import linear
from lockstep.models.settings import divide, read_activation

GGUF_LAYOUT = "layout from GGUF"  # a key of the config that is made from such a file
DELTA_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32768, "linear_conv_kernel_dim": 4}
DELTA_DEFAULTS |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
DELTA_DEFAULTS |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32}


class DeltaLayout(NamedTuple):
    """How a checkpoint stores the projections."""

    groups_qkvz: bool = False  # as one tensor, key head by key head
    groups_ba: bool = False  # likewise
    is_tiled: bool = False  # see `ScanHeads`


def read_delta_layout(config: Config, is_grouped: bool) -> DeltaLayout:
    """`is_grouped` says whether the family's safetensors group their projections."""
    layout = config.values.get(GGUF_LAYOUT)
    return layout if isinstance(layout, DeltaLayout) else DeltaLayout(is_grouped, is_grouped)


def gated_delta_net(
    x: Op, module: str, config: Config, layout: DeltaLayout, gate: str = "silu"
) -> Op:
    num_key_heads = config.size("linear_num_key_heads")
    ratio = divide(config, "linear_num_value_heads", "linear_num_key_heads")
    sizes = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
    heads = ScanHeads(num_key_heads, ratio * num_key_heads, *sizes, layout.is_tiled)
    qkv_parts, z_part, ba_parts = _projections(module, heads, layout)

    qkv: Op = Linear(x, Matrix(qkv_parts, x.width))
    taps = Vector(f"{module}.conv1d", qkv.width, num_taps=config.size("linear_conv_kernel_dim"))
    qkv = Convolve(qkv, taps, read_activation(config, "hidden_act", "silu"))
    gates = Linear(x, Matrix(ba_parts, x.width), is_small=True)
    rates = Vector(f"{module}.A_log", heads.num_values, suffix="", form="-exp(w)")
    biases = Vector(f"{module}.dt_bias", heads.num_values, suffix="")
    h: Op = Scan(qkv, gates, heads, rates, biases, range(heads.num_values))
    h = Norm(h, Vector(f"{module}.norm", heads.value_size), config.positive("rms_norm_eps", 1e-6))
    h = Gate(h, Linear(x, Matrix((z_part,), x.width)), gate)
    return linear(h, f"{module}.out_proj", x.width)


def _projections(
    module: str, heads: ScanHeads, layout: DeltaLayout
) -> tuple[tuple[Part, ...], Part, tuple[Part, ...]]:
    """Returns the parts of the queries, keys and values, of the output's gate, and of b and a."""
    count, ratio = heads.num_keys, heads.num_values // heads.num_keys
    key, values = heads.key_size, ratio * heads.value_size  # the rows for each key head
    if layout.groups_qkvz:
        *qkv, z = runs_of(f"{module}.in_proj_qkvz", [key, key, values, values], count)
    else:
        qkv = [Part(f"{module}.in_proj_qkv", count * (2 * key + values))]
        z = Part(f"{module}.in_proj_z", count * values)
    if layout.groups_ba:
        ba = runs_of(f"{module}.in_proj_ba", [ratio, ratio], count)
    else:
        ba = [Part(f"{module}.in_proj_{name}", heads.num_values) for name in "ba"]
    return tuple(qkv), z, tuple(ba)
