"""Reads sentence-transformers' files, which say how a model's rows become one vector."""

import math
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.contents import read_json
from lockstep.checkpoint.files import ModelFiles
from lockstep.checkpoint.safetensors_files import is_file_name
from lockstep.graph.columns import take
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Activate, Head, Norm, Op, Output, Pool, Scale
from lockstep.graph.weights import Vector
from lockstep.models.blocks import router

_MODES: dict[str, Literal["first", "last", "mean", "max"]] = {
    "cls": "first",
    "lasttoken": "last",
    "mean": "mean",
    "max": "max",
}
_OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ACTIVATIONS = {"Identity": "identity", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_LEAST_SQUARE = 1e-30  # so that a vector of zeros stays one


class Embedder(NamedTuple):
    """What a request needs to know of a model that gives vectors."""

    size: int
    is_reranker: bool  # its one number is the score of a pair of texts
    is_normalized: bool
    lowercases: bool
    prompts: dict[str, str]  # by name; one of them may go before each text
    default_prompt: str


class Pooled(NamedTuple):
    graph: Graph
    embedder: Embedder | None = None
    folders: tuple[str, ...] = ()  # with further weights
    settings: tuple[Any, ...] = ()  # for the fingerprint


def read_pooling(files: ModelFiles, config: Config, graph: Graph) -> Pooled:
    """Ends the graph as the files say. A decoder with no module for pooling stays as it is."""
    modules, x = _read_modules(files), graph.last.x
    if isinstance(graph.last, Head):
        if "Pooling" not in [kind for kind, _ in modules]:
            return Pooled(graph)
        x = x.x if isinstance(x, Scale) else x  # that factor is the logits'
    files.require("tokenizer.json")  # no other file says which special tokens go around a text
    whole = files.config("config_sentence_transformers.json")
    whole.choice("model_type", ["SentenceTransformer", "CrossEncoder"], "SentenceTransformer")
    own = files.config("sentence_bert_config.json")

    settings: list[Any] = []
    if is_reranker := graph.pool is not None:
        name = config.text("sbert_ce_default_activation_function", "Sigmoid")
        name = config.section("sentence_transformers").text("activation_fn", name)
        settings.append(name := whole.text("activation_fn", name))
        x = _activate(x, name)
    else:
        modules = modules or [("Pooling", "")]
    for index, (kind, folder) in enumerate(modules):
        if (kind == "Pooling") != (index == 0 and not is_reranker):
            raise ModelError("modules.json must have one Pooling, right after the Transformer")
        module = files.config(f"{folder}/config.json") if folder else Config("", {})
        x = _apply(x, kind, folder, module)
        settings.append([kind, module.values])
    is_normalized = isinstance(x, Norm)
    x = take(x, range(min(x.width, whole.size("truncate_dim", x.width))))

    prompts = whole.section("prompts")
    texts = {name: prompts.text(name) for name in prompts.values}
    default = (
        texts[whole.choice("default_prompt_name", texts)] if "default_prompt_name" in whole else ""
    )
    lowercases = own.flag("do_lower_case", False)
    embedder = Embedder(x.width, is_reranker, is_normalized, lowercases, texts, default)
    context = min(graph.max_context, own.size("max_seq_length", _longest(files, graph)))
    return Pooled(
        replace(graph, last=Output(x), max_context=context, mtp=None),
        embedder,
        tuple(folder for kind, folder in modules if kind == "Dense"),
        (settings, x.width, lowercases, texts, default),
    )


def _read_modules(files: ModelFiles) -> list[tuple[str, str]]:
    """Returns the kind and the folder of each module after the model itself."""
    if (path := files.find("modules.json")) is None:
        return []
    listed = Config("modules.json", {"the list": read_json(path)}).array("the list", dict)
    modules = [Config("modules.json", x) for x in listed]
    found = [(x.text("type").rpartition(".")[2], x.text("path", "")) for x in modules]
    for _, folder in found[1:]:
        if not is_file_name(folder):
            raise ModelError(f"modules.json names {shown(folder)}, which is not a folder beside it")
    if len(found) > 1 and found[0] != ("Transformer", ""):
        raise ModelError("modules.json must start with the Transformer that lies beside it")
    return found[1:]


def _apply(x: Op, kind: str, folder: str, module: Config) -> Op:
    match kind:
        case "Pooling":
            module.require("include_prompt", True)
            return Pool(x, _MODES[_read_mode(module)])
        case "Normalize":
            return Norm(
                x, Vector("", x.width, form="1", factor=1 / math.sqrt(x.width)), _LEAST_SQUARE
            )
        case "Dense":
            x = router(
                x, f"{folder}/linear", module.size("out_features"), module.flag("bias", True)
            )
            return _activate(x, module.text("activation_function", "Tanh"))
    raise ModelError(
        f"modules.json has a {shown(kind)}; Lockstep runs Pooling, Dense and Normalize"
    )


def _read_mode(module: Config) -> str:
    if "pooling_mode" not in module:
        keys = [key for key in module.values if key.startswith("pooling_mode_")]
        names = (key.removeprefix("pooling_mode_") for key in keys if module.flag(key, False))
        mode = " and ".join(_OLDER_MODES.get(name, name) for name in names)
        module = module.with_values(pooling_mode=mode or "mean")
    return module.choice("pooling_mode", _MODES)


def _activate(x: Op, torch_class: str) -> Op:
    if not (activation := _ACTIVATIONS.get(torch_class.rpartition(".")[2])):
        known = ", ".join(_ACTIVATIONS)
        raise ModelError(f"the activation {shown(torch_class)} is none of {known}")
    return x if activation == "identity" else Activate(x, activation)


def _longest(files: ModelFiles, graph: Graph) -> int:
    """Returns the tokenizer's limit, which is 10 to the 30 in one that has none."""
    limit = files.config("tokenizer_config.json").values.get("model_max_length")
    return limit if type(limit) is int and 0 < limit < graph.max_context else graph.max_context
