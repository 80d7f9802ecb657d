"""Who sent a request. Callers share neither the prefix cache nor stored responses."""

import hashlib
import hmac
import json

from starlette.datastructures import Headers

from lockstep.server.settings import ServerSettings

# The caller that sends none of these headers, such as a client of the ZeroMQ stream.
ANONYMOUS = ""
# A proxy's credentials, and the header in which a gateway names a tenant. Stores hold their hash.
_HEADERS = ("authorization", "api-key", "x-api-key", "x-cache-salt")


def header_with_key(headers: Headers, key: str) -> str | None:
    """Returns the name of the first header that holds the server's API key, if any does."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = {
        "authorization": token if scheme.lower() == "bearer" else "",
        "x-api-key": headers.get("x-api-key", ""),
    }
    for name, value in given.items():
        if hmac.compare_digest(value.strip().encode(), key.encode()):
            return name
    return None


def caller_of(headers: Headers, settings: ServerSettings) -> str:
    """Returns a hash of the headers that tell callers apart."""
    found = {name: headers.getlist(name) for name in _HEADERS if name in headers}
    if settings.api_key is not None:
        # Everyone sends this key, and replacing it must not cost them their stored responses.
        found.pop(header_with_key(headers, settings.api_key) or "authorization", None)
    return hashlib.sha256(json.dumps(found).encode()).hexdigest() if found else ANONYMOUS
