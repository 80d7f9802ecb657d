"""Reads the text that is piped into a command."""

import contextlib
import errno
import os
import select
import sys
from pathlib import Path

from lockstep.base.errors import RequestError
from lockstep.base.text_files import decode_text

_PATIENCE_SECONDS = 2


def read_standard_input() -> str:
    return decode_text(sys.stdin.buffer.read(), "standard input", RequestError)


def read_if_piped() -> str:
    """Returns piped text, or "" for a terminal or a pipe that the caller merely left open."""
    try:
        return "" if sys.stdin.isatty() or _is_left_open() else read_standard_input()
    except OSError as error:
        if error.errno != errno.EBADF:  # nohup opens it for writing only
            raise
        return ""


def _is_left_open() -> bool:
    """Returns whether standard input is silent, and no earlier command of a pipeline feeds it."""
    with contextlib.suppress(ValueError):  # it has no descriptor
        if select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
            return False
        import psutil

        own = os.fstat(sys.stdin.fileno())
        for sibling in psutil.Process(os.getppid()).children(recursive=True):
            with contextlib.suppress(OSError):
                is_writer = os.path.samestat(own, Path(f"/proc/{sibling.pid}/fd/1").stat())
                if is_writer and sibling.pid != os.getpid():
                    return False
        return not select.select([sys.stdin], [], [], 0)[0]  # its writer may just have ended
    return False
