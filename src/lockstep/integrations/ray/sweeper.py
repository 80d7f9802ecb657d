"""A script that kills the processes whose ids it is given, once its standard input is closed.

The kernel ends a local Ray instance with its owner, but for the agents, which linger.
"""

import contextlib
import sys

import psutil

if __name__ == "__main__":
    ids = set(map(int, sys.argv[1:]))
    processes = [x for x in psutil.process_iter() if x.pid in ids]  # safe against reused ids
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
