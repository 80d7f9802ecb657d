"""Decides what each step computes. Calls take turns to start jobs; the youngest yields pages."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter

from lockstep.engine.beams import BeamSearch
from lockstep.engine.budget import StepBudget
from lockstep.engine.choice import Choice
from lockstep.engine.constrained import ConstrainedChoice
from lockstep.engine.encoding import Encodings
from lockstep.engine.job import Job
from lockstep.engine.memory.manager import MemoryManager
from lockstep.engine.memory.sequence import TokenSequence
from lockstep.engine.plan import Plan
from lockstep.engine.pooling import Pooling
from lockstep.engine.request import Load, Request, TokenScore, Update
from lockstep.engine.waiting import WaitingJobs

_LOGPROB = attrgetter("logprob")


class Scheduler:
    def __init__(
        self, memory: MemoryManager, budget: StepBudget, on_end: Callable[[Job], None] | None = None
    ) -> None:
        self.memory, self._on_end = memory, on_end
        self.running: dict[int, Job] = {}  # by request id, oldest first
        self.waiting = WaitingJobs()
        self.encodings = Encodings(keeps=memory.has_prefix_cache)
        self.num_preemptions = self.num_drafted = self.num_accepted = 0
        self._budget = budget
        self._num_steps = 0
        self._plan = Plan([], [])
        self.owners: list[tuple[Job, TokenSequence]] = []  # of the plan's segments

    @property
    def load(self) -> Load:
        pool = self.memory.pool
        return Load(
            len(self.waiting),
            len(self.running),
            pool.num_pages - pool.num_available,
            self.num_preemptions,
            self.num_drafted,
            self.num_accepted,
        )

    def add(self, *requests: Request) -> None:
        """Queues the requests of one call."""
        for request in requests:
            job = _job_for(request, self.memory)
            job.call_id = requests[0].id
            self.waiting.add(job)

    def remove(self, request_id: int) -> None:
        """Does nothing if the request has ended."""
        self.waiting.remove(request_id)
        self.encodings.drop(request_id)
        if job := self.running.pop(request_id, None):
            job.release()
            if self._on_end:
                self._on_end(job)

    def plan(self) -> Plan:
        self._plan, self.owners = self.memory.begin_plan(), []
        if self.memory.layout.short_context:
            self._restart_long()
        self._grow_running()
        streams: list[Job] = []
        prompts: list[Job] = []
        for job in self.running.values():
            (streams if job.is_stream() else prompts).append(job)
        self._schedule_streams(streams)
        self._admit_waiting(prompts)
        # The oldest and the shortest prompt go first by turns, so that neither kind starves.
        self._num_steps += 1
        if self._num_steps % 2 == 0:
            prompts.sort(key=lambda job: job.num_pending)
        for job in prompts:
            self._schedule_prompt(job)
        self.memory.finish_plan(self._plan, (sequence for _, sequence in self.owners))
        return self._plan

    def apply(self, results: list[TokenScore]) -> list[Update]:
        """Takes the results of the last plan."""
        updates = []
        has_nan = _any_nan(results)
        end = 0
        for (job, sequence), segment in zip(self.owners, self._plan.segments, strict=True):
            start, end = end, end + segment.num_results
            own = results[start:end]
            if job.request.id not in self.running:  # another of its beams failed
                continue
            if segment.num_drafts:
                own = _confirmed(own, segment.tokens[-segment.num_drafts :])
                self.num_drafted += segment.num_drafts
                self.num_accepted += len(own) - 1
            update: Update | None
            if has_nan and _any_nan(own):
                update = Update(job.request.id, error=segment.failure or _NO_DISTRIBUTION)
            else:
                self.memory.commit(sequence, segment.stop - segment.num_drafts)
                update = job.accept(sequence, own)
            if update is not None:
                if segment.num_drafts:
                    update.num_drafted = segment.num_drafts
                    update.num_accepted = min(len(own) - 1, len(update.tokens))
                updates.append(update)
                if update.is_final:
                    self.remove(job.request.id)
        return updates

    def fail_planned(self, message: str) -> list[Update]:
        """Ends the requests of the last plan, which could not run."""
        # Copies were lost too, even those of jobs that got no tokens in this step.
        has_copies = self._plan.page_copies or self._plan.state_copies
        jobs = self.running.values() if has_copies else (job for job, _ in self.owners)
        request_ids = dict.fromkeys(job.request.id for job in jobs)
        for request_id in request_ids:
            self.remove(request_id)
        return [Update(request_id, error=message) for request_id in request_ids]

    def _restart_long(self) -> None:
        """Jobs that have outgrown LongRoPE's short factors start again, as after a preemption."""
        outgrown = [job for job in self.running.values() if job.sequences[0].needs_long]
        for job in reversed(outgrown):
            job.release()
            for sequence in job.sequences:
                sequence.switch_to_long()
            self.waiting.add(self.running.pop(job.request.id), in_front=True)

    def _grow_running(self) -> None:
        for job in [job for job in self.running.values() if job.may_grow()]:
            request_id = job.request.id
            while request_id in self.running and not self.memory.can_grow(job.sequences):
                self._preempt_youngest()
            if request_id in self.running:
                self._grow(job)

    def _grow(self, job: Job) -> None:
        for sequence in job.sequences:
            self.memory.grow(sequence)

    def _preempt_youngest(self) -> None:
        _, job = self.running.popitem()
        job.release()
        self.waiting.add(job, in_front=True)
        self.num_preemptions += 1

    def _schedule_streams(self, streams: list[Job]) -> None:
        """Schedules a token for each decoding sequence that is not waiting for another beam."""
        self.owners = [
            (job, sequence)
            for job in streams
            for sequence in job.sequences
            if sequence.num_computed < len(sequence.tokens)
        ][: self._budget.max_tokens]
        self._plan.segments.extend([job.segment(x, x.num_computed + 1) for job, x in self.owners])
        self._budget.begin([segment.start for segment in self._plan.segments])

    def _schedule_prompt(self, job: Job) -> None:
        for sequence in job.sequences:
            if self._budget.is_spent:
                return
            start = sequence.num_computed
            num_wanted = min(sequence.num_pending, sequence.max_stop - start)
            if self.memory.layout.is_whole:
                count = self._budget.take_whole(num_wanted)
            else:
                count = self._budget.take_for_prompt(start, num_wanted, job.is_scoring)
            if count > 0:
                segment = job.segment(
                    sequence, sequence.stop_near(start + count, self.memory.layout)
                )
                segment.image_rows = job.take_image_rows(segment.start, segment.stop)
                self._plan.segments.append(segment)
                self.owners.append((job, sequence))

    def _admit_waiting(self, prompts: list[Job]) -> None:
        """Adds to `prompts` until, their longest aside, they could fill a step."""
        if not self.waiting or self._budget.is_spent:
            return
        upcoming = {key for job in prompts for key in self.memory.upcoming_keys(job.sequences[0])}
        num_pending = sum(job.num_pending for job in prompts)
        longest = max((job.num_pending for job in prompts), default=0)
        admitted = []
        for job in self.waiting.candidates(self.running.values()):
            if num_pending - longest >= self._budget.max_tokens:
                break
            lead, match = job.sequences[0], job.match()
            if not upcoming.isdisjoint(job.wanted_keys(match)):
                continue  # a running job is about to cache that: let it do the work once
            num_pages = job.num_pages_to_start()
            if not self.memory.can_start(lead, match, num_pages, job.width, len(self.running)):
                break
            # A job that scores computes the row before its match again.
            if not self.encodings.supply(
                job, match.usable * self.memory.page_size - job.is_scoring
            ):
                continue
            admitted.append(job)
            self.running[job.request.id] = job
            job.start(match)
            self._grow(job)
            prompts.append(job)
            upcoming.update(self.memory.upcoming_keys(lead))
            num_pending += job.num_pending
            longest = max(longest, job.num_pending)
        for job in admitted:  # not before, since the candidates come from the lines as they are
            self.waiting.remove(job.request.id)


def _job_for(request: Request, memory: MemoryManager) -> Job:
    if request.is_pooled:
        return Pooling(request, memory)
    if request.beams:
        return BeamSearch(request, request.beams, memory)
    if request.constraint:
        return ConstrainedChoice(request, request.constraint, memory)
    return Choice(request, memory)


def _any_nan(results: list[TokenScore]) -> bool:
    return any(map(math.isnan, map(_LOGPROB, results)))


def _confirmed(picks: list[TokenScore], drafts: Sequence[int]) -> list[TokenScore]:
    """Returns the first pick, and each later one that came from right drafts.

    A NaN among the later ones is left for the next step to meet, as it would without drafts.
    """
    count = 1
    while (
        count < len(picks)
        and picks[count - 1].token_id == drafts[count - 1]
        and not math.isnan(picks[count].logprob)
    ):
        count += 1
    return picks[:count]


_NO_DISTRIBUTION = (
    "the logits are not a distribution: the model gave a NaN or an infinity, "
    "or the options rule out every token"
)
