"""Serves the playground: its files, and a description of the server."""

import functools
from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from lockstep.server.playground.description import describe

# Not from `mimetypes`, which goes by the host's settings. A browser refuses a mistyped module.
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser refuses to parse any string as HTML
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",  # or an upgrade could leave old modules beside new ones
}


async def _to_page(request: Request) -> Response:
    return RedirectResponse("ui/")  # relative, so that a proxy's prefix stays


async def _send(data: bytes, media_type: str, request: Request) -> Response:
    return Response(data, headers=_HEADERS, media_type=media_type)


_FILES = [Route("/ui", _to_page)] + [
    Route(
        "/ui/" + file.name.removesuffix("index.html"),
        functools.partial(_send, file.read_bytes(), media_type),
    )
    for file in (files(__package__) / "static").iterdir()
    if (media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix))
]
ROUTES = [*_FILES, Route("/ui/server", describe)]
# These say nothing about the model, so they need no API key.
PATHS = frozenset(route.path for route in _FILES)
