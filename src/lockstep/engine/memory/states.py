"""Recurrent layers' memory: a slot for each running sequence, and snapshots for the prefix cache.

A state stands for one position, so a prefix is a hit only where a snapshot was taken. They are
taken at the end of a page, inside a step: at a prompt's checkpoints, and as an answer goes on.

Running sequences could take every slot, and then each would compute a shared prefix again. So a
sequence pins that prefix's snapshot for as long as it runs.
"""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from lockstep.engine.memory.pages import PagePool

# Draft tokens wait beside a state, and the next step replays those that were right.
MAX_UNCOMMITTED = 8

_ANSWER_INTERVAL = 2  # in pages. Only an answer's latest snapshot is kept.
_MOST_PINNED_SHARE = 0.25  # of the slots


class StateUse(NamedTuple):
    """What a segment does with its sequence's state. The native module reads it by name."""

    slot: int
    position: int  # of the state, which is empty at 0; the tokens up to `start` are replayed
    commit: int  # its position after the step
    snapshots: list[tuple[int, int]]  # the positions to save, each with its slot

    def split(self, position: int) -> "tuple[StateUse, StateUse]":
        """Returns a use that commits up to that position, and one that goes on from there."""
        earlier = [snapshot for snapshot in self.snapshots if snapshot[0] <= position]
        later = [snapshot for snapshot in self.snapshots if snapshot[0] > position]
        first = self._replace(commit=position, snapshots=earlier)
        return first, self._replace(position=position, snapshots=later)


@dataclass
class SequenceState:
    slot: int
    position: int
    prompt_pages: int
    checkpoints: list[int]  # its sequence's
    pending: dict[int, int] = field(default_factory=dict)  # this step's slots, by numbers of pages
    answer_key: bytes | None = None  # of the answer's latest snapshot
    shared_pages: int = 0  # it pins the last snapshot that it takes up to there
    pinned: int | None = None  # a snapshot's slot


class States:
    def __init__(self, num_slots: int, page_size: int) -> None:
        self.pool, self._page_size = PagePool(num_slots), page_size
        self.copies: list[tuple[int, int]] = []  # (source, target), for the next step to do
        self._pins: Counter[int] = Counter()  # by slot
        self._max_pinned = int(num_slots * _MOST_PINNED_SHARE)

    @property
    def can_pin(self) -> bool:
        return len(self._pins) < self._max_pinned

    def match(self, keys: Sequence[bytes], count: int) -> int:
        """Returns the most pages, up to `count`, that a snapshot follows."""
        while count > 0 and self.pool.find(keys[count - 1]) is None:
            count -= 1
        return count

    def start(self, key: bytes | None) -> int:
        """Returns a slot that begins as a copy of that snapshot, or else empty."""
        if key is None:
            return self.pool.allocate()
        hit = self.pool.find(key)
        assert hit
        self.pool.touch([hit.page])
        if (slot := self.pool.allocate()) != hit.page:
            self.copies.append((hit.page, slot))
        return slot

    def pin(self, state: SequenceState, key: bytes) -> None:
        """Holds that snapshot in place of any earlier one, unless too many are held."""
        self._unpin(state)
        if (hit := self.pool.find(key)) and (hit.page in self._pins or self.can_pin):
            self.pool.hold([hit.page])
            self._pins[hit.page] += 1
            state.pinned = hit.page

    def _unpin(self, state: SequenceState) -> None:
        if state.pinned is not None:
            self.pool.release([state.pinned])
            self._pins -= Counter([state.pinned])
            state.pinned = None

    def fork(self, state: SequenceState) -> SequenceState:
        """Shares the slot until `grow` copies it."""
        self.pool.hold([state.slot])
        return copy(state)

    def grow(self, state: SequenceState) -> None:
        if self.pool.num_holders(shared := state.slot) > 1:
            state.slot = self.pool.allocate()
            self.pool.release([shared])
            self.copies.append((shared, state.slot))

    def plan(self, state: SequenceState, keys: Sequence[bytes], stop: int) -> StateUse:
        """Brings a state up to `stop`, with whichever snapshots on the way there are slots for."""
        first, last = state.position // self._page_size + 1, stop // self._page_size
        state.pending = {}
        if first <= last <= len(keys):
            counts = [count for count in state.checkpoints if first <= count <= last]
            if (count := last - last % _ANSWER_INTERVAL) >= max(first, state.prompt_pages + 1):
                counts.append(count)
            for count in dict.fromkeys(counts):
                if self.pool.num_available and self.pool.find(keys[count - 1]) is None:
                    if state.answer_key and count not in state.checkpoints:
                        self.pool.discard(state.answer_key)  # first, so that nothing is evicted
                    state.pending[count] = self.pool.allocate()
        snapshots = [(count * self._page_size, slot) for count, slot in state.pending.items()]
        position, state.position = state.position, stop
        return StateUse(state.slot, position, stop, snapshots)

    def commit(self, state: SequenceState, keys: Sequence[bytes]) -> None:
        """Puts the snapshots that the step took into the cache."""
        for count, slot in state.pending.items():
            self.pool.publish(slot, key := keys[count - 1])
            self.pool.release([slot])
            if count <= state.shared_pages:
                self.pin(state, key)
            elif count not in state.checkpoints:
                state.answer_key = key
        state.pending = {}

    def release(self, state: SequenceState) -> None:
        self.pool.release([state.slot, *state.pending.values()])
        self._unpin(state)
