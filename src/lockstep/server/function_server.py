"""The whole HTTP server, with a Python function in place of a model."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Self

from lockstep.base.errors import OptionError
from lockstep.loading.scripted import load_function
from lockstep.loading.starting import start_here
from lockstep.server.settings import key_from_environment
from lockstep.server.starting import open_server, parse_options


class FunctionServer:
    """Serves from a thread of its own until it is closed. docs/protocols.md has the details."""

    def __init__(
        self,
        infer_next_token: Callable[..., int],
        tokenizer: str | os.PathLike[str],
        **options: Any,
    ) -> None:
        """Starts serving. `infer_next_token(tokens, temperature)` returns the next token's id.

        `tokenizer` is a hub id or a folder, and the options are those of `lockstep serve`.
        """
        if options.get("ray") is not None:
            raise OptionError("a function runs in the server's process, so leave out ray")
        if options.get("api_key") is None:
            options["api_key"] = key_from_environment()
        load = functools.partial(load_function, infer_next_token, tokenizer)
        self._stack = contextlib.ExitStack()
        self._server = self._stack.enter_context(
            open_server(
                functools.partial(start_here, load),
                *parse_options(options, default_name="function"),
            )
        )
        self._url = self._server.url
        self._has_stopped = threading.Event()
        threading.Thread(target=self._run, name="lockstep-server", daemon=True).start()

    @property
    def url(self) -> str:
        """Returns the server's address, such as http://127.0.0.1:8000."""
        return self._url

    def wait(self) -> None:
        """Blocks until Ctrl-C, or until another thread closes the server."""
        self._has_stopped.wait()

    def close(self) -> None:
        """Closes the port, and lets the accepted requests finish until `drain_timeout`."""
        self._server.listener.should_exit = True
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        try:
            with self._stack:
                self._server.run()
        finally:
            self._has_stopped.set()
