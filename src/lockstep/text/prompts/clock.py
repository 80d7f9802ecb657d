"""The time that chat templates see."""

import datetime
from contextvars import ContextVar

# For one request: a recorded one sees the time that its record gives, and so does its audit.
PINNED_TIME: ContextVar[datetime.datetime | None] = ContextVar("pinned_time", default=None)


def template_time(date: datetime.date | None) -> datetime.datetime:
    """`date` is the engine's option."""
    if (pinned := PINNED_TIME.get()) is not None:
        return pinned
    if date is None:
        return datetime.datetime.now()
    return datetime.datetime.combine(date, datetime.time())
