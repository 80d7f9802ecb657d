"""One HTTP request's answers on their way through the engine."""

import asyncio
import functools
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Sequence
from typing import Generic

from msgspec.structs import replace

from lockstep.api.answers import Piece, Reader
from lockstep.api.call import Call
from lockstep.api.turns import parts_in
from lockstep.base.errors import GenerationError, LockstepError
from lockstep.engine.request import Update
from lockstep.server import costs
from lockstep.server.batcher import Timed
from lockstep.server.errors import ApiError, as_api_error
from lockstep.server.memory import Share
from lockstep.server.service import Service

# Half of the text-generation client's read timeout.
KEEP_ALIVE_SECONDS = 5.0
# The most that the pieces of one batch may take, since writing them takes several times as much.
_BATCH_BYTES = 128 << 10


class Run(Generic[Piece]):
    """Reads updates as they come, whether or not the client keeps up.

    So a slow reader's answer still ends at its stop string, and gives up its place and its pages.
    """

    def __init__(
        self,
        service: Service,
        memory: Share,
        readers: Sequence[Reader[Piece]],
        *,
        is_streamed: bool,
    ) -> None:
        requests = [reader.request for reader in readers]
        memory.take(sum(map(costs.of_prompt, requests)))
        memory.reserve(sum(costs.of_answer(x, is_streamed=is_streamed) for x in requests))
        keeps_pieces = not is_streamed or service.recorder is not None
        # What a token takes on arrival, and how much of that is free once it is sent.
        self._token_bytes = costs.of_token(requests[0]) + (costs.PIECE if is_streamed else 0)
        self._freed_bytes = costs.PIECE if keeps_pieces else self._token_bytes - costs.SENT_TOKEN

        self._service, self._memory, self._is_streamed = service, memory, is_streamed
        self._call = Call(service.engine, readers, keeps_pieces=keeps_pieces)
        self._requests = {request.id: request for request in requests}
        self._loop = asyncio.get_running_loop()
        self._unsent: deque[Piece] = deque()
        self._has_output = asyncio.Event()
        self._failure: ApiError | None = None  # a bug, or a lack of memory
        self._is_closed = False
        self._last_token_at: dict[int, float] = {}
        self._ticker: asyncio.TimerHandle | None = None
        self._num_queued = 0

        self.num_prompt_tokens = sum(len(r.prompt) for r in self._requests.values())
        self.max_tokens = sum(request.max_tokens for request in self._requests.values())
        self.num_tokens = 0
        self.submitted_at = self.started_at = self.finished_at = 0.0  # by time.monotonic()

    def start(self, arrived_at: float) -> None:
        self._arrived_at = arrived_at
        self.submitted_at = time.monotonic()
        try:
            self._call.start(functools.partial(self._service.batcher.post, self._read))
        except LockstepError as error:
            raise ApiError(503, "unavailable", str(error)) from None
        self._set_num_queued(len(self._requests))
        if self._is_streamed:
            self._ticker = self._loop.call_later(KEEP_ALIVE_SECONDS, self._tick)

    async def batches(self) -> AsyncIterator[list[Piece]]:
        """Yields the pieces that came since the last batch, or an empty list as a keep-alive."""
        while self._unsent or not self._is_over:
            if not self._unsent:
                self._has_output.clear()
                await self._has_output.wait()
            batch, num_tokens = self._next_batch()
            yield batch
            self._memory.give_back(num_tokens * self._freed_bytes)
            if self._unsent:  # a backlog must not keep the event loop to itself
                await asyncio.sleep(0)
        self._raise_errors()

    async def results(self) -> list[Piece]:
        """Waits for the whole answers, and returns them in the order of the readers."""
        await self._has_output.wait()
        self._raise_errors()
        self._memory.is_answered = True
        return self._call.results()

    def close(self) -> None:
        """Cancels whatever is still queued or running."""
        self._is_closed = True
        self._call.cancel()
        self._set_num_queued(0)
        if self._ticker is not None:
            self._ticker.cancel()

    @property
    def pieces(self) -> list[list[Piece]]:
        return self._call.pieces

    @property
    def max_described(self) -> int:
        """Returns how many tokens and alternatives the answers so far may list, at most."""
        request = next(iter(self._requests.values()))
        in_prompts = self.num_prompt_tokens * (1 + (request.num_prompt_alternatives or 0))
        return in_prompts + self.num_tokens * (1 + request.sampling.num_alternatives)

    @property
    def _is_over(self) -> bool:
        return self._call.is_done or self._failure is not None

    def _next_batch(self) -> tuple[list[Piece], int]:
        """Returns the next batch of unsent pieces, and its number of tokens."""
        batch: list[Piece] = []
        num_tokens = num_scores = 0
        while self._unsent and (num_tokens + num_scores) * self._token_bytes < _BATCH_BYTES:
            batch.append(self._unsent.popleft())
            for part in parts_in(batch[-1]):
                num_tokens += len(part.tokens)
                num_scores += len(part.prompt_scores)
        return batch, num_tokens

    def _raise_errors(self) -> None:
        if self._failure is not None:
            raise ApiError(**vars(self._failure))  # a new one, whose traceback makes no cycle
        try:
            self._call.raise_errors()
        except GenerationError:
            if (why := self._service.engine.why_stopped) is not None:
                raise ApiError(503, "unavailable", why) from None
            raise

    def _tick(self) -> None:
        self._has_output.set()
        self._ticker = self._loop.call_later(KEEP_ALIVE_SECONDS, self._tick)

    def _read(self, timed: Timed) -> None:
        if self._is_closed or self._is_over:
            return
        pieces: list[Piece] = []
        num_before = self.num_tokens
        try:
            # A piece for each token would take most of a crowded server's time.
            is_joined = self._service.batcher.is_crowded
            for some in [timed] if is_joined else ([step] for step in timed):
                for when, updates in some:
                    self._measure([x for x in updates if self._call.awaits(x.request_id)], when)
                pieces += self._call.read(_joined(some) if is_joined else some[0][1])
            # Tokens are counted from the pieces, since updates may run past a stop string.
            self._count_tokens(sum(len(part.tokens) for part in parts_in(pieces)))
            num_bytes = (self.num_tokens - num_before) * self._token_bytes
            self._memory.take(num_bytes, is_under_way=True)
        except Exception as error:  # or the client would wait for ever
            self._failure = as_api_error(error).with_traceback(None)
            self.close()
            if not self._is_streamed:  # freed now, or the round's other runs would fail too
                self._memory.give_back(num_before * self._token_bytes)
        else:
            self._set_num_queued(self._call.num_unfinished)
            if self._is_streamed:
                self._unsent += pieces
        if self._is_over or self._unsent:
            self._has_output.set()

    def _measure(self, updates: list[Update], now: float) -> None:
        """Steps that a worker reported together share the time since its last report."""
        metrics, last_token_at = self._service.metrics, self._last_token_at
        gaps: dict[int, int] = {}  # their number for each request
        for update in updates:
            self.finished_at, id = now, update.request_id
            if update.error is not None:
                continue
            if id in last_token_at:
                gaps[id] = gaps.get(id, 0) + 1
            else:
                last_token_at[id] = now
                self.started_at = min(self.started_at or now, update.started_at)
                metrics.time_to_first_token.observe(now - self._arrived_at)
                metrics.num_prompt_tokens += len(self._requests[id].prompt)
                metrics.num_cached_tokens += update.num_cached_tokens
            for beam in update.hypotheses:
                self._count_tokens(len(beam.tokens))
        for id, count in gaps.items():
            metrics.time_between_tokens.observe((now - last_token_at[id]) / count, count)
            last_token_at[id] = now

    def _count_tokens(self, count: int) -> None:
        self.num_tokens += count
        self._service.metrics.num_generated_tokens += count

    def _set_num_queued(self, count: int) -> None:
        self._service.num_queued += count - self._num_queued
        self._num_queued = count


def _joined(timed: Timed) -> list[Update]:
    """Returns one update for each request, and then the errors."""
    by_request: defaultdict[int, list[Update]] = defaultdict(list)
    errors: list[Update] = []
    for _, updates in timed:
        for update in updates:
            (by_request[update.request_id] if update.error is None else errors).append(update)
    joined = [
        replace(
            own[0],
            tokens=[token for update in own for token in update.tokens],
            finish_reason=own[-1].finish_reason,
            num_drafted=sum([update.num_drafted for update in own]),
            num_accepted=sum([update.num_accepted for update in own]),
        )
        for own in by_request.values()
    ]
    return joined + errors
