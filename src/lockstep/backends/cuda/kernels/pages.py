"""Copies pages of the KV cache, in all layers at once."""

import triton
import triton.language as tl
from torch import Tensor

from lockstep.backends.cuda.kernels.launching import await_inputs, launch

_TILE = 4096


def copy_pages(cache: Tensor, pairs: Tensor, num_pairs: int) -> None:
    """Copies each pair's first page to its second. A later pair sees what an earlier one wrote."""
    size = cache.stride(1)
    grid = (triton.cdiv(size, _TILE), len(cache))
    launch(_copy_pages, grid, cache, pairs, num_pairs, cache.shape[1], size, _TILE)


@triton.jit(do_not_specialize=["num_pairs", "num_pages"])
def _copy_pages(
    cache: tl.tensor, pairs: tl.tensor, num_pairs: tl.tensor, num_pages: tl.tensor,
    size: tl.constexpr, tile: tl.constexpr,
) -> None:  # fmt: skip
    """One thread copies the same element of every page, which keeps the pairs in order."""
    await_inputs()
    places = tl.program_id(0) * tile + tl.arange(0, tile)
    cache += tl.program_id(1).to(tl.int64) * num_pages * size + places
    for pair in range(num_pairs):
        source = tl.load(pairs + 2 * pair).to(tl.int64)
        target = tl.load(pairs + 2 * pair + 1).to(tl.int64)
        tl.store(
            cache + target * size, tl.load(cache + source * size, places < size), places < size
        )
