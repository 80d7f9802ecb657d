"""What a server and its workers say to each other, as MessagePack."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Self, get_type_hints

import msgspec

from lockstep.base.errors import LockstepError, ModelError, OptionError
from lockstep.engine.adapter import Adapter
from lockstep.engine.constraint import Constraint
from lockstep.engine.request import Load, Request, Sampling
from lockstep.loading.model import Capacity
from lockstep.runtime.stream.frames import Frame

_Changes = dict[str, Any]

_BLANK = Request(0, (), 0, Sampling())
_TYPES = get_type_hints(Request) | get_type_hints(Sampling)


class Submit(msgspec.Struct, tag=True):
    """The requests of one call.

    Each is given by how it differs from the one before, so a prompt or a grammar that many choices
    share is sent once, and shared again.
    """

    requests: list[_Changes]

    @classmethod
    def of(cls, requests: Sequence[Request]) -> Self:
        written = []
        for request, before in zip(requests, [_BLANK, *requests], strict=False):
            changes = _changes(request, before)
            changes["id"] = request.id
            if "sampling" in changes:
                changes["sampling"] = _changes(request.sampling, before.sampling)
            if changes.get("constraint"):
                changes["constraint"] = changes["constraint"].source
            if changes.get("adapter"):
                changes["adapter"] = changes["adapter"].digest
            written.append(changes)
        return cls(written)

    @property
    def ids(self) -> list[int]:
        return [changes["id"] for changes in self.requests]

    @property
    def has_grammar(self) -> bool:
        return any(changes.get("constraint") for changes in self.requests)

    def read(
        self, compile_source: Callable[[str], Constraint], adapters: Mapping[str, Adapter] = {}
    ) -> list[Request]:
        requests = [_BLANK]
        for changes in self.requests:
            values = dict(changes)
            sampling = replace(requests[-1].sampling, **_typed(values.pop("sampling", {})))
            constraint = values.pop("constraint", requests[-1].constraint)
            if isinstance(constraint, str):
                constraint = compile_source(constraint)
            adapter = values.pop("adapter", requests[-1].adapter)
            values = _typed(values)
            values["adapter"] = adapters[adapter] if isinstance(adapter, str) else adapter
            requests.append(
                replace(requests[-1], **values, sampling=sampling, constraint=constraint)
            )
        return requests[1:]


class Cancel(msgspec.Struct, tag=True):
    ids: list[int]


class ChangeAdapters(msgspec.Struct, tag=True):
    """A worker is sent an adapter once, and requests then give its digest."""

    dropped: list[str]
    added: list[Adapter]


Command = Submit | Cancel | ChangeAdapters


class Ready(msgspec.Struct, tag=True):
    """A worker's first message, if it has loaded the model."""

    capacity: Capacity
    facts: dict[str, str]


class LoadFailure(msgspec.Struct, tag=True):
    """A worker's first message, if it could not load the model."""

    message: bytes  # it may name a file, in any encoding
    is_about_options: bool

    @classmethod
    def of(cls, error: LockstepError) -> Self:
        return cls(str(error).encode(errors="surrogateescape"), isinstance(error, OptionError))

    def as_error(self) -> LockstepError:
        message = self.message.decode(errors="surrogateescape")
        return OptionError(message) if self.is_about_options else ModelError(message)


class Report(Frame):
    """A worker's output and load, which it sends after a step or a few quick ones."""

    load: Load = Load()
    # For each request that has its first entry here: how long ago it left the queue.
    seconds_running: dict[int, float] = msgspec.field(default_factory=dict)


def _changes(value: Request | Sampling, before: Request | Sampling) -> _Changes:
    names = (field.name for field in fields(value))
    return {name: x for name in names if (x := getattr(value, name)) is not getattr(before, name)}


def _typed(changes: _Changes) -> _Changes:
    return {name: msgspec.convert(value, _TYPES[name]) for name, value in changes.items()}
