"""Passes a line to the server's own handler, with no socket, and makes its answer repeatable."""

import asyncio
import contextlib
import hashlib
import logging
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace

import msgspec
from starlette.requests import Request

from lockstep.api.answers import Piece, Reader
from lockstep.base.errors import LockstepError
from lockstep.engine.limits import MAX_RUNNING
from lockstep.loading.starting import Started
from lockstep.runtime.workers.starting import start_in_worker
from lockstep.server.anthropic import routes as anthropic
from lockstep.server.anthropic.answering import as_if_uncached
from lockstep.server.anthropic.errors import error_body as anthropic_error_body
from lockstep.server.bodies import Json
from lockstep.server.errors import ApiError, invalid
from lockstep.server.exchange import Exchange
from lockstep.server.openai import embeddings
from lockstep.server.openai import routes as openai
from lockstep.server.openai.common import error_body, write_error
from lockstep.server.openai.responses import routes as responses
from lockstep.server.run import Run
from lockstep.server.service import Result, Service
from lockstep.server.wire import encode
from lockstep.tools.batch.job import Job
from lockstep.tools.batch.lines import URLS, Line, Problem
from lockstep.tools.batch.records import Origin, Record, Reply

# The engine is given twice the answers that it can run, so a place that falls free is filled.
MAX_QUEUED = 2 * MAX_RUNNING
# Nor does a line start while others hold this much. A small file can be many megabytes of tiles.
MAX_QUEUED_BYTES = 512 << 20
_POLL_SECONDS = 0.05
_ROUTES = [*openai.ROUTES, *responses.ROUTES, *anthropic.ROUTES, *embeddings.ROUTES]
_HANDLERS = {x.path: x.handler for x in _ROUTES if x.path in URLS}

_log = logging.getLogger("lockstep")


