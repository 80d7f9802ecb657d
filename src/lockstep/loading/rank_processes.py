"""The processes of a model's further ranks, on any device."""

import weakref
from typing import Protocol

from lockstep.base.processes import Child


class _Team(Protocol):
    def abandon(self, why: str) -> None: ...


def start_rank(module: str, recipe: str, rank: int, files: list[int], team: _Team) -> Child:
    """Its arguments are the recipe, the rank and the descriptors. Its end abandons the team."""
    leader = weakref.ref(team)

    def on_exit(how: str) -> None:
        if alive := leader():
            alive.abandon(f"rank {rank} {how}")

    arguments = [recipe, *map(str, (rank, *files))]
    return Child(module, arguments, on_exit, descriptors=files, is_quiet=True)


def kill_ranks(children: list[Child]) -> None:
    for child in children:
        child.kill()
