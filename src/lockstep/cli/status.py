"""Defines the exit statuses, each of which means the same in every command."""

import enum

from lockstep.base.errors import FingerprintError, IncompleteError


class Status(enum.IntEnum):
    OK = 0
    ERROR = 1  # the work could not be done
    USAGE = 2  # the command line could not be parsed; typer gives this one
    DIFFERS = 3  # answers were compared, and differ
    OTHER_FINGERPRINT = 4
    INCOMPLETE = 5  # the work came to its end, but a part of it failed or is missing

    @classmethod
    def of(cls, error: Exception) -> "Status":
        if isinstance(error, FingerprintError):
            return cls.OTHER_FINGERPRINT
        return cls.INCOMPLETE if isinstance(error, IncompleteError) else cls.ERROR
