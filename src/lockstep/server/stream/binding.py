"""Opens the listening socket. A Unix socket is private, and replaces only a stale one."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

from lockstep.base.errors import OptionError, one_line
from lockstep.runtime.stream.endpoints import KEEPALIVE, Tcp, parse_endpoint
from lockstep.server.connections import SPARE_DESCRIPTORS, allow_descriptors
from lockstep.server.listener import bind, url_of
from lockstep.server.settings import ServerSettings


@contextlib.contextmanager
def listening(endpoint: str, settings: ServerSettings) -> Iterator[tuple[socket.socket, str]]:
    """Yields the socket and its endpoint, in which port 0 has become a real one."""
    address = parse_endpoint("stream_bind", endpoint)
    allow_descriptors(2 * settings.max_connections + SPARE_DESCRIPTORS)  # HTTP takes as many again
    with contextlib.ExitStack() as stack:
        try:
            if isinstance(address, Tcp):
                host = "0.0.0.0" if address.host == "*" else address.host
                sock = stack.enter_context(bind(host, address.port, settings))
                endpoint = url_of(sock).replace("http", "tcp", 1)
                _watch_for_lost_hosts(sock)
            else:
                sock = stack.enter_context(_private_socket(Path(address)))
            sock.listen(socket.SOMAXCONN)  # at once, or another server would think it stale
        except OSError as error:
            raise OptionError(f"cannot listen on {endpoint}: {one_line(error)}") from None
        sock.setblocking(False)
        yield sock, endpoint


def _watch_for_lost_hosts(sock: socket.socket) -> None:
    """Turns on TCP keep-alive, which the socket's connections inherit."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
    for option, value in zip(options, KEEPALIVE, strict=True):
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


@contextlib.contextmanager
def _private_socket(path: Path) -> Iterator[socket.socket]:
    _remove_if_stale(path)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind(str(path))
        path = path.absolute()
        own = path.lstat()
        try:
            path.chmod(0o600)  # no one can connect before it listens
            yield sock
        finally:
            with contextlib.suppress(OSError):
                if os.path.samestat(path.lstat(), own):
                    path.unlink()


def _remove_if_stale(path: Path) -> None:
    """Removes the socket file that a killed server left behind, and refuses any other file."""
    try:
        found = path.lstat()
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(found.st_mode):
        raise OSError("a file that is no socket is there")
    if found.st_uid != os.geteuid():
        raise OSError("another user's socket is there")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
            return
        except OSError:  # it is busy, or of another type
            pass
    raise OSError("the socket there is in use")
