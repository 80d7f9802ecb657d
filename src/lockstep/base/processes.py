"""Supervises child processes: the worker, the ranks and the grammar helper.

None can outlive this process, even if it is killed. One that is stopped or hangs is killed, so its
owner has only one kind of failure to handle, which is its end.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

import psutil

from lockstep.base.errors import BackendLostError, one_line

# Time is counted in ticks, so a machine that was suspended does not look like a hang.
TICK_SECONDS = 0.5
STILL_SECONDS = 5

_LEAST_CPU_SECONDS = 0.025  # more than the clock's rounding
_PARENT = "LOCKSTEP_PARENT"
_PR_SET_PDEATHSIG = 1
_MAX_LAST_LINE_CHARS = 2000


class Child:
    """Runs a module of ours, which starts with `bind_to_parent()`.

    `on_exit` is called on another thread, with how it ended: by what signal, or with the last that
    it printed to standard output.
    """

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        on_exit: Callable[[str], None],
        *,
        descriptors: Sequence[int] = (),
        is_quiet: bool = False,
    ) -> None:
        self._why_killed: str | None = None
        self._still_seconds = self._cpu_seconds = 0.0
        started: Future[subprocess.Popen[bytes]] = Future()
        # Wherever this process found the package, and never the working directory.
        paths = [os.environ.get("PYTHONPATH"), *_package_path()]
        variables = {_PARENT: str(os.getpid()), "PYTHONPATH": os.pathsep.join(filter(None, paths))}

        def supervise() -> None:
            try:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, *arguments],
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT if is_quiet else None,
                    pass_fds=descriptors,
                    process_group=0,  # Ctrl-C is the parent's to handle
                )
            except OSError as error:
                started.set_exception(
                    BackendLostError(f"cannot start a process: {one_line(error)}")
                )
                return
            started.set_result(process)
            output = self._await_end(process).decode(errors="replace").strip()
            last_line = output.rpartition("\n")[2][:_MAX_LAST_LINE_CHARS]
            on_exit(self._why_killed or _describe(process.returncode, last_line))

        # Linux sends the parent-death signal when the starting thread ends, so that thread waits.
        self._thread = threading.Thread(target=supervise, name=module, daemon=True)
        self._thread.start()
        self._process, self._parent_id = started.result(), os.getpid()
        self.pid = self._process.pid

    @property
    def status(self) -> int | None:
        """Returns its exit status, or minus the signal that ended it, or None while it runs."""
        return self._process.returncode

    def note_reply(self) -> None:
        self._still_seconds = 0.0

    def note_silence(self, patience: float | None = None) -> None:
        """Counts a tick in which an awaited reply has not come.

        It is killed once neither it nor a child of its own has run for `patience` seconds.
        """
        self._still_seconds = 0.0 if self._may_have_run() else self._still_seconds + TICK_SECONDS
        if self._still_seconds >= (patience or STILL_SECONDS):
            self._why_killed = f"stood still for {self._still_seconds:.0f} s"
            self.kill()

    def kill(self) -> None:
        """Kills the process, and waits for its exit."""
        if os.getpid() != self._parent_id:  # a fork's copy
            return
        self._process.kill()
        self.wait()

    def wait(self) -> None:
        """Waits until the process has exited and `on_exit` has been called."""
        if threading.current_thread() is not self._thread and not sys.is_finalizing():
            self._thread.join()

    def _await_end(self, process: "subprocess.Popen[bytes]") -> bytes:
        """Waits for the exit and returns the output. Kills a process that stays stopped."""
        stopped_seconds = 0.0
        while stopped_seconds < STILL_SECONDS:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=TICK_SECONDS)[0]
            stopped_seconds = stopped_seconds + TICK_SECONDS if _is_stopped(process.pid) else 0.0
        self._why_killed = f"stood still for {stopped_seconds:.0f} s"
        process.kill()
        return process.communicate()[0]

    def _may_have_run(self) -> bool:
        """Returns whether it or its children have used CPU time since this last returned True."""
        try:
            process = psutil.Process(self.pid)
            used = sum(sum(x.cpu_times()[:2]) for x in [process, *process.children()])
        except (psutil.Error, OSError):  # connections may have taken every descriptor
            return True
        if abs(used - self._cpu_seconds) <= _LEAST_CPU_SECONDS:
            return False
        self._cpu_seconds = used
        return True


def bind_to_parent() -> None:
    """Makes this process die with its parent, and ignore the signals that the parent handles.

    A service manager may signal all processes at once, while the parent still needs this one.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(os.environ[_PARENT]):
        sys.exit("the parent has gone")
    # With `stty tostop`, SIGTTOU would stop it at its first warning or progress bar.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGTTOU):
        signal.signal(number, signal.SIG_IGN)


def _is_stopped(process_id: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        return os.waitid(os.P_PID, process_id, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False


def _package_path() -> list[str]:
    """Returns the source folder for PYTHONPATH, but not site-packages, which would hide stdlib."""
    folder = Path(__file__).parents[2]
    return [] if folder.name in ("site-packages", "dist-packages") else [str(folder)]


def _describe(status: int, last_line: str) -> str:
    if status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"failed: {last_line}" if last_line else f"ended with status {status}"
