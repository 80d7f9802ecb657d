"""Brings the engine's updates to the event loop, in rounds when there are many streams.

The engine has a thread on every core, so each waking of the loop holds up a step.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable

from lockstep.engine.request import Update

# The pause between two rounds. A stream takes some 0.1 ms of a round, so rounds take a few percent
# of the time. A lone stream never waits, nor does a request's first or final update.
PAUSE_SECONDS_PER_STREAM = 0.004
MAX_PAUSE_SECONDS = 0.1

Timed = list[tuple[float, list[Update]]]  # each step's updates, with its time.monotonic()
Recipient = Callable[[Timed], None]


class UpdateBatcher:
    """Collects updates on the engine's thread, and hands them to the event loop in rounds."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: deque[tuple[Recipient, float, list[Update]]] = deque()
        self._is_scheduled = False  # a round is about to start
        self._next_round: asyncio.TimerHandle | None = None

    def post(self, recipient: Recipient, updates: list[Update]) -> None:
        """Queues updates for the event loop. The engine's thread calls it."""
        self._queue.append((recipient, time.monotonic(), updates))
        if self._is_scheduled:
            return
        if self._next_round is None or any(u.started_at or u.is_final for u in updates):
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, so no one is listening
                self._loop.call_soon_threadsafe(self._make_round)

    def _make_round(self) -> None:
        # Both are reset before the queue is read, so any later update schedules a new round.
        if self._next_round is not None:
            self._next_round.cancel()
        self._next_round, self._is_scheduled = None, False
        by_recipient: dict[Recipient, Timed] = {}
        for _ in range(len(self._queue)):
            recipient, when, updates = self._queue.popleft()
            by_recipient.setdefault(recipient, []).append((when, updates))
        if pause := min(
            MAX_PAUSE_SECONDS, PAUSE_SECONDS_PER_STREAM * max(0, len(by_recipient) - 1)
        ):
            self._next_round = self._loop.call_later(pause, self._make_round)
        for recipient, timed in by_recipient.items():
            recipient(timed)
