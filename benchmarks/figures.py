"""How the benchmarks write a figure that was measured several times."""

from collections.abc import Sequence
from statistics import median


def spread(values: Sequence[float], digits: int = 2, unit: str = "") -> str:
    """The median, and then the lowest and the highest."""
    low, middle, high = (f"{x:.{digits}f}" for x in (min(values), median(values), max(values)))
    return f"{middle}{unit and ' '}{unit} ({low} to {high})"
