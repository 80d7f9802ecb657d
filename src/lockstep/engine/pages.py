"""Who holds which KV page, and the prefix cache: full pages, keyed on all tokens up to them."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from lockstep.engine.request import TokenScore

# Beyond this, a page's scores would take more memory than its keys and values.
MAX_CACHED_ALTERNATIVES = 20


@dataclass(slots=True)
class CachedPage:
    page: int
    key: bytes
    scores: tuple[TokenScore, ...] = ()  # of the page's tokens, if a prompt was scored here

    def has_scores(self, num_alternatives: int) -> bool:
        return bool(self.scores) and len(self.scores[0].alternatives) >= num_alternatives

    def keep_scores(self, scores: Iterable[TokenScore], num_alternatives: int) -> None:
        count = min(num_alternatives, MAX_CACHED_ALTERNATIVES)
        if not self.has_scores(count):
            self.scores = tuple(s._replace(alternatives=s.alternatives[:count]) for s in scores)


class PagePool:
    def __init__(self, num_pages: int, page_size: int, prefix_cache: bool) -> None:
        self.num_pages = num_pages
        self.page_size = page_size
        self.prefix_cache = prefix_cache
        self._num_holders: list[int] = []  # grows as pages are first used
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self._by_key: dict[bytes, CachedPage] = {}
        self._by_page: dict[int, CachedPage] = {}

    @property
    def num_available(self) -> int:
        return self.num_pages - len(self._num_holders) + len(self._free) + len(self._idle)

    def pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.page_size)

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
            del self._by_key[self._by_page.pop(page).key]
        self._num_holders[page] = 1
        return page

    def hold(self, pages: list[int]) -> list[int]:
        """Adds a holder to each page. Returns that holder's own list."""
        for page in pages:
            if self._num_holders[page] == 0:
                del self._idle[page]
            self._num_holders[page] += 1
        return pages.copy()

    def release(self, pages: list[int]) -> None:
        # Last page first: a prefix is of no use once an earlier page of it is evicted.
        for page in reversed(pages):
            self._num_holders[page] -= 1
            if self._num_holders[page] == 0:
                if page in self._by_page:
                    self._idle[page] = None
                else:
                    self._free.append(page)

    def match(self, keys: Iterable[bytes]) -> list[CachedPage]:
        """The cached pages of the longest run of `keys` from the start."""
        hits = []
        for key in keys:
            if (hit := self._by_key.get(key)) is None:
                break
            hits.append(hit)
        return hits

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page to the cache. If an equal page is there, that one stays."""
        if key not in self._by_key:
            self._by_key[key] = self._by_page[page] = CachedPage(page, key)
