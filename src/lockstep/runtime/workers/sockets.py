"""The ZeroMQ pair between a server and its worker.

The worker listens, since ZeroMQ aborts a process that has no descriptor left for a newcomer.
"""

import contextlib
import os
import socket
import tempfile
from pathlib import Path
from typing import cast

import zmq

# Messages that may wait in each direction, at each end.
_HIGH_WATER_MARK = 64


def open_socket() -> "zmq.Socket[bytes]":
    pair: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
    pair.linger = 0
    pair.hwm = _HIGH_WATER_MARK
    pair.handshake_ivl = 0  # the worker answers only after its imports
    pair.immediate = True  # sending succeeds only once both ends are connected
    return pair


def is_ready_for(pair: "zmq.Socket[bytes]", event: int) -> bool:
    """Returns whether the socket can be read or written now, several times faster than a poll."""
    return bool(cast(int, pair.get(zmq.EVENTS)) & event)


class PrivateAddress:
    """A listening socket whose file is already deleted, so that not even kill -9 leaves one.

    The worker inherits the socket. The only way to it is this process's descriptor of that file.
    """

    def __init__(self) -> None:
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as at_once:
            self.listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            folder = Path(tempfile.mkdtemp(prefix="lockstep-"))
            at_once.callback(folder.rmdir)  # unlike rmtree, it needs no free descriptor
            at_once.callback((folder / "socket").unlink, missing_ok=True)
            # A socket's path may have 107 bytes, and TMPDIR any number.
            self.listener.bind(f"{_short_path(folder, at_once)}/socket")
            self.listener.listen()
            self.listener.setblocking(False)
            self.endpoint = f"ipc://{_short_path(folder / 'socket', cleanup)}"
            self.close = cleanup.pop_all().close


def listen_at(descriptor: int) -> "zmq.Socket[bytes]":
    """Returns the worker's socket, given the descriptor of the listener that it inherited."""
    pair = open_socket()
    pair.setsockopt(zmq.USE_FD, descriptor)
    pair.bind("ipc://inherited")
    return pair


def _short_path(path: Path, lifetime: contextlib.ExitStack) -> str:
    descriptor = os.open(path, os.O_PATH)
    lifetime.callback(os.close, descriptor)
    return f"/proc/self/fd/{descriptor}"
