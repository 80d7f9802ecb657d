"""Starts a model whose engine is in a worker process. This process loads no weights."""

import contextlib
import os
from dataclasses import replace

from lockstep.base.options import EngineOptions, MemoryShare
from lockstep.loading.blueprint import read_blueprint
from lockstep.loading.model import build_model
from lockstep.loading.starting import Started
from lockstep.runtime.workers.dispatch import Dispatcher
from lockstep.runtime.workers.process import WorkerProcess
from lockstep.runtime.workers.supervisor import Supervisor


def start_in_worker(
    name: str | os.PathLike[str], options: EngineOptions, step_timeout: int, num_engines: int = 1
) -> Started:
    """Starts one of `num_engines` engines that share this machine's memory."""
    spare = [WorkerProcess(step_timeout)]  # it imports while the files are read

    async def start(recipe: str) -> WorkerProcess:
        worker = spare.pop() if spare else WorkerProcess(step_timeout)
        worker.load(recipe)
        return worker

    with contextlib.ExitStack() as undo:
        undo.callback(spare[0].kill)
        blueprint = replace(read_blueprint(name, options), memory_share=MemoryShare(num_engines))
        supervisor = Supervisor({"the engine's process": start}, blueprint, Dispatcher())
        undo.callback(supervisor.close)
        ready = supervisor.ready.result()
        model = build_model(blueprint, ready.capacity)
        undo.pop_all()
    return Started(model, supervisor, ready.facts)
