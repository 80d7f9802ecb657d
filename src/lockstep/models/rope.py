"""Works out RoPE's frequencies, from the old or the new config layout.

The base frequencies are rounded to fp32 where transformers rounds them, since models were trained
on those values.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from lockstep.base import exact
from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import MAX_DIMENSION, Config
from lockstep.graph.ops import Rope

MAX_ROTATED = 1024
# A GGUF file keeps some factors in tensors, so its config has the finished table under this key.
GGUF_ROPE = "rope from GGUF"


def gguf_rope(config: Config) -> Rope | None:
    """Returns the RoPE of a config that was made from a GGUF file."""
    rope = config.values.get(GGUF_ROPE)
    return rope if isinstance(rope, Rope) else None


def read_rope(
    config: Config,
    head_size: int,
    max_context: int,
    *,
    theta: float | None = None,
    rotated_share: float | None = None,
) -> Rope:
    """`theta` and `rotated_share` come from the old layout, whose keys differ by family.

    A share of None is a family that always turns whole heads.
    """
    if rope := gguf_rope(config):
        return rope
    theta = theta or config.positive("rope_theta", 10000)
    settings = config.section("rope_scaling")
    if not settings.values:
        settings = config.section("rope_parameters")
    if nested := [key for key, value in settings.values.items() if isinstance(value, dict)]:
        raise ModelError(f"this family has one RoPE for all layers, not one for {shown(nested[0])}")
    theta = settings.positive("rope_theta", theta)
    share = settings.positive("partial_rotary_factor", rotated_share or 1)
    if rotated_share is None and share != 1:
        raise ModelError(f"this family turns whole heads, but partial_rotary_factor is {share:g}")
    key = "original_max_position_embeddings"
    if key in config:
        settings = settings.with_values(**{key: config.values[key]})
    return make_rope(settings, int(head_size * share), head_size, theta, max_context)


def read_global_and_local_rope(
    config: Config, head_size: int, global_theta: float, local_theta: float
) -> tuple[Rope, Rope]:
    """Returns the RoPE of the layers without a window, and that of those with one."""

    def rope_of(settings: Config, theta: float) -> Rope:
        if not settings.flag("truncate", True):  # which transformers would not find there
            raise ModelError(
                f"truncate is false in rope_scaling or rope_parameters in {config.filename}, "
                "and this family always truncates"
            )
        own = Config(config.filename, {"rope_scaling": settings.values})
        return read_rope(own, head_size, config.size("max_position_embeddings", 2048), theta=theta)

    parameters, scaling = config.section("rope_parameters"), config.section("rope_scaling")
    parameters.refuse_null("truncate")
    parameters.require("truncate", True)
    full, theta = parameters.section("full_attention"), config.positive("rope_theta", global_theta)
    far = gguf_rope(config) or rope_of(scaling if scaling.values else full, theta)
    if scaling.values:  # transformers lays the old layout over the new, or else over plain RoPE
        merged = (full.values or {"rope_type": "default"}) | scaling.values
        if far != rope_of(Config(config.filename, merged), theta):
            raise ModelError(
                f"rope_scaling in {config.filename} disagrees with rope_parameters, "
                "or lacks rope_type"
            )
    theta = config.positive("rope_local_base_freq", local_theta)
    near = rope_of(parameters.section("sliding_attention"), theta)
    if near.long_frequencies:  # a sequence switches at one length
        raise ModelError(f"rope_parameters in {config.filename} has longrope for sliding_attention")
    # Such a family gives its context as stretched already.
    return replace(far, stretched_context=0), replace(near, stretched_context=0)


def read_rope_by_layer_type(config: Config, head_size: int, is_windowed: bool) -> Rope:
    """For a family whose `rope_parameters` have always had a section for each type of layer."""
    if not is_windowed and (rope := gguf_rope(config)):
        return rope
    config.require("rope_scaling", None)
    kind = "sliding_attention" if is_windowed else "full_attention"
    settings = config.section("rope_parameters").section(kind)
    rope_type = settings.choice("rope_type", ["default", "linear", "proportional"], "default")
    if rope_type == "proportional":
        return _proportional(settings, head_size)
    if rope_type == "default":  # which turns whole heads, whatever share is given
        settings = settings.with_values(partial_rotary_factor=None)
    own = Config(settings.filename, {"rope_scaling": settings.values})
    return read_rope(own, head_size, 0, theta=settings.positive("rope_theta"))


def _proportional(settings: Config, head_size: int) -> Rope:
    """Turns the fastest of a whole head's pairs, and leaves the others still."""
    whole = Config(
        settings.filename, {"rope_type": "linear", "factor": settings.positive("factor", 1)}
    )
    pairs = make_rope(whole, head_size, head_size, settings.positive("rope_theta"), 0).frequencies
    if (share := settings.positive("partial_rotary_factor", 1)) > 1:
        raise ModelError(f"partial_rotary_factor in {settings.filename} is over 1")
    num_turned = int(share * head_size // 2)
    return Rope(pairs[:num_turned] + (0.0,) * (len(pairs) - num_turned))


def make_rope(settings: Config, size: int, head_size: int, theta: float, max_context: int) -> Rope:
    """Turns `size` dimensions of each head, with the scaling that `settings` describe."""
    if size % 2 or size > min(head_size, MAX_ROTATED) or theta <= 1:
        raise ModelError(f"RoPE cannot turn {size} of {head_size} dimensions with base {theta:g}")
    base = [
        exact.to_float32(1 / exact.to_float32(exact.power(theta, exact.to_float32(i / size))))
        for i in range(0, size, 2)
    ]
    # Dynamic scaling is left out on purpose: it makes a token depend on how many follow it.
    type_key = "rope_type" if "rope_type" in settings else "type"
    kinds = ["default", "linear", "llama3", "yarn", "longrope"]
    kind = Config(settings.filename, {"rope_type": settings.values.get(type_key)}).choice(
        "rope_type", kinds, "default"
    )
    if kind == "default":
        return Rope(tuple(base))
    if kind == "linear":
        return _stretch(base, settings.positive("factor"), [1.0] * len(base), max_context)
    trained_context = settings.size("original_max_position_embeddings", max_context)
    if kind == "llama3":
        return _llama3(base, settings, trained_context)
    if kind == "longrope":
        return _longrope(base, settings, trained_context, max_context)
    return _yarn(base, settings, theta, trained_context, max_context)


def _stretch(
    base: list[float], factor: float, shares: list[float], context: int, amplitude: float = 1
) -> Rope:
    """Slows each frequency by `factor`, to the degree that its share, cut to 0..1, says."""
    if factor < 1:
        raise ModelError(f"RoPE's scaling factor must be at least 1, not {factor:g}")
    clamped = [min(max(share, 0.0), 1.0) for share in shares]
    pairs = zip(base, clamped, strict=True)
    return Rope(
        tuple(f / factor * share + f * (1 - share) for f, share in pairs),
        amplitude,
        min(int(context * factor), MAX_DIMENSION),
    )


def _llama3(base: list[float], settings: Config, trained_context: int) -> Rope:
    low, high = settings.positive("low_freq_factor"), settings.positive("high_freq_factor")
    if high < low:
        raise ModelError(f"high_freq_factor ({high:g}) is below low_freq_factor ({low:g})")
    turns = [trained_context * frequency / math.tau for frequency in base]
    shares = [(high - n) / (high - low) if high > low else float(n < low) for n in turns]
    return _stretch(base, settings.positive("factor"), shares, 0)


def _longrope(base: list[float], settings: Config, trained_context: int, max_context: int) -> Rope:
    factor = settings.positive("factor", max_context / trained_context)
    gain = 1.0
    if factor > 1 and trained_context > 1:
        gain = math.sqrt(1 + exact.log(factor) / exact.log(trained_context))
    long, short = (
        slowed(base, settings.positives(key, len(base))) for key in ("long_factor", "short_factor")
    )
    return Rope(short, settings.positive("attention_factor", gain), 0, long, trained_context)


def slowed(frequencies: Sequence[float], divisors: Sequence[float]) -> tuple[float, ...]:
    return tuple(f / exact.to_float32(d) for f, d in zip(frequencies, divisors, strict=True))


def _yarn(
    base: list[float], settings: Config, theta: float, trained_context: int, max_context: int
) -> Rope:
    factor = settings.positive("factor", max_context / trained_context)

    def pair_that_turns(num_turns: float) -> float:
        return len(base) * exact.log(trained_context / (num_turns * math.tau)) / exact.log(theta)

    low = pair_that_turns(settings.positive("beta_fast", 32))
    high = pair_that_turns(settings.positive("beta_slow", 1))
    settings.refuse_null("truncate")
    if settings.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(base) - 1)
    shares = [(pair - low) / (high - low or 0.001) for pair in range(len(base))]

    def gain(weight: float) -> float:
        return 0.1 * weight * exact.log(factor) + 1 if factor > 1 else 1.0

    amplitude = gain(1)
    if settings.values.get("mscale") and settings.values.get("mscale_all_dim"):
        amplitude = gain(settings.positive("mscale")) / gain(settings.positive("mscale_all_dim"))
    return _stretch(
        base, factor, shares, trained_context, settings.positive("attention_factor", amplitude)
    )
