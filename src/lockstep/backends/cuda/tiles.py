"""The checked-in choices of how work is cut up. The first half changes bits, and the second not."""

from typing import NamedTuple

# Of weights in floats. It is raised with any change to the first half, or to a kernel's arithmetic.
ARITHMETIC_VERSION = 4

DEPTH_STEP = 64  # a product's depth is padded to this, and an fp32 product advances by it
KEYS_PER_SPLIT = 1024
ROW_TILE_FLOATS = 4096  # short rows share a program


def count_tile_keys(head_size: int, element_bytes: int) -> int:
    """Returns how many keys the tensor cores take at a time, which registers and memory limit."""
    if element_bytes == 4:
        return 16
    return 64 if head_size <= 128 else 32


class Card(NamedTuple):
    capability: int = 90
    shared_bytes: int = 227 << 10  # for one program


CARD = Card()  # `Device` sets it
_OTHER_SHARED_BYTES = 3 << 10  # barriers and scales


class Tile(NamedTuple):
    """The part of a product's result that one program computes."""

    rows: int
    columns: int
    step: int  # along the depth
    num_warps: int
    num_stages: int


# Each table is by the most rows, which for experts is the mean. `choose` picks within an entry.
# DENSE, EXPERTS and MXFP4 come from timing on an H100.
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
# Other cards widen through shared memory, where those tiles do not fit.
SMALL_MXFP4: Table = {8: MXFP4[8], None: (Tile(64, 64, 128, 4, 3),)}
# For fp32, and for inputs of another type than the weights.
GENERAL: Table = {16: (Tile(16, 64, DEPTH_STEP, 4, 3),), None: (Tile(32, 64, DEPTH_STEP, 4, 3),)}
# Products with the CPU's bits. The first comes from timing q8 alone on an H100.
LEVELS: Table = {
    16: (Tile(16, 32, 256, 4, 6), Tile(16, 64, 256, 4, 5)),
    64: (Tile(32, 64, 128, 4, 5),),
    128: (Tile(64, 64, 128, 4, 4),),
    None: (Tile(128, 64, 128, 4, 3),),
}
CHAINS: Table = {16: (Tile(16, 16, 32, 4, 4),), None: (Tile(64, 64, 16, 4, 3),)}
ROUNDED_FLOATS = 2048  # that one program rotates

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


def fit_stages(num_stages: int, stage_bytes: int, other_bytes: int = 0) -> int:
    """Returns as many of those stages of a pipeline as the card's shared memory holds."""
    room = CARD.shared_bytes - _OTHER_SHARED_BYTES - other_bytes
    return max(1, min(num_stages, room // stage_bytes))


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
SMALL_FLOAT32_QUERIES = FLOAT32_QUERIES._replace(queries=32)  # what other cards' memory holds
CHAINS_PREFILL = QueryTile(32, 4, 2, 4 * MULTIPROCESSORS)
LEVELS_PREFILL = QueryTile(64, 8, 3, 2 * MULTIPROCESSORS)
MERGED_QUERIES = 4  # by one program


class AttentionForm(NamedTuple):
    """For "chains" and "levels", the CPU's definition fixes the splits, and the latter's tiles."""

    name: str
    element_bytes: int  # of the KV cache
    padding: int  # of a head
    split_keys: int
    decode: QueryTile
    prefill: QueryTile

    @classmethod
    def of(cls, element_bytes: int, is_exact: bool = False) -> "AttentionForm":
        if element_bytes == 1:
            return cls("levels", 1, 64, 1024, DECODE, LEVELS_PREFILL)
        if is_exact:
            return cls("chains", element_bytes, 16, 256, DECODE, CHAINS_PREFILL)
        in_tf32 = FLOAT32_QUERIES if CARD.capability == 90 else SMALL_FLOAT32_QUERIES
        both = (in_tf32, in_tf32) if element_bytes == 4 else (DECODE, PREFILL)
        return cls("tensor cores", element_bytes, 16, KEYS_PER_SPLIT, *both)

    def count_tile_keys(self, head_size: int) -> int:
        own = {"levels": 64, "chains": 32}
        return own.get(self.name) or count_tile_keys(head_size, self.element_bytes)

    def fit_stages(self, tile: QueryTile, head_size: int) -> int:
        if self.name == "chains":  # it takes a little of each head at a time
            return tile.num_stages
        row_bytes = min(1 << (head_size - 1).bit_length(), 576) * self.element_bytes
        stage_bytes = self.count_tile_keys(head_size) * (row_bytes + 128 * self.element_bytes)
        return fit_stages(tile.num_stages, stage_bytes, tile.queries * (row_bytes + 256))
