"""One HTTP request, from its arrival to the end of its response."""

import json
import logging
from collections.abc import Callable

from starlette.requests import Request

from lockstep.server.bodies import Json, parse_object
from lockstep.server.recording.entry import Entry, Transcript
from lockstep.server.service import Result, Service
from lockstep.server.ticket import Ticket
from lockstep.server.wire import ErrorWriter

# Parsing this much takes less time than handing it to a thread.
_INLINE_BYTES = 8 << 10

_log = logging.getLogger("lockstep.server")


class Exchange(Ticket):
    def __init__(self, service: Service, request: Request, write_error: ErrorWriter) -> None:
        super().__init__(service)
        self.request = request
        self.write_error = write_error  # a route that serves several dialects changes it
        self.headers = {
            "x-request-id": self.id,
            "x-lockstep-fingerprint": service.model.fingerprint,
        }
        self.data = bytearray()  # the body
        self.num_stored_bytes = 0  # of what the request reads from the store
        self.status: int | None = None
        self._transcript: Transcript | None = None

    async def json(self) -> Json:
        max_depth = self.service.settings.max_json_depth
        if len(self.data) <= _INLINE_BYTES:
            values = parse_object(self.data, max_depth)
        else:
            values = await self.offload(lambda: parse_object(self.data, max_depth))
        if self.service.settings.log_prompts and values.get("no_log") is not True:
            _log.info("%s body %s", self.id, await self.offload(lambda: json.dumps(values)))
        return values

    async def offload(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, which grows with the body or the answer, off the event loop."""
        num_tokens = self.run.num_prompt_tokens + self.run.num_tokens if self.run else 0
        num_bytes = max(len(self.data) + self.num_stored_bytes, 8 * num_tokens)
        return await self.service.offload(num_bytes, work)

    def take_place(self) -> None:
        super().take_place()
        if self.service.recorder is not None:
            self.service.recorder.admit()

    def record(self, transcript: Transcript) -> None:
        """With --record, once the request ends, however it does."""
        if self.service.recorder is not None:
            self._transcript = transcript

    def close(self) -> None:
        super().close()
        transcript, self._transcript = self._transcript, None  # which refers to this exchange
        if transcript and self.run and self.service.recorder:
            asked = self.id, self.date, self.data, transcript
            self.service.recorder.add(Entry(*asked, self.run.pieces, self.failure))

    def _gateway_salts(self) -> list[str]:
        return self.request.headers.getlist("x-cache-salt")

    def report_seed(self, seed: int) -> None:
        super().report_seed(seed)
        self.headers["x-lockstep-seed"] = str(seed)
