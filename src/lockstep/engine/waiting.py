"""The jobs that wait, in a line for each call, so that a large call cannot shut out the others."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import islice

from lockstep.engine.job import Job
from lockstep.engine.limits import EXTRA_PLACES, MAX_RUNNING


class WaitingJobs:
    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}  # by request id
        self._lines: OrderedDict[int, OrderedDict[int, Job]] = OrderedDict()  # by call

    def __len__(self) -> int:
        return len(self.jobs)

    def add(self, job: Job, *, in_front: bool = False) -> None:
        line = self._lines.setdefault(job.call_id, OrderedDict())
        self.jobs[job.request.id] = line[job.request.id] = job
        if in_front:
            line.move_to_end(job.request.id, last=False)
            self._lines.move_to_end(job.call_id, last=False)

    def remove(self, request_id: int) -> None:
        if job := self.jobs.pop(request_id, None):
            del self._lines[job.call_id][request_id]
            if self._lines[job.call_id]:
                self._lines.move_to_end(job.call_id)  # it has had its turn
            else:
                del self._lines[job.call_id]

    def candidates(self, running: Iterable[Job]) -> Iterator[Job]:
        """Yields the jobs that have places: from each call by turns, the least served first."""
        served: Counter[int] = Counter()
        for other in running:
            served[other.call_id] += other.width
        total = served.total()
        num_extra = EXTRA_PLACES - max(len(served), total - MAX_RUNNING)
        if (num_places := max(MAX_RUNNING - total, num_extra)) <= 0:
            return
        # Among this many, enough have nothing running to fill every place.
        foremost = islice(self._lines, num_places + len(served))
        calls = sorted(foremost, key=served.__getitem__)[:num_places]
        turns = deque(iter(self._lines[call_id].values()) for call_id in calls)
        while turns:
            line = turns.popleft()
            if (job := next(line, None)) is None:
                continue
            is_newcomer = job.call_id not in served and len(served) < EXTRA_PLACES
            if total < (MAX_RUNNING + EXTRA_PLACES if is_newcomer else MAX_RUNNING):
                served[job.call_id] += job.width
                total += job.width
                turns.append(line)
                yield job
