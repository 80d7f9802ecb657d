"""Decides which worker runs each request, and finds the request that keeps crashing workers.

After a crash, the worker's requests are retried. Those that meet a second crash before their next
token are quarantined: each runs alone on an emptied worker until it has that token. If the worker
crashes then, that request fails.
"""

from collections.abc import Iterable, Sequence

from lockstep.engine.limits import MAX_RUNNING
from lockstep.engine.request import Load, Request, Update, sum_of_loads
from lockstep.loading.model import Capacity
from lockstep.runtime.workers.ledger import Ledger, Record
from lockstep.runtime.workers.messages import Report

_CRASHES_BEFORE_QUARANTINE = 2


class Dispatcher:
    """Assigns requests to the workers that are ready. It does no I/O."""

    def __init__(self) -> None:
        self.ledgers: dict[str, Ledger] = {}  # by the worker's name
        self._records: dict[int, Record] = {}  # by request id, oldest first
        self._waiting: dict[Record, None] = {}  # for a worker
        self._quarantined: dict[Record, None] = {}  # the first runs next, or is running
        self._reserved: Ledger | None = None  # of the worker that runs only those
        self._past = Load()  # the counters of the workers that are gone

    @property
    def load(self) -> Load:
        total = sum_of_loads(self._past, *(ledger.load for ledger in self.ledgers.values()))
        return total._replace(num_waiting=max(0, len(self._records) - total.num_running))

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            record = self._records[request.id] = Record(request, requests[0].id)
            self._waiting[record] = None
        self._assign()

    def cancel(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._forget(request_id)
        self._assign()

    def accept(self, name: str, report: Report) -> list[Update]:
        """Returns the updates in a worker's report."""
        updates = self.ledgers[name].accept(report)
        tested = next(iter(self._quarantined), None)
        for update in updates:
            if update.is_final:
                self._forget(update.request_id)
        if tested in self._quarantined and tested.num_crashes == 0:  # it has its next token
            del self._quarantined[tested]
            if self._quarantined:
                self._requeue([tested])
        self._assign()
        return updates

    def add_worker(self, name: str, capacity: Capacity) -> None:
        self.ledgers[name] = Ledger()
        self._assign()

    def lose_worker(self, name: str, how: str) -> list[Update]:
        """Reassigns a worker's requests. Returns the failure of the one that crashed it, if any."""
        ledger, updates = self.ledgers.pop(name, Ledger()), []  # it has none while it loads
        counters = ledger.load._replace(num_running=0, num_pages_in_use=0, num_restarts=1)
        self._past = sum_of_loads(self._past, counters)
        lost = list(ledger.sent.values())
        for record in lost:
            record.num_crashes += 1
        if ledger is self._reserved and lost:
            why = f"the engine's process keeps dying on this request, even alone: it {how}"
            updates.append(Update(lost[0].request.id, error=why))
            self._forget(lost[0].request.id)
            for record in self._quarantined:  # their crashes are explained
                record.num_crashes = 0
            self._quarantined = {}
        else:
            # Few of a long queue were running. Any others come first after the next crash.
            crashing = [x for x in lost if x.num_crashes >= _CRASHES_BEFORE_QUARANTINE]
            crashing.sort(key=lambda record: -record.num_crashes)
            self._quarantined |= dict.fromkeys(crashing[:MAX_RUNNING])
        if ledger is self._reserved:
            self._reserved = None
        self._requeue([*ledger.sent.values(), *ledger.unsent])
        self._assign()
        return updates

    def _route(self, request: Request, ledgers: dict[str, Ledger]) -> str:
        """Returns the name of the worker, among `ledgers`, that is to run the request."""
        return min(ledgers, key=lambda name: ledgers[name].num_requests)

    def _assign(self) -> None:
        if not self._quarantined:
            self._reserved = None
        elif self.ledgers:
            if self._reserved is None:
                self._reserved = min(self.ledgers.values(), key=lambda x: x.num_requests)
                self._requeue([*self._reserved.sent.values(), *self._reserved.unsent])
            # A worker runs ahead, so until it reports that it is idle it may crash on another.
            if not (self._reserved.is_awaited or self._reserved.has_commands):
                self._reserved.add(next(iter(self._quarantined)))
        if free := {name: x for name, x in self.ledgers.items() if x is not self._reserved}:
            for record in self._waiting:
                free[self._route(record.request, free)].add(record)
            self._waiting = {}

    def _requeue(self, records: list[Record]) -> None:
        """Takes requests from their workers, and lets them wait in the order of their arrival."""
        for record in records:
            if record.ledger:
                record.ledger.remove(record)
        unassigned = (record for record in self._records.values() if record.ledger is None)
        self._waiting = {record: None for record in unassigned if record not in self._quarantined}

    def _forget(self, request_id: int) -> None:
        if record := self._records.pop(request_id, None):
            self._waiting.pop(record, None)
            self._quarantined.pop(record, None)
            if record.ledger:
                record.ledger.remove(record)
