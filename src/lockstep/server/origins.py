"""Keeps web pages from using a server that has no key because strangers cannot reach it.

CORS is not enough: a page's owner can point its name at the server's address, which makes the
server the page's own origin. `Host` cannot tell that from a reverse proxy, but only a browser sends
`Origin`, and it does so with every method but GET and HEAD.
"""

import ipaddress
import re
import socket
from collections.abc import Collection

from starlette.requests import Request

from lockstep.base.checks import shown
from lockstep.server.errors import ApiError

_PORT = re.compile(r":\d*$")


def check_origin(request: Request, allowed: Collection[str]) -> None:
    headers = request.headers
    origin, host = headers.get("origin", ""), headers.get("host", "")
    # With TLS, DNS rebinding would find no certificate, so CORS is enough for https origins.
    if not origin.startswith(("http://", "null")) or origin in allowed or "*" in allowed:
        return
    # Browsers send this only to localhost and over TLS, so never to a rebound name.
    if headers.get("sec-fetch-site") == "same-origin":
        return
    if origin == f"http://{host}" and _is_trusted_name(_PORT.sub("", host).strip("[]")):
        return
    raise ApiError(
        403,
        "origin",
        f"a page from {shown(origin)} may not use this server, "
        "unless that has --cors-allow-origin for it, or --api-key",
    )


def _is_trusted_name(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.lower() in ("localhost", socket.gethostname().lower())
    return True  # an IP address cannot be rebound
