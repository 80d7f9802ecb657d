"""Writes ImageGPT's ids as a PNG file. Each id is a pixel's colour in the processor's table."""

import struct
import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import ModelFiles

_SETTINGS = "preprocessor_config.json"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_RGB_8_BITS = 8, 2, 0, 0, 0  # depth, colour type, and the usual compression, filters and order


class Painter:
    def __init__(self, files: ModelFiles, num_colours: int) -> None:
        files.require(_SETTINGS)
        settings = files.config(_SETTINGS)
        self._colours = _read_colours(settings, num_colours)
        if isinstance(settings.values.get("size"), dict):
            size = settings.section("size")
            self.height, self.width = size.size("height"), size.size("width")
        else:
            self.height = self.width = settings.size("size")

    def png(self, pixel_ids: Sequence[int]) -> bytes:
        rows = self._colours[list(pixel_ids)].reshape(self.height, 3 * self.width)
        chunks = [
            (b"IHDR", struct.pack(">2I5B", self.width, self.height, *_RGB_8_BITS)),
            (b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))),  # unfiltered
            (b"IEND", b""),
        ]
        return _PNG_SIGNATURE + b"".join(
            len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4)
            for name, data in chunks
        )


def _read_colours(settings: Config, count: int) -> NDArray[np.uint8]:
    listed = settings.array("clusters", list)
    if len(listed) != count or not all(map(_is_colour, listed)):
        raise ModelError(
            f"clusters in {settings.filename} must be the model's {count} colours, "
            "each of three numbers from -1 to 1"
        )
    colours: NDArray[np.uint8] = np.rint(127.5 * (np.array(listed) + 1.0)).astype(np.uint8)
    return colours


def _is_colour(values: list[object]) -> bool:
    limit = 1 + 1 / 256  # what still rounds to a byte: a mean may be just beyond 1
    return len(values) == 3 and all(isinstance(x, int | float) and abs(x) < limit for x in values)
