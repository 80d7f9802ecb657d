"""What every target asks of a refusal."""

from lockstep.base.errors import LockstepError
from lockstep.server.errors import ApiError


def outcome_of(call):
    """Only our own errors escape, each as one short line that can be printed."""
    try:
        call()
    except (LockstepError, ApiError) as error:
        message = str(error)
    else:
        return "read"
    assert len(message.splitlines()) == 1, message
    assert len(message.encode(errors="backslashreplace")) < 1000, message[:1000]
    assert len(message.split()) >= 3, message
    return "refused"
