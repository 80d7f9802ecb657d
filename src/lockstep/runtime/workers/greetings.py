"""A worker's first message, once it has tried to load."""

import msgspec

from lockstep.base.errors import LockstepError, ModelError, OptionError
from lockstep.loading.model import Capacity


class Ready(msgspec.Struct, tag=True):
    capacity: Capacity
    facts: dict[str, str]


class Refusal(msgspec.Struct, tag=True):
    message: bytes  # it may name a file, in any encoding
    is_about_options: bool

    def as_error(self) -> LockstepError:
        message = self.message.decode(errors="surrogateescape")
        return OptionError(message) if self.is_about_options else ModelError(message)


def refusal_of(error: LockstepError) -> Refusal:
    return Refusal(str(error).encode(errors="surrogateescape"), isinstance(error, OptionError))
