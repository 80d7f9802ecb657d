"""The layer for multi-token prediction (MTP) that some checkpoints carry.

It has the model's embedding and head. From a token, and the hidden state that it was picked from,
it guesses the next one. Its modules have DeepSeek's names, as one more layer after the model's own.
"""

from collections.abc import Callable, Mapping

from lockstep.graph.columns import join
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Hidden, Op
from lockstep.models.blocks import Decoder, linear

QWEN_MTP = {
    "enorm.": "mtp.pre_fc_norm_embedding.",
    "hnorm.": "mtp.pre_fc_norm_hidden.",
    "eh_proj.": "mtp.fc.",
    "e_proj.": "mtp.fc_embedding.",
    "h_proj.": "mtp.fc_hidden.",
    "shared_head.norm.": "mtp.norm.",
    "hyper_connection_mixer.": "mtp.hyper_connection_mixer.",
    "": "mtp.layers.0.",
}


def mtp_layer(model: Decoder, block: Callable[[Op, str], Op], stored: Mapping[str, str]) -> Graph:
    """`block` is the family's layer. `stored` is as for `renames_of`."""
    layer = mtp_module(model)
    tokens = model.rms_norm(model.embed(), f"{layer}.enorm")
    hidden = model.rms_norm(Hidden(model.width), f"{layer}.hnorm")
    x = block(linear(join(tokens, hidden), f"{layer}.eh_proj", model.width), layer)
    return model.predict(model.rms_norm(x, f"{layer}.shared_head.norm"), renames_of(model, stored))


def mtp_module(model: Decoder) -> str:
    return f"model.layers.{len(model.layers)}"


def renames_of(model: Decoder, stored: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    """`stored` has the checkpoint's start of a name, for each start within the layer."""
    return tuple((f"{mtp_module(model)}.{ours}", theirs) for ours, theirs in stored.items())
