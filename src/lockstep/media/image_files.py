"""Reads an image that a request holds: first its size, and later its pixels as they are seen."""

import base64
import contextlib
import io
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from lockstep.base.checks import shown
from lockstep.base.errors import RequestError, one_line
from lockstep.media.tiling import Pixels, Size

if TYPE_CHECKING:
    from PIL import Image

MAX_PIXELS = 64_000_000
MAX_ASPECT = 200

# Their decoders are defined in integers, so they give the same pixels on every CPU.
_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_ORIENTATION = 0x0112
# For each of EXIF's orientations: whether rows and columns swap, and then the steps along each.
_TURNS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_STRIP_PIXELS = 1 << 18


class ImageFile:
    """Nothing is decoded until `pixels` is called."""

    def __init__(self, name: str, source: object) -> None:
        """Takes a data URL, a file's bytes or a Pillow image. `name` is for errors."""
        from PIL import Image  # slow to import

        self._name = name
        self._source = source if isinstance(source, Image.Image) else _bytes_of(name, source)
        with self._opened() as image:
            width, height = image.size
            if width * height > MAX_PIXELS:
                raise RequestError(
                    f"{name} has {width} by {height} pixels, and the limit is {MAX_PIXELS} in all"
                )
            if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
                raise RequestError(
                    f"{name} has {width} by {height} pixels, "
                    f"and one side may be at most {MAX_ASPECT} times the other"
                )
            # At the peak. These two decoders keep copies of their own.
            has_copies = image.format == "WEBP" or "progressive" in image.info
            self.decoding_bytes = (18 if has_copies else 8) * width * height
            self._turn = False, 1, 1
            with contextlib.suppress(Exception):  # a viewer passes over damaged EXIF too
                # PNG's own method would decode the image, to look behind the pixels.
                self._turn = _TURNS[Image.Image.getexif(image)[_ORIENTATION]]
        self.size = Size(width, height) if self._turn[0] else Size(height, width)

    def pixels(self) -> Pixels:
        """Returns it upright and in RGB, on white where it is transparent."""
        pixels, (swaps, down, across) = np.empty((*self.size, 3), np.uint8), self._turn
        as_stored = pixels[::down, ::across].swapaxes(0, 1 if swaps else 0)
        with self._opened() as image:
            width, height = image.size
            step = max(1, _STRIP_PIXELS // width)  # so that no conversion copies all of it
            for top in range(0, height, step):
                strip = image.crop((0, top, width, min(height, top + step)))
                as_stored[top : top + step] = _in_rgb(strip)
        return pixels

    @contextlib.contextmanager
    def _opened(self) -> "Iterator[Image.Image]":
        from PIL import Image, UnidentifiedImageError

        try:
            if isinstance(source := self._source, bytes):
                with Image.open(io.BytesIO(source), formats=_FORMATS) as image:
                    yield image
            else:
                yield source
        except (RequestError, MemoryError):
            raise
        except UnidentifiedImageError:
            raise RequestError(f"{self._name} is not a PNG, JPEG, WebP or GIF image") from None
        except Image.DecompressionBombError:
            raise RequestError(f"{self._name} has more than {MAX_PIXELS} pixels") from None
        except Exception as error:  # each decoder has errors of its own
            raise RequestError(f"{self._name} cannot be decoded: {one_line(error)}") from None


def _bytes_of(name: str, source: object) -> bytes:
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if not (isinstance(source, str) and (start := _DATA_URL.match(source))):
        raise RequestError(
            f"{name} must be a data: URL in base64, since Lockstep fetches nothing, "
            f"not {shown(source)}"
        )
    data = source[start.end() :].replace("\n", "").replace("\r", "")  # `base64` wraps its lines
    try:
        return base64.b64decode(data + "=" * (-len(data) % 4), validate=True)
    except ValueError as error:
        raise RequestError(f"{name} is not valid base64: {one_line(error)}") from None


def _in_rgb(image: "Image.Image") -> Pixels:
    from PIL import Image

    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would cut off at 255
        levels = np.asarray(image)[..., None]
        is_clear = levels == image.info.get("transparency", -1)
        return np.where(is_clear, 255, levels.clip(0, 0xFFFF) >> 8).astype(np.uint8)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
