"""What the public stream's two ends agree on before any message: the address and the key."""

import os
import re
from typing import NamedTuple

from lockstep.base.checks import Checker
from lockstep.base.errors import OptionError

MAX_KEY_BYTES = 255  # of a password in ZeroMQ's PLAIN handshake
MAX_PATH_BYTES = 107  # of a Unix socket
# TCP's seconds before the first probe, seconds between probes, and number of probes. The kernel
# then ends an idle connection a minute after the other host last answered.
KEEPALIVE = 30, 10, 3

_check = Checker(OptionError)


class Tcp(NamedTuple):
    host: str
    port: int


def parse_endpoint(name: str, endpoint: object) -> Tcp | str:
    """Returns a host and a port, or the path of a Unix socket."""
    text = _check.text(name, endpoint)
    if found := re.fullmatch(r"tcp://([\w.*-]+|\[[\w:.%]+\]):([0-9]{1,5})", text):
        return Tcp(found[1], _check.integer(f"the port in {name}", int(found[2]), 0, 65535))
    # With @ it would be in the abstract namespace, where no permissions apply.
    if found := re.fullmatch(r"ipc://([^@*\0][^\0]*)", text):
        size = len(os.fsencode(found[1]))
        _check.integer(f"the length of the path in {name}", size, 1, MAX_PATH_BYTES)
        return found[1]
    raise _check.refuse(name, "tcp://HOST:PORT or ipc://PATH", endpoint)


def check_key(key: object) -> bytes:
    data = _check.text("api_key", key).encode()
    _check.integer("the length of a stream's api_key", len(data), 1, MAX_KEY_BYTES)
    return data
