"""Reads new weights for a running model, and refuses those that cannot take its place."""

import os
from dataclasses import replace
from pathlib import Path

from lockstep.base.errors import ModelError
from lockstep.base.options import MemoryShare
from lockstep.loading.blueprint import Blueprint, read_blueprint
from lockstep.loading.model import Model, shapes_of


def read_update(path: str | os.PathLike[str], running: Model) -> Blueprint:
    """Reads a local model as a fresh start would, with the running one's options and KV cache."""
    is_path = isinstance(path, str | os.PathLike)
    if not (is_path and os.path.exists(os.path.expanduser(path))):  # noqa: PTH110, PTH111
        raise ModelError(f"there is no folder or GGUF file {str(path)!r:.200}")
    options = replace(running.options, revision=None, expect_fingerprint=None, lora=())
    if options.activations == "bf16":  # the default for bf16 weights, and no others can have it
        options = replace(options, activations=None)
    blueprint = read_blueprint(Path(path), options)
    if difference := _difference(blueprint, running):
        raise ModelError(f"{path} cannot replace the running weights: {difference}")
    blueprint.source.tensors.are_temporary = True
    return replace(blueprint, memory_share=MemoryShare(is_restart=True))


def _difference(new: Blueprint, old: Model) -> str | None:
    graph, tokenizer = new.graph, new.source.tokenizer
    if new.source.embedder or old.embedder:
        return "both must be of a model that generates text"
    if graph.vocab_size != old.vocab_size:
        return f"its vocabulary has {graph.vocab_size} ids, and theirs {old.vocab_size}"
    if (id := tokenizer.first_difference(old.tokenizer, old.vocab_size)) is not None:
        return f"its vocabulary has another token for id {id}"
    if shapes_of(graph) != old.shapes:
        return "its layers differ in number or shape"
    if (context := new.options.max_context or graph.max_context) != old.full_context:
        return f"its context is {context} tokens, and theirs {old.full_context}"
    return None
