"""A vision tower: its graph, and the rows that the host makes of a tile's pixels for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.graph.weights import Vector

if TYPE_CHECKING:
    from lockstep.graph.graph import Graph

Floats = NDArray[np.float32]


class Patches(NamedTuple):
    """How a square of pixels becomes a row."""

    size: int
    mean: tuple[float, ...]  # these two have one for each colour, whose levels go from 0 to 1
    deviation: tuple[float, ...]
    num_frames: int = 1  # a model for video sees an image so many times
    has_colours_last: bool = False

    @property
    def width(self) -> int:
        return 3 * self.num_frames * self.size**2


@dataclass(frozen=True)
class Tower:
    graph: "Graph"  # from a row for each patch to one for each token
    patches: Patches
    merge: int  # a token is a square of so many patches a side
    table: Vector  # of the embeddings of positions
    # Given that table and the rows and columns of patches, returns each patch's embedding.
    embed_positions: Callable[[Floats, int, int], Floats]

    def inputs(self, pixels: bytes, height: int, width: int, table: Floats) -> Floats:
        """Returns each patch's levels, and then its position's embedding.

        NumPy is asked only for single IEEE operations, which round alike everywhere.
        """
        side, mean, deviation, num_frames, has_colours_last = self.patches
        scaled: Floats = (np.arange(256) * (1 / 255)).astype(np.float32)[:, None]
        levels = (scaled - np.array(mean, np.float32)) / np.array(deviation, np.float32)
        grid = np.frombuffer(pixels, np.uint8).reshape(height, side, width, side, 3)
        patches = grid.swapaxes(1, 2).reshape(height * width, side * side, 3)
        colours = [levels[:, i].take(patches[..., i]) for i in range(3) for _ in range(num_frames)]
        rows = np.stack(colours, axis=2 if has_colours_last else 1).reshape(len(patches), -1)
        return np.concatenate([rows, self.embed_positions(table, height, width)], axis=1)
