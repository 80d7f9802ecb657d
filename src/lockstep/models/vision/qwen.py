"""The tower of Qwen3-VL and Qwen3.5, which takes any size, and the M-RoPE of their text models."""

import math
from functools import partial

import numpy as np

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.columns import join
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Activate, Merge, Op, Output
from lockstep.graph.tower import Floats, Tower
from lockstep.graph.weights import Vector
from lockstep.media.tiling import NearestSize
from lockstep.models.blocks import attend, layer_norm, linear
from lockstep.models.settings import MAX_LAYERS, Heads, divide, read_activation
from lockstep.models.vision.common import (
    MAX_PATCHES,
    Given,
    Vision,
    axial_rope,
    embed_patches,
    with_tower,
)

_DEFAULTS = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_DEFAULTS |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
_EPSILON = 1e-6


def qwen_vision(given: Given) -> Vision:
    is_vl = given.config.text("model_type") == "qwen3_vl"
    config = given.config.section("vision_config").with_defaults(**_DEFAULTS)
    width, merge = config.size("hidden_size"), config.size("spatial_merge_size")
    patches = given.patches(config.size("patch_size"))
    patches = patches._replace(num_frames=config.size("temporal_patch_size"))
    count = config.size("num_heads")
    heads = Heads(count, count, divide(config, "hidden_size", "num_heads"))
    rope = axial_rope(config, heads.size, 1e4, axes=(1, 2))
    activation = read_activation(config, "hidden_act", "gelu_pytorch_tanh")
    # These layers' results go to the text model's first layers too.
    tapped = config.array("deepstack_visual_indexes", int, [8, 16, 24]) if is_vl else []

    def mlp(x: Op, module: str, inner_width: int, activation: str, width: int) -> Op:
        x = Activate(linear(x, f"{module}.linear_fc1", inner_width, has_bias=True), activation)
        return linear(x, f"{module}.linear_fc2", width, has_bias=True)

    def to_text(x: Op, module: str) -> Op:
        return mlp(x, module, x.width, "gelu", given.graph.embedding.num_inputs)

    x, taps = embed_patches(patches, "model.visual.patch_embed.proj", width), []
    for index in range(config.size("depth", limit=MAX_LAYERS)):
        layer = f"model.visual.blocks.{index}"
        h = layer_norm(x, f"{layer}.norm1", _EPSILON)
        h = attend(linear(h, f"{layer}.attn.qkv", 3 * width, True), heads, rope, is_causal=False)
        x += linear(h, f"{layer}.attn.proj", width, has_bias=True)
        h = layer_norm(x, f"{layer}.norm2", _EPSILON)
        x += mlp(h, f"{layer}.mlp", config.size("intermediate_size"), activation, width)
        if index in tapped:
            module = f"model.visual.deepstack_merger_list.{tapped.index(index)}"
            taps.append(to_text(layer_norm(Merge(x, merge), f"{module}.norm", _EPSILON), module))
    x = Merge(layer_norm(x, "model.visual.merger.norm", _EPSILON), merge)
    x = join(to_text(x, "model.visual.merger"), *taps)

    side = math.isqrt(config.size("num_position_embeddings", 2304))
    table = Vector("model.visual.pos_embed", side**2 * width)
    graph = Graph(Output(x), MAX_PATCHES, (("model.", ""),))
    tower = Tower(graph, patches, merge, table, partial(_stretch, side))
    shares = _read_sections(given.config.section("text_config"), is_vl)
    graph = with_tower(given.graph, tower, axes=lambda i: i % 3 if i // 3 < shares[i % 3] else 0)
    return Vision(graph, _read_tiling(given, config, 151655 if is_vl else 248056))


def _read_sections(config: Config, is_vl: bool) -> list[int]:
    """Returns how many of RoPE's pairs time, rows and columns get. They take them by turns."""
    settings = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    shares = settings.array("mrope_section", int, [24, 20, 20] if is_vl else [11, 11, 10])
    if len(shares) != 3:
        raise ModelError(f"mrope_section in {config.filename} must have three numbers")
    return shares


def _read_tiling(given: Given, config: Config, token_id: int) -> NearestSize:
    settings, size = given.processor, given.processor.section("size")
    side, merge = config.size("patch_size"), config.size("spatial_merge_size")
    settings.require("patch_size", side)
    settings.require("merge_size", merge)
    most = settings.size("max_pixels", size.size("longest_edge", 1 << 24, 1 << 40), 1 << 40)
    most = min(most, MAX_PATCHES * side**2)
    least = settings.size("min_pixels", size.size("shortest_edge", 1 << 16), most)
    tokens = (given.token("image", token_id),) * 2
    return NearestSize(side * merge, given.filter(3), tokens, least, most)


def _stretch(side: int, table: Floats, height: int, width: int) -> Floats:
    """Interpolates a square table so that its corners lie on those of the patches."""
    grid = table.reshape(side, side, -1)
    for size in (height, width):
        places = (
            np.arange(size, dtype=np.float32) * np.float32(side - 1) / np.float32(max(1, size - 1))
        )
        before = np.floor(places)
        shares, first = (places - before)[:, None, None], before.astype(int)
        grid = grid[first] * (1 - shares) + grid[np.minimum(first + 1, side - 1)] * shares
        grid = grid.swapaxes(0, 1)
    return grid.reshape(height * width, -1)
