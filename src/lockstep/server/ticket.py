"""The state of one request, over HTTP or the stream: its place in the queue, its seed, its run."""

import datetime
import json
import logging
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lockstep.api.answers import Piece, Reader
from lockstep.base.checks import Checker, shown
from lockstep.base.errors import RequestError
from lockstep.engine.adapter import Adapter
from lockstep.server.callers import ANONYMOUS
from lockstep.server.errors import ApiError, as_api_error, invalid, overloaded
from lockstep.server.fields import Fields
from lockstep.server.memory import Share
from lockstep.server.run import Run
from lockstep.server.service import Service

MAX_SALT_CHARS = 1024
_MAX_LOGGED_TYPES = 20

_check = Checker(RequestError)
_log = logging.getLogger("lockstep.server")


class Ticket:
    """A request's context, which holds its share of the queue and of memory until `close`."""

    def __init__(self, service: Service, caller: str = ANONYMOUS) -> None:
        self.service = service = service.pinned()
        self.caller = caller
        self.memory = Share(service.budget)
        self.id = uuid.uuid4().hex  # it is logged, so it must give access to nothing
        self.arrived_at = time.monotonic()
        self.seed: int | None = None
        self.date = service.model.chat_template.default_date  # fixed, in case midnight passes
        self.reported_date: str | None = None  # set if the prompt depends on the date
        self.failure: str | None = None  # an error's code
        self.run: Run[Any] | None = None
        self.is_generation = False
        self._holds_place = False

    def check_fields(self, fields: Fields, values: Mapping[str, Any]) -> None:
        """Refuses misnamed fields. It walks the whole body, so call it on a helper thread."""
        self.service.field_checker.check(fields, values)

    def log_left_out(self, tool_types: Collection[str]) -> None:
        if tool_types:
            message = "%s built-in tools are never run, and were left out of the prompt: %s"
            names = map(shown, sorted(tool_types)[:_MAX_LOGGED_TYPES])
            _log.warning(message, self.id, ", ".join(names))

    def use_adapter(self, name: str, adapter: Adapter) -> None:
        self.service.adapt(name, adapter)

    def cache_salt(self, in_body: object) -> bytes:
        """Returns the prefix cache's salt, made from the caller and the body's `cache_salt`."""
        if in_body is not None and not (
            isinstance(in_body, str) and 0 < len(in_body) <= MAX_SALT_CHARS
        ):
            raise invalid(
                f"cache_salt must be a string of 1 to {MAX_SALT_CHARS} characters, "
                f"not {shown(in_body)}",
                "cache_salt",
            )
        return json.dumps([self.caller, in_body]).encode()

    def take_place(self) -> None:
        """Takes a place in the queue, or raises 429 before any time is spent on tokenising."""
        self.is_generation = True
        self._check_room()
        self.service.num_queued += 1
        self._holds_place = True

    def _check_room(self) -> None:
        limit = self.service.settings.max_queue
        if self.service.num_queued >= limit:
            raise overloaded(f"{limit} unfinished answers (--max-queue)")

    def start(self, readers: Sequence[Reader[Piece]], *, stream: bool = False) -> Run[Piece]:
        """Submits the requests, which then each hold a place until they finish."""
        self._leave_place()
        self._check_room()  # another request may have turned out to be many answers
        run = self.run = Run(self.service, self.memory, readers, is_streamed=stream)
        run.start(self.arrived_at)
        return run

    def pick_seed(self, given: int | None) -> int:
        return self.service.settings.pick_seed(given)

    def pick_date(self, given: str | None) -> datetime.date:
        if given is not None:
            self.date = _check.date("date", given)
        return self.date

    def report_seed(self, seed: int) -> None:
        self.seed = seed

    def fail(self, error: Exception) -> ApiError:
        failure = as_api_error(error)
        self.failure = failure.code
        return failure

    def summary(self, *what: str) -> str:
        """Returns the log line. It has only an error's code, as the message may quote a prompt."""
        facts = [self.id, *what, f"{time.monotonic() - self.arrived_at:.3f}s"]
        if self.run is not None:
            facts.append(f"tokens={self.run.num_prompt_tokens}+{self.run.num_tokens}")
        if self.seed is not None:
            facts.append(f"seed={self.seed}")
        if self.failure is not None:
            facts.append(self.failure)
        return " ".join(facts)

    def close(self) -> None:
        self._leave_place()
        if self.run is not None:
            self.run.close()
        self.memory.release()
        self.service.unpin()

    def _leave_place(self) -> None:
        if self._holds_place:
            self.service.num_queued -= 1
            self._holds_place = False
