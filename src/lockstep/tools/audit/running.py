"""From the two files to a finding for each request and each record."""

import contextlib
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep.base.errors import FingerprintError, LockstepError
from lockstep.base.progress import progress_bar
from lockstep.tools.audit.checking import check, finding_for, screen
from lockstep.tools.audit.findings import Finding
from lockstep.tools.audit.log import Logged, read_logged
from lockstep.tools.audit.pairing import Pair, Pairs
from lockstep.tools.batch.answering import MAX_QUEUED, Answerer, open_answerer
from lockstep.tools.batch.input import open_input
from lockstep.tools.batch.job import Job
from lockstep.tools.batch.lines import count_lines
from lockstep.tools.batch.ordering import in_order

MAX_FINGERPRINTS = 16  # each takes a reading of the model's files

_FINDING_BYTES = 1024


def run_audit(
    model: str, source: Path, log: Path, flags: Mapping[str, Any]
) -> Generator[Finding, None, None]:
    """Yields the findings. `flags` are engine options and limits. The model is loaded last."""
    job = Job.parse(model, flags, None)
    max_bytes = job.settings.max_body_size
    with contextlib.ExitStack() as stack:
        # The log comes first, since a server that is still recording writes the request first.
        records, requests = (stack.enter_context(open_input(path)) for path in (log, source))
        pairs = stack.enter_context(contextlib.closing(Pairs(requests, records, max_bytes)))
        contexts = _survey(pairs, log)
        advance = stack.enter_context(progress_bar("Auditing", count_lines(requests, max_bytes)))
        audit = _Audit(job, pairs, has_date="date" in flags)
        for finding in stack.enter_context(contextlib.closing(audit.findings(contexts))):
            yield finding
            advance(1)


class _Audit:
    """Loads the model once for each of the log's fingerprints, with the settings that give it."""

    def __init__(self, job: Job, pairs: Pairs, has_date: bool) -> None:
        self._job, self._pairs = job, pairs
        self._date = job.options.date if has_date else None
        self._done: set[str | None] = set()
        self._why_not: dict[str | None, str] = {None: "the answer names no fingerprint"}

    def findings(self, contexts: Mapping[str, int | None]) -> Generator[Finding, None, None]:
        """Yields findings by fingerprint. Those that need no model come with the last one."""
        job, expected = self._job, self._job.options.expect_fingerprint
        wanted = list(contexts) if expected is None else [expected]
        for fingerprint in wanted:
            options = replace(job.options, expect_fingerprint=fingerprint)
            own = replace(job, options=options, earlier_context=contexts.get(fingerprint))
            with contextlib.ExitStack() as stack:
                try:
                    answerer = stack.enter_context(open_answerer(own))
                except FingerprintError as error:
                    if expected is not None:
                        raise
                    self._why_not[fingerprint] = str(error)
                    continue
                yield from self._pass(answerer, is_last=fingerprint == wanted[-1])
            if fingerprint == wanted[-1]:
                return
            self._done.add(fingerprint)
        yield from self._pass(None, is_last=True)

    def _is_expected(self, logged: Logged) -> bool:
        """An expected fingerprint that has an adapter admits only answers with that one."""
        expected = self._job.options.expect_fingerprint
        return expected in (None, logged.fingerprint, logged.base_fingerprint)

    def _pass(self, answerer: Answerer | None, is_last: bool) -> Iterator[Finding]:
        own = answerer.origin.fingerprint if answerer else None

        def chosen() -> Iterator[tuple[Pair, Finding | Logged]]:
            for pair in self._pairs:
                screened = screen(pair)
                theirs = screened.base_fingerprint if isinstance(screened, Logged) else None
                if theirs not in self._done and (is_last or theirs == own):
                    yield pair, screened

        def submit(item: tuple[Pair, Finding | Logged]) -> Future[Finding]:
            pair, screened = item
            if isinstance(screened, Logged):
                if (
                    answerer is not None
                    and screened.base_fingerprint == own
                    and self._is_expected(screened)
                ):
                    return answerer.run(check(answerer, pair, screened, self._date))
                untried = f"its fingerprint {screened.fingerprint!r:.60} is not one that was tried"
                untried += "; name it with --expect-fingerprint"
                why = self._why_not.get(screened.base_fingerprint, untried)
                screened = finding_for(pair)("other_fingerprint", why)
            future: Future[Finding] = Future()
            future.set_result(screened)
            return future

        return in_order(chosen(), submit, MAX_QUEUED, _size_of)


def _survey(pairs: Pairs, log: Path) -> dict[str, int | None]:
    """Returns the log's fingerprints, the most common last, each with its first record's context.

    It refuses a log with no record in it, such as the requests given in its place.
    """
    counts: Counter[str | None] = Counter()
    contexts: dict[str | None, int | None] = {}
    first_problem = None
    for entry in pairs.entries():
        try:
            logged = read_logged(entry.text)
        except ValueError as error:
            first_problem = first_problem or f"line {entry.number} of {log} {error}"
            continue
        counts[logged.base_fingerprint] += 1
        contexts.setdefault(logged.base_fingerprint, logged.origin.max_context)
    if first_problem is not None and not counts:
        raise LockstepError(first_problem)
    common = [fingerprint for fingerprint, _ in counts.most_common() if fingerprint]
    return {x: contexts[x] for x in reversed(common[:MAX_FINGERPRINTS])}


def _size_of(held: tuple[Pair, object] | Finding) -> int:
    return _FINDING_BYTES if isinstance(held, Finding) else held[0].num_bytes
