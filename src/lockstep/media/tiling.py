"""How each kind of model resizes an image, cuts it into tiles, and writes it into a prompt.

A tile is what a vision tower sees at once. It becomes a token for each square of `unit` pixels.
The sizes follow transformers' processors, in the same floating-point steps.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # [height, width, 3]
Resize = Callable[[Pixels, int, int], Pixels]  # to a height and a width, with the tiling's filter


class Size(NamedTuple):
    height: int
    width: int


@dataclass(frozen=True)
class Tiling(ABC):
    unit: int
    filter: str
    # Special tokens: the one that a chat template writes for an image, the one that stands for
    # each square, and any that go around those.
    tokens: tuple[str, ...]

    @abstractmethod
    def grids(self, size: Size) -> list[Size]:
        """Returns the rows and columns of tokens in each of an image's tiles."""

    def text(self, size: Size) -> str:
        """Returns what takes the place of the template's token."""
        return self._run(*self.grids(size))

    def tiles(self, pixels: Pixels, resize: Resize) -> list[Pixels]:
        (grid,) = self.grids(Size(*pixels.shape[:2]))
        return [resize(pixels, grid.height * self.unit, grid.width * self.unit)]

    def _run(self, grid: Size) -> str:
        return self.tokens[1] * (grid.height * grid.width)


@dataclass(frozen=True)
class Squares(Tiling):
    """SmolVLM's: the image is stretched over a grid of squares, and follows them as one more."""

    side: int  # of a square, in pixels
    longest: int  # the image's longer side is first brought to this
    splits: bool

    def grids(self, size: Size) -> list[Size]:
        tile = Size(self.side // self.unit, self.side // self.unit)
        return [tile] * (math.prod(self._count(size)) + 1)

    def text(self, size: Size) -> str:
        (num_rows, num_columns), run = self._count(size), self._run(self.grids(size)[0])
        around, whole = self.tokens[2:]
        lines = [
            "".join(f"{around}<row_{row + 1}_col_{x + 1}>{run}" for x in range(num_columns))
            for row in range(num_rows)
        ]
        return "\n".join([*lines, *[""] * bool(lines), f"{around}{whole}{run}{around}"])

    def tiles(self, pixels: Pixels, resize: Resize) -> list[Pixels]:
        size, side = Size(*pixels.shape[:2]), self.side
        num_rows, num_columns = self._count(size)
        pixels = resize(pixels, *self._fitted(size))
        if num_rows:
            pixels = resize(pixels, num_rows * side, num_columns * side)
        kept = side - side % self.unit  # the tower leaves out what fills no patch
        corners = [(y * side, x * side) for y in range(num_rows) for x in range(num_columns)]
        squares = [pixels[y : y + kept, x : x + kept] for y, x in corners]
        return [*squares, resize(pixels, side, side)[:kept, :kept]]

    def _fitted(self, size: Size) -> Size:
        height, width = _with_longest(size, self.longest)
        if size.width >= size.height:
            return Size(max(1, height + height % 2), width)
        return Size(height, max(1, width + width % 2))

    def _count(self, size: Size) -> Size:
        """Returns the rows and columns of squares, which are none if one would hold it all."""
        fitted, side = self._fitted(size), self.side
        count = Size(
            *(-(-x // side) for x in _with_longest(fitted, -(-max(fitted) // side) * side))
        )
        return count if self.splits and count != (1, 1) else Size(0, 0)


def _with_longest(size: Size, longest: int) -> Size:
    aspect = size.width / size.height
    if size.width >= size.height:
        return Size(int(longest / aspect), longest)
    return Size(longest, int(longest * aspect))


@dataclass(frozen=True)
class NearestSize(Tiling):
    """Qwen's: the image keeps about its own size, between two numbers of pixels."""

    min_pixels: int
    max_pixels: int

    def grids(self, size: Size) -> list[Size]:
        unit, area = self.unit, size.height * size.width
        grid = [round(x / unit) for x in size]
        if math.prod(grid) * unit**2 > self.max_pixels:
            grid = [max(1, math.floor(x / math.sqrt(area / self.max_pixels) / unit)) for x in size]
        elif math.prod(grid) * unit**2 < self.min_pixels:
            grid = [math.ceil(x * math.sqrt(self.min_pixels / area) / unit) for x in size]
        return [Size(*grid)]


@dataclass(frozen=True)
class OneSquare(Tiling):
    """Gemma 3's: any image is stretched to the same square."""

    side: int  # in tokens

    def grids(self, size: Size) -> list[Size]:
        return [Size(self.side, self.side)]

    def text(self, size: Size) -> str:
        return f"\n\n{self.tokens[0]}{super().text(size)}{self.tokens[2]}\n\n"


@dataclass(frozen=True)
class SameArea(Tiling):
    """Gemma 4's: the image keeps its shape, and is scaled to nearly so many tokens."""

    num_tokens: int

    def grids(self, size: Size) -> list[Size]:
        factor = math.sqrt(self.num_tokens * self.unit**2 / (size.height * size.width))
        height, width = (math.floor(factor * x / self.unit) for x in size)
        if not (height and width):
            length = min(max(size) // min(size), self.num_tokens)
            height, width = (length, 1) if height else (1, length)
        return [Size(height, width)]

    def text(self, size: Size) -> str:
        return f"{self.tokens[2]}{super().text(size)}{self.tokens[3]}"
