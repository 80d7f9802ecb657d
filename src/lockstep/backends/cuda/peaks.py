"""Measures what the card can do at best."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import triton.testing

from lockstep.backends.cuda.kernels.launching import IS_INTERPRETED

_SIZE = 8192


class Peaks(NamedTuple):
    """The multiplications are those of cuBLAS, on square matrices."""

    bytes_per_second: float  # the memory's clock rate times its width, which nothing can exceed
    float_multiplies_per_second: float
    bfloat_multiplies_per_second: float
    integer_multiplies_per_second: float


@functools.cache
def measure_peaks() -> Peaks | None:
    """Returns None in the interpreter."""
    if IS_INTERPRETED:
        return None

    def rate(multiply: Callable[..., object], dtype: torch.dtype, size: int = _SIZE) -> float:
        a, b = (torch.randn(2, size, size, device="cuda") * 30).to(dtype)
        milliseconds: float = triton.testing.do_bench(
            lambda: multiply(a, b.T), return_mode="median"
        )
        return size**3 / milliseconds * 1000

    return Peaks(
        triton.testing.get_dram_gbps() * 1e9,
        rate(torch.mm, torch.float32, _SIZE // 2),
        rate(torch.mm, torch.bfloat16),
        rate(torch._int_mm, torch.int8),
    )
