"""Times the dense products of real shapes in many tiles, beside those that `tiles.DENSE` gives.

A tile that changes a bit of any result is reported, and not chosen.
"""

import argparse
import contextlib
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import torch
import triton
from gpu_shapes import config_of
from gpu_timing import DEVICE, IS_GPU, seconds_of

from lockstep.backends.cuda import tiles
from lockstep.backends.cuda.kernels import matmul
from lockstep.backends.cuda.tiles import Tile

MOST_ROWS = 2048  # in a step, by default
SHARED_BYTES = 227 << 10
COLD_BYTES = 200 << 20 if IS_GPU else 1  # copies of a matrix take turns, to miss the L2 cache


class Product:
    def __init__(self, name: str, depth: int, width: int) -> None:
        self.name, gated = name, name == "up"
        self.num_outputs = 2 * width if gated else width
        values = (torch.randn(1, self.num_outputs, depth, device=DEVICE) * depth**-0.5).bfloat16()
        weights = matmul.Weights(values, None, None, width, gated)
        count = -(-COLD_BYTES // values.nbytes)
        self._copies = [replace(weights, values=values.clone()) for _ in range(count)]
        self.max_rows = 256 if name == "head" else MOST_ROWS
        self._x = torch.randn(self.max_rows, depth, dtype=torch.bfloat16, device=DEVICE)
        dtype = torch.bfloat16 if gated else torch.float32
        self._out = torch.empty(self.max_rows, width, dtype=dtype, device=DEVICE)
        self._epilogue = "silu" if gated else "identity", None
        if name in ("out", "down"):
            self._epilogue = "identity", torch.randn_like(self._out)

    def launch(self, tile: Tile, num_rows: int) -> None:
        with mock.patch.object(tiles, "DENSE", {None: (tile,)}):
            for weights in self._copies:
                matmul.multiply(self._x, weights, self._out, num_rows, *self._epilogue)

    def bits(self, tile: Tile, num_rows: int) -> torch.Tensor:
        self._out.fill_(torch.nan)
        self.launch(tile, num_rows)
        return self._out[:num_rows].clone().view(torch.uint8)

    def seconds(self, tile: Tile, num_rows: int) -> float:
        return seconds_of(lambda: self.launch(tile, num_rows), 4) / len(self._copies)


def products_of(shape: str) -> list[Product]:
    config = config_of(shape)
    width, inner = config.hidden_size, config.intermediate_size
    return [
        Product("qkv", width, width + 2 * config.num_key_value_heads * config.head_dim),
        Product("out", width, width),
        Product("up", width, inner),
        Product("down", inner, width),
        Product("head", width, config.vocab_size),
    ]


def candidates(num_rows: int) -> list[Tile]:
    heights = [
        rows for rows in (16, 32, 64, 128) if min(num_rows, 64) / 2 < rows <= max(num_rows, 16)
    ]
    choices = []
    for rows, columns, num_stages in itertools.product(heights, (16, 32, 64, 128, 256), (4, 6)):
        step = 256 if rows + columns <= 64 else 128 if rows + columns <= 128 else 64
        num_warps = 2 if columns == 16 else 8 if rows * columns >= 128 * 128 else 4
        if num_stages * (rows + columns) * step * 2 <= SHARED_BYTES:
            choices.append(Tile(rows, columns, step, num_warps, num_stages))
    return choices


def compile_side_by_side(products: list[Product], choices: list[Tile], num_rows: int) -> None:
    run = triton.JITFunction.run

    def only_compile(*arguments: object, **options: object) -> None:
        run(*arguments, **options | {"warmup": True})

    with (
        ThreadPoolExecutor(os.cpu_count()) as threads,
        triton.AsyncCompileMode(threads, ignore_errors=True),
        mock.patch.object(triton.JITFunction, "run", only_compile),
    ):
        for product, tile in itertools.product(products, choices):
            product.launch(tile, num_rows)


def sweep(product: Product, choices: list[Tile], num_rows: int) -> str:
    """Returns the table's cells for the tile that is in use, and for the fastest."""
    now = tiles.choose(tiles.DENSE, num_rows, product.num_outputs)
    expected, seconds = product.bits(now, num_rows), {}
    for tile in dict.fromkeys([now, *choices]):
        with contextlib.suppress(triton.OutOfResources):
            if torch.equal(product.bits(tile, num_rows), expected):
                seconds[tile] = product.seconds(tile, num_rows)
            else:
                print(f"{tile} changes bits at {num_rows} rows", file=sys.stderr)
    best = min(seconds, key=seconds.__getitem__)
    return " | ".join(f"{tuple(tile)} | {seconds[tile] * 1e6:.1f}" for tile in (now, best))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=["8b", "1b", "tiny"], default=["8b", "1b"])
    parser.add_argument("--rows", nargs="+", type=int, default=[16, 32, 64, 256, MOST_ROWS])
    arguments = parser.parse_args()
    print("| Product | Rows | In use | µs | Fastest | µs |\n|---|--:|---|--:|---|--:|")
    for shape in arguments.shapes:
        products = products_of(shape)
        for num_rows in arguments.rows:
            own, choices = [x for x in products if num_rows <= x.max_rows], candidates(num_rows)
            if IS_GPU:
                compile_side_by_side(own, choices, num_rows)
            for product in own:
                cells = sweep(product, choices, num_rows)
                print(f"| {shape} {product.name} | {num_rows} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
