"""Tracks the requests that one worker has, with their tokens so far, so that another can go on."""

import itertools
import time
import weakref
from dataclasses import dataclass, field, replace

from lockstep.base.errors import BackendLostError
from lockstep.engine.adapter import Adapter
from lockstep.engine.request import Load, Request, Update
from lockstep.runtime.stream.frames import VERSION
from lockstep.runtime.stream.framing import as_update
from lockstep.runtime.workers.messages import Cancel, ChangeAdapters, Command, Report, Submit


@dataclass(eq=False)
class Record:
    """An unfinished request."""

    request: Request
    call_id: int  # the same for requests that were submitted together
    answered: list[int] = field(default_factory=list)
    ledger: "Ledger | None" = None  # of the worker that it is assigned to
    attempt: int | None = None  # the id that this worker knows it by, once it is sent
    next_seq: int = 0  # of that attempt's entries
    num_crashes: int = 0  # of workers that had it, since its last token


class Ledger:
    """One worker's requests. Each attempt has a new id, so late output of a former is ignored."""

    def __init__(self) -> None:
        self.unsent: dict[Record, None] = {}
        self.sent: dict[int, Record] = {}  # by attempt
        self.to_cancel: list[int] = []  # attempts
        self.load = Load()  # as the worker last reported it
        self.is_busy = False  # the worker owes a report, if only for what was cancelled
        self._attempts = itertools.count()
        self._adapters: dict[str, weakref.ref[Adapter]] = {}  # those that the worker has

    @property
    def num_requests(self) -> int:
        return len(self.unsent) + len(self.sent)

    @property
    def has_commands(self) -> bool:
        return bool(self.unsent or self.to_cancel)

    @property
    def is_awaited(self) -> bool:
        return self.is_busy or bool(self.sent)

    def add(self, record: Record) -> None:
        record.ledger, self.unsent[record] = self, None

    def remove(self, record: Record, *, is_finished: bool = False) -> None:
        """Takes the request from this worker, and cancels it there if it is still running."""
        if record.attempt is None:
            del self.unsent[record]
        else:
            del self.sent[record.attempt]
            if not is_finished:
                self.to_cancel.append(record.attempt)
        record.ledger = record.attempt = None

    def take_commands(self) -> list[Command]:
        """Returns all that the worker is yet to be told, which from then on counts as sent."""
        commands: list[Command] = [Cancel(self.to_cancel)] if self.to_cancel else []
        commands += self._change_adapters()
        for _, call in itertools.groupby(self.unsent, lambda record: record.call_id):
            commands.append(Submit.of([self.begin(record) for record in call]))
        self.unsent, self.to_cancel = {}, []
        self.is_busy = self.is_busy or bool(commands)
        return commands

    def _change_adapters(self) -> list[Command]:
        dropped = [digest for digest, held in self._adapters.items() if held() is None]
        for digest in dropped:
            del self._adapters[digest]
        needed = filter(None, (record.request.adapter for record in self.unsent))
        added = {x.digest: x for x in needed if x.digest not in self._adapters}
        self._adapters |= {digest: weakref.ref(adapter) for digest, adapter in added.items()}
        return [ChangeAdapters(dropped, list(added.values()))] if dropped or added else []

    def begin(self, record: Record) -> Request:
        """Starts a new attempt, and returns the request that gives the rest of the answer."""
        record.attempt, record.next_seq = next(self._attempts), 0
        self.sent[record.attempt] = record
        return replace(record.request, id=record.attempt, answered=tuple(record.answered))

    def accept(self, report: Report) -> list[Update]:
        """Notes a report's tokens and returns them. It takes none if any is out of order."""
        self._check(report)
        self.load, updates = report.load, []
        self.is_busy = report.load.num_running + report.load.num_waiting > 0
        for entry in report.entries:
            if (record := self.sent.get(entry.id)) is None:
                continue
            seconds = None if entry.seq else report.seconds_running.get(entry.id)
            started_at = 0.0 if seconds is None else time.monotonic() - seconds
            updates.append(as_update(entry, record.request.id, started_at))
            record.answered += entry.tokens
            record.next_seq, record.num_crashes = entry.seq + 1, 0
            if entry.is_final:
                self.remove(record, is_finished=True)
        return updates

    def _check(self, report: Report) -> None:
        if report.version != VERSION:
            raise BackendLostError(f"sent a frame of version {report.version}, not {VERSION}")
        expected: dict[int, int] = {}
        for entry in report.entries:
            if record := self.sent.get(entry.id):
                if entry.seq != (seq := expected.get(entry.id, record.next_seq)):
                    raise BackendLostError(f"sent a request's entry {entry.seq} in place of {seq}")
                expected[entry.id] = seq + 1
