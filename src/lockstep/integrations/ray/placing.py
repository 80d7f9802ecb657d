"""Prepares an engine to run on another node: its CPUs, its memory and absolute paths."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lockstep.base.errors import OptionError
from lockstep.base.machine import default_num_threads
from lockstep.base.options import MAX_THREADS, EngineOptions, MemoryShare
from lockstep.integrations.ray.cluster import LOCAL
from lockstep.loading.blueprint import Blueprint, read_blueprint


def read_for_ray(model: str, options: EngineOptions) -> Blueprint:
    """Reads and checks the model before connecting, so that a refusal need not wait for Ray."""
    if options.device == "cuda":
        raise OptionError("--ray gives its replicas no GPU, so leave out --device cuda")
    if options.lora:
        raise OptionError("replicas on Ray take no LoRA adapters, so leave out --ray or --lora")
    return read_blueprint(model, options)


def place(blueprint: Blueprint, address: str, num_engines: int) -> tuple[Blueprint, int]:
    """Returns each engine's blueprint and the CPUs to reserve for it. Ray must be connected.

    Nothing else runs on a local instance, so nothing is reserved there.
    """
    import ray

    options = blueprint.options
    if address == LOCAL:
        nodes = [default_num_threads()]
    else:
        nodes = [int(x["Resources"].get("CPU", 0)) for x in ray.nodes() if x["Alive"]]  # type: ignore[no-untyped-call]
    threads = options.threads or max(options.tp, largest_share(nodes, num_engines))
    share = MemoryShare(
        num_engines if address == LOCAL else most_on_a_node(nodes, num_engines, threads)
    )
    # A node may have cached another commit.
    options = replace(options, threads=threads, revision=blueprint.commit)
    if options.draft_model:
        options = replace(options, speculate=_absolute(options.draft_model))
    placed = replace(blueprint, name=_absolute(blueprint.name), options=options, memory_share=share)
    return placed, 0 if address == LOCAL else threads


def largest_share(cpus_of_nodes: Sequence[int], num_engines: int) -> int:
    """Returns the most CPUs that every engine can have within one node, and at least 1."""
    sizes = range(min(max(cpus_of_nodes, default=1), MAX_THREADS), 1, -1)
    return next((x for x in sizes if sum(n // x for n in cpus_of_nodes) >= num_engines), 1)


def most_on_a_node(cpus_of_nodes: Sequence[int], num_engines: int, threads: int) -> int:
    """Returns how many engines Ray may put on one node, now or after a loss."""
    return max(1, min(num_engines, max(cpus_of_nodes, default=0) // threads))


def _absolute(model: str) -> str:
    """Makes a local path absolute, and leaves a hub id as it is."""
    path = Path(model).expanduser()
    is_here = path.exists() or Path(str(path).rpartition(":")[0] or path).exists()  # FOLDER:TAG
    return str(path.absolute()) if is_here else model
