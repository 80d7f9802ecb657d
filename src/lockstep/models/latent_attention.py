"""Multi-head latent attention (MLA), with a cache of only the latent vector and one rotated key.

The keys' projection is applied to the queries, and the values' to the result. So all heads attend
to one head of the cache, whose keys are its values too, in prompts and in decoding alike: another
order of the products would give other bits.
"""

import math

from lockstep.checkpoint.config import Config
from lockstep.graph.columns import join, split, take
from lockstep.graph.ops import Attend, HeadLinear, Norm, Op, Paged, Rope, Rotate, Store
from lockstep.graph.weights import Matrix, Part, Runs, Vector
from lockstep.models.blocks import linear
from lockstep.models.settings import MAX_EXPERTS

_EPSILON = 1e-6  # of the two inner norms, whatever the config gives the others


def latent_attention(x: Op, module: str, config: Config, rope: Rope) -> Op:
    most = MAX_EXPERTS // config.size("num_hidden_layers")  # like an expert, a head has matrices
    count, rank = config.size("num_attention_heads", limit=most), config.size("kv_lora_rank")
    plain_size, turned_size = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
    has_bias, size = config.flag("attention_bias", False), turned_size + rank
    config.refuse_null("rope_interleave")
    is_interleaved = config.flag("rope_interleave", True)

    def norm(x: Op, name: str) -> Op:
        return Norm(x, Vector(f"{module}.{name}_a_layernorm", x.width), _EPSILON)

    def in_halves(x: Op) -> Op:
        return take(x, range(0, x.width, 2), range(1, x.width, 2)) if is_interleaved else x

    h, name = x, "q_proj"
    if "q_lora_rank" in config:
        h = norm(linear(x, f"{module}.q_a_proj", config.size("q_lora_rank"), has_bias), "q")
        name = "q_b_proj"
    h = linear(h, f"{module}.{name}", count * (plain_size + turned_size))
    q = split(h, *[plain_size, turned_size] * count)
    h = linear(x, f"{module}.kv_a_proj_with_mqa", size, has_bias)
    latent, turned = split(h, rank, turned_size)

    to_keys, to_values = _up_projections(f"{module}.kv_b_proj", config)
    absorbed = split(HeadLinear(join(*q[::2]), to_keys, range(count)), *[rank] * count)
    queries = join(*(join(in_halves(a), b) for a, b in zip(q[1::2], absorbed, strict=True)))
    keys = join(in_halves(turned), norm(latent, "kv"))
    cache = Store(Rotate(keys, rope, size), None, Paged(1, size, has_values=False))
    h = Attend(Rotate(queries, rope, size), cache, count, 1 / math.sqrt(plain_size + turned_size))
    h = HeadLinear(join(*split(h, *[turned_size, rank] * count)[1::2]), to_values, range(count))
    return linear(h, f"{module}.o_proj", x.width, has_bias)


def _up_projections(module: str, config: Config) -> tuple[tuple[Matrix, ...], tuple[Matrix, ...]]:
    """The tensor has each head's rows for keys, and then its rows for values."""
    count, rank = config.size("num_attention_heads"), config.size("kv_lora_rank")
    key_size, value_size = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    total = count * (key_size + value_size)
    to_keys, to_values = [], []
    for start in range(0, total, key_size + value_size):
        rows = Runs(start, key_size, total, total)
        to_keys.append(Matrix((Part(module, rank),), key_size, transposed=True, input_rows=rows))
        rows = Runs(start + key_size, value_size, total, total)
        to_values.append(Matrix((Part(module, value_size, runs=rows),), rank))
    return tuple(to_keys), tuple(to_values)
