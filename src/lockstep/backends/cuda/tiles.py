"""The checked-in choices of how work is cut up. The first half changes bits, and the second not."""

from typing import NamedTuple

# Raised with any change to the first half, or to a kernel's arithmetic.
ARITHMETIC_VERSION = 2

DEPTH_STEP = 64  # of a product
KEYS_PER_SPLIT = 256
QUERY_TILE = 64  # pairs of a token and a head
ROW_TILE_FLOATS = 4096  # short rows share a program

_LEAST_SPLIT_STEPS = 8  # at 1, the compiler would fold a split's sum into the one before it
_MOST_SPLITS = 8
_WANTED_PROGRAMS = 256


def count_splits(num_outputs: int, num_steps: int) -> int:
    """Into how many equal runs a product's depth is cut, by the whole weight's shape alone."""
    wanted = _WANTED_PROGRAMS // -(-num_outputs // 64)
    most = min(wanted, _MOST_SPLITS, num_steps // _LEAST_SPLIT_STEPS)
    return max((count for count in range(1, most + 1) if num_steps % count == 0), default=1)


def count_tile_keys(head_size: int, element_bytes: int) -> int:
    """As many as the registers and shared memory have room for."""
    return 16 if element_bytes == 4 else 64 if head_size <= 128 else 32


class Tile(NamedTuple):
    columns: int  # of the result: the weights' side, where the instruction takes 64 at a time
    rows: int
    num_warps: int
    num_stages: int
    spreads_splits: bool = False  # over programs; otherwise one does them in turn


# For up to so many rows. These come from the chip's sizes, and not yet from timing.
WHOLE = {
    16: Tile(64, 16, 4, 6),
    32: Tile(64, 32, 4, 6),
    64: Tile(64, 64, 4, 5),
    128: Tile(128, 128, 8, 4),
    None: Tile(128, 256, 8, 4),
}
# A program that does splits in turn holds two tiles of sums.
SPLIT = {
    16: Tile(64, 16, 4, 6, spreads_splits=True),
    32: Tile(64, 32, 4, 6, spreads_splits=True),
    64: Tile(64, 64, 4, 5, spreads_splits=True),
    256: Tile(128, 128, 8, 4, spreads_splits=True),
    None: Tile(128, 128, 8, 4),
}
EXPERTS = {8: Tile(64, 16, 4, 4), 48: Tile(64, 64, 4, 4), None: Tile(128, 128, 8, 3)}  # mean rows
FLOAT32 = {16: Tile(64, 16, 4, 3), None: Tile(64, 32, 4, 3)}

MOST_COLUMNS, MOST_SPREAD_ROWS = 128, 256  # in any table
ROW_TILES_TOGETHER = 8  # these pass over the weights side by side, and share them in the L2 cache
# Page numbers take half of the stages, so with fewer, no keys would arrive while others are used.
ATTENTION_STAGES = 5
ATTENTION_PROGRAMS = 264  # long sequences are shared out until about so many have work
LAUNCHES_EARLY = True  # programmatic dependent launch
EARLY_STEPS = 4  # of a product with few rows, fetched to the L2 cache meanwhile: 0, 1, 2, 4 or 8

# A step's rows are padded to one of these, each with its graph. Larger steps need none.
GRAPH_ROWS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, *range(256, 2049, 128))


def choose(table: dict[int | None, Tile], num_rows: int) -> Tile:
    return next(tile for most, tile in table.items() if most is None or num_rows <= most)
