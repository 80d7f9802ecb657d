"""Starts the other ranks of a tensor-parallel model. Run as a module, it is one of them."""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterator

from lockstep import _native
from lockstep.backends.cpu.backend import CpuBackend
from lockstep.backends.cpu.team import Team
from lockstep.base import machine
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import LockstepError, ModelError
from lockstep.base.processes import Child, bind_to_parent
from lockstep.loading.blueprint import Blueprint, follow_recipe, loading
from lockstep.loading.rank_processes import kill_ranks, start_rank


@contextlib.contextmanager
def start_ranks(blueprint: Blueprint) -> Iterator[Team]:
    """Gives rank 0's team, to load in. The others end when it is freed, or if the load fails."""
    options = blueprint.options
    if options.tp == 1:
        yield Team()
        return
    recipe = blueprint.recipe(threads=options.threads or machine.default_num_threads())
    children: list[Child] = []
    # It has no name, so it is gone with the last process that maps it.
    with os.fdopen(os.memfd_create("lockstep-ranks"), "wb") as memory:
        memory.truncate(_native.RankGroup.BYTES)
        team = Team(0, options.tp, memory.fileno())
        end_all = weakref.finalize(team, kill_ranks, children)
        try:
            files, others = [memory.fileno()], range(1, options.tp)
            children += (start_rank(__name__, recipe, rank, files, team) for rank in others)
            yield team
        except BaseException as error:
            why = team.why_lost
            end_all()
            if why and isinstance(error, RuntimeError):
                raise ModelError(why) from None
            raise


def _load(recipe: str, rank: str, memory: str) -> CpuBackend:
    blueprint = follow_recipe(recipe)
    options, tensors, share = blueprint.options, blueprint.source.tensors, blueprint.memory_share
    with loading(blueprint.name):
        team = Team(int(rank), options.tp, int(memory))
        backend = CpuBackend(blueprint.graph, tensors, options, DiskCache(), team, share)
    tensors.check_unchanged()
    return backend


if __name__ == "__main__":
    bind_to_parent()
    try:
        _load(*sys.argv[1:]).follow()
    except LockstepError as error:
        sys.exit(str(error))
