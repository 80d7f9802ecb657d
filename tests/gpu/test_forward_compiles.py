"""Every kernel of the forward pass compiles for an H100, at real shapes, to the code that is meant.

CI takes one launch of each kind. With LOCKSTEP_ALL_TILES=1, every tile and family is compiled.
"""

import os
import re

import pytest
import torch

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.kernels import attention, experts, matmul, pages, rope, rows
from support import gpu
from support.gpu_models import load_on_gpu

EVERY_TILE = os.environ.get("LOCKSTEP_ALL_TILES") == "1"
BF16, F16, F32, I32 = torch.bfloat16, torch.float16, torch.float32, torch.int32


def empty(*shape, dtype=F32):
    """Never touched, so it takes no memory."""
    return torch.empty(shape, dtype=dtype)


SCRATCH = matmul.Scratch(empty(1), empty(1, dtype=I32))
COLUMN = empty(8, 3, dtype=I32)[:, 1]


def product(num_outputs, depth, num_rows, gated=False, dtype=BF16):
    splits, width = tiles.count_splits(num_outputs, depth // 64), num_outputs // (1 + gated)
    values = empty(1, num_outputs, depth, dtype=dtype)
    weights = matmul.Weights(values, None, None, width, gated, splits)
    x, out = empty(1, depth, dtype=dtype), empty(1, width, dtype=dtype if gated else F32)
    after = ("silu", None) if gated else ("identity", out if num_outputs < depth else None)
    matmul.multiply(x, weights, out, num_rows, SCRATCH, *after)


def expert_product(num_rows):
    """gpt-oss-20b's first."""
    codes, exponents = empty(32, 5760, 1440, dtype=torch.uint8), empty(32, 23, 5760, dtype=I32)
    weights = matmul.Weights(codes, exponents, empty(32, 5760), 2880, True, 1)
    x, routes = empty(1, 2880, dtype=BF16), matmul.Routes(*[empty(32, 2048, dtype=I32)] * 2, 4)
    matmul.multiply(x, weights, x, 4 * num_rows, SCRATCH, "capped_silu", routes=routes)


def attend(head_size, window=None, sinks=None, dtype=F16):
    queries, cache = (
        empty(1, 32, head_size, dtype=dtype),
        empty(1, 2, 8, 16, head_size, dtype=dtype),
    )
    words, out = empty(8, dtype=I32), empty(1, 32 * head_size, dtype=BF16)
    batch = words, words, COLUMN
    attention.attend(queries, cache, sinks, *batch, out, SCRATCH, 0.1, window, head_size, 1)


def compiled(launch_all):
    with gpu.recorded_launches(run=False) as launches:
        launch_all()
    return [checked(kernel) for kernel in gpu.compile_for_sm90(launches)]


def checked(kernel):
    """What holds of every kernel of the forward pass."""
    before, waits, _ = kernel.ptx.partition("griddepcontrol.wait")
    assert waits, kernel.name
    assert not re.search(r"(ld|st|atom|cp\.async)\S*\.global", before), kernel.name
    assert not re.search(r"(atom|red)\.\S*f(16|32)", kernel.ptx), kernel.name
    assert "mma.sync" not in kernel.ptx, kernel.name
    for operand, meanwhile in products_from_registers(kernel):
        assert not [x for x in meanwhile if re.search(r"\b(BRA|EXIT)\b", x)], kernel.name
        assert not [x for x in meanwhile if operand & written_by(x)], kernel.name
    return kernel


def products_from_registers(kernel):
    """Each `wgmma`'s first operand, if in registers, and the code until all have been waited for.

    ptxas before CUDA 13.3 may overwrite such an operand while it is still being read.
    """
    for index, instruction in enumerate(code := kernel.instructions):
        if found := re.match(r"HGMMA\S* R\d+, R(\d+),", instruction):
            end = code.index("WARPGROUP.DEPBAR.LE gsb0, 0x0", index)
            yield {int(found[1]) + i for i in range(4)}, code[index + 1 : end]


def written_by(instruction):
    found = re.match(r"(?:@\S+ )?(\S+) (?:U?P\w, )?R(\d+)", instruction)
    if not found:
        return set()
    count = (
        4
        if re.search(r"\.128|LDSM", found[1])
        else 2
        if re.search(r"64|WIDE|CS2R", found[1])
        else 1
    )
    return {int(found[2]) + i for i in range(count)}


def test_products_and_attention_use_wgmma_and_wide_copies_and_keep_their_sums_in_registers():
    def launch_all():
        product(4096, 14336, 1)
        product(28672, 4096, 2048, gated=True)
        expert_product(1)
        attend(128)
        if EVERY_TILE:
            for num_rows in tiles.GRAPH_ROWS:
                product(4096, 14336, num_rows)
                product(28672, 4096, num_rows, gated=True)
                product(128256, 4096, num_rows)
                expert_product(num_rows)
            attend(64, 128, empty(32))

    kernels = compiled(launch_all)
    assert [any(products_from_registers(x)) for x in kernels[:4]] == [0, 0, 1, 1]
    assert "prefetch.global.L2" in kernels[0].ptx.partition("griddepcontrol.wait")[0]
    for kernel in kernels:
        assert "wgmma.mma_async" in kernel.ptx
        assert re.search(r"cp\.async\.c[ag]\.shared\.global .*, 0x10", kernel.ptx)
        # Some loads are still on their way while a product runs.
        assert re.search(r"cp\.async\.wait_group\s+[1-9]", kernel.ptx), kernel.name
        # Attention fills the registers. Triton 3.7 keeps four words on the stack, outside its loop.
        assert kernel.stack_bytes <= (16 if kernel.name.endswith("_attend") else 0), kernel[:4]
        from_first_to_last = re.search(r"HGMMA.*HGMMA", " ".join(kernel.instructions))[0]
        assert not re.search(r"\b(LDL|STL)", from_first_to_last), kernel.name


def test_the_other_kernels_compile_and_wait_for_their_inputs():
    def launch_all():
        x, narrow, angles = empty(1, 4096), empty(1, 4096, dtype=BF16), empty(1, 2, 64)
        rows.look_up(narrow, COLUMN, x, 1, 1.0)
        rows.normalize(x, empty(4096), None, 1e-5, None, narrow, 1)
        rope.compute_angles(COLUMN, empty(64), 1.0, angles, 1)
        stored = empty(1, 32, 128, dtype=F16), empty(1, 2, 8, 16, 128, dtype=F16)
        rope.rotate_and_store(empty(1, 6144), empty(2, 128), 1e-6, angles, COLUMN, *stored, 128, 1)
        routes, shares = (
            matmul.Routes(empty(32, dtype=I32), empty(32, 8, dtype=I32), 4),
            empty(1, 4),
        )
        experts.route(empty(1, 64), routes, shares, True, 1)
        experts.combine(x, shares, x, x, routes.counts, 1)
        pages.copy_pages(empty(2, 2, 2, 8, 16, 128, dtype=F16), routes.counts, 1)

    assert len(compiled(launch_all)) == 7


@pytest.mark.skipif(not EVERY_TILE, reason="slow to compile; set LOCKSTEP_ALL_TILES=1")
def test_fp32_weights_and_caches_and_the_widest_heads_compile():
    def launch_all():
        for num_rows in (1, 2048):
            product(768, 3072, num_rows, dtype=F32)
        for head_size in (64, 80, 128, 256):
            attend(head_size, dtype=F32)
        attend(256, 512)

    assert all("wgmma.mma_async" in kernel.ptx for kernel in compiled(launch_all))


@pytest.mark.skipif(not EVERY_TILE, reason="slow to compile; set LOCKSTEP_ALL_TILES=1")
@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        *[("gpt2", "float32"), ("gpt2-rescaled", "bfloat16"), ("imagegpt", "float16")],
        *[("neox", "float16"), ("qwen2-windowed", "bfloat16"), ("qwen3-moe-sparser", "bfloat16")],
        *[("gemma3", "bfloat16"), ("phi3-longrope", "bfloat16"), ("gpt-oss", "mxfp4")],
    ],
)
def test_each_family_compiles_as_it_is_launched(small_model, variant, dtype):
    _, backend = load_on_gpu(small_model(variant, dtype))
    ops = backend._runner._body._ops + backend._runner._tail._ops
    assert compiled(lambda: [op(1) for op in ops])


def test_no_kernel_is_compiled_anew_for_a_number_of_rows():
    with gpu.recorded_launches(run=False) as launches:
        for num_rows in (1, 2, 3, 16):
            product(4096, 4096, num_rows)
            rows.normalize(empty(1, 64), empty(64), None, 1e-5, None, empty(1, 64), num_rows)
    assert len(launches) == 2
