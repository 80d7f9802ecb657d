"""The axis of a restart: a real worker process is killed while it answers."""

import contextlib
import logging
import queue
from collections.abc import Iterator, Sequence
from dataclasses import replace

import psutil

from lockstep.engine.handle import EngineHandle
from lockstep.engine.request import Request, Update
from lockstep.runtime.workers.starting import start_in_worker
from lockstep.server.settings import ServerSettings
from lockstep.tools.verify.model.rig import Outcome, Results
from lockstep.tools.verify.model.subject import Subject
from lockstep.tools.verify.rows import Trial

_TOKENS_BEFORE_THE_KILL = 5
_LONG_ANSWER_TOKENS = 600


def restart(subject: Subject) -> Trial:
    subject.unload()
    cases = [*subject.image_cases, *subject.cases[:-1]]
    with _worker(subject) as (engine, process):
        results = _answer(engine, cases, process)
    pairs = subject.pairs(results)
    if not _count_resumed(results):
        # A very small model may be done before the signal arrives, so it gets more to do.
        room = subject.model.max_context - max(len(case.prompt) for case in cases)
        longer = [replace(case, max_tokens=min(room, _LONG_ANSWER_TOKENS)) for case in cases]
        with _worker(subject) as (engine, process):
            results = _answer(engine, longer, process)
            undisturbed = _answer(engine, longer, None)
        pairs += [
            subject.pair(request, expected.tokens, actual.tokens)
            for (request, actual), (_, expected) in zip(results, undisturbed, strict=True)
        ]
    count = _count_resumed(results)
    return Trial(pairs, f"{count} answers were cut off by SIGKILL, and went on", count > 0)


def _count_resumed(results: Results) -> int:
    return sum(outcome.was_interrupted for _, outcome in results)


@contextlib.contextmanager
def _worker(subject: Subject) -> Iterator[tuple[EngineHandle, psutil.Process]]:
    others = set(psutil.Process().children())
    engine = start_in_worker(subject.name, subject.options, ServerSettings.step_timeout).engine
    log = logging.getLogger("lockstep.server")
    level = log.level
    log.setLevel(logging.ERROR)  # it would warn of the kill
    try:
        (process,) = set(psutil.Process().children()) - others
        yield engine, process
    finally:
        engine.close()
        log.setLevel(level)


def _answer(
    engine: EngineHandle, requests: Sequence[Request], victim: psutil.Process | None
) -> Results:
    inbox: queue.SimpleQueue[tuple[Update, int]] = queue.SimpleQueue()
    num_tokens = 0

    def take(updates: list[Update]) -> None:
        """On the engine's thread: a worker runs ahead, so the kill must not wait for this one."""
        nonlocal num_tokens, victim
        for update in updates:
            inbox.put((update, engine.load.num_restarts))
            if update.request_id == requests[0].id:
                num_tokens += len(update.tokens)
        if victim and num_tokens >= _TOKENS_BEFORE_THE_KILL:
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
            victim = None

    engine.submit(requests, take)
    outcomes = {request.id: Outcome() for request in requests}
    first_workers: dict[int, int] = {}
    num_unfinished = len(requests)
    while num_unfinished:
        update, worker = inbox.get()
        outcome = outcomes[update.request_id]
        outcome.add(update)
        outcome.was_interrupted = first_workers.setdefault(update.request_id, worker) != worker
        num_unfinished -= update.is_final
    return [(request, outcomes[request.id]) for request in requests]
