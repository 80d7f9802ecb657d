"""A LoRA adapter as a request carries it. To the engine it is only a digest."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Factors(NamedTuple):
    """A module's output gains `b @ a @ x`. Both are rows of f32, and `b` includes the scale."""

    rank: int
    a: bytes
    b: bytes


@dataclass(frozen=True, eq=False)
class Adapter:
    """Workers and back ends keep their copies for as long as a name or a request holds this."""

    digest: str  # of the modules
    modules: dict[str, Factors] = field(repr=False)
