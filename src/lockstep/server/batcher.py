"""Brings the engine's updates to the event loop, in rounds when there are many streams.

The engine has a thread on every core, so each waking of the loop holds up a step.
"""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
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
        self._queue: deque[tuple[Recipient, tuple[float, list[Update]], bool]] = deque()
        self._held: defaultdict[Recipient, Timed] = defaultdict(list)  # until the next round
        self._is_scheduled = False  # the loop is about to read the queue
        self._is_pausing = False
        self.is_crowded = False  # the pauses are at their longest

    def post(self, recipient: Recipient, updates: list[Update]) -> None:
        """Queues updates for the event loop. The engine's thread calls it."""
        is_urgent = False
        for update in updates:
            is_urgent = is_urgent or bool(update.started_at) or update.is_final
        self._queue.append((recipient, (time.monotonic(), updates), is_urgent))
        if not self._is_scheduled and (is_urgent or not self._is_pausing):
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, so no one is listening
                self._loop.call_soon_threadsafe(self._hand_over)

    def _end_pause(self) -> None:
        self._is_pausing = False
        self._hand_over()

    def _hand_over(self) -> None:
        # Both flags are reset before the queue is read, so that no later update is left waiting.
        self._is_scheduled = False
        held, urgent = self._held, dict[Recipient, None]()
        for _ in range(len(self._queue)):
            recipient, step, is_urgent = self._queue.popleft()
            held[recipient].append(step)
            if is_urgent:
                urgent[recipient] = None
        due = list(urgent if self._is_pausing else held)
        if not self._is_pausing:
            pause = min(MAX_PAUSE_SECONDS, PAUSE_SECONDS_PER_STREAM * (len(due) - 1))
            self._is_pausing, self.is_crowded = pause > 0, pause == MAX_PAUSE_SECONDS
            if self._is_pausing:
                self._loop.call_later(pause, self._end_pause)
        for recipient in due:
            recipient(held.pop(recipient))
