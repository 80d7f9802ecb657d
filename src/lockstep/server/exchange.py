"""One HTTP request, from its arrival to the end of its response."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence

from starlette.requests import Request
from starlette.responses import Response

from lockstep.api.answers import Piece, Reader
from lockstep.engine.adapter import Adapter
from lockstep.server import costs
from lockstep.server.bodies import Json, parse_object
from lockstep.server.callers import caller_of
from lockstep.server.errors import invalid
from lockstep.server.recording.entry import Entry, Transcript
from lockstep.server.redacting import without_ids, without_secrets
from lockstep.server.run import Run
from lockstep.server.service import Result, Service
from lockstep.server.ticket import Ticket
from lockstep.server.wire import SLICE_BYTES, ErrorWriter, json_pieces

# Parsing this much takes less time than handing it to a thread.
_INLINE_BYTES = 8 << 10
# So does writing this many tokens and alternatives, whose scratch memory is too little to wait for.
_INLINE_DESCRIBED = 512
_NOT_RECORDABLE = "a recording has no place for Megatron's /api or TGI's frequency_penalty"

_log = logging.getLogger("lockstep.server")


class Exchange(Ticket):
    """An HTTP request's state: its body, its response's headers, and its error format."""

    def __init__(self, service: Service, request: Request, write_error: ErrorWriter) -> None:
        super().__init__(service, caller_of(request.headers, service.settings))
        self.request = request
        self.write_error = write_error  # a route that serves several dialects changes it
        self.headers = {
            "x-request-id": self.id,
            "x-lockstep-fingerprint": self.service.model.fingerprint,
        }
        self.data = bytearray()  # the body
        self.num_stored_bytes = 0  # read from the store for this request
        self._num_copied_bytes = 0  # of the body's texts, as a chat template copies them
        self.status: int | None = None
        self._transcript: Transcript | None = None

    async def json(self) -> Json:
        is_small = len(self.data) <= _INLINE_BYTES
        values = self._parse() if is_small else await self.offload(self._parse)
        if self.service.settings.log_prompts and values.get("no_log") is not True:
            text = await self.offload(lambda: without_ids(json.dumps(without_secrets(values))))
            _log.info("%s body %s", self.id, text)
        return values

    def _parse(self) -> Json:
        self.memory.take(costs.of_parsing(self.data))
        self._num_copied_bytes = 2 * costs.of_strings(self.data)
        return parse_object(self.data, self.service.settings.max_json_depth)

    def respond(self, value: object, headers: Mapping[str, str] | None = None) -> Response:
        """Returns a JSON response that may be large and hold iterators. If so, use a thread."""
        data, num_taken = bytearray(), 0
        for piece in json_pieces(value):
            if (num_more := len(data) + len(piece) - num_taken) > SLICE_BYTES:
                self.memory.take(num_more)
                num_taken += num_more
            data += piece
        return Response(memoryview(data), 200, headers, "application/json")

    async def offload(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which grows with the body or the answer, off the event loop."""
        num_tokens = self.run.num_prompt_tokens + self.run.num_tokens if self.run else 0
        num_bytes = max(len(self.data) + self.num_stored_bytes, 8 * num_tokens)

        def job() -> Result:
            self.memory.need_scratch(self._num_copied_bytes)
            return work()

        return await self.service.offload(self.memory, num_bytes, job)

    async def write(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which writes the run's tokens, off the event loop unless they are few."""
        assert self.run
        is_small = len(self.data) + self.num_stored_bytes <= _INLINE_BYTES
        if is_small and self.run.max_described <= _INLINE_DESCRIBED:
            return work()
        return await self.offload(work)

    def take_place(self) -> None:
        super().take_place()
        if self.service.recorder is not None:
            self.service.recorder.admit()

    def record(self, transcript: Transcript) -> None:
        """Has the request recorded when it ends, however it does, if --record is on."""
        if self.service.recorder is not None:
            self._transcript = transcript

    def start(self, readers: Sequence[Reader[Piece]], *, stream: bool = False) -> Run[Piece]:
        if self.service.recorder is not None and self._transcript is None:
            raise invalid(f"this server records every answer (--record), and {_NOT_RECORDABLE}")
        return super().start(readers, stream=stream)

    def close(self) -> None:
        transcript, self._transcript = self._transcript, None  # breaks a reference cycle
        if transcript and self.run and self.service.recorder:
            asked = self.id, self.service.model, self.date, self.data, transcript
            self.service.recorder.add(Entry(*asked, self.run.pieces, self.failure), self.memory)
        super().close()

    def use_adapter(self, name: str, adapter: Adapter) -> None:
        super().use_adapter(name, adapter)
        self.headers["x-lockstep-fingerprint"] = self.service.model.fingerprint

    def report_seed(self, seed: int) -> None:
        super().report_seed(seed)
        self.headers["x-lockstep-seed"] = str(seed)
