"""Loads a model onto GPUs, with a process for each further one. Run as a module, it is one."""

import os
import socket
import sys
import weakref
from multiprocessing.connection import Connection

from lockstep.backends.cpu.host import Host
from lockstep.backends.cuda.backend import CudaBackend
from lockstep.backends.cuda.kernels.launching import IS_INTERPRETED
from lockstep.backends.cuda.self_check import check_bits
from lockstep.backends.cuda.team import Team
from lockstep.backends.loaded import LoadedBackend
from lockstep.base.errors import LockstepError, ModelError
from lockstep.base.processes import Child, bind_to_parent
from lockstep.loading.blueprint import Blueprint, follow_recipe, loading
from lockstep.loading.rank_processes import kill_ranks, start_rank


def load_on_gpus(blueprint: Blueprint, beside: LoadedBackend | None) -> CudaBackend:
    """Gives rank 0. The others end when it is freed, or if the load fails."""
    size = blueprint.options.tp
    if size == 1:
        return _load(blueprint, Team(), beside)
    links: list[Connection] = []
    children: list[Child] = []
    team = Team(0, size, links)
    # It has no name, so nothing is left if this process is killed. It is never closed, since torch
    # opens it anew by its number for as long as any of its threads has the store.
    store = os.memfd_create("lockstep-ranks")
    end_all = weakref.finalize(team, kill_ranks, children)
    try:
        for rank in range(1, size):
            ours, theirs = socket.socketpair()
            links.append(Connection(ours.detach()))
            with theirs:
                files = [theirs.fileno(), store]
                children.append(start_rank(__name__, blueprint.recipe(), rank, files, team))
        team.connect(store)
        return _load(blueprint, team, beside)
    except BaseException as error:
        why = team.find_loss() if isinstance(error, EOFError | OSError | RuntimeError) else None
        end_all()
        if why:
            raise ModelError(why) from None
        raise


def _load(blueprint: Blueprint, team: Team, beside: LoadedBackend | None = None) -> CudaBackend:
    graph, tensors, options = blueprint.graph, blueprint.source.tensors, blueprint.options
    host = Host(graph, tensors, options) if blueprint.is_quantized else None
    backend = CudaBackend(graph, tensors, options, team, beside, host.pack if host else None)
    if team.rank == 0 and not (beside or IS_INTERPRETED):
        most_tokens = min(options.max_batch_tokens, options.max_context or graph.max_context)
        check_bits(backend, most_tokens, host.run if host and team.size == 1 else None)
    return backend


def _join(recipe: str, rank: str, link: str, store: str) -> CudaBackend:
    blueprint = follow_recipe(recipe)
    with loading(blueprint.name):
        team = Team(int(rank), blueprint.options.tp, [Connection(int(link))])
        team.connect(int(store))
        backend = _load(blueprint, team)
    blueprint.source.tensors.check_unchanged()
    return backend


if __name__ == "__main__":
    bind_to_parent()
    try:
        _join(*sys.argv[1:]).follow()
    except LockstepError as error:
        sys.exit(str(error))
