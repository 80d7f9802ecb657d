"""ImageGPT: GPT-2's layers over pixels, with RMS norms and a start token that it never predicts."""

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Embed, Head, Norm, Op
from lockstep.graph.weights import Matrix, Part, Vector, single
from lockstep.models.families.gpt2 import transformer
from lockstep.models.family import Family

_DEFAULTS = {"vocab_size": 513, "n_embd": 512, "n_layer": 24, "n_head": 8}


def imagegpt(config: Config) -> Graph:
    config = config.with_defaults(**_DEFAULTS, activation_function="quick_gelu")
    config.require("tie_word_embeddings", False)  # the head has a row less
    width, num_pixels = config.size("n_embd"), config.size("n_positions", 1024)
    if (vocab_size := config.size("vocab_size")) < 2:
        raise ModelError(f"vocab_size in {config.filename} leaves no id beside the start token")
    # A picture and its start token are one more than the positions. Nothing follows the last
    # pixel, so when a whole picture is scored any row will do for it: the table comes twice.
    positions = Matrix((Part("transformer.wpe", num_pixels),) * 2, width)

    x = Embed(single("transformer.wte", vocab_size, width)) + Embed(positions, by_position=True)
    head = Head(transformer(x, config, _rms_norm), single("lm_head", vocab_size - 1, width))
    return Graph(head, num_pixels + 1, renames=(("transformer.", ""),), layout="imagegpt")


def _rms_norm(x: Op, module: str, epsilon: float) -> Op:
    return Norm(x, Vector(module, x.width), epsilon)


FAMILIES = [Family("imagegpt", imagegpt)]
