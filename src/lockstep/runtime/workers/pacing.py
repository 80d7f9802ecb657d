"""Joins the reports of quick steps into one.

The engine has a thread on every core, so the threads that a report wakes hold up its next step.
"""

import time
from collections.abc import Callable

from lockstep.runtime.stream.frames import Entry
from lockstep.runtime.workers.core import EngineCore
from lockstep.runtime.workers.messages import Report

# Less than a screen's frame. A model whose steps take half of this reports each of them.
MAX_HELD_SECONDS = 0.012


class Pacer:
    def __init__(
        self,
        core: EngineCore,
        token_bytes: Callable[[int], bytes],
        has_commands: Callable[[], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._core = core
        self._token_bytes = token_bytes
        self._has_commands = has_commands
        self._clock = clock

    def steps(self) -> Report:
        """Runs steps until there is news that cannot wait, or the next would end too late."""
        core, entries = self._core, list[Entry]()
        began = self._clock()
        deadline = began + MAX_HELD_SECONDS
        while True:
            report, ended = core.step(), self._clock()
            entries += report.entries
            if (
                ended + (ended - began) > deadline
                or not core.has_work
                or any(map(self._is_urgent, report.entries))
                # A new request may make the next step a long one.
                or core.is_compiling
                or self._has_commands()
            ):
                report.entries = entries
                return report
            began = ended

    def _is_urgent(self, entry: Entry) -> bool:
        request = self._core.running(entry.id)
        # Tokens after a crash go at once, since they tell which request is not to blame.
        if request is None or entry.seq == 0 or request.answered:
            return True
        endings = request.stop_endings
        return bool(endings) and any(
            x in endings for id in entry.tokens for x in self._token_bytes(id)
        )
