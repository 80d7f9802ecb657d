"""Puts a model's matrices on the device, as they are stored or as the CPU has quantised them."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lockstep import _native
from lockstep.backends.cuda import quantized, tiles
from lockstep.backends.cuda.device import Device
from lockstep.backends.cuda.kernels import mxfp4
from lockstep.backends.cuda.kernels.levels import Levels
from lockstep.backends.cuda.kernels.matmul import GATE_RUN, Weights
from lockstep.backends.cuda.quantized import HostWeights
from lockstep.backends.stored import StoredWeights
from lockstep.base.errors import ModelError
from lockstep.base.progress import progress_bar
from lockstep.checkpoint.tensors import BLOCKS, Tensor, Tensors
from lockstep.graph.graph import Graph
from lockstep.graph.ops import Embed, Experts, HeadLinear, Linear
from lockstep.graph.weights import Matrix

FLOAT_TYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
KV_TYPES = FLOAT_TYPES | {"q8": torch.int8}
_BLOCK, _BLOCK_BYTES = BLOCKS["MXFP4"]

Stack = tuple[Matrix, ...]  # one matrix, or the same one of every expert


def padded(size: int, unit: int = tiles.DEPTH_STEP) -> int:
    return size + -size % unit


class DeviceWeights:
    """Knows its size at once, and takes the memory in `load`."""

    def __init__(self, graph: Graph, tensors: Tensors, host: HostWeights | None = None) -> None:
        """With `host`, every product has the CPU's bits."""
        self.is_exact, self._host = host is not None, host
        self.stored = StoredWeights(tensors, GATE_RUN, keeps_levels=False)
        table = self.stored.parts(graph.embedding)[0]
        # Quantised safetensors are widened to the type of the tensors that were left as they are.
        self._widened_format = "f16" if table.dtype == "f16" else "bf16"
        tables = [(table,) for op in graph.all(Embed) for table in op.matrices]
        stacks: list[Stack] = []
        for op in graph.ops:
            if isinstance(op, Experts):
                stacks += op.ups, op.downs
            else:
                stacks += [op.stack] if isinstance(op, HeadLinear) else zip(op.matrices)
        self._pieces = {stack: self._pieces_of(stack) for stack in stacks}
        pieces = [piece for own in self._pieces.values() for piece in own]
        self._formats = {stack: self._format_of(stack, stack in tables) for stack in pieces}
        self._loaded: dict[Stack, Weights | Levels] = {}
        self.num_bytes = sum(map(self._count_bytes, self._formats))
        # What one token reads.
        shares = {
            x: op.num_active / len(x) for op in graph.all(Experts) for x in (op.ups, op.downs)
        }
        shares |= {table: 0 for table in tables if table != (graph.head.matrix,)}
        self.step_bytes = sum(
            int(shares.get(stack, 1) * self._count_bytes(piece))
            for stack, own in self._pieces.items()
            for piece in own
        )
        products = (op for op in graph.all(Linear) if not op.is_small)
        formats = Counter(self._formats[self._pieces[(op.matrix,)][0]] for op in products)
        self.main_format = formats.most_common()[0][0]
        # What the products' inputs are stored as.
        self.input_format = "f32" if host else self.main_format.replace("mxfp4", "bf16")

    def __getitem__(self, matrices: Matrix | Stack) -> list[Weights | Levels]:
        """Returns one stack or, if the parts are stored in several types, each run of one type."""
        stack = (matrices,) if isinstance(matrices, Matrix) else matrices
        return [self._loaded[piece] for piece in self._pieces[stack]]

    def load(self, device: Device) -> None:
        with progress_bar("Loading weights", self.num_bytes) as advance:
            for stack in self._formats:
                if self._host and self._formats[stack] not in FLOAT_TYPES:
                    self._loaded[stack] = quantized.load_levels(stack, self._host, device)
                else:
                    self._loaded[stack] = self._load(stack, device)
                advance(self._count_bytes(stack))
        self._host = None  # which frees the host's copy

    def _pieces_of(self, stack: Stack) -> list[Stack]:
        if not (host := self._host):
            return [stack]
        pieces = [host.pieces(matrix) for matrix in stack]
        if len({tuple(map(host.format_of, own)) for own in pieces}) > 1:
            name = stack[0].parts[0].module
            raise ModelError(f"device cuda needs one type for all experts, and {name}'s differ")
        return [*zip(*pieces, strict=True)]

    def _format_of(self, stack: Stack, is_table: bool) -> str:
        if self._host:
            return self._host.format_of(stack[0]).name
        parts = [part for matrix in stack for part in self.stored.parts(matrix)]
        formats = {self._widened_format if x.is_widened else x.dtype for x in parts}
        if formats == {"mxfp4"} and not is_table:
            return "mxfp4"
        for part in parts:
            if part.dtype not in FLOAT_TYPES:
                raise ModelError(
                    f"{part.name} is stored as {part.dtype.upper()}, which device cuda then "
                    "needs --quantize q8 for"
                )
        return formats.pop() if len(formats) == 1 else "f32"

    def _shape_of(self, stack: Stack) -> tuple[int, int, int]:
        return len(stack), self.stored.count_columns(stack[0]), padded(stack[0].num_inputs)

    def _count_bytes(self, stack: Stack) -> int:
        count, format = int(np.prod(self._shape_of(stack))), self._formats[stack]
        if self.is_exact and format not in FLOAT_TYPES:
            num_experts, *shape = self._shape_of(stack)
            return num_experts * quantized.count_bytes(_native.Format[format], *shape)
        if format == "mxfp4":
            return count // _BLOCK * _BLOCK_BYTES
        return count * int(FLOAT_TYPES[format].itemsize)

    def _load(self, stack: Stack, device: Device) -> Weights:
        count, num_outputs, depth = self._shape_of(stack)
        first, format = stack[0], self._formats[stack]
        exponents = None
        if format == "mxfp4":
            values = device.zeros(count, num_outputs, depth // mxfp4.WORD_CODES, dtype=torch.int32)
            exponents = device.zeros(
                count, -(-depth // (4 * _BLOCK)), num_outputs, dtype=torch.int32
            )
        else:
            values = device.zeros(count, num_outputs, depth, dtype=FLOAT_TYPES[format])
        bias = device.zeros(count, num_outputs) if first.has_bias else None
        for index, matrix in enumerate(stack):
            for some, columns in self.stored.slices(matrix):
                if not (own := columns >= 0).any():
                    continue
                targets = device.copy_of(columns[own].astype(np.int64))

                if exponents is None:
                    floats = _take(some.array, own, device).view(FLOAT_TYPES[some.dtype])
                    values[index, targets, : matrix.num_inputs] = floats.to(values.dtype)
                else:
                    codes, words = _repack_mxfp4(some, own, device)
                    values[index, targets], exponents[index].T[targets] = codes, words
            if bias is not None:
                own_bias = device.copy_of(self.stored.bias(matrix))
                bias[index, : len(own_bias)] = own_bias
        return Weights(values, exponents, bias, len(first.columns), first.gated)


def _take(rows: NDArray[Any], own: NDArray[np.bool_], device: Device) -> torch.Tensor:
    """Returns the bytes of those rows."""
    return device.copy_of(np.ascontiguousarray(rows[own]).view(np.uint8))


def _repack_mxfp4(
    some: Tensor, own: NDArray[np.bool_], device: Device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each row's codes and exponents, as `Weights` has them."""
    packed = _take(some.array, own, device)
    if some.scales is not None:
        exponents = _take(some.scales, own, device)
        codes = torch.stack([packed & 15, packed >> 4], -1)
    else:  # GGUF: an exponent, and then bytes that hold weights half a block apart
        blocks = packed.unflatten(1, (-1, _BLOCK_BYTES))
        exponents = blocks[..., 0]
        codes = torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1)
    words = mxfp4.arrange(_grouped(codes.flatten(1), tiles.DEPTH_STEP).flatten(1))
    return words.view(torch.int32), _grouped(exponents, 4).view(torch.int32).flatten(1)


def _grouped(rows: torch.Tensor, size: int) -> torch.Tensor:
    whole = torch.nn.functional.pad(rows, (0, -rows.shape[1] % size))
    return whole.contiguous().unflatten(1, (-1, size))
