"""What a back end with weights tells of itself, beyond what the engine needs."""

from typing import Any, Protocol

from lockstep.engine.plan import Backend
from lockstep.models.spec import ModelSpec


class LoadedBackend(Backend, Protocol):
    """Its figures are those of all ranks together."""

    spec: ModelSpec
    arithmetic: dict[str, Any]  # everything of the back end's that changes the bits
    short_context: int  # the spec's
    weight_bytes: int
    page_bytes: int

    @property
    def kernels(self) -> str:
        """For people to read."""

    @property
    def why_lost(self) -> str | None:
        """Set once a rank has gone."""
