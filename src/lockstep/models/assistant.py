"""Gemma 4's assistant: a few small layers that draft from their target's keys and hidden state."""

from dataclasses import replace

from lockstep.base.errors import OptionError
from lockstep.checkpoint.config import Config
from lockstep.graph.columns import join
from lockstep.graph.graph import Graph
from lockstep.graph.memory import layers_of
from lockstep.graph.ops import Attend, Embed, Head, Hidden, Stored
from lockstep.graph.weights import single
from lockstep.models.blocks import Decoder, linear
from lockstep.models.families.gemma4 import gemma4_layers
from lockstep.models.gemma4_blocks import Attention, with_gemma4_defaults
from lockstep.models.settings import read_activation

ASSISTANT_TYPES = "gemma4_assistant", "gemma4_unified_assistant"


def assistant_graph(whole: Config, target: Graph) -> Graph:
    """`target` is prepared. Any centroids are left out, since they only spare rows of the head."""
    config = whole.section("text_config").with_defaults(model_type="gemma4_text")
    config = with_gemma4_defaults(config)
    config = config.with_values(num_kv_shared_layers=config.size("num_hidden_layers"))
    model = Decoder(config, read_activation(config, "hidden_activation", "gelu_pytorch_tanh"))
    width, vocab_size = whole.size("backbone_hidden_size", 1536), config.size("vocab_size")
    stored = _last_stored(target)
    theirs = {is_near: (x.memory.num_heads, x.memory.head_size) for is_near, x in stored.items()}
    attention = Attention(model, config, stored)
    ours = width, vocab_size, attention.kv_shapes
    if ours != (target.embedding.num_inputs, target.vocab_size, theirs):
        raise OptionError("the assistant is for another model: their sizes differ")

    x = linear(join(target.all(Embed)[0], Hidden(width)), "pre_projection", model.width)
    x = gemma4_layers(x, model, config, attention, [])
    head = Head(
        x, single("lm_head", vocab_size, x.width), None, linear(x, "post_projection", width)
    )
    return Graph(head, target.max_context, (("lm_head.", "model.embed_tokens."),))


def _last_stored(target: Graph) -> dict[bool, Stored]:
    """Returns the last layer with a window and the last without.

    The window leaves out the row's own position, which has no keys yet.
    """
    places = {op: index for index, op in enumerate(layers_of(target))}
    return {
        bool(window := op.memory.window): Stored(
            places[op.cache], replace(op.memory, window=window and max(1, window - 1))
        )
        for op in target.all(Attend)
    }
