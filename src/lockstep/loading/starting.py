"""Starts an engine on a back end, with the drafter that the `speculate` option names."""

import os
from collections.abc import Callable
from typing import NamedTuple

from lockstep import _native
from lockstep.backends.cpu.backend import CpuBackend
from lockstep.backends.loaded import LoadedBackend
from lockstep.base import machine
from lockstep.base.errors import OptionError
from lockstep.base.options import EngineOptions
from lockstep.base.sizes import format_size
from lockstep.engine.engine import Engine
from lockstep.engine.handle import EngineHandle
from lockstep.engine.plan import Backend
from lockstep.engine.speculation.draft_model import DraftModel
from lockstep.engine.speculation.lookup import PromptLookup
from lockstep.engine.speculation.own_copy import Copy, OwnCopy, Run
from lockstep.engine.speculation.policy import Drafter
from lockstep.engine.thread import EngineThread
from lockstep.loading.model import Model, load

_LEAST_BYTES_TO_COPY = 128 << 20  # with fewer, a step waits for other things than its weights
_COPY_BITS = 4.6  # for a weight, with the head's 8 and a round's fixed costs
_PATIENCE = 8  # steps of a long answer, after which it is likely to repay building the copy


class Loaded(NamedTuple):
    """A model, and what runs it."""

    model: Model
    backend: Backend
    drafter: Drafter | None
    facts: dict[str, str]  # about the back end, for people to read


class Started(NamedTuple):
    """A model, and the way to its engine."""

    model: Model
    engine: EngineHandle
    facts: dict[str, str]


def load_weights(name: str | os.PathLike[str], options: EngineOptions) -> Loaded:
    model, backend = load(name, options)
    drafter = load_drafter(model, backend, options)
    return Loaded(model, backend, drafter, describe_backend(backend, options))


def describe_backend(backend: LoadedBackend, options: EngineOptions) -> dict[str, str]:
    weights = format_size(backend.weight_bytes)
    cache = format_size(backend.cache.num_pages * backend.page_bytes)
    return {
        "kernels": backend.kernels + (f" in {options.tp} ranks" if options.tp > 1 else ""),
        "memory": f"{weights} of weights, and up to {cache} of KV cache "
        f"for {backend.cache.count_tokens(backend.cache.num_pages)} tokens",
    }


def make_engine(backend: Backend, options: EngineOptions, drafter: Drafter | None) -> Engine:
    return Engine(backend, options.max_batch_tokens, options.prefix_cache, drafter)


def start_engine(backend: Backend, options: EngineOptions, drafter: Drafter | None) -> EngineThread:
    with _native.StandardFloatMode():  # the thread inherits it, and sums beam scores in Python
        return EngineThread(make_engine(backend, options, drafter))


def start_here(load: Callable[[EngineOptions], Loaded], options: EngineOptions) -> Started:
    """Starts the engine on a thread of this process."""
    loaded = load(options)
    return Started(
        loaded.model, start_engine(loaded.backend, options, loaded.drafter), loaded.facts
    )


def load_drafter(model: Model, backend: LoadedBackend, options: EngineOptions) -> Drafter | None:
    if options.draft_model:
        return _load_draft_model(options.draft_model, model, backend, options)
    if options.speculate == "self":
        if not (copy := own_copy(backend)):
            raise OptionError(
                "speculate self needs weights in floats, on the CPU's vector kernels, with no tp"
            )
        return OwnCopy(copy._replace(patience=0))
    # A GPU gains more from computing a step ahead, which it cannot do beside drafts.
    if options.speculate == "off" or (options.device == "cuda" and not options.speculate):
        return None
    is_large = backend.weight_bytes >= _LEAST_BYTES_TO_COPY
    return OwnCopy(copy) if is_large and (copy := own_copy(backend)) else PromptLookup()


def own_copy(backend: LoadedBackend) -> Copy | None:
    if not isinstance(backend, CpuBackend) or not (copy := backend.copy):
        return None
    share = _COPY_BITS / (32 if backend.weight_format is _native.Format.f32 else 16)
    # The KV cache takes its memory only as it fills.
    needed = share * backend.weight_bytes + backend.cache.num_pages * backend.page_bytes

    def build() -> Run:
        if needed > machine.available_memory():
            raise MemoryError
        return copy.build().run

    patience = _PATIENCE * backend.weight_bytes / backend.step_bytes
    return Copy(build, share, backend.token_bytes / backend.step_bytes, patience)


def _load_draft_model(
    name: str, model: Model, backend: LoadedBackend, options: EngineOptions
) -> Drafter:
    # No answer depends on the draft model's arithmetic, so it gets the fastest.
    own = EngineOptions(
        device=options.device,
        quantize="q8" if options.device == "cpu" else None,
        max_batch_tokens=options.max_batch_tokens,
        generation_config=False,
        speculate="off",
    )
    small, small_backend = load(name, own, backend, model.modalities)
    vocabulary = range(model.vocab_size)
    if small.vocab_size != len(vocabulary) or (
        small.tokenizer.digest != model.tokenizer.digest
        and any(small.tokenizer.piece(id) != model.tokenizer.piece(id) for id in vocabulary)
    ):
        raise OptionError(f"{name} cannot draft for this model: their vocabularies differ")
    share = small_backend.weight_bytes / backend.weight_bytes
    return DraftModel(small_backend, small_backend.graph.max_context, round_cost=share)
