"""`lockstep serve` in a process of its own."""

import contextlib
import os
import re
import subprocess
import sys
import threading

COMMAND = [sys.executable, "-m", "lockstep", "serve"]


@contextlib.contextmanager
def started(*arguments, drains_log=False, prefix=(), **variables):
    """Yields the process, its URL and what it printed on the way. A long log must be drained."""
    command = [*prefix, *COMMAND, *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            banner = ""
            while not (url := re.search(r"listening +(http://[^,]+)", banner)):
                banner += (line := process.stderr.readline())
                assert line, banner
            if drains_log:
                threading.Thread(target=process.stderr.read, daemon=True).start()
            yield process, url[1], banner
        finally:
            process.kill()
