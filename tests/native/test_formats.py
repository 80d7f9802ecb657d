"""Each quantised format by itself: its values, its products, and its bits on every kernel."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest

from lockstep import _native
from support.blocks import GGUF_TYPES, random_blocks

ISAS = _native.available_isas()
ROTATED = ["q8", "q6", "q4"]
CODEBOOKS = ["iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs"]
NUM_COLUMNS = 45
HEIGHTS = [*range(1, 18), 40, 200]


def depth_for(name):
    """Ends within a group, or within a block, where the format allows."""
    if name not in GGUF_TYPES:
        return 441
    block_size, _ = gguf.GGML_QUANT_SIZES[GGUF_TYPES[name]]
    return {256: 768, 64: 448, 32: 416}[block_size]


def pack(runtime, name, rows, depth):
    format = _native.Format[name]
    size = _native.Matrix.packed_bytes(format, len(rows), depth)
    matrix = _native.Matrix(format, len(rows), depth, _native.allocate(size))
    stored = format if format.is_gguf else _native.Format.f32
    matrix.fill(runtime, rows, stored, np.arange(len(rows), dtype=np.int32))
    return matrix


def stored_rows(name):
    """Random ones, and first the extremes, which random data never reaches."""
    depth = depth_for(name)
    if name in GGUF_TYPES:
        rows = random_blocks(name, NUM_COLUMNS, depth, seed=1)
        for index, byte in enumerate([0x00, 0xFF, 0x7F, 0x80]):
            rows[index] = random_blocks(name, 1, depth, seed=2, fill=byte)
        return rows
    rows = np.random.default_rng(1).standard_normal((NUM_COLUMNS, depth), np.float32)
    rows[:4] = 0
    rows[1, ::64], rows[2, ::64], rows[3] = 3, -3, 1  # the rotation spreads one value evenly
    return rows


def inputs(depth):
    rows = np.random.default_rng(3).standard_normal((max(HEIGHTS), depth), np.float32)
    rows[:4] = 0
    rows[0], rows[1], rows[2, ::64] = 2, -2, 5
    return rows


def values_of(runtime, matrix, num_columns):
    return np.array([matrix.read_column(runtime, i) for i in range(num_columns)], np.float32)


def shapes_of(entries):
    return set(map(tuple, np.unique(entries / entries[:, :1], axis=0)))


@pytest.fixture(scope="module")
def runtime():
    return _native.Runtime(ISAS[-1], 2)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_values_equal_the_gguf_packages(runtime, name):
    rows = stored_rows(name)
    ours = values_of(runtime, pack(runtime, name, rows, depth_for(name)), NUM_COLUMNS)
    assert np.array_equal(ours, gguf.dequantize(rows, GGUF_TYPES[name]))


@pytest.mark.parametrize("name", CODEBOOKS)
def test_every_entry_of_a_codebook_is_the_gguf_packages(runtime, name):
    rows = random_blocks(name, NUM_COLUMNS, 4096, seed=4)
    expected = gguf.dequantize(rows, GGUF_TYPES[name])
    assert np.array_equal(
        values_of(runtime, pack(runtime, name, rows, 4096), NUM_COLUMNS), expected
    )
    # Entries that are multiples of each other count as one here, since their scale is unknown.
    grid = getattr(gguf.quants, name.upper()).grid[0, 0]
    assert shapes_of(np.abs(expected).reshape(-1, grid.shape[1])) == shapes_of(grid)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_a_type_takes_the_bits_that_the_manual_says(name):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[GGUF_TYPES[name]]
    in_memory = 8 * _native.Matrix.packed_bytes(_native.Format[name], 32, 256) / (32 * 256)
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    (extra,) = re.findall(rf"^\|[^|]* {name.upper()}\b[^|]*\| ([\d.]+) \|$", manual, re.MULTILINE)
    assert in_memory == 8 * block_bytes / block_size + float(extra)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_gguf_products_are_those_of_the_values_with_rounded_activations(runtime, name):
    depth, rows = depth_for(name), stored_rows(name)
    weights = gguf.dequantize(rows, GGUF_TYPES[name]).astype(np.float64)
    units = inputs(depth).reshape(-1, 32)
    largest = np.abs(units).max(1, keepdims=True).clip(1e-30)
    if name in ("q8_0", "q5_0", "q5_1", "mxfp4", "nvfp4") or name.startswith("iq"):
        levels, scales = np.rint(units * (np.float32(127) / largest)), np.float64(largest) / 127
    else:
        scales = 2 ** np.ceil(np.log2(np.float64(largest) / 127))
        levels = np.rint(units / scales)
    rounded = (levels * scales).reshape(-1, depth)
    sums = pack(runtime, name, rows, depth).multiply(runtime, inputs(depth))
    # Under a hundred roundings of 2^-24 each, on terms that add up to no more than this.
    bound = 100 * 2**-24 * np.abs(rounded).sum(1, keepdims=True) * np.abs(weights).max(1)
    assert np.all(np.abs(np.reshape(sums, (-1, NUM_COLUMNS)) - rounded @ weights.T) <= bound)


@pytest.mark.parametrize("name", ROTATED)
def test_rotated_products_are_near_those_of_the_values(runtime, name):
    depth = depth_for(name)
    matrix = pack(runtime, name, stored_rows(name), depth)
    rows = inputs(depth)[4:]
    exact = rows @ values_of(runtime, matrix, NUM_COLUMNS).T
    error = np.reshape(matrix.multiply(runtime, rows), exact.shape) - exact
    # Steps of 1/127 of the largest of 128 normal values give a relative error of 0.0064.
    assert np.linalg.norm(error) / np.linalg.norm(exact) < 0.008


@pytest.mark.parametrize("isa", ISAS[1:])
@pytest.mark.parametrize("name", [*ROTATED, *GGUF_TYPES])
def test_every_kernel_and_height_gives_the_references_bits(name, isa):
    depth = depth_for(name)
    rows, reference, fast = inputs(depth), _native.Runtime("scalar", 1), _native.Runtime(isa, 2)
    expected = np.float32(pack(reference, name, stored_rows(name), depth).multiply(reference, rows))
    assert np.isfinite(expected).all()
    matrix = pack(fast, name, stored_rows(name), depth)
    for height in HEIGHTS:
        actual = np.float32(matrix.multiply(fast, rows[:height]))
        assert actual.tobytes() == expected[: height * NUM_COLUMNS].tobytes(), height


@pytest.mark.parametrize(("name", "bound"), [("q8", 0.007), ("q6", 0.026), ("q4", 0.1)])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_weights_of_any_size_keep_their_share_of_precision(runtime, name, bound, size):
    """The bounds are the errors that so many levels leave on normal values, a tenth added."""
    rows = np.random.default_rng(5).standard_normal((32, 512), np.float32) * np.float32(size)
    error = values_of(runtime, pack(runtime, name, rows, 512), 32) - rows
    assert np.linalg.norm(error / size) / np.linalg.norm(rows / size) < bound


@pytest.mark.parametrize("name", ROTATED)
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_fault_in_a_weight_shows_in_its_column_alone(runtime, name, fault):
    rows = stored_rows(name)
    rows[7, 300] = fault
    sums = pack(runtime, name, rows, depth_for(name)).multiply(
        runtime, inputs(depth_for(name))[5:6]
    )
    assert np.flatnonzero(np.isnan(sums)).tolist() == [7]
