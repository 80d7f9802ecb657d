"""Counts each KV page's holders, and keeps the prefix cache: full pages, by all tokens up to them.

Scored prompts also share the start of a page, since the choices of a question part anywhere. Other
prompts do not: a client could then guess another's prompt one token at a time.
"""

import bisect
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import msgspec

from lockstep.engine.request import TokenScore

# Beyond this, a page's scores would take more memory than its keys and values.
MAX_CACHED_ALTERNATIVES = 20


class CachedPage(msgspec.Struct, gc=False):  # or each full collection would walk the whole cache
    page: int
    key: bytes
    scores: tuple[TokenScore, ...] = ()  # of the page's tokens, if a prompt was scored here
    parent: bytes | None = None  # the key of the page before it, once it has scores
    is_wanted: bool = False  # a prompt has gone on from it, or is likely to

    def has_scores(self, num_alternatives: int) -> bool:
        return bool(self.scores) and len(self.scores[0].alternatives) >= num_alternatives

    def scored_ids(self) -> list[int]:
        return [score.token_id for score in self.scores]


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._num_holders: list[int] = []  # grows as pages are first used
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self._by_key: dict[bytes, CachedPage] = {}
        self._by_page: dict[int, CachedPage] = {}
        self._scored_by_parent: dict[bytes, list[CachedPage]] = {}  # in the order of their ids

    @property
    def num_available(self) -> int:
        return self.num_pages - len(self._num_holders) + len(self._free) + len(self._idle)

    def num_holders(self, page: int) -> int:
        return self._num_holders[page]

    def allocate(self) -> int:
        """Takes memory that was used before, else new memory, else the oldest cached page."""
        if self._free:
            page = self._free.pop()
        elif len(self._num_holders) < self.num_pages:
            page = len(self._num_holders)
            self._num_holders.append(0)
        else:
            page, _ = self._idle.popitem(last=False)
            self._forget(self._by_page.pop(page))
        self._num_holders[page] = 1
        return page

    def hold(self, pages: list[int]) -> None:
        """Adds a holder to each page."""
        for page in pages:
            if self._num_holders[page] == 0:
                del self._idle[page]
            self._num_holders[page] += 1

    def release(self, pages: list[int]) -> None:
        # Last page first: a prefix is of no use once an earlier page of it is evicted.
        for page in reversed(pages):
            self._num_holders[page] -= 1
            if self._num_holders[page] == 0:
                if page in self._by_page:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def touch(self, pages: list[int]) -> None:
        """Notes that a prompt wants these pages, which makes them the last to be evicted."""
        for page in reversed(pages):
            if hit := self._by_page.get(page):
                hit.is_wanted = True
            if page in self._idle:
                self._idle.move_to_end(page)

    def leave(self, pages: list[int]) -> None:
        """Releases pages that a window has left. Unless wanted, they are evicted first."""
        self.release(pages)
        for page in pages:
            if page in self._idle and not self._by_page[page].is_wanted:
                self._idle.move_to_end(page, last=False)

    def find(self, key: bytes) -> CachedPage | None:
        return self._by_key.get(key)

    def match(self, keys: Iterable[bytes]) -> list[CachedPage]:
        """Returns the cached pages of the longest run of `keys` from the start."""
        hits = []
        for key in keys:
            if (hit := self._by_key.get(key)) is None:
                break
            hits.append(hit)
        return hits

    def match_scores(
        self, parent: bytes, token_ids: Sequence[int], num_alternatives: int
    ) -> tuple[CachedPage | None, int]:
        """Returns the scored page after `parent` that shares most of these ids, and how many."""
        siblings = self._scored_by_parent.get(parent, [])
        index = bisect.bisect(siblings, list(token_ids), key=CachedPage.scored_ids)
        best, most = None, 0
        for hit in siblings[max(0, index - 1) : index + 1]:
            pairs = list(zip(hit.scored_ids(), token_ids, strict=False))
            count = next((i for i, (a, b) in enumerate(pairs) if a != b), len(pairs))
            if count > most and hit.has_scores(num_alternatives):
                best, most = hit, count
        return best, most

    def publish(self, page: int, key: bytes) -> CachedPage:
        """Offers a page that no longer changes, and returns the entry for its key."""
        if (hit := self._by_key.get(key)) is None:
            hit = self._by_key[key] = self._by_page[page] = CachedPage(page, key)
        elif hit.page in self._idle:  # it could be evicted while this one is still in use
            del self._idle[hit.page], self._by_page[hit.page]
            self._free.append(hit.page)
            hit.page, self._by_page[page] = page, hit
        return hit

    def discard(self, key: bytes) -> None:
        """Takes a page out of the cache now, unless it is in use."""
        if (hit := self._by_key.get(key)) and hit.page in self._idle:
            del self._idle[hit.page]
            self._forget(self._by_page.pop(hit.page))
            self._free.append(hit.page)

    def keep_scores(
        self,
        hit: CachedPage,
        parent: bytes | None,
        scores: Iterable[TokenScore],
        num_alternatives: int,
    ) -> None:
        count = min(num_alternatives, MAX_CACHED_ALTERNATIVES)
        if hit.has_scores(count):
            return
        hit.scores = tuple(s._replace(alternatives=s.alternatives[:count]) for s in scores)
        if hit.parent is None and parent is not None:
            hit.parent = parent
            siblings = self._scored_by_parent.setdefault(parent, [])
            bisect.insort(siblings, hit, key=CachedPage.scored_ids)

    def _forget(self, hit: CachedPage) -> None:
        del self._by_key[hit.key]
        if hit.parent is not None:
            siblings = self._scored_by_parent[hit.parent]
            del siblings[bisect.bisect_left(siblings, hit.scored_ids(), key=CachedPage.scored_ids)]
            if not siblings:
                del self._scored_by_parent[hit.parent]
