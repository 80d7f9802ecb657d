"""The SigLIP tower, and the two ways on from it: SmolVLM's and Gemma 3's."""

import math

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Activate, Linear, Merge, Norm, Op, Output, Sum
from lockstep.graph.tower import Patches, Tower
from lockstep.graph.weights import Matrix, Part, Vector
from lockstep.media.tiling import OneSquare, Squares
from lockstep.models.blocks import attend, layer_norm, linear
from lockstep.models.settings import MAX_LAYERS, Heads, divide, read_activation
from lockstep.models.vision.common import MAX_PATCHES, Given, Vision, embed_patches, with_tower

_DEFAULTS = {"intermediate_size": 3072, "num_hidden_layers": 12, "image_size": 224}
_MODULE = "model.vision_model"
# Where the versions of transformers save Gemma 3's.
_RENAMES = (
    (_MODULE, "model.vision_tower.vision_model"),
    (_MODULE, "model.vision_tower"),
    (_MODULE, "vision_tower.vision_model"),
    (_MODULE, "vision_tower"),
    ("model.", ""),
)


def smolvlm(given: Given) -> Vision:
    config = given.config.section("vision_config")
    config = config.with_defaults(**_DEFAULTS, hidden_size=1152, num_attention_heads=16)
    patches = given.patches(config.size("patch_size", 32))
    merge = given.config.size("scale_factor", 2)
    x: Op = Merge(_siglip(config, patches), merge)
    x = linear(x, "model.connector.modality_projection.proj", given.graph.embedding.num_inputs)
    tower = _tower(x, config, patches, merge)

    settings, side = given.processor, config.size("image_size")
    settings.section("max_image_size").require("longest_edge", side)
    settings.require("image_seq_len", tower.graph.max_context // merge**2)
    longest = settings.section("size").size("longest_edge", 4 * side, limit=min(4096, 6 * side))
    tokens = "<image>", given.token("image", 128257), "<fake_token_around_image>", "<global-img>"
    splits = settings.flag("do_image_splitting", True)
    tiling = Squares(patches.size * merge, given.filter(1), tokens, side, longest, splits)
    return Vision(with_tower(given.graph, tower), tiling)


def gemma3(given: Given) -> Vision:
    config = given.config.section("vision_config")
    config = config.with_defaults(
        **_DEFAULTS, hidden_size=768, num_attention_heads=12, patch_size=16
    )
    side = math.isqrt(num_tokens := given.config.size("mm_tokens_per_image", 256))
    patches = given.patches(config.size("patch_size"))
    merge = max(1, divide(config, "image_size", "patch_size") // side)
    x = _siglip(config, patches)
    x = Sum(Merge(x, merge), x.width) * (1 / merge**2)
    module, epsilon = "model.multi_modal_projector", config.positive("layer_norm_eps", 1e-6)
    x = Norm(x, Vector(f"{module}.mm_soft_emb_norm", x.width, form="1 + w"), epsilon)
    name, width = f"{module}.mm_input_projection_weight", given.graph.embedding.num_inputs
    x = Linear(x, Matrix((Part(name, width, suffixes=("", "")),), x.width, transposed=True))

    settings = given.processor
    for key in ("height", "width"):
        settings.section("size").require(key, side * merge * patches.size)
    settings.require("image_seq_length", num_tokens)
    settings.require("do_pan_and_scan", False)
    tokens = given.token("boi", 255999), given.token("image", 262144), given.token("eoi", 256000)
    tiling = OneSquare(patches.size * merge, given.filter(2), tokens, side)
    tower = _tower(x, config, patches, merge)
    return Vision(with_tower(given.graph, tower, sees_whole=("local", "global")), tiling)


def _siglip(config: Config, patches: Patches) -> Op:
    width, epsilon = config.size("hidden_size"), config.positive("layer_norm_eps", 1e-6)
    count = config.size("num_attention_heads")
    heads = Heads(count, count, divide(config, "hidden_size", "num_attention_heads"))
    activation = read_activation(config, "hidden_act", "gelu_pytorch_tanh")
    x = embed_patches(patches, f"{_MODULE}.embeddings.patch_embedding", width)
    for index in range(config.size("num_hidden_layers", limit=MAX_LAYERS)):
        layer = f"{_MODULE}.encoder.layers.{index}"
        h = layer_norm(x, f"{layer}.layer_norm1", epsilon)
        qkv = tuple(Part(f"{layer}.self_attn.{name}_proj", width) for name in "qkv")
        h = attend(Linear(h, Matrix(qkv, width, has_bias=True)), heads, None, is_causal=False)
        x += linear(h, f"{layer}.self_attn.out_proj", width, has_bias=True)
        h = layer_norm(x, f"{layer}.layer_norm2", epsilon)
        h = linear(h, f"{layer}.mlp.fc1", config.size("intermediate_size"), has_bias=True)
        x += linear(Activate(h, activation), f"{layer}.mlp.fc2", width, has_bias=True)
    return layer_norm(x, f"{_MODULE}.post_layernorm", epsilon)


def _tower(x: Op, config: Config, patches: Patches, merge: int) -> Tower:
    side = config.size("image_size") // patches.size
    if side % merge or not 0 < side**2 <= MAX_PATCHES:
        raise ModelError(f"{side} patches a side cannot be merged in squares of {merge}")
    name = f"{_MODULE}.embeddings.position_embedding"
    table = Vector(name, side**2 * config.size("hidden_size"))
    graph = Graph(Output(x), side**2, _RENAMES)
    return Tower(graph, patches, merge, table, lambda table, *_: table.reshape(side**2, -1))
