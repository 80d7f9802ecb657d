"""Every kernel of the forward pass compiles for each kind of card, at real shapes.

The code is read only for what would change a result. Its speed is for the benchmarks to judge.
CI takes one launch of each kind, for an H100 and for the smallest card. With `--thorough`, every
tile and family is compiled, for every card.
"""

import re

import pytest
import torch
import triton

from lockstep import _native
from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.kernels import (
    attention,
    exact_matmul,
    experts,
    levels,
    matmul,
    pages,
    recurrent,
    rope,
    rows,
)
from lockstep.graph.ops import ScanHeads
from support import cards, effort, gpu
from support.gpu_models import load_on_gpu

EVERY_TILE = effort.is_thorough
CARDS = cards.SHARED_BYTES if EVERY_TILE else (89, 90)
PTXAS = tuple(map(int, triton.knobs.nvidia.ptxas.version.split(".")))
BF16, F16, F32, I8, I32 = torch.bfloat16, torch.float16, torch.float32, torch.int8, torch.int32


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


def expert_product(num_rows, is_packed=True):
    """Launches the first product of gpt-oss-20b's experts."""
    codes, exponents = empty(32, 5760, 360, dtype=I32), empty(32, 23, 5760, dtype=I32)
    stored = (codes, exponents) if is_packed else (empty(32, 5760, 2880, dtype=BF16), None)
    weights = matmul.Weights(*stored, empty(32, 5760), 2880, True)
    x, routes = empty(1, 2880, dtype=BF16), matmul.Routes(*[empty(32, 2048, dtype=I32)] * 2, 4)
    matmul.multiply(x, weights, x, 4 * num_rows, "capped_silu", routes=routes)


