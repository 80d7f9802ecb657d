"""One submission, from its arrival to the entry that says it is done."""

import functools
import logging
from collections.abc import Callable

from lockstep.runtime.stream.frames import Entry
from lockstep.server.errors import ApiError
from lockstep.server.service import Service
from lockstep.server.stream.choices import ChoiceWriter
from lockstep.server.stream.request import read_request
from lockstep.server.ticket import Ticket

_log = logging.getLogger("lockstep.server")


class Submission(Ticket):
    def __init__(self, service: Service, id: int, send: Callable[[list[Entry]], None]) -> None:
        """Takes the `id` that the client gave the submission."""
        super().__init__(service)
        self._client_id = id
        self._send = send
        self._writers: list[ChoiceWriter] = []
        self._unsent: list[Entry] = []
        self._num_sent = 0

    async def check(self, data: bytes | bytearray) -> None:
        work = functools.partial(self._writers_for, data)
        self._writers = await self.service.offload(self.memory, len(data), work)

    async def answer(self) -> None:
        """Runs the submission, and sends all but its last entries, which `end` sends."""
        async for _ in self.start(self._writers, stream=True).batches():
            if not all(writer.is_finished for writer in self._writers):
                self._flush()

    def end(self, error: Exception | None) -> None:
        """Sends the last entries, and frees the submission. It must be called exactly once."""
        if error is not None:
            self._add_error(self.fail(error))
        self._unsent[-1].done = True
        self._flush()
        self.close()
        self.service.metrics.record_generation(self)
        _log.info("%s", self.summary("stream", str(self._client_id)))

    def _writers_for(self, data: bytes | bytearray) -> list[ChoiceWriter]:
        modalities = self.service.model.modalities
        return [ChoiceWriter(x, modalities, self._unsent) for x in read_request(self, data)]

    def _add_error(self, error: ApiError) -> None:
        for writer in self._writers:
            writer.break_off()
        # It may quote a lone surrogate, out of JSON that the client sent as text.
        message = error.message.encode(errors="backslashreplace").decode()
        self._unsent.append(Entry(0, 0, "text", [], [], error=message, code=error.code))

    def _flush(self) -> None:
        for seq, entry in enumerate(self._unsent, self._num_sent):
            entry.id, entry.seq = self._client_id, seq
        if self._num_sent == 0 and self._unsent:
            self._unsent[0].date = self.reported_date
            self._unsent[0].fingerprint = self.service.model.fingerprint
        self._num_sent += len(self._unsent)
        self._send(self._unsent.copy())
        self._unsent.clear()
