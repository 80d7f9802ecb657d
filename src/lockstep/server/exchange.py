"""One HTTP request, from its arrival to the end of its response."""

import json
import logging
from collections.abc import Callable, Sequence

from starlette.requests import Request

from lockstep.api.answers import Piece, Reader
from lockstep.server.bodies import Json, parse_object
from lockstep.server.callers import caller_of
from lockstep.server.errors import invalid
from lockstep.server.recording.entry import Entry, Transcript
from lockstep.server.redacting import without_ids, without_secrets
from lockstep.server.run import Run
from lockstep.server.service import Result, Service
from lockstep.server.ticket import Ticket
from lockstep.server.wire import ErrorWriter

# Parsing this much takes less time than handing it to a thread.
_INLINE_BYTES = 8 << 10
_NOT_RECORDABLE = "a recording has no place for Megatron's /api or TGI's frequency_penalty"

_log = logging.getLogger("lockstep.server")


class Exchange(Ticket):
    def __init__(self, service: Service, request: Request, write_error: ErrorWriter) -> None:
        super().__init__(service, caller_of(request.headers, service.settings))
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
            text = await self.offload(lambda: without_ids(json.dumps(without_secrets(values))))
            _log.info("%s body %s", self.id, text)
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

    def admit(self, readers: Sequence[Reader[Piece]]) -> Run[Piece]:
        if self.service.recorder is not None and self._transcript is None:
            raise invalid(f"this server records every answer (--record), and {_NOT_RECORDABLE}")
        return super().admit(readers)

    def close(self) -> None:
        super().close()
        transcript, self._transcript = self._transcript, None  # which refers to this exchange
        if transcript and self.run and self.service.recorder:
            asked = self.id, self.date, self.data, transcript
            self.service.recorder.add(Entry(*asked, self.run.pieces, self.failure))

    def report_seed(self, seed: int) -> None:
        super().report_seed(seed)
        self.headers["x-lockstep-seed"] = str(seed)
