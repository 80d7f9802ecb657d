"""The same engine with cuBLAS for its products, which shows the price of keeping the promise.

cuBLAS cannot gate, so that takes one more kernel, as in other engines. So does a residual.
"""

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

import torch
import triton
import triton.language as tl

from lockstep.backends.cuda.backend import CudaBackend
from lockstep.backends.cuda.kernels import matmul
from lockstep.backends.cuda.kernels.launching import await_inputs, launch

_BLOCK = 1024


class Cublas:
    """A second set of graphs over a back end's weights and cache. For Llama's kind of layer."""

    def __init__(self, backend: CudaBackend) -> None:
        self._runner = backend._runner
        self._graphs = {stage: {} for stage in (self._runner._body, self._runner._tail)}
        with self.in_place():
            self._runner.warm_up()

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(matmul, "multiply", _multiply))
            for stage, graphs in self._graphs.items():
                stack.enter_context(mock.patch.object(stage, "_graphs", graphs))
            yield


def _multiply(
    x: torch.Tensor,
    weights: matmul.Weights,
    out: torch.Tensor,
    num_rows: int,
    activation: str = "identity",
    residual: torch.Tensor | None = None,
    routes: None = None,
) -> None:
    assert weights.bias is None
    assert activation == ("silu" if weights.gated else "identity")
    matrix = weights.values[0]
    if x.is_cuda and not weights.gated and residual is None:
        torch.mm(x[:num_rows], matrix.T, out_dtype=out.dtype, out=out[:num_rows])
        return
    product = _room(len(x), len(matrix), x.dtype, x.device)
    torch.mm(x[:num_rows], matrix.T, out=product[:num_rows])
    launch(
        _finish,
        (num_rows, triton.cdiv(weights.width, _BLOCK)),
        *(product, residual, out, out.stride(0), weights.width),
        *(matmul.GATE_RUN if weights.gated else None, _BLOCK),
    )


@functools.cache
def _room(num_rows: int, width: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    return torch.empty(num_rows, width, dtype=dtype, device=device)


@triton.jit
def _finish(
    product, residual, out,
    stride: tl.constexpr, width: tl.constexpr, gate_run: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    await_inputs()
    row, columns = tl.program_id(0), tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < width
    if gate_run is None:
        results = tl.load(product + row * width + columns, inside).to(tl.float32)
    else:
        pairs = product + row * 2 * width + columns // gate_run * 2 * gate_run + columns % gate_run
        gates = tl.load(pairs, inside).to(tl.float32)
        results = gates / (1 + tl.exp(-gates)) * tl.load(pairs + gate_run, inside).to(tl.float32)
    if residual is not None:
        results += tl.load(residual + row * stride + columns, inside)
    tl.store(out + row * stride + columns, results.to(out.dtype.element_ty), inside)
