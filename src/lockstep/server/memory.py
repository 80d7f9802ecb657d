"""One budget for the memory of all requests. Each counts what it needs before it takes it."""

import asyncio
import threading
from contextvars import ContextVar

from lockstep.base import heap, machine
from lockstep.base.sizes import format_size
from lockstep.server.errors import ApiError, overloaded

# The longest wait for a request's head, for each piece of its body, and for a client to read on.
CLIENT_TIMEOUT_SECONDS = 60

_USUAL_LIMIT, _LEAST_LIMIT = 512 << 20, 64 << 20
_BYTES_PER_CONTEXT_TOKEN = 2 << 10  # enough to tokenise a prompt that fills the context
_NEGLIGIBLE_SCRATCH = 256 << 10  # not counted, since there are few helper threads

_TRIM_BYTES = 16 << 20  # the heap is trimmed after a job of this size

# The share of the request that this helper thread is working for.
current_share: ContextVar["Share | None"] = ContextVar("share", default=None)


def default_limit(max_context: int) -> int:
    wanted = max(_USUAL_LIMIT, _BYTES_PER_CONTEXT_TOKEN * max_context)
    return max(_LEAST_LIMIT, min(wanted, machine.available_memory() // 4))


class Budget:
    """The memory of all requests. An eighth is kept for small ones, so they are never shut out."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.max_share = limit - limit // 8
        self.used = self.scratch = self.num_refusals = 0
        self.lock = threading.RLock()
        self.scratch_freed = threading.Condition(self.lock)

    def ceiling_for(self, share_size: int) -> int:
        return self.limit if share_size <= self.limit // 128 else self.max_share


class Share:
    """One request's part of the budget. Any thread may use it.

    Asking for more raises 429 if there is no room now, and 413 if there never could be.
    """

    def __init__(self, budget: Budget) -> None:
        self.size = 0
        # A finished answer frees its memory only by being written, so it no longer gets 429.
        self.is_answered = False
        self._budget = budget
        self._reserved = self._scratch = 0  # both are part of the size
        self._num_holders = 1

    def reserve(self, num_bytes: int) -> None:
        """Takes memory now, which later calls of `take` use first."""
        with self._budget.lock:
            self._grow(num_bytes)
            self._reserved += num_bytes

    def take(self, num_bytes: int, *, force: bool = False, is_under_way: bool = False) -> None:
        """Counts more memory. An answer that `is_under_way` may overlap others' scratch memory."""
        with self._budget.lock:
            drawn = min(num_bytes, self._reserved)
            if force:
                self._change(num_bytes - drawn)
            else:
                self._grow(num_bytes - drawn, self._budget.scratch if is_under_way else 0)
            self._reserved -= drawn

    def give_back(self, num_bytes: int) -> None:
        with self._budget.lock:
            self._change(-num_bytes)

    def need_scratch(self, num_bytes: int) -> None:
        """Takes scratch memory for the rest of a helper thread's job, and may wait for it."""
        if num_bytes <= max(self._scratch, _NEGLIGIBLE_SCRATCH):
            return
        budget = self._budget
        with budget.lock:
            self._forget_scratch()
            room = budget.ceiling_for(self.size + num_bytes) - num_bytes
            while budget.scratch and budget.used > room:
                if budget.used - budget.scratch > room and not self.is_answered:
                    break
                budget.scratch_freed.wait()
            self._grow(num_bytes)
            self._scratch = num_bytes
            budget.scratch += num_bytes

    def drop_scratch(self) -> None:
        if self._scratch >= _TRIM_BYTES:
            heap.trim()
        if self._scratch:
            self._forget_scratch()

    def hold(self) -> None:
        """Keeps the share for work that may outlast the request, and then calls `release`."""
        with self._budget.lock:
            self._num_holders += 1

    def release(self) -> None:
        if self._num_holders == 1 and self.size >= _TRIM_BYTES:
            heap.trim()
        with self._budget.lock:
            if self._num_holders == 1:
                self._change(-self.size)
            self._num_holders -= 1

    def _forget_scratch(self) -> None:
        with self._budget.lock:
            self._change(-self._scratch)
            self._budget.scratch -= self._scratch
            self._scratch = 0
            self._budget.scratch_freed.notify_all()

    def _grow(self, num_bytes: int, num_uncounted: int = 0) -> None:
        budget, size = self._budget, self.size + num_bytes
        if size > budget.max_share:
            message = (
                f"the request needs more than the {format_size(budget.max_share)} of memory that "
                "this server has for one (--request-memory); split it, or ask for less"
            )
            raise ApiError(413, "too_large", message)
        is_over = budget.used - num_uncounted + num_bytes > budget.ceiling_for(size)
        if num_bytes and is_over and not self.is_answered:
            budget.num_refusals += 1
            raise overloaded(f"{format_size(budget.limit)} for requests (--request-memory)")
        self._change(num_bytes)

    def _change(self, num_bytes: int) -> None:
        if self._num_holders > 0:
            self.size += num_bytes
            self._budget.used += num_bytes


class Watchdog:
    """Ends a connection whose client has stopped reading.

    It waits for CLIENT_TIMEOUT_SECONDS, or ten times that while no request lacks memory.
    """

    def __init__(self, budget: Budget, transport: asyncio.WriteTransport) -> None:
        self._budget, self._transport = budget, transport
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._watch(self._budget.num_refusals))

    def stop(self) -> None:
        if self._task is not None:
            self._task.cancel()
            self._task = None

    async def _watch(self, num_refusals: int) -> None:
        await asyncio.sleep(CLIENT_TIMEOUT_SECONDS)
        for _ in range(9 * 60):
            if self._budget.num_refusals > num_refusals:
                break
            await asyncio.sleep(CLIENT_TIMEOUT_SECONDS / 60)
        self._transport.abort()