def exact_product(format, num_outputs, depth, num_rows, gated=False):
    width, (x, out) = num_outputs // (1 + gated), (empty(1, n) for n in (depth, num_outputs))
    rounded, weights = (
        None,
        matmul.Weights(empty(1, num_outputs, depth, dtype=BF16), None, None, width, gated),
    )
    if format:
        own = _native.Format[format]
        encoding = levels.Encoding(own.run, own.has_binary_scales, tuple(own.table))
        values = empty(1, num_outputs, depth // (1 + bool(own.table)), dtype=I8)
        more = empty(1) if own.has_minimum else None, None, empty(1) if own.scales_inputs else None
        weights = levels.Levels(values, empty(1), None, depth, width, gated, encoding, *more)
        rounded = levels.Rounded(empty(2048, depth, dtype=I8), empty(1), empty(1))
        levels.look_up(weights, COLUMN, x, 1, 1.0)
    exact_matmul.multiply(x, weights, rounded, out, num_rows, "silu" if gated else "identity")


def attend(head_size, window=None, sinks=None, dtype=F16, is_exact=False):
    form, has_levels = tiles.AttentionForm.of(dtype.itemsize, is_exact), dtype == I8
    queries = empty(
        1, 32, head_size + 16 * has_levels, dtype=F32 if form.name == "chains" else dtype
    )
    cache = empty(1, 2, 8, 16, head_size + 4 * has_levels, dtype=dtype)
    stored = empty(1, 2, 64), COLUMN, queries, cache, head_size
    rope.rotate_and_store(empty(1, 48 * head_size), empty(2, head_size), 1e-6, *stored, 1)
    words, out = empty(8, dtype=I32), empty(1, 32 * head_size, dtype=F32 if is_exact else BF16)
    attention.attend(
        form, queries, cache, sinks, words, words, out, empty(1), 0.1, window, head_size, 99
    )


def compiled(capability, launch_all):
    return [checked(kernel, capability) for kernel in gpu.compile_for(capability, launch_all)]


def checked(kernel, capability):
    """Checks what any kernel of the forward pass needs in order to give the right bits."""
    before, waits, _ = kernel.ptx.partition("griddepcontrol.wait")
    assert bool(waits) == (capability >= 90), kernel.name
    # Triton takes one that only bounds inner loops for unused, which the interpreter cannot show.
    assert kernel.carried[1] >= kernel.carried[0], kernel.name
    assert not (waits and re.search(r"(ld|st|atom|cp\.async)\S*\.global", before)), kernel.name
    assert not re.search(r"(atom|red)\.\S*f(16|32)", kernel.ptx), kernel.name
    assert not (PTXAS < (13, 3) and endangers_an_operand(kernel.instructions)), kernel.name
    return kernel


def endangers_an_operand(code):
    """Returns whether a `wgmma`'s first operand is in registers that may change as it is read."""
    for index, instruction in enumerate(code):
        if found := re.match(r"[HI]GMMA\S* R\d+, R(\d+),", instruction):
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


@pytest.mark.parametrize("capability", CARDS)
def test_products_and_attention_compile_and_no_product_reorders_its_depth(capability):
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
                expert_product(num_rows, is_packed=False)
            attend(64, 128, empty(32))

    # With `mma.sync`, Triton may take widened weights in another order along the depth.
    kernels = compiled(capability, launch_all)
    for kernel in kernels:  # loads of single 16-bit operands would starve the tensor cores
        assert "matmul" not in kernel.name or "ld.global.b16" not in kernel.ptx
    widening = [x for x in kernels if re.search(r"(mul|fma)\.rn\.bf16x2", x.ptx)]
    assert len({("wgmma" in x.ptx, "tcgen05" in x.ptx, "mma.sync" in x.ptx) for x in widening}) == 1


@pytest.mark.parametrize("capability", CARDS if EVERY_TILE else [90])
def test_the_kernels_with_the_cpus_bits_round_only_as_ieee_754_says(capability):
    def launch_all():
        exact_product("q8", 28672, 4096, 2048, gated=True)
        exact_product("q4_k", 4096, 14336, 1)
        exact_product(None, 128, 2048, 1)
        attend(128, dtype=I8, is_exact=True)
        attend(128, is_exact=True)
        for format in ("q8", "q4", "q8_0", "q4_0", "q4_k", "q6_k", "q2_k", None) * EVERY_TILE:
            for num_rows in (1, 64, 128, 2048):
                exact_product(format, 4096, 4096, num_rows)

        x, angles = empty(1, 4096), empty(1, 2, 64)
        rows.normalize(x, empty(4096), empty(4096), 1e-5, None, x, 1, exact=True)
        rows.scale(x, 0.5, x, x, 1, x, "gelu")
        words, states, qkv = empty(8, dtype=I32), empty(2, 1 << 20), empty(1, 8192)
        recurrent.convolve(qkv, empty(5, 8192), "silu", qkv, words, words, COLUMN, states, 0, 1)
        heads = ScanHeads(16, 32, 128, 128, False), range(32), empty(1)
        recurrent.scan(qkv, empty(1, 64), empty(2, 32), *heads, x, words, words, states, 0, 1)
        rope.compute_angles(COLUMN, empty(64), 1.0, angles, 1)
        routes = matmul.Routes(empty(32, dtype=I32), empty(32, 8, dtype=I32), 4, words)
        experts.route(empty(1, 64), routes, shares := empty(1, 4), True, 1)
        experts.combine(x, shares, x, x, routes.counts, 1)
        pages.copy_pages(empty(2, 2, 2, 8, 16, 128, dtype=F16), routes.counts, 1)

    kernels = compiled(capability, launch_all)
    assert {x.name: x.inexact_instructions for x in kernels if x.inexact_instructions} == {}


@pytest.mark.skipif(not EVERY_TILE, reason="slow to compile; give --thorough")
@pytest.mark.parametrize("capability", CARDS)
def test_fp32_weights_and_caches_and_the_widest_heads_compile(capability):
    def launch_all():
        for num_rows in (1, 2048):
            product(768, 3072, num_rows, dtype=F32)
        for head_size in (64, 80, 128, 256):
            attend(head_size, dtype=F32)
        for head_size in (256, 512, 576):
            attend(head_size, 512)
            attend(head_size, is_exact=True)
        for head_size in (64, 256, 512):
            attend(head_size, 512, dtype=I8, is_exact=True)

    assert compiled(capability, launch_all)


@pytest.mark.skipif(not EVERY_TILE, reason="slow to compile; give --thorough")
@pytest.mark.parametrize("quantize", [None, "q8"])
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
def test_each_family_compiles_as_it_is_launched(small_model, variant, dtype, quantize):
    _, backend = load_on_gpu(small_model(variant, dtype), quantize=quantize)
    launches = backend._runner._body._launches + backend._runner._tail._launches
    kernels = compiled(90, lambda: [launch(1) for launch in launches])
    assert not [x.name for x in kernels if quantize and x.inexact_instructions]


def test_no_kernel_is_compiled_anew_for_a_number_of_rows():
    with gpu.recorded_launches() as launches:
        for num_rows in (1, 2, 3, 16):
            product(4096, 4096, num_rows)
            exact_product("q8", 4096, 4096, num_rows)
            rows.normalize(empty(1, 64), empty(64), None, 1e-5, None, empty(1, 64), num_rows)
    assert len(launches) == 5
