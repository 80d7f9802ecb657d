"""Loads a model: its tokenizer, template and defaults, its back end, and their fingerprint."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from lockstep.backends.cpu.backend import CpuBackend
from lockstep.backends.loaded import LoadedBackend, cache_layout
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import OptionError, RequestError
from lockstep.base.options import EngineOptions
from lockstep.base.sizes import format_size
from lockstep.engine.adapter import Adapter
from lockstep.engine.memory.layout import CacheLayout
from lockstep.graph.graph import Graph
from lockstep.graph.memory import join_groups, recurrent_layers
from lockstep.loading.adapters import Targets
from lockstep.loading.blueprint import Blueprint, loading, read_blueprint
from lockstep.loading.embedders import Embedder
from lockstep.loading.fingerprints import settle_fingerprint, with_adapter
from lockstep.loading.ranks import start_ranks
from lockstep.loading.vision import Sight
from lockstep.media.modalities import Modalities
from lockstep.text.prompts.chat import ChatTemplate
from lockstep.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Model:
    """Everything that a request is checked against and filled in from."""

    vocab_size: int
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    eos_token_ids: tuple[int, ...]
    sampling_defaults: dict[str, Any]
    # The model's own, or the one that was asked for. An answer may depend on this, so it must not
    # follow the free memory.
    full_context: int
    cache: CacheLayout
    fingerprint: str
    commit: str | None  # on the hub
    is_scripted: bool = False  # a script or a function stands in for the weights
    modalities: Modalities = field(default_factory=Modalities)
    embedder: Embedder | None = None  # if it gives vectors, and no tokens
    # What new weights must match, and what they are loaded with.
    shapes: tuple[tuple[int, int], ...] = ()
    options: EngineOptions = field(default_factory=EngineOptions)
    sight: Sight = field(default_factory=Sight)
    targets: Targets = field(default_factory=lambda: Targets({}))
    adapters: dict[str, Adapter] = field(default_factory=dict)  # by name; see `Versions`
    adapter: Adapter | None = None  # which all of its requests have

    def adapted(self, adapter: Adapter) -> Self:
        """Returns the model as a request with that adapter sees it."""
        if not self.targets.suit(adapter):
            raise RequestError("the adapter does not suit the weights that were loaded after it")
        fingerprint = with_adapter(self.fingerprint, adapter.digest)
        return replace(self, fingerprint=fingerprint, adapter=adapter)

    @cached_property
    def max_context(self) -> int:
        """Returns how much of the context the KV cache holds. A longer request is refused."""
        return min(self.full_context, self.cache.max_tokens)

    @property
    def cache_limit(self) -> str:
        """Returns the end of a CacheTooSmallError's message."""
        return (
            f"the KV cache holds only {self.max_context} tokens of the context's "
            f"{self.full_context}; raise --kv-cache-size, or give --max-context {self.max_context}"
        )

    @property
    def job(self) -> str:
        """Says what the model does, for people to read."""
        if self.embedder is None:
            return "generates text"
        return "reranks" if self.embedder.is_reranker else "gives embeddings"

    def named_id(self, name: str) -> int | None:
        """Returns the id of the tokenizer's `bos_token`, `eos_token` or the like."""
        text = self.tokenizer.named_tokens.get(name)
        return None if text is None else self.tokenizer.piece_id(text)

    @property
    def end_of_text_id(self) -> int | None:
        """Returns one id, for clients that know of no more: the tokenizer's, or else the lowest."""
        named = self.named_id("eos_token")
        return named if named in self.eos_token_ids else min(self.eos_token_ids, default=None)


class Capacity(NamedTuple):
    """What a `Model` takes from its back end, which may be in another process."""

    arithmetic: dict[str, Any]
    page_size: int
    num_pages: int
    page_bytes: int
    num_states: int = 0

    @classmethod
    def of(cls, backend: LoadedBackend) -> Self:
        size, count, num_states = (
            backend.cache.page_size,
            backend.cache.num_pages,
            backend.cache.num_states,
        )
        return cls(backend.arithmetic, size, count, backend.page_bytes, num_states)


def load(
    model: str | os.PathLike[str],
    options: EngineOptions,
    beside: LoadedBackend | None = None,
    modalities: Modalities | None = None,
) -> tuple[Model, LoadedBackend]:
    """Loads a model. One that is `beside` another shares its threads and its page tables."""
    blueprint = read_blueprint(model, options, modalities, is_draft=beside is not None)
    if beside:
        if blueprint.graph.pool:
            raise OptionError(f"{model} gives vectors, so it cannot draft")
        if recurrent_layers(blueprint.graph) and not beside.cache.num_states:
            raise OptionError(f"{model} has recurrent layers, so it drafts only for such models")
        blueprint = replace(blueprint, graph=join_groups(blueprint.graph, beside.cache.windows))
    backend = load_backend(blueprint, beside)
    return build_model(blueprint, Capacity.of(backend)), backend


def load_backend(blueprint: Blueprint, beside: LoadedBackend | None = None) -> LoadedBackend:
    with loading(blueprint.name):
        if blueprint.options.device == "cuda":
            from lockstep.loading.cuda_ranks import load_on_gpus  # the only way to torch and Triton

            backend: LoadedBackend = load_on_gpus(blueprint, beside)
        else:
            assert beside is None or isinstance(beside, CpuBackend)
            backend = _load_on_cpu(blueprint, beside)
    blueprint.source.check_weights(DiskCache())
    return backend


def _load_on_cpu(blueprint: Blueprint, beside: CpuBackend | None) -> CpuBackend:
    tensors, options, share = blueprint.source.tensors, blueprint.options, blueprint.memory_share
    with start_ranks(blueprint) as team:
        return CpuBackend(blueprint.graph, tensors, options, DiskCache(), team, share, beside)


def build_model(blueprint: Blueprint, capacity: Capacity) -> Model:
    source, graph, options = blueprint.source, blueprint.graph, blueprint.options
    cache = cache_layout(graph, options, capacity.page_size)
    cache = cache._replace(num_pages=capacity.num_pages, num_states=capacity.num_states)
    if options.max_context is not None and options.max_context > cache.max_tokens:
        size = format_size(capacity.num_pages * capacity.page_bytes)
        raise OptionError(
            f"max_context is {options.max_context}, "
            f"but a KV cache of {size} holds {cache.max_tokens} tokens"
        )
    return Model(
        vocab_size=graph.vocab_size,
        tokenizer=source.tokenizer,
        chat_template=source.build_template(options),
        eos_token_ids=source.eos_token_ids,
        sampling_defaults=source.sampling_defaults,
        full_context=options.max_context or graph.max_context,
        cache=cache,
        fingerprint=settle_fingerprint(blueprint.identity(capacity.arithmetic), options),
        commit=blueprint.commit,
        modalities=source.modalities,
        embedder=source.embedder,
        shapes=shapes_of(graph),
        targets=Targets.of(graph),
        adapters=blueprint.adapters,
        options=replace(options, kv_cache_size=capacity.num_pages * capacity.page_bytes),
        sight=source.sight,
    )


def shapes_of(graph: Graph) -> tuple[tuple[int, int], ...]:
    """Returns each matrix's shape in the order of use, whatever its name and its format."""
    return tuple((x.num_kept, x.num_inputs) for op in graph.ops for x in op.matrices)
