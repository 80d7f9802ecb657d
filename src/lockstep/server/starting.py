"""Puts a server together, for `lockstep serve` and for a function behind one."""

import contextlib
import socket
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.base.errors import LockstepError
from lockstep.base.options import EngineOptions
from lockstep.base.sizes import format_size
from lockstep.loading.starting import Started
from lockstep.server.listener import Listener, bind, listen, url_of
from lockstep.server.recording.files import Files
from lockstep.server.recording.recorder import Recorder
from lockstep.server.service import Service
from lockstep.server.settings import ServerSettings
from lockstep.server.stream.server import open_stream


class Ready(NamedTuple):
    """A server whose socket takes connections. They are answered once it runs."""

    facts: dict[str, str]  # about the engine, for people to read
    service: Service
    listener: Listener
    sock: socket.socket

    @property
    def url(self) -> str:
        return url_of(self.sock)

    def run(self) -> None:
        """Serves until `listener.should_exit` is set, as a signal does on the main thread."""
        self.listener.run([self.sock])
        if self.service.engine.has_failed:
            raise LockstepError(self.service.engine.why_stopped)


def parse_options(
    arguments: Mapping[str, Any], default_name: str
) -> tuple[EngineOptions, ServerSettings]:
    """Splits the arguments into the engine's options and the server's, and validates both."""
    names = {field.name for field in fields(EngineOptions)}
    engine: Any = {name: value for name, value in arguments.items() if name in names}
    own = {name: value for name, value in arguments.items() if name not in names}
    if own.get("served_model_name") is None:
        own["served_model_name"] = default_name
    return EngineOptions.parse(engine), ServerSettings.parse(own)


@contextlib.contextmanager
def open_server(
    start: Callable[[EngineOptions], Started], options: EngineOptions, settings: ServerSettings
) -> Iterator[Ready]:
    with contextlib.ExitStack() as stack:
        # First, so that a taken port is noticed before a long load.
        sock = stack.enter_context(bind(settings.host, settings.port, settings))
        stream = stack.enter_context(open_stream(settings))
        files = None
        if settings.record is not None:
            files = stack.enter_context(contextlib.closing(Files(Path(settings.record))))
        model, engine, facts = start(options)
        stack.callback(engine.close)
        service = stack.enter_context(contextlib.closing(Service(model, engine, settings)))
        if files is not None:
            service.recorder = Recorder(files, settings, service.budget)
            stack.callback(service.recorder.close)
        listener = Listener(service, stream)
        listen(sock)
        facts = facts | {"requests": f"up to {format_size(service.budget.limit)} of memory"}
        yield Ready(facts, service, listener, sock)
