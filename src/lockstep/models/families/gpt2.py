"""GPT-2: layer norms, learned positions, and matrices that are stored transposed."""

import math
from collections.abc import Callable
from typing import Any

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Activate, Embed, Head, Linear, Op
from lockstep.graph.weights import Matrix, Part, single
from lockstep.models.blocks import attend, layer_norm
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.settings import MAX_LAYERS, Heads, divide, read_activation


def gpt2(config: Config) -> Graph:
    width, vocab_size = config.size("n_embd"), config.size("vocab_size")
    embedding = single("transformer.wte", vocab_size, width)
    positions = single("transformer.wpe", config.size("n_positions", 1024), width)
    x = transformer(Embed(embedding) + Embed(positions, by_position=True), config, layer_norm)
    tied = config.flag("tie_word_embeddings", True)
    head = embedding if tied else single("lm_head", vocab_size, width)
    return Graph(Head(x, head), positions.num_outputs, renames=(("transformer.", ""),))


def transformer(x: Op, config: Config, norm: Callable[[Op, str, float], Op]) -> Op:
    """Applies the layers and the final norm."""
    width, num_heads = x.width, config.size("n_head")
    heads = Heads(num_heads, num_heads, divide(config, "n_embd", "n_head"))
    num_layers = config.size("n_layer", limit=MAX_LAYERS)
    # transformers also takes the usual names, and prefers them.
    config.require("hidden_size", width)
    config.require("num_attention_heads", num_heads)
    config.require("num_hidden_layers", num_layers)
    config.require("max_position_embeddings", config.size("n_positions", 1024))
    epsilon = config.positive("layer_norm_epsilon", 1e-5)
    activation = read_activation(config, "activation_function", "gelu_new")
    scale = 1 / math.sqrt(heads.size) if config.flag("scale_attn_weights", True) else 1.0
    scales_by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)

    for index in range(num_layers):
        layer = f"transformer.h.{index}"
        h = _conv1d(norm(x, f"{layer}.ln_1", epsilon), f"{layer}.attn.c_attn", 3 * width)
        h = attend(h, heads, None, scale=scale / (index + 1) if scales_by_depth else scale)
        x += _conv1d(h, f"{layer}.attn.c_proj", width)
        h = norm(x, f"{layer}.ln_2", epsilon)
        h = Activate(_conv1d(h, f"{layer}.mlp.c_fc", config.size("n_inner", 4 * width)), activation)
        x += _conv1d(h, f"{layer}.mlp.c_proj", width)
    return norm(x, "transformer.ln_f", epsilon)


def _conv1d(x: Op, module: str, num_outputs: int) -> Op:
    return Linear(x, Matrix((Part(module, num_outputs),), x.width, has_bias=True, transposed=True))


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    metadata.require_whole_heads()
    return metadata.sizes() | {
        "n_embd": metadata.width,
        "n_head": metadata.heads.num_queries,
        "n_layer": metadata.num_layers,
        "n_positions": metadata.max_context,
        "n_inner": metadata.size("feed_forward_length"),
        "layer_norm_epsilon": metadata.positive("attention.layer_norm_epsilon"),
    }


_NAMES = {"transformer.wte": "token_embd", "transformer.wpe": "position_embd"}
_NAMES |= {"ln_1": "attn_norm", "attn.c_attn": "attn_qkv", "attn.c_proj": "attn_output"}
_NAMES |= {"ln_2": "ffn_norm", "mlp.c_fc": "ffn_up", "mlp.c_proj": "ffn_down"}
_NAMES |= {"transformer.ln_f": "output_norm"}
FAMILIES = [Family("gpt2", gpt2, GgufMap("gpt2", _from_gguf, _NAMES))]
