"""Gemma 4's tower: a decoder's layers that see both ways, with RoPE by column and by row."""

import math
from functools import partial

from lockstep.checkpoint.config import Config
from lockstep.graph.columns import join, take
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Combine, Gate, Merge, Op, Output, Sum
from lockstep.graph.tower import Floats, Patches, Tower
from lockstep.graph.weights import Vector
from lockstep.media.tiling import SameArea
from lockstep.models.blocks import Decoder, attend, linear
from lockstep.models.settings import read_activation
from lockstep.models.vision.common import (
    MAX_PATCHES,
    Given,
    Vision,
    axial_rope,
    embed_patches,
    with_tower,
)

_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16}
_DEFAULTS |= {"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64}
_MODULE = "model.vision_tower"


def gemma4(given: Given) -> Vision:
    config = given.config.section("vision_config").with_defaults(**_DEFAULTS, vocab_size=1)
    model = Decoder(config, read_activation(config, "hidden_activation", "gelu_pytorch_tanh"))
    side, merge = config.size("patch_size", 16), config.size("pooling_kernel_size", 3)
    patches = Patches(side, (0.5,) * 3, (0.5,) * 3, has_colours_last=True)

    x = embed_patches(patches, f"{_MODULE}.patch_embedder.input_proj", model.width, has_bias=False)
    for index in range(len(model.layers)):
        x = _layer(x, f"{_MODULE}.encoder.layers.{index}", model, config)
    x = Sum(Merge(x, merge), x.width) * (math.sqrt(x.width) / merge**2)
    if config.flag("standardize", False):
        x = Combine(x, "minus", Vector(f"{_MODULE}.std_bias", x.width, suffix=""))
        x = Combine(x, "times", Vector(f"{_MODULE}.std_scale", x.width, suffix=""))
    x = model.plain_norm(x, x.width)
    x = linear(x, "model.embed_vision.embedding_projection", given.graph.embedding.num_inputs)

    settings = given.processor
    needed = {"patch_size": side, "pooling_kernel_size": merge, "rescale_factor": 1 / 255}
    for key, value in (needed | {"do_rescale": True, "do_normalize": False}).items():
        settings.require(key, value)
    length = config.size("position_embedding_size", 10240)
    num_tokens = settings.size("max_soft_tokens", 280, min(MAX_PATCHES // merge, length) // merge)
    image, around = given.token("image", 258880), (("boi", 255999), ("eoi", 258882))
    tokens = image, image, *(given.token(*each) for each in around)
    tiling = SameArea(side * merge, given.filter(3), tokens, num_tokens)

    name = f"{_MODULE}.patch_embedder.position_embedding_table"
    table = Vector(name, 2 * length * model.width, suffix="")
    graph = Graph(Output(x), num_tokens * merge**2, (("model.", ""),))
    tower = Tower(graph, patches, merge, table, partial(_by_column_and_row, length))
    text = given.config.section("text_config")
    sees_whole = ["local"] if "use_bidirectional_attention" in text else []
    filler_id = text.count("pad_token_id", 0)  # for each layer's own embedding
    return Vision(
        with_tower(given.graph, tower, sees_whole=sees_whole, filler_id=filler_id), tiling
    )


def _layer(x: Op, layer: str, model: Decoder, config: Config) -> Op:
    heads, inner_width = model.heads, config.size("intermediate_size")

    def clip(x: Op, name: str) -> Op:
        if not config.flag("use_clipped_linears", False):
            return x
        x = Combine(x, "at_least", Vector(f"{layer}.{name}_min", 1, suffix=""))
        return Combine(x, "at_most", Vector(f"{layer}.{name}_max", 1, suffix=""))

    def project(x: Op, name: str, width: int) -> Op:
        x = linear(clip(x, f"{name}_proj.input"), f"{layer}.{name}_proj.linear", width)
        return clip(x, f"{name}_proj.output")

    def head_norm(x: Op, name: str) -> Op:
        """RoPE pairs each half of a head within itself, so the middle quarters change places."""
        x, size = model.rms_norm(x, f"{layer}.self_attn.{name}_norm", heads.size), heads.size // 4
        starts = (h + size * i for h in range(0, x.width, heads.size) for i in (0, 2, 1, 3))
        return take(x, *(range(start, start + size) for start in starts))

    h = model.rms_norm(x, f"{layer}.input_layernorm")
    widths = {"q": heads.query_width, "k": heads.kv_width, "v": heads.kv_width}
    h = attend(
        join(*(project(h, f"self_attn.{name}", width) for name, width in widths.items())),
        heads,
        axial_rope(config, heads.size, 100, axes=(2, 1)),
        scale=1,
        head_norm=head_norm,
        value_norm=lambda values: model.plain_norm(values, heads.size),
        is_causal=False,
    )
    x += model.rms_norm(project(h, "self_attn.o", x.width), f"{layer}.post_attention_layernorm")
    h = model.rms_norm(x, f"{layer}.pre_feedforward_layernorm")
    h = Gate(
        project(h, "mlp.up", inner_width), project(h, "mlp.gate", inner_width), model.activation
    )
    return x + model.rms_norm(
        project(h, "mlp.down", x.width), f"{layer}.post_feedforward_layernorm"
    )


def _by_column_and_row(length: int, table: Floats, height: int, width: int) -> Floats:
    columns, rows = table.reshape(2, length, -1)
    return (columns[None, :width] + rows[:height, None]).reshape(height * width, -1)
