"""A run of tokens, how many of them are computed, and the page tables of their keys and values."""

import functools
import hashlib
import sys
from array import array
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.memory.states import SequenceState
from lockstep.engine.request import Tile


@functools.lru_cache(maxsize=1)  # the choices of one prompt ask one after the other
def _chain_keys(
    parent: bytes, content: bytes, page_bytes: int, tiles: tuple[tuple[int, bytes], ...]
) -> tuple[bytes, ...]:
    """`tiles` are places in `content`, each with a digest for the key of its page."""
    keys, digests = [parent], dict[int, bytes]()
    for place, digest in tiles:
        page = place // page_bytes
        digests[page] = digests.get(page, b"") + (place % page_bytes).to_bytes(4) + digest
    for page, stop in enumerate(range(page_bytes, len(content) + 1, page_bytes)):
        own = content[stop - page_bytes : stop] + digests.get(page, b"")
        keys.append(hashlib.sha256(keys[-1] + own).digest())
    return tuple(keys[1:])


class TokenSequence:
    """Only `MemoryManager` changes its pages and its counts.

    With LongRoPE, a token that follows more than `short_context` others is predicted with the
    long factors, for all of them. So a sequence that grows that long is computed again.
    """

    __slots__ = (
        "_keys",
        "_root",
        "_tiles",
        "checkpoints",
        "first_held",
        "hidden",
        "inherited_page",
        "is_long",
        "max_stop",
        "num_computed",
        "num_slots",
        "num_stored",
        "pages",
        "pinned",
        "spans",
        "state",
        "tokens",
    )

    def __init__(
        self,
        tokens: Iterable[int],
        layout: CacheLayout,
        salt: bytes = b"",
        is_scored: bool = False,
        tiles: Sequence[Tile] = (),
    ) -> None:
        self.tokens = array("i", tokens)
        self._tiles, self.spans = tiles, tuple((x.start, x.height, x.width) for x in tiles)
        # A table for each group. Entries before its `first_held` are pages that a sliding window
        # has left: they keep the others in place, and may be another sequence's by now.
        self.pages: list[list[int]] = [[] for _ in layout.windows]
        self.first_held = [0] * len(layout.windows)
        self.pinned: list[int] = []  # held a second time; see `MemoryManager.pin_prefix`
        self.num_slots = 0  # the positions that every table reaches
        self.num_computed = 0
        # Ahead of num_computed after a cache hit, if a row is computed again for its logits.
        self.num_stored = 0
        # After a fork: the first group's partly filled page, which its siblings may hold too.
        self.inherited_page: int | None = None
        self.checkpoints: list[int] = []  # see `checkpoints.py`
        self.state: SequenceState | None = None  # while it runs, if there are recurrent layers
        # For an MTP layer: the hidden states of its last rows, and the position after them.
        self.hidden: tuple[NDArray[np.float32], int] | None = None
        self._keys: list[bytes] = []
        # Longer than a key, so that no salt can pose as the key of someone's earlier page.
        self._root = hashlib.sha512(salt).digest()
        self.is_long = False
        self.max_stop = layout.short_context or sys.maxsize  # how far its present factors serve
        if len(self.tokens) > self.max_stop and not is_scored:  # the first scores need short ones
            self.switch_to_long()

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def needs_long(self) -> bool:
        return self.num_computed == self.max_stop < len(self.tokens)

    def switch_to_long(self) -> None:
        """Takes the long factors. Pages that were computed without them must be released first."""
        self.is_long, self.max_stop = True, sys.maxsize
        self._keys, self._root = [], self._root + b"long"

    def page_keys(self, page_size: int) -> list[bytes]:
        """Returns the cache key of each full page."""
        start, stop = len(self._keys) * page_size, min(len(self.tokens), self.max_stop)
        if stop - start >= page_size:
            parent = self._keys[-1] if self._keys else self._root
            content = self.tokens[start:stop].tobytes()
            size = self.tokens.itemsize
            tiles = tuple(
                ((x.start - start) * size, x.digest) for x in self._tiles if x.start >= start
            )
            self._keys += _chain_keys(parent, content, page_size * size, tiles)
        return self._keys

    def stop_near(self, stop: int, layout: CacheLayout) -> int:
        """Moves the end of a step out of a tile whose tokens see each other."""
        for tile in self._tiles if layout.max_span else ():
            if tile.start < stop < tile.stop:
                return tile.start if tile.start > self.num_computed else tile.stop
        return stop

    def extended(self, token_id: int) -> Self:
        """Returns a copy with one more token, which lists the same pages."""
        child = copy(self)
        child.tokens = self.tokens + array("i", [token_id])
        child.pages = [table.copy() for table in self.pages]
        child.first_held, child._keys = self.first_held.copy(), self._keys.copy()
        return child
