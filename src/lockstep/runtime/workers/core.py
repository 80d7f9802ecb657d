"""The engine inside a worker: it applies commands between steps, and reports each step."""

import time
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait

from lockstep.base.errors import LockstepError
from lockstep.engine.adapter import Adapter
from lockstep.engine.engine import Engine
from lockstep.engine.request import Request
from lockstep.media.modalities import Modalities
from lockstep.runtime.stream.frames import VERSION, Entry
from lockstep.runtime.stream.framing import Framer
from lockstep.runtime.workers.messages import Cancel, ChangeAdapters, Command, Report, Submit
from lockstep.text.grammars.compiler import GrammarCompiler


class EngineCore:
    """Drives an engine. It compiles grammars on `helpers`, while other requests go on."""

    def __init__(
        self, engine: Engine, modalities: Modalities, grammars: GrammarCompiler, helpers: Executor
    ) -> None:
        self._engine = engine
        self._modalities = modalities
        self._grammars = grammars
        self._helpers = helpers
        self._adapters: dict[str, Adapter] = {}  # never changed in place, since helpers read it
        self._framers: dict[int, Framer] = {}
        self._started_at: dict[int, float] = {}  # of requests that have no entry yet
        self._compiling: dict[Future[list[Request]], set[int]] = {}  # with the ids not cancelled

    @property
    def has_work(self) -> bool:
        return self._engine.has_work or any(future.done() for future in self._compiling)

    @property
    def is_compiling(self) -> bool:
        return bool(self._compiling)

    def await_grammar(self, seconds: float) -> None:
        """Waits that long at most for one of the grammars that are being compiled."""
        wait(self._compiling, seconds, FIRST_COMPLETED)

    def running(self, request_id: int) -> Request | None:
        job = self._engine.scheduler.running.get(request_id)
        return job.request if job else None

    def prepare_for_grammars(self) -> None:
        """Indexes the vocabulary now, so that the first grammar does not hold up the steps."""
        self._grammars.vocabulary()

    def apply(self, command: Command) -> None:
        match command:
            case Submit() if command.has_grammar:
                future = self._helpers.submit(command.read, self._grammars.restore, self._adapters)
                self._compiling[future] = set(command.ids)
            case Submit():
                self._add(command.read(self._grammars.restore, self._adapters))
            case ChangeAdapters(dropped, added):
                kept = {key: x for key, x in self._adapters.items() if key not in dropped}
                self._adapters = kept | {adapter.digest: adapter for adapter in added}
            case Cancel(ids):
                for wanted in self._compiling.values():
                    wanted.difference_update(ids)
                for id in ids:
                    self._engine.scheduler.remove(id)
                    self._framers.pop(id, None)
                    self._started_at.pop(id, None)

    def step(self) -> Report:
        """Runs a step if there is work, and returns its output with the load."""
        entries = self._add_compiled() if self._compiling else []
        seconds_running = {}
        for update in self._engine.step() if self._engine.has_work else ():
            id = update.request_id
            own = self._framers[id].entries(update)
            entries += own
            if update.started_at:
                self._started_at[id] = update.started_at
            if own and id in self._started_at:
                seconds_running[id] = time.monotonic() - self._started_at.pop(id)
            if update.is_final:
                del self._framers[id]
        load = self._engine.scheduler.load
        return Report(VERSION, entries, load=load, seconds_running=seconds_running)

    def _add(self, requests: list[Request]) -> None:
        self._framers |= {x.id: Framer(x.id, x, self._modalities) for x in requests}
        self._engine.scheduler.add(*requests)

    def _add_compiled(self) -> list[Entry]:
        failures = []
        for future in [future for future in self._compiling if future.done()]:
            wanted = self._compiling.pop(future)
            try:
                self._add([request for request in future.result() if request.id in wanted])
            except LockstepError as error:
                failures += [Entry(id, 0, "text", [], [], error=str(error)) for id in wanted]
        return failures
