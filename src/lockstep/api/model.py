"""Loads a model: its tokenizer, template and defaults, its back end, and their fingerprint."""

import hashlib
import json
import logging
import os
from dataclasses import dataclass
from typing import Any

from lockstep import _native, models
from lockstep.api.generation_config import find_eos_ids, read_sampling_defaults
from lockstep.backends.cpu.backend import CpuBackend, check_supported
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import open_model
from lockstep.checkpoint.tensors import Tensors
from lockstep.disk_cache import DiskCache
from lockstep.errors import ModelError, OptionError, one_line
from lockstep.models.spec import ModelSpec
from lockstep.options import EngineOptions
from lockstep.sizes import format_size
from lockstep.text.chat import ChatTemplate, find_chat_template
from lockstep.text.tokenizer import Tokenizer, load_tokenizer

# Masks and tables that older versions of transformers saved beside the weights.
_BUFFER_SUFFIXES = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")

_log = logging.getLogger("lockstep")


@dataclass(frozen=True)
class Model:
    """Everything that a request is checked against and filled in from."""

    spec: ModelSpec
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, Any]
    max_context: int
    page_size: int
    num_pages: int
    fingerprint: str
    commit: str | None  # on the hub

    def named_id(self, name: str) -> int | None:
        """The id of the tokenizer's `bos_token`, `eos_token` or the like."""
        text = self.tokenizer.named_tokens.get(name)
        return None if text is None else self.tokenizer.piece_id(text)

    @property
    def end_of_text_id(self) -> int | None:
        """For clients that know of only one: the tokenizer's, or else the lowest."""
        named = self.named_id("eos_token")
        return named if named in self.eos_token_ids else min(self.eos_token_ids, default=None)


def load(
    model: str | os.PathLike[str], options: EngineOptions, beside: CpuBackend | None = None
) -> tuple[Model, CpuBackend]:
    """A model that is loaded `beside` another gets its threads, and as many pages."""
    try:
        with _native.StandardFloatMode():  # Python rounds too, in the RoPE table
            return _load(model, options, beside)
    except OSError as error:
        raise ModelError(f"cannot read {model}: {one_line(error)}") from None
    except MemoryError:
        raise ModelError(f"the system refused the memory for {model} and its KV cache") from None


def _load(
    model: str | os.PathLike[str], options: EngineOptions, beside: CpuBackend | None
) -> tuple[Model, CpuBackend]:
    cache = DiskCache()
    files = open_model(model, options.revision, cache)
    files.require("config.json")
    config, generation_config = files.config("config.json"), files.config("generation_config.json")
    spec = models.describe(config)
    limit = max(spec.max_context, spec.rope.stretched_context if spec.rope else 0)
    if (options.max_context or 0) > limit:
        raise OptionError(f"max_context is {options.max_context}, but the model's limit is {limit}")
    check_supported(spec, options)

    tokenizer = load_tokenizer(files)
    template = find_chat_template(files, tokenizer.settings, options.chat_template)
    eos_token_ids = find_eos_ids([config, generation_config], tokenizer, spec.vocab_size)
    sampling_defaults = read_sampling_defaults(
        generation_config if generation_config.values else config
    )
    tensors = Tensors(files, spec.renames)
    spec = _untie_if_stored_apart(spec, config, tensors)
    backend = CpuBackend(spec, tensors, options, cache, beside)
    if unused := sorted(name for name in tensors.unused if not name.endswith(_BUFFER_SUFFIXES)):
        _log.warning("config.json has no use for %d tensors, such as %s", len(unused), unused[0])

    identity = {
        "weights": tensors.digest,
        "config": config.values,
        "tokenizer": [tokenizer.digest, tokenizer.settings.values, tokenizer.added_tokens],
        "chat_template": template,
        "generation": [eos_token_ids, sampling_defaults],
        "arithmetic": backend.arithmetic,
    }
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    loaded = Model(
        spec=spec,
        tokenizer=tokenizer,
        chat_template=ChatTemplate(template, tokenizer, options.date),
        eos_token_ids=eos_token_ids,
        sampling_defaults=sampling_defaults,
        max_context=_fit_context(spec, backend, options.max_context),
        page_size=backend.page_size,
        num_pages=backend.num_pages,
        fingerprint=f"fp_{digest[:32]}",
        commit=files.commit,
    )
    return loaded, backend


def _untie_if_stored_apart(spec: ModelSpec, config: Config, tensors: Tensors) -> ModelSpec:
    """Some fine-tunes claim a tied head and store their own, which transformers then uses."""
    if spec.head != spec.embedding:
        return spec
    untied = models.describe(
        Config(config.filename, config.values | {"tie_word_embeddings": False})
    )
    names = [f"{matrix.parts[0].module}.weight" for matrix in (spec.embedding, untied.head)]
    shape = spec.vocab_size, spec.embedding.num_inputs
    return untied if names[1] in tensors and not tensors.are_equal(names, shape) else spec


def _fit_context(spec: ModelSpec, backend: CpuBackend, wanted: int | None) -> int:
    capacity = backend.num_pages * backend.page_size
    if wanted is not None and wanted > capacity:
        size = format_size(backend.num_pages * backend.page_bytes)
        raise OptionError(
            f"max_context is {wanted}, but a KV cache of {size} holds {capacity} tokens"
        )
    return wanted or min(spec.max_context, capacity)
