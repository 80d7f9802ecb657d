"""How every kernel of the forward pass is launched.

No kernel may be specialised on the batch: its sizes are constants of the model, and a count of rows
is listed in `do_not_specialize` or read from the device.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language import target_info
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from lockstep.backends.cuda import tiles

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
IS_COMPILED = tl.constexpr(not IS_INTERPRETED)
# Every rounding is the one in the source, and denormals are kept.
IEEE = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    is_early = tiles.LAUNCHES_EARLY and tiles.CARD.capability >= 90
    kernel[grid](*arguments, **options, **IEEE, launch_pdl=is_early)


@triton.jit
def await_inputs() -> None:
    """Waits for the kernel before, which may still run. It must precede any load or store."""
    if IS_COMPILED:  # noqa: SIM102, since the interpreter has no target
        if target_info.cuda_capability_geq(9):
            gdc_wait()
            gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Asks the L2 cache to fetch those addresses, which changes no result."""
    if IS_COMPILED:
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [addresses.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:
        return tl.dot(a, b, sums, input_precision="tf32x3")
    else:  # noqa: RET505, since Triton compiles what follows a return
        return tl.dot(a, b, sums)


@triton.jit
def settled(sums: tl.tensor) -> tl.tensor:
    """Waits for the product that gave `sums`, by using them. Loads still run ahead.

    It is for a product whose first operand is in registers, which ptxas before CUDA 13.3 may
    overwrite while a `wgmma` still reads them.
    """
    if IS_COMPILED:
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, True, 1)
    return sums
