"""What a run is asked to do, whichever machine does it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from lockstep.base.checks import MAX_COUNT
from lockstep.base.options import EngineOptions
from lockstep.server.settings import ServerSettings
from lockstep.server.starting import parse_options
from lockstep.text.prompts.clock import today
from lockstep.tools.batch.lines import Line
from lockstep.tools.batch.records import Origin


@dataclass(frozen=True)
class Job:
    model: str
    options: EngineOptions  # with a date, so that a run does not notice midnight
    settings: ServerSettings  # with a default seed
    earlier_context: int | None  # the context of the output's records, if it has any
    num_engines: int = 1  # that share one machine's memory

    @classmethod
    def parse(cls, model: str, flags: Mapping[str, Any], earlier: Origin | None) -> Self:
        """Validates the flags. Those not given are as in the run that began the output."""
        defaults = {"default_seed": 0, "date": today(), "max_queue": MAX_COUNT}
        name, context = model, None
        if earlier is not None:
            defaults |= {"default_seed": earlier.seed, "date": earlier.date}
            defaults["expect_fingerprint"] = earlier.fingerprint
            name, context = earlier.model, earlier.max_context
        return cls(model, *parse_options(defaults | dict(flags), name), context)


class Answers(NamedTuple):
    origin: Origin
    records: Iterator[bytes]  # in the order of the lines


Runner = Callable[[Job, Iterator[Line]], AbstractContextManager[Answers]]
