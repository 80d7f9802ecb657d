"""Decides which replica runs each request, and where those of a lost one go. It does no I/O.

Each replica has a `Dispatcher`, so blame is as with one worker, whichever replicas died.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from lockstep.engine.request import Load, Request, Update
from lockstep.integrations.ray.routing import CacheGuess, page_keys
from lockstep.runtime.workers.dispatch import Dispatcher
from lockstep.runtime.workers.ledger import Record
from lockstep.runtime.workers.messages import Order, Report


@dataclass(eq=False)
class _Member:
    cache: CacheGuess
    dispatcher: Dispatcher = field(default_factory=Dispatcher)
    load: Load = field(default_factory=Load)

    @property
    def is_idle(self) -> bool:
        return not (self.dispatcher.is_awaited or self.dispatcher.has_order)

    @property
    def num_unfinished(self) -> int:
        return self.dispatcher.num_sent + self.dispatcher.num_unsent


class Fleet:
    """Replicas are known by an index, which a newcomer takes over from the one that it replaces."""

    def __init__(self) -> None:
        self._members: dict[int, _Member] = {}
        self._page_size = 0
        # Those that no replica has, by request id.
        self._waiting: dict[int, Record] = {}
        self._suspects: dict[int, Record] = {}
        self._departed = Load()  # the counts of all that were lost

    @property
    def load(self) -> Load:
        members = self._members.values()
        total = Load(*map(sum, zip(self._departed, *(x.load for x in members), strict=True)))
        unfinished = sum(x.num_unfinished for x in members)
        unfinished += len(self._waiting) + len(self._suspects)
        return total._replace(num_waiting=max(0, unfinished - total.num_running))

    @property
    def has_members(self) -> bool:
        return bool(self._members)

    def join(self, index: int, num_cached_pages: int, page_size: int) -> None:
        self._members[index] = _Member(CacheGuess(num_cached_pages, page_size))
        self._page_size = page_size
        self._place()

    def lose(self, index: int, how: str) -> list[Update]:
        """Gives the failure of the request that is to blame, if one is."""
        member = self._members.pop(index)
        updates = member.dispatcher.lose_worker(how)
        self._suspects |= _by_id(member.dispatcher.suspects)
        self._take_from(member)
        last = member.load._replace(
            num_waiting=0, num_running=0, num_pages_in_use=0, num_restarts=1
        )
        self._departed = Load(*map(sum, zip(self._departed, last, strict=True)))
        self._place()
        return updates

    def add(self, requests: Sequence[Request]) -> None:
        self._waiting |= _by_id(Record(request, requests[0].id) for request in requests)
        self._place()

    def cancel(self, request_ids: Sequence[int]) -> None:
        for id in request_ids:
            self._waiting.pop(id, None)
            self._suspects.pop(id, None)
        for member in self._members.values():
            member.dispatcher.cancel(request_ids)
        self._place()

    def is_awaited(self, index: int) -> bool:
        return index in self._members and self._members[index].dispatcher.is_awaited

    def has_order(self, index: int) -> bool:
        return index in self._members and self._members[index].dispatcher.has_order

    def next_order(self, index: int) -> Order:
        return self._members[index].dispatcher.next_order()

    def accept(self, index: int, report: Report) -> list[Update]:
        member = self._members[index]
        updates = member.dispatcher.accept(report)
        member.load = report.load
        self._place()
        return updates

    def _place(self) -> None:
        if not (self._waiting or self._suspects):
            return
        free = [x for x in self._members.values() if not x.dispatcher.suspects]
        if self._suspects and free:
            court = min(free, key=lambda x: x.num_unfinished)
            free.remove(court)
            self._hold_trial(court)
        if free:
            self._route(free)

    def _hold_trial(self, member: _Member) -> None:
        """Suspects must run alone, so they wait until the replica says that it has nothing else."""
        self._take_from(member)
        if member.is_idle:
            member.dispatcher.adopt(list(self._suspects.values()), are_suspects=True)
            self._suspects = {}

    def _take_from(self, member: _Member) -> None:
        records = (x for x in member.dispatcher.release() if x.request.id not in self._suspects)
        self._waiting = _by_id(records) | self._waiting

    def _route(self, members: list[_Member]) -> None:
        prompt, keys = None, []
        for record in self._waiting.values():
            if record.request.prompt is not prompt:  # the choices of a call share theirs
                prompt, keys = record.request.prompt, page_keys(record.request, self._page_size)
            _, best = min((x.cache.cost(keys, x.num_unfinished), i) for i, x in enumerate(members))
            members[best].cache.note(keys)
            members[best].dispatcher.adopt([record])
        self._waiting = {}


def _by_id(records: Iterable[Record]) -> dict[int, Record]:
    return {record.request.id: record for record in records}
