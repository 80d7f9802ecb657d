"""Starts an engine on a back end, with the drafter that the `speculate` option names."""

import os
from collections.abc import Callable
from typing import NamedTuple

from lockstep import _native
from lockstep.backends.loaded import LoadedBackend
from lockstep.base.options import EngineOptions
from lockstep.base.sizes import format_size
from lockstep.engine.engine import Engine
from lockstep.engine.handle import EngineHandle
from lockstep.engine.plan import Backend
from lockstep.engine.speculation.policy import Drafter
from lockstep.engine.thread import EngineThread
from lockstep.loading.blueprint import Blueprint, read_blueprint
from lockstep.loading.drafters import load_drafter
from lockstep.loading.model import Capacity, Model, build_model, load_backend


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
    return load_blueprint(read_blueprint(name, options))


def load_blueprint(blueprint: Blueprint) -> Loaded:
    backend = load_backend(blueprint)
    model, options = build_model(blueprint, Capacity.of(backend)), blueprint.options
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
