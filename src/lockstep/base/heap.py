"""Gives freed memory back to the system. glibc would keep it, in an arena for each thread."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SLACK_BYTES = 4 << 20

# Other C libraries lack both.
_malloc_trim, _mallopt = (
    getattr(ctypes.CDLL(None), name, lambda *_: None) for name in ("malloc_trim", "mallopt")
)


def trim() -> None:
    """Returns the free pages between allocations, and those at the end of the main arena."""
    _malloc_trim(0)


def limit_slack() -> None:
    """Keeps the free end of each other arena small. `trim` misses it, and it grows to 64 MiB."""
    _mallopt(_M_TRIM_THRESHOLD, _SLACK_BYTES)
    _mallopt(_M_MMAP_THRESHOLD, _SLACK_BYTES)
