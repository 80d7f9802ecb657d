"""The one manager before all groups of the KV cache: match, grow, commit, fork and release.

A sequence holds a run of pages in each group. Without a sliding window that is all of them. With
one, the run moves along as the sequence is computed, and what it leaves behind stays in the prefix
cache until the pool needs it.
"""

from collections import Counter
from collections.abc import Sequence

from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.memory.pages import CachedPage, PagePool
from lockstep.engine.memory.sequence import TokenSequence


class MemoryManager:
    def __init__(self, layout: CacheLayout, prefix_cache: bool) -> None:
        self.layout, self.page_size = layout, layout.page_size
        self.pool = PagePool(layout.num_pages)
        self.page_copies: list[tuple[int, int]] = []  # (source, target), for the next step to do
        self._prefix_cache = prefix_cache
        self._max_held = [layout.max_held(window) for window in layout.windows]
        # What follows a page's key in each group. The first group's pages also keep the scores.
        self._tags = [b"", *(bytes([group]) for group in range(1, len(layout.windows)))]

    def has_room(self, num_pages: int, num_neighbours: int = 0) -> bool:
        """Returns whether there are so many pages, and then enough for each neighbour to grow."""
        return num_pages + num_neighbours * len(self._tags) <= self.pool.num_available

    def keys_of(self, sequence: TokenSequence) -> list[bytes]:
        """Returns the key of each full page, or none if the prefix cache is off."""
        return sequence.page_keys(self.page_size) if self._prefix_cache else []

    def match(self, sequence: TokenSequence, limit: int | None = None) -> int:
        """Returns after how many pages, up to `limit`, every group can go on from the cache."""
        keys = self.keys_of(sequence)[:limit]
        count, before = len(keys), None
        while count != before:  # a shorter prefix needs earlier pages of each window
            before = count
            for window, tag in zip(self.layout.windows, self._tags, strict=True):
                count = self._match_group(keys, count, window, tag)
        return count

    def _match_group(self, keys: list[bytes], count: int, window: int | None, tag: bytes) -> int:
        if window is None:
            return len(self.pool.match(key + tag for key in keys[:count]))
        index = count
        while index > self.layout.first_needed(window, count * self.page_size):
            index -= 1
            if self.pool.find(keys[index] + tag) is None:
                count = index
        return count

    def count_in_use(self, sequence: TokenSequence, num_matched: int) -> int:
        """Returns how many pages of a match are held already, and so cost nothing."""
        hits = self._hits(sequence, num_matched)
        return sum(1 for pages in hits for page in pages if self.pool.num_holders(page))

    def start(self, sequence: TokenSequence, num_matched: int) -> None:
        """Gives a sequence that has no pages those of its match."""
        self._start_on(sequence, self._hits(sequence, num_matched), num_matched)

    def start_from(self, sequence: TokenSequence, source: TokenSequence) -> None:
        """Gives it those of another, which has computed whole pages of the same tokens."""
        count = source.num_computed // self.page_size
        held = zip(source.pages, source.first_held, strict=True)
        self._start_on(sequence, [table[first:count] for table, first in held], count)

    def _hits(self, sequence: TokenSequence, count: int) -> list[list[int]]:
        keys, position = self.keys_of(sequence), count * self.page_size
        firsts = (self.layout.first_needed(window, position) for window in self.layout.windows)
        return [
            [hit.page for hit in self.pool.match(key + tag for key in keys[first:count])]
            for first, tag in zip(firsts, self._tags, strict=True)
        ]

    def _start_on(self, sequence: TokenSequence, held: list[list[int]], count: int) -> None:
        for pages in held:
            self.pool.hold(pages)
        sequence.first_held = [count - len(pages) for pages in held]
        sequence.pages = [[0] * (count - len(pages)) + pages for pages in held]
        sequence.num_slots = sequence.num_stored = count * self.page_size
        # The last token is always computed, since its logits are the point.
        sequence.num_computed = min(sequence.num_stored, len(sequence.tokens) - 1)

    def copy_start_of_page(self, sequence: TokenSequence, key: bytes, num_tokens: int) -> bool:
        """Right after `start`, adds the first tokens of a cached page. Returns whether it could."""
        originals = [hit.page for hit in self.pool.match(key + tag for tag in self._tags)]
        if len(originals) < len(self._tags) or not self.has_room(2 * len(originals)):
            return False
        self.pool.hold(originals)  # or one group's copy could land on the next group's original
        for table, original in zip(sequence.pages, originals, strict=True):
            table.append(self.pool.allocate())
            self.page_copies.append((original, table[-1]))
        self.pool.release(originals)
        sequence.num_stored += num_tokens
        return True

    def count_to_grow(self, sequences: Sequence[TokenSequence]) -> int:
        """Returns how many pages `grow` would take for all of them."""
        count = sum(sum(self._missing(x, len(x.tokens))) for x in sequences)
        # Of the forks that share a partly filled page, all but the last must copy it.
        sharers = Counter(x.inherited_page for x in sequences if x.inherited_page is not None)
        return count + (sharers.total() - len(sharers)) * len(self._tags)

    def grow(self, sequence: TokenSequence) -> None:
        """Takes pages for the known tokens, and copies a partly filled page that is shared."""
        shared, sequence.inherited_page = sequence.inherited_page, None
        if shared is not None and self.pool.num_holders(shared) > 1:
            for table in sequence.pages:
                shared, table[-1] = table[-1], self.pool.allocate()
                self.pool.release([shared])
                self.page_copies.append((shared, table[-1]))
        self._extend(sequence, len(sequence.tokens))

    def reserve(self, sequence: TokenSequence, num_tokens: int) -> bool:
        """Takes pages for draft tokens too, if there is room. Returns whether there was."""
        if num_tokens > sequence.num_slots:
            if not self.has_room(sum(self._missing(sequence, num_tokens))):
                return False
            self._extend(sequence, num_tokens)
        return True

    def trim(self, sequence: TokenSequence) -> None:
        """Gives back the pages that were reserved for draft tokens which proved wrong."""
        length = self.layout.table_length(len(sequence.tokens))
        for table in sequence.pages:
            self.pool.release(table[length:])
            del table[length:]
        sequence.num_slots = min(sequence.num_slots, length * self.page_size)

    def _missing(self, sequence: TokenSequence, num_tokens: int) -> list[int]:
        length = self.layout.table_length(num_tokens)
        groups = zip(sequence.pages, sequence.first_held, self._max_held, strict=True)
        return [max(0, min(length, first + most) - len(table)) for table, first, most in groups]

    def _extend(self, sequence: TokenSequence, num_tokens: int) -> None:
        for table, count in zip(sequence.pages, self._missing(sequence, num_tokens), strict=True):
            table += [self.pool.allocate() for _ in range(count)]
        sequence.num_slots = min(map(len, sequence.pages)) * self.page_size

    def commit(self, sequence: TokenSequence, stop: int) -> None:
        """Notes that the positions below `stop` are computed.

        Pages that have filled go into the prefix cache, and each sliding window moves on.
        """
        start, end = sequence.num_stored // self.page_size, stop // self.page_size
        if start < end:
            for index, key in enumerate(self.keys_of(sequence)[start:end], start):
                self.publish(sequence, index, key)
            for group, window in enumerate(self.layout.windows):
                if (first := self.layout.first_needed(window, stop)) > sequence.first_held[group]:
                    self.pool.release(sequence.pages[group][sequence.first_held[group] : first])
                    sequence.first_held[group] = first
        sequence.num_computed = stop
        if stop > sequence.num_stored:
            sequence.num_stored = stop

    def publish(self, sequence: TokenSequence, index: int, key: bytes) -> CachedPage:
        """Offers each group's page, which no longer changes. Returns the first group's entry."""
        groups = zip(sequence.pages, self._tags, strict=True)
        hits = [self.pool.publish(table[index], key + tag) for table, tag in groups]
        return hits[0]

    def fork(self, sequence: TokenSequence, token_id: int) -> TokenSequence:
        """Returns a sequence that goes on from a fully computed one with `token_id`."""
        child = sequence.extended(token_id)
        for table, first in zip(child.pages, child.first_held, strict=True):
            self.pool.hold(table[first:])
        if sequence.num_stored % self.page_size:
            child.inherited_page = child.pages[0][-1]
        return child

    def release(self, sequence: TokenSequence) -> None:
        """Gives up the pages. The tokens stay, so the sequence can be computed again."""
        for table, first in zip(sequence.pages, sequence.first_held, strict=True):
            self.pool.release(table[first:])
        self._start_on(sequence, [[] for _ in self._tags], 0)
        sequence.inherited_page = None
