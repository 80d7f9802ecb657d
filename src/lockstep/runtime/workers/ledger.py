"""Keeps each unfinished request with its tokens so far, so that any worker can go on with it."""

import itertools
import time
from dataclasses import dataclass, field, replace

from lockstep.base.errors import BackendLostError
from lockstep.engine.request import Request, Update
from lockstep.runtime.stream.frames import VERSION
from lockstep.runtime.stream.framing import as_update
from lockstep.runtime.workers.messages import Report


@dataclass(eq=False)
class Record:
    request: Request
    call_id: int  # the same for requests that came in one call
    answered: list[int] = field(default_factory=list)
    attempt: int | None = None  # the id that a worker knows it by, while one has it
    next_seq: int = 0  # of that attempt
    num_losses: int = 0  # of workers that had it, since its last token


class Ledger:
    """Each attempt has a new id, so whatever still comes of an earlier one is ignored."""

    def __init__(self) -> None:
        self.records: dict[int, Record] = {}  # by request id, oldest first
        self.attempts: dict[int, Record] = {}
        self._ids = itertools.count()

    def add(self, request: Request, call_id: int) -> Record:
        record = self.records[request.id] = Record(request, call_id)
        return record

    def remove(self, record: Record) -> int | None:
        """Gives the attempt that a worker may still be running."""
        del self.records[record.request.id]
        return self.withdraw(record)

    def begin(self, record: Record) -> Request:
        """What a worker must run to give the rest of the answer."""
        record.attempt, record.next_seq = next(self._ids), 0
        self.attempts[record.attempt] = record
        return replace(record.request, id=record.attempt, answered=tuple(record.answered))

    def withdraw(self, record: Record) -> int | None:
        attempt, record.attempt = record.attempt, None
        if attempt is not None:
            del self.attempts[attempt]
        return attempt

    def accept(self, report: Report) -> list[Update]:
        """Takes all of a report or, if it is out of order, none of it."""
        self._check(report)
        updates = []
        for entry in report.entries:
            if (record := self.attempts.get(entry.id)) is None:
                continue
            seconds = None if entry.seq else report.seconds_running.get(entry.id)
            started_at = 0.0 if seconds is None else time.monotonic() - seconds
            updates.append(as_update(entry, record.request.id, started_at))
            record.answered += entry.tokens
            record.next_seq, record.num_losses = entry.seq + 1, 0
            if entry.is_final:
                self.remove(record)
        return updates

    def _check(self, report: Report) -> None:
        if report.version != VERSION:
            raise BackendLostError(f"sent a frame of version {report.version}, not {VERSION}")
        expected: dict[int, int] = {}
        for entry in report.entries:
            if record := self.attempts.get(entry.id):
                if entry.seq != (seq := expected.get(entry.id, record.next_seq)):
                    raise BackendLostError(f"sent a request's entry {entry.seq} in place of {seq}")
                expected[entry.id] = seq + 1
