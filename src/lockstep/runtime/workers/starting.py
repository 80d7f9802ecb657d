"""Starts a model whose engine is in a worker process. This process loads no weights."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace

from lockstep.base.options import EngineOptions, MemoryShare
from lockstep.loading.blueprint import Blueprint, read_blueprint
from lockstep.loading.model import build_model
from lockstep.loading.starting import Started
from lockstep.runtime.workers.dispatch import Dispatcher
from lockstep.runtime.workers.process import WorkerProcess
from lockstep.runtime.workers.supervisor import Supervisor


def start_in_worker(
    name: str | os.PathLike[str],
    options: EngineOptions,
    step_timeout: int,
    num_engines: int = 1,
    meanwhile: Callable[[], object] = lambda: None,
) -> Started:
    """Starts one of `num_engines` engines that share this machine's memory."""
    share = MemoryShare(num_engines)
    return start_blueprint_in_worker(
        lambda: replace(read_blueprint(name, options), memory_share=share), step_timeout, meanwhile
    )


def start_blueprint_in_worker(
    read: Callable[[], Blueprint], step_timeout: int, meanwhile: Callable[[], object] = lambda: None
) -> Started:
    """Calls `meanwhile` while the worker loads."""
    spare = [WorkerProcess(step_timeout)]  # it imports while the files are read

    async def start(recipe: str) -> WorkerProcess:
        worker = spare.pop() if spare else WorkerProcess(step_timeout)
        worker.load(recipe)
        return worker

    with contextlib.ExitStack() as undo:
        undo.callback(spare[0].kill)
        blueprint = read()
        supervisor = Supervisor({"the engine's process": start}, blueprint, Dispatcher())
        undo.callback(supervisor.close)
        meanwhile()
        ready = supervisor.ready.result()
        model = build_model(blueprint, ready.capacity)
        undo.pop_all()
    return Started(model, supervisor, ready.facts)
