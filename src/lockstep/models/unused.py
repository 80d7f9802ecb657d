"""Refuses tensors that a model did not ask for, a sign that it is not the one that was saved."""

import re
from collections.abc import Iterable

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.graph import Graph

# None of these has a part in predicting the next token of a text.
_SPARE = re.compile(
    r"""
    # masks and tables that older versions of transformers saved, and an 8-bit cache's scales
    \.(attn\.bias|attention\.bias|masked_bias|(original_)?inv_freq|(cos|sin)_cached|position_ids
        |[qkv]_scale|kv_scale|[qkv]_zero_point)$
    # for rounding a product's inputs, which Lockstep does in its own way
    | [._](input_scale|input_global_scale|input_zero_point|activation_scale)$
    # what reads images or sound, or another model's output
    | \b(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|mm_projector
        |modality_projection|vision_adapter|vision_projection|embed_vision|embed_audio
        |vision_embedder|crossattention|ln_cross_attn)\.
    # heads for later tokens (MTP), and for training
    | \b(mtp|mtp_layers|medusa_head|v_head|value_head|multiple_choice_head)\.
    """,
    re.VERBOSE,
)
# What a model that pools was trained with at first.
_HEADS = re.compile(r"\b(pooler|cls|lm_head)\.")
_LAYER = re.compile(r"\b(?:layers?|h)\.(\d{1,9})\.")


def refuse_unused(names: Iterable[str], config: Config, graph: Graph) -> None:
    """Checks safetensors' names. MTP's layers may be numbered after the model's own."""
    num_layers = 1 + max(_layer_of(x.parts[0].module) or 0 for x in graph.matrices)
    mtp = range(num_layers, num_layers + config.count("num_nextn_predict_layers", 0))
    names = (name for name in names if not (graph.pool and _HEADS.search(name)))
    layers = {name: _layer_of(name) for name in names if not _SPARE.search(name)}
    unused = {name: layer for name, layer in layers.items() if layer not in mtp}
    if not unused:
        return
    if (num_stored := 1 + max(layer or 0 for layer in unused.values())) > num_layers:
        key = "n_layer" if "n_layer" in config else "num_hidden_layers"
        raise ModelError(
            f"{key} in {config.filename} is {num_layers}, but the weights have {num_stored} layers"
        )
    raise ModelError(
        f"the weights have {min(unused)}, which {config.filename} has no use for, "
        "so it describes another model"
    )


def _layer_of(name: str) -> int | None:
    found = _LAYER.search(name)
    return int(found[1]) if found else None
