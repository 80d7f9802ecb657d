"""Mamba-2: a short convolution, and then a matrix that each head keeps as its state."""

import math
from typing import NamedTuple

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.ops import Convolve, Gate, Linear, Norm, Op, Scan, ScanHeads
from lockstep.graph.weights import Matrix, Vector, runs_of
from lockstep.models.blocks import linear
from lockstep.models.settings import divide

# JSON has no infinity, and transformers has written it in both of these ways.
_NO_LIMITS = [0, math.inf], [0, {"__float__": "Infinity"}]


class Mamba(NamedTuple):
    heads: ScanHeads  # a key head is what Mamba calls a group
    num_taps: int
    activation: str
    epsilon: float
    has_conv_bias: bool
    has_bias: bool

    def __call__(self, x: Op, module: str) -> Op:
        heads, count = self.heads, self.heads.num_values
        width = count * heads.value_size
        sizes = width, width + 2 * heads.num_keys * heads.key_size, count
        parts = runs_of(f"{module}.in_proj", sizes, 1)
        gates, values, steps = (Matrix((part,), x.width, self.has_bias) for part in parts)

        taps = Vector(f"{module}.conv1d", values.width, num_taps=self.num_taps)
        bias = Vector(f"{module}.conv1d", values.width, ".bias") if self.has_conv_bias else None
        h: Op = Convolve(Linear(x, values), taps, self.activation, bias)
        rates = Vector(f"{module}.A_log", count, suffix="", form="-exp(w)")
        biases, skips = (Vector(f"{module}.{name}", count, suffix="") for name in ("dt_bias", "D"))
        h = Scan(h, Linear(x, steps, is_small=True), heads, rates, biases, range(count), skips)
        h = Gate(h, Linear(x, gates), "silu")
        h = Norm(h, Vector(f"{module}.norm", width), self.epsilon, run=width // heads.num_keys)
        return linear(h, f"{module}.out_proj", x.width, self.has_bias)


def read_mamba_heads(
    config: Config, count_key: str, groups_key: str, state_key: str, head_size: int
) -> ScanHeads:
    for key in ("time_step_limit", "mamba_dt_limit"):
        if key in config and config.values[key] not in _NO_LIMITS:
            raise ModelError(f"{key} in {config.filename} must be from 0 to infinity, or left out")
    divide(config, count_key, groups_key)
    sizes = config.size(groups_key), config.size(count_key), config.size(state_key), head_size
    return ScanHeads(*sizes, is_tiled=False)
