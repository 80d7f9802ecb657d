"""Decides what a worker is given, and which request is to blame when workers keep dying.

After a death, all requests go on together. Those that meet a second one before their next token are
suspects, and each runs alone until it has that token. If the worker dies then, that one fails.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from lockstep.engine.limits import MAX_RUNNING
from lockstep.engine.request import Request, Update
from lockstep.runtime.workers.ledger import Ledger, Record
from lockstep.runtime.workers.messages import Cancel, Order, Report, Submit

_LOSSES_OF_A_SUSPECT = 2


class Dispatcher:
    """Orders are made when the worker can take them, so none pile up."""

    def __init__(self) -> None:
        self._ledger = Ledger()
        self._unsent: OrderedDict[int, dict[Record, None]] = OrderedDict()  # by call
        self._unwanted: list[int] = []  # attempts to cancel
        self._suspects: list[Record] = []  # the first is on trial
        self._is_busy = False  # the worker owes a report, if only for what was cancelled

    @property
    def num_sent(self) -> int:
        return len(self._ledger.attempts)

    @property
    def num_unsent(self) -> int:
        return len(self._ledger.records) - self.num_sent

    @property
    def is_awaited(self) -> bool:
        return self._is_busy or self.num_sent > 0

    @property
    def has_order(self) -> bool:
        if self._suspects:  # a worker runs ahead, so it may yet die of the trial before
            return bool(self._unwanted) or not self.is_awaited
        return bool(self._unwanted or self._unsent)

    @property
    def suspects(self) -> Sequence[Record]:
        return self._suspects

    def add(self, requests: Sequence[Request]) -> None:
        self._queue(self._ledger.add(request, requests[0].id) for request in requests)

    def release(self) -> list[Record]:
        """Gives up all its requests, for other dispatchers to adopt."""
        records = list(self._ledger.records.values())
        self._suspects = []
        self.cancel([record.request.id for record in records])
        return records

    def adopt(self, records: Sequence[Record], *, are_suspects: bool = False) -> None:
        """Suspects may come only while the worker has nothing."""
        self._ledger.records |= {record.request.id: record for record in records}
        self._queue(records)
        if are_suspects:
            self._suspects += records

    def cancel(self, request_ids: Iterable[int]) -> None:
        for record in filter(None, map(self._ledger.records.get, request_ids)):
            self._unqueue(record)
            if record in self._suspects:
                self._suspects.remove(record)
            if (attempt := self._ledger.remove(record)) is not None:
                self._unwanted.append(attempt)

    def next_order(self) -> Order:
        self._is_busy = True
        if self._unwanted:
            ids, self._unwanted = self._unwanted, []
            return Cancel(ids)
        records = self._suspects[:1] or list(next(iter(self._unsent.values())))
        for record in records:
            self._unqueue(record)
        return Submit.of([self._ledger.begin(record) for record in records])

    def accept(self, report: Report) -> list[Update]:
        updates = self._ledger.accept(report)
        self._is_busy = report.load.num_running + report.load.num_waiting > 0
        if self._suspects and self._suspects[0].num_losses == 0:
            cleared = self._suspects.pop(0)
            if self._suspects and (attempt := self._ledger.withdraw(cleared)) is not None:
                self._unwanted.append(attempt)
                self._queue([cleared])
        return updates

    def lose_worker(self, how: str) -> list[Update]:
        """Gives the failure of the request that is to blame, if one is."""
        ledger, updates = self._ledger, []
        lost = list(ledger.attempts.values())
        for record in lost:
            ledger.withdraw(record)
            record.num_losses += 1
        if self._suspects and lost:
            (blamed,) = lost
            ledger.remove(blamed)
            why = f"the engine's process keeps dying on this request, even alone: it {how}"
            updates.append(Update(blamed.request.id, error=why))
            for record in self._suspects:  # their losses are explained
                record.num_losses = 0
            self._suspects = []
        elif not self._suspects:
            # Few of a long queue were running. Any others come first after the next death.
            suspects = (x for x in lost if x.num_losses >= _LOSSES_OF_A_SUSPECT)
            self._suspects = sorted(suspects, key=lambda x: -x.num_losses)[:MAX_RUNNING]
        self._unwanted, self._is_busy = [], False
        self._unsent.clear()
        self._queue(ledger.records.values())
        return updates

    def _queue(self, records: Iterable[Record]) -> None:
        for record in records:
            self._unsent.setdefault(record.call_id, {})[record] = None

    def _unqueue(self, record: Record) -> None:
        if record in (call := self._unsent.get(record.call_id, {})):
            del call[record]
            if not call:
                del self._unsent[record.call_id]
