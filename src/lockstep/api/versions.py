"""Switches to new weights, and keeps the earlier ones for as long as a call is using them.

Each version has an engine of its own, so nothing that one has cached can reach another.
"""

import gc
import threading
from collections.abc import Callable
from typing import NamedTuple

from lockstep.api.requests import RequestBuilder
from lockstep.base.checks import shown
from lockstep.base.errors import LockstepError, RequestError
from lockstep.engine.adapter import Adapter
from lockstep.engine.handle import EngineHandle
from lockstep.engine.request import Load, sum_of_loads
from lockstep.loading.model import Model
from lockstep.loading.starting import Started


class Version(NamedTuple):
    model: Model
    engine: EngineHandle
    builder: RequestBuilder

    def adapted(self, adapter: Adapter | None) -> "Version":
        if adapter is None:
            return self
        model = self.model.adapted(adapter)
        return Version(model, self.engine, self.builder.adapted(model))


class Versions:
    def __init__(
        self, model: Model, engine: EngineHandle, prepare: Callable[[Model], RequestBuilder]
    ) -> None:
        """`prepare` gets each version's model before any call does, and may refuse it."""
        self._prepare = prepare
        self.current = Version(model, engine, prepare(model))
        # They outlast the weights. It is not a copy, so that an adapter that leaves it is freed.
        self.adapters = model.adapters
        self._num_holds = {engine: 1}  # being the current one counts too
        self._past = Load()  # the counters of the engines that are gone
        self._is_closed = False
        self._lock = threading.RLock()  # the collector may release a call on any thread
        self._updating = threading.Lock()

    @property
    def load(self) -> Load:
        with self._lock:
            return sum_of_loads(self._past, *(engine.load for engine in list(self._num_holds)))

    def adapter(self, name: object) -> Adapter:
        if (found := self.adapters.get(name) if isinstance(name, str) else None) is None:
            known = shown(list(self.adapters)) if self.adapters else "none"
            raise RequestError(f"there is no adapter {shown(name)}; the engine has {known}")
        return found

    def hold(self) -> Version:
        """Returns the current version, whose engine then runs until `release`."""
        with self._lock:
            self._num_holds[self.current.engine] += 1
            return self.current

    def release(self, engine: EngineHandle) -> None:
        with self._lock:
            self._num_holds[engine] -= 1
            if not self._num_holds[engine]:
                del self._num_holds[engine]
                counters = engine.load._replace(num_waiting=0, num_running=0, num_pages_in_use=0)
                self._past = sum_of_loads(self._past, counters)
                engine.stop()

    def update(self, start: Callable[[Model], Started]) -> Version:
        """Has `start` give a successor to the current model. If that fails, nothing changes."""
        with self._updating:
            self._check_open()
            gc.collect()  # earlier versions leave their tokenizers and open files in cycles
            model, engine, _ = start(self.current.model)
            try:
                version = Version(model, engine, self._prepare(model))
                with self._lock:
                    self._check_open()
                    self._num_holds[engine] = 1
                    old, self.current = self.current, version
            except BaseException:
                engine.close()
                raise
            self.release(old.engine)
            return version

    def close(self) -> None:
        """Fails the unfinished requests of every version."""
        with self._lock:
            self._is_closed, engines = True, list(self._num_holds)
        for engine in engines:
            engine.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise LockstepError("the engine is closed")
