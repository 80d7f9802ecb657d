"""A generation in TGI's shapes, whole or streamed."""

import math
import time
from collections.abc import AsyncIterator

from starlette.responses import Response

from lockstep.api.answers import Part
from lockstep.server import costs
from lockstep.server.bodies import Json
from lockstep.server.exchange import Exchange
from lockstep.server.recording.tgi import record_as_completion
from lockstep.server.run import Run
from lockstep.server.tgi.common import error_frame, write_stream_error
from lockstep.server.tgi.schemas import GenerateBody, OtherSequence
from lockstep.server.tgi.sequences import SequenceWriter
from lockstep.server.tgi.validation import is_sampled, make_readers, parameters_of
from lockstep.server.wire import KEEP_ALIVE, EventStream, events


class Generation:
    def __init__(self, exchange: Exchange, values: Json, body: GenerateBody, at_root: bool) -> None:
        """Prepares a generation. `POST /` gives a list, and by default echoes the prompt."""
        self._exchange = exchange
        self._values = values
        self._body = body
        self._at_root = at_root
        self._given = parameters_of(body)
        is_full = at_root if self._given.return_full_text is None else self._given.return_full_text
        self._prefix = body.inputs if is_full else ""
        exchange.headers["x-compute-type"] = "cpu"
        exchange.headers["x-compute-characters"] = str(len(body.inputs))

    async def whole(self) -> Response:
        run = await self._start(stream=False)
        parts = await run.results()
        return await self._exchange.write(lambda: self._write(run, parts))

    async def stream(self) -> Response:
        self._exchange.write_error = write_stream_error
        return EventStream(self._frames(await self._start(stream=True)))

    async def _start(self, stream: bool) -> Run[Part]:
        exchange = self._exchange
        exchange.take_place()
        readers = await exchange.offload(
            lambda: make_readers(exchange, self._values, self._body, stream=stream)
        )
        record_as_completion(exchange, self._body, readers)
        return exchange.start(readers, stream=stream)

    def _writer(self, part: Part) -> SequenceWriter:
        return SequenceWriter(
            self._exchange.service, part.request, is_sampled=is_sampled(self._given)
        )

    async def _frames(self, run: Run[Part]) -> AsyncIterator[bytes]:
        writer, with_details = None, bool(self._given.details)
        try:
            async for parts in run.batches():
                frames = []
                for part in parts:
                    writer = writer or self._writer(part)
                    frames += writer.frames(part, self._prefix, with_details)
                yield events(frames) or KEEP_ALIVE
        except Exception as error:
            yield error_frame(self._exchange.fail(error))

    def _write(self, run: Run[Part], parts: list[Part]) -> Response:
        best = max(parts, key=_mean_logprob)
        answer: Json = {"generated_text": self._prefix + best.text}
        if self._given.details or self._given.decoder_input_details:
            self._exchange.memory.need_scratch(2 * costs.of_describing(parts))
            answer["details"] = self._writer(best).details(best)
            if len(parts) > 1:
                answer["details"]["best_of_sequences"] = (
                    OtherSequence(
                        generated_text=self._prefix + part.text, **self._writer(part).details(part)
                    )
                    for part in parts
                    if part is not best
                )
        self._exchange.report_seed(best.request.sampling.seed)
        return self._exchange.respond(
            [answer] if self._at_root else answer, self._timings(run, best)
        )

    def _timings(self, run: Run[Part], best: Part) -> dict[str, str]:
        arrived_at = self._exchange.arrived_at
        total, inference = time.monotonic() - arrived_at, run.finished_at - run.started_at
        seconds = {
            "x-total-time": total,
            "x-validation-time": run.submitted_at - arrived_at,
            "x-queue-time": run.started_at - run.submitted_at,
            "x-inference-time": inference,
            "x-time-per-token": inference / len(best.tokens),
        }
        return {
            "x-compute-time": f"{total:.6f}",
            "x-prompt-tokens": str(len(best.request.prompt)),
            "x-generated-tokens": str(len(best.tokens)),
            **{name: str(int(1000 * value)) for name, value in seconds.items()},
        }


def _mean_logprob(part: Part) -> float:
    return math.fsum(token.logprob for token in part.tokens) / len(part.tokens)
