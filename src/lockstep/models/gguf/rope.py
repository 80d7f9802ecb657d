"""Reads RoPE from a GGUF file's settings, and from the tensors that hold some of its factors."""

import math
from dataclasses import replace
from typing import Any

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.tensors import Tensors
from lockstep.graph.ops import Rope
from lockstep.models.gguf.settings import Settings
from lockstep.models.rope import make_rope, slowed

# The converter also fills it from a config's attn_factor, which transformers does not apply.
# llama.cpp reads it for none of these architectures.
YARN_ATTN_FACTOR = "rope.scaling.yarn_attn_factor"
ORIGINAL_CONTEXT = "rope.scaling.original_context_length"
# For proportional RoPE, the converter writes 1e30 for the pairs that do not turn.
_STILLING = 1e29
_ATTN_FACTOR = "rope.scaling.attn_factor"
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_LLAMA3_DIVISORS = "rope_freqs.weight"
_LONG_DIVISORS, _SHORT_DIVISORS = "rope_factors_long.weight", "rope_factors_short.weight"


def read_gguf_rope(
    settings: Settings, tensors: Tensors, head_size: int, max_context: int, yarn_truncates: bool
) -> Rope:
    size = settings.size("rope.dimension_count", head_size)
    theta = settings.positive("rope.freq_base", 10000)
    trained_context = settings.size(ORIGINAL_CONTEXT, max_context)
    scaling = Config(settings.filename, _read_scaling(settings, trained_context, yarn_truncates))
    rope = make_rope(scaling, size, head_size, theta, max_context)
    factor = settings.positive(_ATTN_FACTOR, 1)
    # Olmo 3's first files have all of YaRN's amplitude there.
    is_whole = settings.architecture == "olmo2" and _ATTN_FACTOR in settings
    rope = replace(rope, amplitude=factor if is_whole else rope.amplitude * factor)

    def divided_by(name: str) -> tuple[float, ...]:
        divisors = tensors.get(name, (size // 2,)).to_floats().tolist()
        if bad := [divisor for divisor in divisors if not 0.5 < divisor < math.inf]:
            raise ModelError(f"{name} in {settings.filename} cannot hold {bad[0]:g}")
        return slowed(rope.frequencies, [x if x < _STILLING else math.inf for x in divisors])

    if _LLAMA3_DIVISORS in tensors:
        return replace(rope, frequencies=divided_by(_LLAMA3_DIVISORS))
    if _LONG_DIVISORS in tensors or settings.values.get("rope.scaling.type") == "longrope":
        long, short = divided_by(_LONG_DIVISORS), divided_by(_SHORT_DIVISORS)
        return replace(
            rope, frequencies=short, long_frequencies=long, short_context=trained_context
        )
    return rope


def _read_scaling(settings: Settings, trained_context: int, yarn_truncates: bool) -> dict[str, Any]:
    """Returns the scaling in transformers' keys."""
    kind = settings.choice("rope.scaling.type", ["none", "linear", "yarn", "longrope"], "linear")
    factor_key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
    settings.skip(factor_key)
    settings.positive(YARN_ATTN_FACTOR, 1)
    if kind == "none" or settings.values.get(factor_key):
        settings.skip("rope.scale_linear")  # the older name
    if kind == "none" or not settings.values.get(factor_key):
        return {}
    if kind == "longrope":
        settings.require(factor_key, 1)
        return {}
    scaling: dict[str, Any] = {"rope_type": kind, "factor": settings.positive(factor_key)}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = trained_context
        scaling["truncate"] = settings.flag("rope.scaling.yarn_truncate", yarn_truncates)
        scaling["beta_fast"] = settings.positive("rope.scaling.yarn_beta_fast", 32)
        scaling["beta_slow"] = settings.positive("rope.scaling.yarn_beta_slow", 1)
        if settings.architecture == "mistral3" and settings.values.get(_LOG_MULTIPLIER):
            scaling |= {"mscale": 1, "mscale_all_dim": settings.positive(_LOG_MULTIPLIER)}
    return scaling
