"""A real file system that is small enough to fill."""

import contextlib
import os
import subprocess
from pathlib import Path


@contextlib.contextmanager
def small_disk(folder, size):
    """Mounts one on the folder, in a namespace that ends with the test.

    Yields its path as seen from here, and a prefix for commands that are to run in that namespace.
    """
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    script = 'mount -t tmpfs -o "size=$1" tmpfs "$2" && echo mounted && cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*unshare, "sh", "-c", script, "sh", size, folder], **pipes) as holder:
        assert holder.stdout.readline(), "this test needs a mount namespace"
        as_user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        enter = ["nsenter", "--target", str(holder.pid), "--mount", *as_user]
        yield Path(f"/proc/{holder.pid}/root{folder}"), enter
