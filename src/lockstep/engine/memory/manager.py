"""The one manager before all groups of the KV cache: match, grow, commit, fork and release.

A sequence holds a run of pages in each group. Without a sliding window that is all of them. With
one, the run moves along as the sequence is computed, and what it leaves behind stays in the prefix
cache until the pool needs it. Recurrent layers have a state in place of pages; see `states.py`.
"""

from collections.abc import Collection, Iterable, Sequence

from lockstep.engine.memory.checkpoints import Match, choose_checkpoints
from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.memory.pages import CachedPage, PagePool
from lockstep.engine.memory.sequence import TokenSequence
from lockstep.engine.memory.states import MAX_UNCOMMITTED, SequenceState, States
from lockstep.engine.plan import Plan

_CHECKPOINT = b"checkpoint"  # follows a page's key, among those that jobs wait for


class MemoryManager:
    def __init__(self, layout: CacheLayout, prefix_cache: bool) -> None:
        self.layout, self.page_size = layout, layout.page_size
        self.pool = PagePool(layout.num_pages)
        self.states = States(layout.num_states, layout.page_size) if layout.num_states else None
        self._page_copies: list[tuple[int, int]] = []
        self.has_prefix_cache = prefix_cache and not layout.is_whole
        self._max_held = [layout.max_held(window) for window in layout.windows]
        # What follows a page's key in each group. The first group's pages also keep the scores.
        self._tags = [b"", *(bytes([group]) for group in range(1, len(layout.windows)))]

    def begin_plan(self) -> Plan:
        """Returns an empty plan, which gets the copies that are needed from now on."""
        plan = Plan([], [])
        self._page_copies = plan.page_copies
        if self.states:
            self.states.copies = plan.state_copies
        return plan

    def finish_plan(self, plan: Plan, sequences: Iterable[TokenSequence]) -> None:
        """Adds what the segments of these sequences do with their states."""
        if self.states:
            for segment, sequence in zip(plan.segments, sequences, strict=True):
                assert sequence.state
                segment.state = self.states.plan(
                    sequence.state, self.keys_of(sequence), segment.stop
                )

    def keys_of(self, sequence: TokenSequence) -> list[bytes]:
        """Returns the key of each full page, or none if the prefix cache is off."""
        return sequence.page_keys(self.page_size) if self.has_prefix_cache else []

    def match(self, sequence: TokenSequence, latest: int | None = None) -> Match:
        """Finds the longest cached prefix. The row at `latest` must still be computed."""
        latest = len(sequence.tokens) - 1 if latest is None else latest
        keys = self.keys_of(sequence)[: (latest + 1) // self.page_size]
        # With pages alone, the last row before a hit can be computed again.
        found = min(len(keys), max(0, latest) // self.page_size) if self.states else len(keys)
        groups = list(zip(self.layout.windows, self._tags, strict=True))
        for tag in (tag for window, tag in groups if window is None):
            found = len(self.pool.match(key + tag for key in keys[:found]))
        usable, before = found, None
        while usable != before:  # a shorter prefix needs earlier pages of each window
            before, usable = usable, self.states.match(keys, usable) if self.states else usable
            for window, tag in groups:
                usable = self._match_window(keys, usable, window, tag) if window else usable
        return Match(usable, found if None in self.layout.windows else usable)

    def _match_window(self, keys: list[bytes], count: int, window: int, tag: bytes) -> int:
        index = count
        while index > self.layout.first_needed(window, count * self.page_size):
            index -= 1
            if self.pool.find(keys[index] + tag) is None:
                count = index
        return count

    def wanted_keys(self, sequence: TokenSequence, match: Match) -> list[bytes]:
        """Returns the keys of what would make a match longer: the next page, or a checkpoint."""
        keys = self.keys_of(sequence)
        checkpoints = [key + _CHECKPOINT for key in keys[match.usable : match.found]]
        return keys[match.found : match.found + 1] + checkpoints

    def upcoming_keys(self, sequence: TokenSequence) -> list[bytes]:
        """Returns those of the pages that its next row fills and scores, and of its checkpoints."""
        keys, position, size = self.keys_of(sequence), sequence.num_computed, self.page_size
        counts = (x for x in sequence.checkpoints if position < x * size and x <= len(keys))
        checkpoints = [keys[count - 1] + _CHECKPOINT for count in counts]
        return keys[position // size : (position + 1) // size + 1] + checkpoints

    def can_start(
        self, sequence: TokenSequence, match: Match, num_pages: int, width: int, num_running: int
    ) -> bool:
        """Returns whether a job of so many sequences fits. It takes `num_pages` with no hits.

        Room for each running job to grow keeps the newcomer from being preempted at once.
        """
        num_held, hits = 0, self._hits(sequence, match.usable)
        for window, pages in zip(self.layout.windows, hits, strict=True):
            self.pool.touch(pages)  # so that they outlast the wait
            # A page that the window leaves within the prompt has to be replaced by a new one.
            num_staying = match.usable - self.layout.first_needed(window, len(sequence.tokens))
            staying = pages[max(0, len(pages) - num_staying) :]
            num_held += sum(1 for page in staying if self.pool.num_holders(page))
        num_states = width
        if self.states and num_running and match.wants_checkpoint and self.states.can_pin:
            num_states += 1  # for the snapshot that spares the next job this work
        return self._has_room(num_pages - num_held + num_running * len(self._tags), num_states)

    def _has_room(self, num_pages: int, num_states: int = 0) -> bool:
        if self.states and num_states > self.states.pool.num_available:
            return False
        return num_pages <= self.pool.num_available

    def start(
        self,
        sequence: TokenSequence,
        match: Match,
        prompt: Sequence[int],
        end_ids: Collection[int],
        is_scored: bool,
    ) -> None:
        """Gives a sequence that has no memory that of its match. `end_ids` end a chat's turns."""
        count = match.usable
        self._start_on(sequence, self._hits(sequence, count), count)
        sequence.checkpoints = choose_checkpoints(self.layout, prompt, end_ids, match, is_scored)
        if self.states:
            slot = self.states.start(self.keys_of(sequence)[count - 1] if count else None)
            place = slot, sequence.num_stored, len(prompt) // self.page_size
            sequence.state = SequenceState(*place, sequence.checkpoints)

    def pin_prefix(self, sequence: TokenSequence, match: Match, max_tokens: int) -> None:
        """Right after `start`, holds the matched snapshot and windows while the sequence runs.

        Other prompts are likely to go on from there too. It must still fit the cache by itself.
        """
        if self.states and sequence.state:
            if match.wants_checkpoint:
                sequence.state.shared_pages = min(match.found, sequence.state.prompt_pages)
            elif match.usable:
                self.states.pin(sequence.state, self.keys_of(sequence)[match.usable - 1])
        groups = zip(self.layout.windows, sequence.pages, sequence.first_held, strict=True)
        pages = [page for window, table, first in groups if window for page in table[first:]]
        if pages and len(pages) + self.layout.count_pages(max_tokens) <= self.layout.num_pages:
            self.pool.hold(pages)
            sequence.pinned = pages

    def start_from(self, sequence: TokenSequence, source: TokenSequence) -> None:
        """Gives it that of another, which has computed whole pages of the same tokens."""
        count = source.num_computed // self.page_size
        held = zip(source.pages, source.first_held, strict=True)
        self._start_on(sequence, [table[first:count] for table, first in held], count)
        if self.states and source.state:
            sequence.state = self.states.fork(source.state)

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
        if len(originals) < len(self._tags) or not self._has_room(2 * len(originals)):
            return False
        self.pool.hold(originals)  # or one group's copy could land on the next group's original
        for table, original in zip(sequence.pages, originals, strict=True):
            table.append(self.pool.allocate())
            self._page_copies.append((original, table[-1]))
        self.pool.release(originals)
        sequence.num_stored += num_tokens
        return True

    def can_grow(self, sequences: Sequence[TokenSequence]) -> bool:
        """Returns whether there is room to `grow` all of them."""
        count = sum(sum(self._missing(x, len(x.tokens))) for x in sequences)
        # Of the forks that share a partly filled page, all but the last must copy it.
        shared = [x.inherited_page for x in sequences if x.inherited_page is not None]
        count += (len(shared) - len(set(shared))) * len(self._tags)
        slots = [x.state.slot for x in sequences if x.state]  # likewise
        return self._has_room(count, len(slots) - len(set(slots)))

    def grow(self, sequence: TokenSequence) -> None:
        """Takes pages for the known tokens, and copies a partly filled page that is shared."""
        shared, sequence.inherited_page = sequence.inherited_page, None
        if shared is not None and self.pool.num_holders(shared) > 1:
            for table in sequence.pages:
                shared, table[-1] = table[-1], self.pool.allocate()
                self.pool.release([shared])
                self._page_copies.append((shared, table[-1]))
        self._extend(sequence, len(sequence.tokens))
        if self.states and sequence.state:
            self.states.grow(sequence.state)

    def reserve(self, sequence: TokenSequence, num_tokens: int) -> bool:
        """Takes pages for draft tokens too, if there is room. Returns whether there was."""
        if self.states and num_tokens - len(sequence.tokens) > MAX_UNCOMMITTED:
            return False
        if num_tokens > sequence.num_slots:
            if not self._has_room(sum(self._missing(sequence, num_tokens))):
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
                if window:
                    self._slide(sequence, group, window, stop)
        if self.states and sequence.state and sequence.state.pending:
            self.states.commit(sequence.state, self.keys_of(sequence))
        sequence.num_computed = stop
        if stop > sequence.num_stored:
            sequence.num_stored = stop

    def _slide(self, sequence: TokenSequence, group: int, window: int, position: int) -> None:
        table, old = sequence.pages[group], sequence.first_held[group]
        new = sequence.first_held[group] = self.layout.first_needed(window, position)
        for count in sequence.checkpoints:
            first = self.layout.first_needed(window, count * self.page_size)
            self.pool.touch(table[max(old, first) : min(new, count)])
        self.pool.leave(table[old:new])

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
        if self.states and sequence.state:
            child.state = self.states.fork(sequence.state)
        return child

    def release(self, sequence: TokenSequence) -> None:
        """Gives up its memory. The tokens stay, so the sequence can be computed again."""
        groups = zip(sequence.pages, sequence.first_held, strict=True)
        held = [(i, table[i]) for table, first in groups for i in range(first, len(table))]
        self.pool.release([page for _, page in sorted(held)])  # so that all groups lose their ends
        self.pool.release(sequence.pinned)
        sequence.pinned = []
        sequence.pages, sequence.first_held = [[] for _ in self._tags], [0] * len(self._tags)
        sequence.num_slots = sequence.num_stored = sequence.num_computed = 0
        if self.states and sequence.state:
            self.states.release(sequence.state)
        sequence.inherited_page = sequence.state = None
