"""A model that is only a tokenizer, with a script or a function in place of its weights."""

import functools
import os
import secrets
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from lockstep import _native
from lockstep.backends.scripted.backend import ScriptedBackend
from lockstep.backends.scripted.function import InferNextToken, NextTokenFunction
from lockstep.backends.scripted.script import Replay, Script
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import ModelError, OptionError, RequestError
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.files import ModelFiles, open_model
from lockstep.engine.memory.layout import CacheLayout
from lockstep.loading.blueprint import loading
from lockstep.loading.fingerprints import identity_of_text, settle_fingerprint
from lockstep.loading.model import Model
from lockstep.loading.starting import Loaded
from lockstep.loading.text_source import TextSource, read_text_source
from lockstep.media.finding import find_modalities
from lockstep.text.prompts.harmony import RETURN, is_harmony
from lockstep.text.prompts.turn_counting import CountTurns, count_in_harmony, count_in_template
from lockstep.text.tokenizers.base import load_tokenizer

DEFAULT_CONTEXT = 131072
# How many tokens' pages a script's prefix cache remembers, at some 20 bytes a token.
_CACHED_TOKENS = 1 << 20
# The other engine options are about weights, kernels and their speed.
_USABLE = (
    "revision",
    "expect_fingerprint",
    "max_context",
    "max_batch_tokens",
    "prefix_cache",
    "chat_template",
    "generation_config",
    "modalities",
    "date",
)


def script_loader(path: Path) -> Callable[[EngineOptions], Loaded]:
    """Reads the file now, so that a bad one is refused before anything else starts."""
    return functools.partial(load_script, Script.read(path))


def load_script(script: Script, options: EngineOptions) -> Loaded:
    model = _load_without_weights(script.tokenizer, options, {"turns": script.turns})
    script.check_ids(model.vocab_size)
    if is_harmony(model.tokenizer):
        end_id = model.tokenizer.added_ids[RETURN]
    elif (named := model.end_of_text_id) is not None:
        end_id = named
    else:
        raise ModelError(f"{script.tokenizer} names no eos_token, so no turn could end")
    replay = Replay(script.turns, _counter_for(model, script), end_id)
    backend = ScriptedBackend(replay, model.tokenizer.decode, model.cache)
    turns = "1 turn" if len(script.turns) == 1 else f"{len(script.turns)} turns"
    return Loaded(model, backend, None, {"script": f"{turns}, in the ids of {script.tokenizer}"})


def load_function(
    function: InferNextToken, tokenizer: str | os.PathLike[str], options: EngineOptions
) -> Loaded:
    # What a function does cannot be hashed, so no other server may claim the same answers.
    model = _load_without_weights(tokenizer, options, {"function": secrets.token_hex(16)})
    # Such functions keep the state of one sequence. With one page, requests run one at a time.
    model = replace(model, cache=CacheLayout(page_size=model.full_context, num_pages=1))
    next_token = NextTokenFunction(function, model.vocab_size)
    backend = ScriptedBackend(next_token, model.tokenizer.decode, model.cache)
    return Loaded(model, backend, None, {})


def _load_without_weights(
    name: str | os.PathLike[str], options: EngineOptions, identity: dict[str, Any]
) -> Model:
    for option in fields(options):
        if option.name not in _USABLE and getattr(options, option.name) != option.default:
            raise OptionError(f"a script or a function runs no model, so leave out {option.name}")
    with loading(name):
        files = open_model(name, options.revision, DiskCache())
        if files.filename or files.tag:
            raise ModelError(f"the tokenizer must be a hub id or a folder, and {name} is GGUF")
        text, vocab_size = _read(files, options)
        files.remember()

    context = options.max_context or DEFAULT_CONTEXT
    return Model(
        vocab_size=vocab_size,
        tokenizer=text.tokenizer,
        chat_template=text.build_template(options),
        eos_token_ids=text.eos_token_ids,
        sampling_defaults=text.sampling_defaults,
        full_context=context,
        cache=CacheLayout(_native.PAGE_SIZE, -(-max(context, _CACHED_TOKENS) // _native.PAGE_SIZE)),
        fingerprint=settle_fingerprint(identity_of_text(text, options) | identity, options),
        commit=files.commit,
        is_scripted=True,
        modalities=text.modalities,
    )


def _read(files: ModelFiles, options: EngineOptions) -> tuple[TextSource, int]:
    """Also returns the size of the vocabulary, which a model may pad."""
    tokenizer = load_tokenizer(files)
    ids = [*tokenizer.added_tokens, *filter(None, map(tokenizer.piece_id, tokenizer.pieces()))]
    vocab_size = max(max(ids, default=0) + 1, files.config("config.json").size("vocab_size", 1))
    modalities = find_modalities(options.modalities, tokenizer, vocab_size)
    text = read_text_source(files, options, tokenizer, modalities, vocab_size)
    return text.fitted_to_modalities(), vocab_size


def _counter_for(model: Model, script: Script) -> CountTurns:
    if is_harmony(model.tokenizer):
        return count_in_harmony(model.tokenizer)
    try:
        counter = count_in_template(model.chat_template, model.tokenizer, model.eos_token_ids)
        why = "the chat template marks the assistant's turns with no special token"
    except RequestError as error:
        counter, why = None, str(error)
    if counter is None and len(script.turns) > 1:
        raise ModelError(f"only the first turn of {script.name} could ever be played: {why}")
    return counter or (lambda _: 0)
