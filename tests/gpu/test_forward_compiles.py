"""Every kernel of the forward pass compiles for an H100, at real shapes.

The code is read only for what would change a result. Its speed is for the benchmarks to judge.
CI takes one launch of each kind. With LOCKSTEP_ALL_TILES=1, every tile and family is compiled.
"""

import os
import re

import pytest
import torch
import triton

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.kernels import attention, experts, matmul, pages, recurrent, rope, rows
from lockstep.graph.ops import ScanHeads
from support import gpu
from support.gpu_models import load_on_gpu

EVERY_TILE = os.environ.get("LOCKSTEP_ALL_TILES") == "1"
PTXAS = tuple(map(int, triton.knobs.nvidia.ptxas.version.split(".")))
BF16, F16, F32, I32 = torch.bfloat16, torch.float16, torch.float32, torch.int32


def empty(*shape, dtype=F32):
    """Returns a tensor that is never touched, and so takes no memory."""
    return torch.empty(shape, dtype=dtype)


COLUMN = empty(8, 4, dtype=I32)[:, 1]


def product(num_outputs, depth, num_rows, gated=False, dtype=BF16):
    width = num_outputs // 2 if gated else num_outputs
    values = empty(1, num_outputs, depth, dtype=dtype)
    weights = matmul.Weights(values, None, None, width, gated)
    x, out = empty(1, depth, dtype=dtype), empty(1, width, dtype=dtype if gated else F32)
    after = ("silu", None) if gated else ("identity", out if num_outputs < depth else None)
    matmul.multiply(x, weights, out, num_rows, *after)


def expert_product(num_rows):
    """Launches the first product of gpt-oss-20b's experts."""
    codes, exponents = empty(32, 5760, 360, dtype=I32), empty(32, 23, 5760, dtype=I32)
    weights = matmul.Weights(codes, exponents, empty(32, 5760), 2880, True)
    x, routes = empty(1, 2880, dtype=BF16), matmul.Routes(*[empty(32, 2048, dtype=I32)] * 2, 4)
    matmul.multiply(x, weights, x, 4 * num_rows, "capped_silu", routes=routes)


def attend(head_size, window=None, sinks=None, dtype=F16):
    queries, cache = (
        empty(1, 32, head_size, dtype=dtype),
        empty(1, 2, 8, 16, head_size, dtype=dtype),
    )
    words, out = empty(8, dtype=I32), empty(1, 32 * head_size, dtype=BF16)
    attention.attend(queries, cache, sinks, words, words, out, empty(1), 0.1, window, head_size, 99)


def compiled(launch_all):
    with gpu.recorded_launches(run=False) as launches:
        launch_all()
    return [checked(kernel) for kernel in gpu.compile_for_sm90(launches)]


def checked(kernel):
    """Checks what any kernel of the forward pass needs in order to give the right bits."""
    before, waits, _ = kernel.ptx.partition("griddepcontrol.wait")
    assert waits, kernel.name
    # Triton takes one that only bounds inner loops for unused, which the interpreter cannot show.
    assert kernel.carried[1] >= kernel.carried[0], kernel.name
    assert not re.search(r"(ld|st|atom|cp\.async)\S*\.global", before), kernel.name
    assert not re.search(r"(atom|red)\.\S*f(16|32)", kernel.ptx), kernel.name
    assert not (PTXAS < (13, 3) and endangers_an_operand(kernel.instructions)), kernel.name
    return kernel


def endangers_an_operand(code):
    """Returns whether a `wgmma`'s first operand is in registers that may change as it is read."""
    for index, instruction in enumerate(code):
        if found := re.match(r"HGMMA\S* R\d+, R(\d+),", instruction):
            operand = {int(found[1]) + i for i in range(4)}
            for later in code[index + 1 :]:
                if re.match(r"WARPGROUP\.DEPBAR.* 0x0$", later):
                    break
                if re.search(r"\b(BRA|EXIT)\b", later) or operand & written_by(later):
                    return True
    return False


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


