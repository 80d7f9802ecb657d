"""Joins a Ray cluster, or starts an instance on this machine that ends with this process."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from lockstep.base.checks import shown
from lockstep.base.errors import LockstepError, OptionError, one_line

LOCAL = "local"

# Only small messages pass through it. Ray's default is 30% of the memory.
_OBJECT_STORE_BYTES = 200 << 20
_CONNECT_SECONDS = 5


@contextlib.contextmanager
def connect(address: str) -> Iterator[None]:
    """Connects to `local`, `auto` or the head's HOST:PORT. Import Ray only inside this block.

    Linux ends a local instance with the thread that entered it.
    """
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address not in (LOCAL, "auto"):
        _check_reachable(address)
    # Ray reads these as it is imported.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == LOCAL:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # binds to loopback
    try:
        import ray
    except ImportError:
        raise OptionError("Ray is not installed; install Lockstep with its [ray] extra") from None

    is_local, others = address == LOCAL, _descendants()
    try:
        with _keeping_sigterm():
            ray.init(
                address,
                include_dashboard=False if is_local else None,
                object_store_memory=_OBJECT_STORE_BYTES if is_local else None,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
    except Exception as error:  # Ray raises many kinds, plain Exception among them
        ray.shutdown()
        what = "start Ray" if is_local else f"join the Ray cluster at {address}"
        raise LockstepError(f"cannot {what}: {one_line(error)}") from None
    with _sweeper_of(_descendants() - others) if is_local else contextlib.nullcontext():
        try:
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


def _descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def _sweeper_of(processes: set[psutil.Process]) -> "subprocess.Popen[bytes]":
    script = Path(__file__).with_name("sweeper.py")
    command = [sys.executable, "-P", str(script), *(str(x.pid) for x in processes)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _check_reachable(address: str) -> None:
    """Refuses an address where nothing answers, which Ray would retry for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and len(port) < 6 and int(port) < 65536):
        raise OptionError(
            f"--ray must be local, auto or the HOST:PORT of a cluster's head, not {shown(address)}"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise OptionError(f"no Ray cluster answers at {address}: {one_line(error)}") from None


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Restores the SIGTERM handler, which Ray replaces with its own."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
