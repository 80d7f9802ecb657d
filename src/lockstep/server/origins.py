"""Keeps web pages from using a server that has no key because only this machine reaches it.

CORS is not enough: a page's owner can point its name at 127.0.0.1, which makes the server the
page's own origin. `Host` cannot tell that from a reverse proxy, but only a browser sends `Origin`,
and it does so with every method but GET and HEAD.
"""

import ipaddress
import re
from collections.abc import Collection

from starlette.requests import Request

from lockstep.checks import shown
from lockstep.server.errors import ApiError

_PORT = re.compile(r":\d*$")


def check_origin(request: Request, allowed: Collection[str]) -> None:
    headers = request.headers
    origin, host = headers.get("origin", ""), headers.get("host", "")
    is_web_page = origin.startswith(("http://", "https://", "null"))  # and not an app's own scheme
    if not is_web_page or origin in allowed or "*" in allowed:
        return
    if not _is_loopback(request.scope["server"][0]):  # whoever reaches that address is welcome
        return
    # Browsers say this only to localhost and over TLS, so never to a name that was pointed here.
    if headers.get("sec-fetch-site") == "same-origin":
        return
    if origin == f"http://{host}" and _is_loopback(_PORT.sub("", host).strip("[]")):
        return
    raise ApiError(
        403,
        "origin",
        f"a page from {shown(origin)} may not use this server, "
        "unless that has --cors-allow-origin for it, or --api-key",
    )


def _is_loopback(name: str) -> bool:
    try:
        address = ipaddress.ip_address(name.removeprefix("::ffff:"))
    except ValueError:
        return name == "localhost"
    return address.is_loopback or address.is_unspecified  # the banner may print 0.0.0.0