def test_an_endangered_operand_is_found():
    multiply = "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0"
    wait = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
    for harm in ("MOV R11, R2", "@P0 LDS.128 R5, [R3]", "@P1 BRA `(.L_x_1)"):
        assert endangers_an_operand([multiply, harm, wait])
        assert not endangers_an_operand([multiply, "MOV R12, R2", wait, harm])


def test_products_and_attention_compile_and_no_product_reorders_its_depth():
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

    # With `mma.sync`, Triton may take widened weights in another order along the depth.
    widening = [x for x in compiled(launch_all) if "mul.rn.bf16x2" in x.ptx]
    assert {("wgmma" in x.ptx, "mma.sync" in x.ptx) for x in widening} == {(True, False)}


def test_the_other_kernels_compile_and_wait_for_their_inputs():
    def launch_all():
        x, narrow, angles = empty(1, 4096), empty(1, 4096, dtype=BF16), empty(1, 2, 64)
        rows.look_up(narrow, COLUMN, x, 1, 1.0)
        rows.normalize(x, empty(4096), None, 1e-5, None, narrow, 1)
        rows.scale(x, 0.5, x, x, 1)
        rows.scale(x, 1.0, None, narrow, 1, x, "sigmoid")
        words, states, qkv = empty(8, dtype=I32), empty(2, 1 << 20), empty(1, 8192)
        recurrent.convolve(qkv, empty(5, 8192), "silu", qkv, words, words, COLUMN, states, 0, 1)
        heads = ScanHeads(16, 32, 128, 128, False), range(32)
        recurrent.scan(qkv, empty(1, 64), empty(2, 32), *heads, x, words, words, states, 0, 1)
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

    assert len(compiled(launch_all)) == 12


@pytest.mark.skipif(not EVERY_TILE, reason="slow to compile; set LOCKSTEP_ALL_TILES=1")
def test_fp32_weights_and_caches_and_the_widest_heads_compile():
    def launch_all():
        for num_rows in (1, 2048):
            product(768, 3072, num_rows, dtype=F32)
        for head_size in (64, 80, 128, 256):
            attend(head_size, dtype=F32)
        attend(256, 512)
        attend(512)
        attend(576)

    assert len(compiled(launch_all)) == 22


@pytest.mark.skipif(not EVERY_TILE, reason="slow to compile; set LOCKSTEP_ALL_TILES=1")
@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        *[("gpt2", "float32"), ("gpt2-rescaled", "bfloat16"), ("imagegpt", "float16")],
        *[("neox", "float16"), ("qwen2-windowed", "bfloat16"), ("qwen3-moe-sparser", "bfloat16")],
        *[("gemma3", "bfloat16"), ("phi3-longrope", "bfloat16"), ("gpt-oss", "mxfp4")],
        *[("granite-moe", "bfloat16"), ("qwen3-next", "bfloat16")],
        *[("gemma4", "bfloat16"), ("gemma4-moe", "bfloat16")],
        *[("lfm2-moe", "bfloat16"), ("lfm3", "bfloat16"), ("nemotron-moe", "bfloat16")],
        *[("glm4-moe-lite", "bfloat16"), ("qwen4-exp", "bfloat16"), ("ministral3", "bfloat16")],
    ],
)
def test_each_family_compiles_as_it_is_launched(small_model, variant, dtype):
    _, backend = load_on_gpu(small_model(variant, dtype))
    launches = backend._runner._body._launches + backend._runner._tail._launches
    assert compiled(lambda: [launch(1) for launch in launches])


def test_no_kernel_is_compiled_anew_for_a_number_of_rows():
    with gpu.recorded_launches(run=False) as launches:
        for num_rows in (1, 2, 3, 16):
            product(4096, 4096, num_rows)
            rows.normalize(empty(1, 64), empty(64), None, 1e-5, None, empty(1, 64), num_rows)
    assert len(launches) == 2
