"""Starts a model whose engines are replicas on Ray Serve. This process loads no weights."""

import contextlib

from lockstep.base.options import EngineOptions
from lockstep.integrations.ray.cluster import LOCAL, connect
from lockstep.integrations.ray.placing import place, read_for_ray
from lockstep.integrations.ray.supervisor import ReplicaSupervisor
from lockstep.loading.model import build_model
from lockstep.loading.starting import Started


def start_on_ray(
    name: str, options: EngineOptions, address: str, num_replicas: int, step_timeout: int
) -> Started:
    blueprint = read_for_ray(name, options)
    with contextlib.ExitStack() as stack:
        stack.enter_context(connect(address))
        from lockstep.integrations.ray.deployment import deploy

        placed, num_cpus = place(blueprint, address, num_replicas)
        applications = stack.enter_context(deploy(num_replicas, num_cpus, step_timeout))
        starters = [application.start for application in applications]
        engine = ReplicaSupervisor(starters, placed, on_close=stack.pop_all().close)
        stack.callback(engine.close)
        ready = engine.ready.result()
        model = build_model(blueprint, ready.capacity)
        stack.pop_all()
    where = "a local Ray instance" if address == LOCAL else f"the Ray cluster at {address}"
    return Started(
        model, engine, {"replicas": f"{num_replicas} on {where}, each as below", **ready.facts}
    )