class Answerer:
    """Answers lines on an event loop of its own. Any thread may submit them."""

    def __init__(self, service: Service, origin: Origin, loop: asyncio.AbstractEventLoop) -> None:
        self.service, self.origin = service, origin
        self._loop = loop
        self._admission = asyncio.Lock()

    def submit(self, line: Line) -> Future[bytes]:
        """Returns a future of the line's record, which fails only if the engine has stopped."""
        return self.run(self._answer(line))

    def run(self, work: Coroutine[None, None, Result]) -> Future[Result]:
        """Runs a coroutine on the event loop, where it may call `ask`."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def ask(self, exchange: "LineExchange") -> dict[str, msgspec.Raw]:
        """Returns the answer. Raises ApiError if this line fails, LockstepError if all would."""
        # A line may be thousands of answers. All are queued before the next line checks for room.
        async with self._admission:
            while self._is_full():  # noqa: ASYNC110 - it has no event
                await asyncio.sleep(_POLL_SECONDS)
        try:
            response = await _HANDLERS[exchange.url](exchange)
            return msgspec.json.decode(response.body, type=dict[str, msgspec.Raw])
        except Exception as error:
            failure = exchange.fail(error)
            if failure.code == "unavailable":  # no fault of the line, so a later run answers it
                raise LockstepError(failure.message) from None
            raise failure from None
        finally:
            exchange.close()

    def _is_full(self) -> bool:
        return self.service.num_queued >= MAX_QUEUED or self.service.budget.used > MAX_QUEUED_BYTES

    async def _answer(self, line: Line) -> bytes:
        reply, problem = (None, line.problem) if line.problem else await self._reply(line)
        return Record(line.id, line.custom_id, reply, problem, self.origin).text()

    async def _reply(self, line: Line) -> tuple[Reply, Problem | None]:
        seed = int(_digest(self.origin.seed, line.custom_id)[:13], 16)  # 52 bits, as random seeds
        exchange = LineExchange(self.service, line, seed)
        exchange.id = _digest(self.origin.fingerprint, self.origin.seed, line.id)
        try:
            status, body, problem = 200, _repeatable(await self.ask(exchange), exchange.id), None
        except ApiError as error:
            write = anthropic_error_body if line.url == "/v1/messages" else error_body
            status, body, problem = error.status, write(error), Problem.of(error, line.number)
        return Reply(status, exchange.id, msgspec.Raw(encode(body))), problem


class LineExchange(Exchange):
    def __init__(self, service: Service, line: Line, seed: int) -> None:
        """Takes the `seed` to use if the body names none."""
        super().__init__(service, Request({"type": "http", "headers": []}), write_error)
        self.url, self.data = line.url, bytearray(line.body)
        self._own_seed = seed

    async def json(self) -> Json:
        values = await super().json()
        if values.get("previous_response_id") is not None:
            message = "a batch stores no responses; put the whole conversation in `input`"
            raise invalid(message, "previous_response_id")
        return (
            values if self.url in embeddings.PATHS else values | {"stream": False, "store": False}
        )

    def pick_seed(self, given: int | None) -> int:
        return self._own_seed if given is None else given

    def start(self, readers: Sequence[Reader[Piece]], *, stream: bool = False) -> Run[Piece]:
        self.memory.take(sum(len(tile.pixels) for tile in readers[0].request.tiles))
        return super().start(readers, stream=stream)

    async def offload(self, work: Callable[[], Result]) -> Result:
        """Runs `work` in place, since no client waits on this event loop."""
        return work()


def _repeatable(answer: dict[str, msgspec.Raw], request_id: str) -> Json:
    """Replaces what comes from the clock, from chance, and from what the cache held."""
    if "data" in answer or "results" in answer:  # vectors come with none of that
        return answer
    # The choices may be huge, and have none of that.
    body: Json = {
        key: x if key == "choices" else msgspec.json.decode(x) for key, x in answer.items()
    }
    if body.get("type") == "message":
        return as_if_uncached(body)
    if body["object"] != "response":
        body["created"] = body["usage"]["prompt_tokens_details"]["cached_tokens"] = 0
        return body
    body["id"] = f"resp_{request_id}"
    body["created_at"] = body["usage"]["input_tokens_details"]["cached_tokens"] = 0
    if body["completed_at"] is not None:
        body["completed_at"] = 0
    for index, item in enumerate(body["output"]):
        item["id"] = f"{item['id'].rpartition('_')[0]}_{_digest(request_id, index)}"
    return body


def _digest(*parts: object) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:32]


@contextlib.contextmanager
def open_answerer(job: Job) -> Iterator[Answerer]:
    options, settings = job.options, job.settings
    assert options.date is not None
    assert settings.default_seed is not None
    with contextlib.ExitStack() as stack:
        model, engine, _ = _start(job)
        stack.callback(engine.close)
        # Lines wait for memory, since no record may depend on the load or the machine.
        unlimited = replace(settings, request_memory=sys.maxsize)
        service = Service(model, engine, unlimited, has_clients=False)
        stack.callback(service.close)
        origin = Origin(
            model=settings.served_model_name,
            fingerprint=model.fingerprint,
            max_context=model.full_context,
            seed=settings.default_seed,
            date=options.date,
            adapters={name: x.digest for name, x in model.adapters.items()} or msgspec.UNSET,
        )
        yield Answerer(service, origin, stack.enter_context(_event_loop()))


def _start(job: Job) -> Started:
    """Starts the engine, and again with the context of the earlier answers if that differs.

    Asking for that context from the start would need a KV cache that holds all of it.
    """
    started = start_in_worker(job.model, job.options, job.settings.step_timeout, job.num_engines)
    own, earlier = started.model.full_context, job.earlier_context
    if earlier in (None, own) or job.options.max_context is not None:
        return started
    started.engine.close()
    message = "taking the context of %d tokens from the earlier answers; the default is %d"
    _log.warning(message, earlier, own)
    return _start(replace(job, options=replace(job.options, max_context=earlier)))


@contextlib.contextmanager
def _event_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Runs an event loop on a thread of its own. Leaving the block cancels its tasks."""
    started: Future[asyncio.AbstractEventLoop] = Future()
    stop = asyncio.Event()

    async def run() -> None:
        started.set_result(asyncio.get_running_loop())
        await stop.wait()

    thread = threading.Thread(target=asyncio.run, args=[run()], name="lockstep-batch", daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        started.result().call_soon_threadsafe(stop.set)
        thread.join()
