"""The checked-in choices of how work is cut up. The first half changes bits, and the second not."""

from typing import NamedTuple

# Raised with any change to the first half, or to a kernel's arithmetic.
ARITHMETIC_VERSION = 3

DEPTH_STEP = 64  # a product's depth is padded to this, and an fp32 product advances by it
KEYS_PER_SPLIT = 1024
ROW_TILE_FLOATS = 4096  # short rows share a program


def count_tile_keys(head_size: int, element_bytes: int) -> int:
    """Returns how many keys attention takes at a time, which registers and shared memory limit."""
    if element_bytes == 4:
        return 16
    return 64 if head_size <= 128 else 32


class Tile(NamedTuple):
    """The part of a product's result that one program computes."""

    rows: int
    columns: int
    step: int  # along the depth
    num_warps: int
    num_stages: int


# Each table is by the most rows, which for experts is the mean. `choose` picks within an entry.
# All but GENERAL come from timing on an H100.
Table = dict[int | None, tuple[Tile, ...]]

DENSE: Table = {
    16: (
        Tile(16, 32, 256, 4, 5),
        Tile(16, 64, 256, 4, 3),
        Tile(16, 16, 256, 2, 7),
    ),
    32: (
        Tile(32, 32, 256, 4, 4),
        Tile(32, 128, 128, 4, 4),
        Tile(16, 32, 256, 4, 5),
    ),
    64: (
        Tile(64, 64, 128, 4, 6),
        Tile(64, 32, 256, 4, 4),
        Tile(64, 16, 256, 4, 5),
    ),
    128: (
        Tile(128, 128, 64, 8, 6),
        Tile(64, 128, 64, 4, 8),
        Tile(64, 64, 128, 4, 6),
        Tile(64, 32, 128, 4, 8),
    ),
    None: (
        Tile(128, 128, 64, 8, 6),
        Tile(128, 256, 64, 8, 4),
        Tile(128, 64, 64, 4, 8),
    ),
}
EXPERTS: Table = {
    8: (Tile(16, 64, 64, 4, 6),),
    48: (Tile(32, 64, 128, 4, 4),),
    None: (Tile(128, 256, 64, 8, 4),),
}
# The weights are the first operand in the last two, and 64 columns or more keep them on `wgmma`.
MXFP4: Table = {
    8: (Tile(16, 64, 128, 4, 4),),
    48: (Tile(32, 128, 128, 4, 4),),
    None: (Tile(128, 256, 128, 8, 3),),
}
# For fp32, and for inputs of another type than the weights.
GENERAL: Table = {16: (Tile(16, 64, DEPTH_STEP, 4, 3),), None: (Tile(32, 64, DEPTH_STEP, 4, 3),)}

MULTIPROCESSORS = 132  # of an H100
ROW_TILES_TOGETHER = 8  # these pass over the weights side by side, and share them in the L2 cache
LAUNCHES_EARLY = True  # programmatic dependent launch
EARLY_DEPTH = 256  # of its weights, a product with few rows fetches so much to the L2 cache early

# A step's rows are padded to one of these, each with its graph. Larger steps need none.
GRAPH_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, *range(256, 2049, 128))


def choose(table: Table, num_rows: int, num_outputs: int) -> Tile:
    """Returns the tile with which the busiest multiprocessor loads the least."""

    def count_loads(tile: Tile) -> int:
        num_tiles = -(-num_rows // tile.rows) * -(-num_outputs // tile.columns)
        return -(-num_tiles // MULTIPROCESSORS) * (tile.rows + tile.columns)

    choices = next(own for most, own in table.items() if most is None or num_rows <= most)
    return min(choices, key=count_loads)


class QueryTile(NamedTuple):
    """The queries that one program of attention takes. A query is one head of one token."""

    queries: int
    num_warps: int
    num_stages: int
    num_programs: int  # launched even for few rows, so that long contexts fill the card


DECODE = QueryTile(16, 4, 3, 6 * MULTIPROCESSORS)
PREFILL = QueryTile(64, 4, 3, 2 * MULTIPROCESSORS)
# One tile for both, so that both use the same TF32 instruction.
FLOAT32_QUERIES = QueryTile(64, 4, 1, 2 * MULTIPROCESSORS)
MERGED_QUERIES = 4  # by one program


def choose_query_tiles(element_bytes: int) -> tuple[QueryTile, QueryTile]:
    """Returns the tiles for decoding and for prefill, given the size of the cache's elements."""
    return (FLOAT32_QUERIES, FLOAT32_QUERIES) if element_bytes == 4 else (DECODE, PREFILL)
