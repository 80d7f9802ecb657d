"""A run of tokens, how many of them are computed, and the pages that hold their keys and values."""

import functools
import hashlib
import sys
from array import array
from collections.abc import Iterable
from copy import copy
from typing import Self

from lockstep.engine.memory.pages import PagePool


@functools.lru_cache(maxsize=1)  # the choices of one prompt ask one after the other
def _chain_keys(parent: bytes, content: bytes, page_bytes: int) -> tuple[bytes, ...]:
    keys = [parent]
    for stop in range(page_bytes, len(content) + 1, page_bytes):
        keys.append(hashlib.sha256(keys[-1] + content[stop - page_bytes : stop]).digest())
    return tuple(keys[1:])


class TokenSequence:
    """With LongRoPE, a token that follows more than `short_context` others is predicted with the
    long factors, for all of them. So a sequence that grows that long is computed again.
    """

    __slots__ = (
        "_keys",
        "_original",
        "_pool",
        "_root",
        "inherited_page",
        "is_long",
        "max_stop",
        "num_computed",
        "num_stored",
        "pages",
        "tokens",
    )

    def __init__(
        self, tokens: Iterable[int], pool: PagePool, salt: bytes = b"", is_scored: bool = False
    ) -> None:
        self.tokens = array("i", tokens)
        self.pages: list[int] = []
        self.num_computed = 0
        # Ahead of num_computed after a cache hit, if rows are computed again for their logits.
        self.num_stored = 0
        # After a fork: the partly filled page that its siblings may hold too.
        self.inherited_page: int | None = None
        self._original: int | None = None  # a cached page that its next page starts as a copy of
        self._pool = pool
        self._keys: list[bytes] = []
        # Longer than a key, so that no salt can pose as the key of someone's earlier page.
        self._root = hashlib.sha512(salt).digest()
        self.is_long = False
        self.max_stop = pool.short_context or sys.maxsize  # how far its present factors serve
        if len(self.tokens) > self.max_stop and not is_scored:  # the first scores need short ones
            self.switch_to_long()

    @property
    def num_pending(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def needs_long(self) -> bool:
        return self.num_computed == self.max_stop < len(self.tokens)

    def switch_to_long(self) -> None:
        """Gives up the pages, whose keys and values are of no use with the long factors."""
        self.release()
        self.is_long, self.max_stop = True, sys.maxsize
        self._keys, self._root = [], self._root + b"long"

    def page_keys(self) -> list[bytes]:
        """The cache key of each full page. There are none if the prefix cache is off."""
        page_bytes = self._pool.page_size * self.tokens.itemsize
        start = len(self._keys) * self._pool.page_size
        stop = min(len(self.tokens), self.max_stop)
        if self._pool.prefix_cache and stop - start >= self._pool.page_size:
            parent = self._keys[-1] if self._keys else self._root
            self._keys += _chain_keys(parent, self.tokens[start:stop].tobytes(), page_bytes)
        return self._keys

    def start_on(self, pages: list[int], num_computed: int) -> None:
        """Shares full pages that hold, or are about to hold, this sequence's first tokens."""
        self.pages = self._pool.hold(pages)
        self.num_stored = len(pages) * self._pool.page_size
        self.num_computed = num_computed

    def go_on_from_copy(self, page: int, num_tokens: int) -> None:
        """Between `start_on` and `grow`: the next tokens are at the start of that page too."""
        self._original = page
        self.num_stored += num_tokens

    def num_missing_pages(self) -> int:
        return self._pool.pages_for(len(self.tokens)) - len(self.pages)

    def grow(self, page_copies: list[tuple[int, int]]) -> None:
        """Takes pages for all known tokens, and its own copy of a partial page that is shared."""
        shared, self.inherited_page = self.inherited_page, None
        if shared is not None and self._pool.num_holders(shared) > 1:
            own = self.pages[self.num_stored // self._pool.page_size] = self._pool.allocate()
            self._pool.release([shared])
            page_copies.append((shared, own))
        for _ in range(self.num_missing_pages()):
            self.pages.append(self._pool.allocate())
        if self._original is not None:
            # Even if it has just been evicted, nothing is written to it before the copy is made.
            own = self.pages[self.num_stored // self._pool.page_size]
            page_copies += [] if own == self._original else [(self._original, own)]
            self._original = None

    def advance(self, stop: int) -> None:
        """Notes that the positions below `stop` are computed, and caches the pages that filled."""
        size = self._pool.page_size
        first, end = self.num_stored // size, stop // size
        if first < end:
            for index, key in enumerate(self.page_keys()[first:end], first):
                self._pool.publish(self.pages[index], key)
        self.num_computed = stop
        if stop > self.num_stored:
            self.num_stored = stop

    def fork(self, token_id: int) -> Self:
        """A sequence that goes on with `token_id`, on the same pages."""
        child = copy(self)
        child.tokens = self.tokens + array("i", [token_id])
        child.pages = self._pool.hold(self.pages)
        child._keys = self._keys.copy()
        if self.num_stored % self._pool.page_size:
            child.inherited_page = self.pages[-1]
        return child

    def release(self) -> None:
        """Gives up the pages. The tokens stay, so the sequence can be computed again."""
        self._pool.release(self.pages)
        self.pages = []
        self.inherited_page = None
        self.num_computed = self.num_stored = 0
