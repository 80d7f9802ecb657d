"""Turns a conversation's images into tokens of its prompt, and into tiles for the engine."""

import hashlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lockstep import _native
from lockstep.base.errors import ContextError, RequestError
from lockstep.engine.request import Tile
from lockstep.loading.model import Model
from lockstep.media.image_files import MAX_PIXELS, ImageFile
from lockstep.media.tiling import Pixels, Tiling
from lockstep.text.conversation import Conversation
from lockstep.text.prompts.images import take_images

MAX_PIXELS_IN_ALL = 4 * MAX_PIXELS
# Of a tile's bytes: the request's own, and two on the way to a worker.
_COPIES = 3

# Is told the bytes that decoding needs for a while, and those that the request will keep.
CountMemory = Callable[[int, int], None]


class ChatPrompt:
    """A conversation's prompt. Only the headers of its images are read for that."""

    def __init__(
        self, model: Model, conversation: Conversation, check_length: Callable[[str], None]
    ) -> None:
        messages, sources = take_images(conversation.messages)
        self._model, self._files = model, list[ImageFile]()
        if sources:
            if model.sight.tiling is None:
                raise RequestError(f"{sources[0][0]} is an image, and {model.sight.why_not}")
            self._files = [ImageFile(*source) for source in sources]
            total = sum(x.size.height * x.size.width for x in self._files)
            if total > MAX_PIXELS_IN_ALL:
                raise ContextError(
                    f"the images have {total} pixels in all, and the limit is {MAX_PIXELS_IN_ALL}"
                )
            texts = [model.sight.tiling.text(file.size) for file in self._files]
            conversation = replace(conversation, messages=messages, images=texts)
        prompt = model.chat_template.prompt(conversation, check_length)
        self.ids, self.text, self.answers, order = prompt
        self._files = [self._files[number] for number in order]

    def tiles(self, count_memory: CountMemory) -> tuple[Tile, ...]:
        """Decodes the images, one at a time."""
        if not (self._files and (tiling := self._model.sight.tiling)):
            return ()
        token_id = self._model.tokenizer.special_ids[tiling.tokens[1]]
        tile_bytes = 3 * tiling.unit**2 * self.ids.count(token_id)
        largest = max(file.decoding_bytes for file in self._files)
        count_memory(largest + tile_bytes, _COPIES * tile_bytes)
        tiles: list[Tile] = []
        for pixels in (x for file in self._files for x in cut(tiling, file.pixels())):
            start = self.ids.index(token_id, tiles[-1].stop if tiles else 0)
            tiles.append(tile_of(pixels, tiling.unit, start))
        if tiles[-1].stop == len(self.ids):
            raise RequestError("the chat template ends the prompt with an image")
        return tuple(tiles)


def cut(tiling: Tiling, image: Pixels) -> list[Pixels]:
    def resize(pixels: Pixels, height: int, width: int) -> Pixels:
        if pixels.shape[:2] == (height, width):
            return pixels
        resized = np.empty((height, width, 3), np.uint8)
        _native.resize(pixels, _native.Filter[tiling.filter], resized)
        return resized

    return tiling.tiles(image, resize)


def tile_of(pixels: Pixels, unit: int, start: int) -> Tile:
    height, width, data = pixels.shape[0] // unit, pixels.shape[1] // unit, pixels.tobytes()
    digest = hashlib.sha256(width.to_bytes(4) + data).digest()
    return Tile(start, height, width, data, digest)
