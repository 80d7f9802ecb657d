"""GPT-NeoX and Pythia: attention and the MLP side by side, and RoPE on a part of each head."""

from typing import Any

from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Activate, Embed, Head, Linear, Op
from lockstep.graph.weights import Matrix, Part, single
from lockstep.models.blocks import attend, layer_norm, linear
from lockstep.models.family import Family, GgufMap
from lockstep.models.gguf.metadata import Metadata
from lockstep.models.rope import GGUF_ROPE, read_rope
from lockstep.models.settings import MAX_LAYERS, Heads, divide, read_activation


def gpt_neox(config: Config) -> Graph:
    width, inner_width = config.size("hidden_size"), config.size("intermediate_size")
    num_heads = config.size("num_attention_heads")
    heads = Heads(num_heads, num_heads, divide(config, "hidden_size", "num_attention_heads"))
    config.require("head_dim", heads.size)
    epsilon, has_bias = config.positive("layer_norm_eps", 1e-5), config.flag("attention_bias", True)
    max_context = config.size("max_position_embeddings", 2048)
    theta, share = config.positive("rotary_emb_base", 10000), config.positive("rotary_pct", 0.25)
    rope = read_rope(config, heads.size, max_context, theta=theta, rotated_share=share)
    activation = read_activation(config, "hidden_act", "gelu")
    is_parallel = config.flag("use_parallel_residual", True)
    embedding = single("gpt_neox.embed_in", config.size("vocab_size"), width)

    x: Op = Embed(embedding)
    for index in range(config.size("num_hidden_layers", limit=MAX_LAYERS)):
        layer, before = f"gpt_neox.layers.{index}", x
        qkv = Part(
            f"{layer}.attention.query_key_value", 3 * width, interleaved_head_size=heads.size
        )
        h = layer_norm(x, f"{layer}.input_layernorm", epsilon)
        h = attend(Linear(h, Matrix((qkv,), width, has_bias)), heads, rope)
        x += linear(h, f"{layer}.attention.dense", width, has_bias)
        h = layer_norm(before if is_parallel else x, f"{layer}.post_attention_layernorm", epsilon)
        h = linear(h, f"{layer}.mlp.dense_h_to_4h", inner_width, has_bias=True)
        x += linear(Activate(h, activation), f"{layer}.mlp.dense_4h_to_h", width, has_bias=True)
    x = layer_norm(x, "gpt_neox.final_layer_norm", epsilon)

    tied = config.flag("tie_word_embeddings", False)
    head = embedding if tied else single("embed_out", embedding.num_outputs, width)
    renames = ("gpt_neox.", ""), ("embed_out.", "lm_head.")
    # Pythia's keys are so large that fp16 moves a logprob by up to 0.5.
    return Graph(Head(x, head), max_context, renames, kv_dtype="f32")


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    metadata.require_whole_heads()
    return metadata.sizes() | {
        "intermediate_size": metadata.size("feed_forward_length"),
        "layer_norm_eps": metadata.positive("attention.layer_norm_epsilon"),
        "use_parallel_residual": metadata.flag("use_parallel_residual", True),
        GGUF_ROPE: metadata.rope(),
    }


_NAMES = {
    "gpt_neox.embed_in": "token_embd",
    "attention.query_key_value": "attn_qkv",
    "attention.dense": "attn_output",
    "mlp.dense_h_to_4h": "ffn_up",
    "mlp.dense_4h_to_h": "ffn_down",
    "gpt_neox.final_layer_norm": "output_norm",
    "embed_out": "output",
}
FAMILIES = [Family("gpt_neox", gpt_neox, GgufMap("gptneox", _from_gguf, _NAMES))]
