"""Starts a model whose engine is in a worker process. This process loads no weights."""

import os
from dataclasses import replace

from lockstep.base.errors import BackendLostError, ModelError
from lockstep.base.options import EngineOptions, MemoryShare
from lockstep.loading.blueprint import read_blueprint
from lockstep.loading.model import build_model
from lockstep.loading.starting import Started
from lockstep.runtime.workers.process import WorkerProcess
from lockstep.runtime.workers.supervisor import Alarm, Supervisor


def start_in_worker(
    name: str | os.PathLike[str], options: EngineOptions, step_timeout: int, num_engines: int = 1
) -> Started:
    """Starts one of `num_engines` engines that share this machine's memory."""
    alarm = Alarm()
    worker = WorkerProcess(step_timeout, alarm.ring)  # it imports while the files are read
    try:
        blueprint = replace(read_blueprint(name, options), memory_share=MemoryShare(num_engines))
        worker.load(blueprint.recipe())
        while (ready := worker.ready) is None:
            alarm.wait(worker, has_order=False)
            list(worker.receive())
        capacity = ready.capacity
        model = build_model(blueprint, capacity)
    except BaseException as error:
        worker.kill()
        if isinstance(error, BackendLostError):
            raise ModelError(f"the process that was loading {name} {error}") from None
        raise
    again = blueprint.recipe_for_successor(capacity.num_pages * capacity.page_bytes)
    return Started(model, Supervisor(worker, alarm, again, step_timeout), ready.facts)
