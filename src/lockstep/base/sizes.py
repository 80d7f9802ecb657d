"""Parses and formats byte counts as people write them."""

import re

from lockstep.base.checks import shown
from lockstep.base.errors import OptionError

_PATTERN = re.compile(r"\s*(\d{1,18}(?:\.\d{1,18})?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(name: str, size: object) -> int:
    """Returns the bytes in an int, or in text like "2GiB" (powers of 1024) or "500 MB" (1000)."""
    if isinstance(size, int) and not isinstance(size, bool) and size >= 0:
        return size
    match = _PATTERN.fullmatch(size) if isinstance(size, str) else None
    if match is None:
        raise OptionError(f"{name} must be a size such as 2GiB or 500MB, not {shown(size)}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_size(num_bytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if num_bytes < 1024:
            return f"{num_bytes:.4g} {unit}"
        num_bytes /= 1024
    return f"{num_bytes:.4g} TiB"
