"""When to start a worker again after starts that failed, and when to give up."""

# By the number of failures in a row.
_PAUSES_SECONDS = (0.0, 0.1, 0.5, 2.0, 5.0, 10.0, 10.0, 60.0)


class FailedStarts:
    """Those in a row, of one worker. An engine stops once all its workers are hopeless."""

    def __init__(self) -> None:
        self._count = 0

    @property
    def pause_seconds(self) -> float:
        """Before the next start."""
        return _PAUSES_SECONDS[self._count]

    @property
    def is_hopeless(self) -> bool:
        return self._count == len(_PAUSES_SECONDS) - 1

    def add(self) -> None:
        if not self.is_hopeless:
            self._count += 1

    def clear(self) -> None:
        self._count = 0
