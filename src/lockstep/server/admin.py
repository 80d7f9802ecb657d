"""The routes that change the server. They exist only with --admin, and read only in its folders."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from starlette.responses import Response
from typing_extensions import TypedDict

from lockstep.base.errors import LockstepError
from lockstep.checkpoint.snapshot import snapshot
from lockstep.loading.model import Model
from lockstep.loading.starting import Started
from lockstep.loading.updating import read_update
from lockstep.runtime.workers.starting import start_blueprint_in_worker
from lockstep.server.bodies import Body, Unsupported, refuse_unsupported
from lockstep.server.errors import ApiError, invalid
from lockstep.server.exchange import Exchange
from lockstep.server.fields import Fields
from lockstep.server.routes import Route
from lockstep.server.settings import ServerSettings
from lockstep.server.wire import json_response

# SGLang's fields for what Lockstep lacks.
_UNSUPPORTED: Unsupported = {"abort_all_requests": (False,), "keep_pause": (False,)}

_log = logging.getLogger("lockstep.server")


class UpdateBody(Body):
    model_path: str


class UpdateAnswer(TypedDict):
    success: bool
    message: str
    fingerprint: str


def resolve_inside(settings: ServerSettings, path: str | Path) -> Path:
    """Follows links. Refuses a path outside the folders of --admin, whether or not it exists."""
    with contextlib.suppress(ValueError):  # no file has such a name
        real = Path(os.path.realpath(path))
        if any(map(real.is_relative_to, settings.admin)):
            return real
    message = f"{str(path)!r:.200} is not in a folder that --admin names"
    raise ApiError(403, "forbidden", message)


async def update_weights_from_disk(exchange: Exchange) -> Response:
    exchange.write_error = _write_error
    service, values = exchange.service, await exchange.json()
    exchange.check_fields(Fields(UpdateBody.model_fields, _UNSUPPORTED), values)
    refuse_unsupported(values, _UNSUPPORTED)
    start = functools.partial(_start, service.settings, UpdateBody.read(values).model_path)
    try:
        # Not on a helper thread, which requests need. It goes on even if the client leaves.
        version = await asyncio.to_thread(service.versions.update, start)
    except LockstepError as error:
        raise invalid(str(error), "model_path") from None
    fingerprint = exchange.headers["x-lockstep-fingerprint"] = version.model.fingerprint
    _log.info("%s loaded the weights of %s", exchange.id, fingerprint)
    message = "new requests get the new weights"
    return json_response(UpdateAnswer(success=True, message=message, fingerprint=fingerprint))


@contextlib.contextmanager
def copy_of_folder(settings: ServerSettings, path: str, field: str) -> Iterator[Path]:
    """Yields a snapshot of a folder that a client has named. Errors name the folder itself."""
    resolve = functools.partial(resolve_inside, settings)
    if not os.path.isdir(folder := resolve(path)):  # noqa: PTH112 - Path's raises on a long name
        raise invalid(f"there is no folder {path!r:.200}", field)
    with snapshot(folder, resolve) as copy:
        try:
            yield copy
        except LockstepError as error:
            raise LockstepError(str(error).replace(str(copy), str(folder))) from None


def _start(settings: ServerSettings, path: str, running: Model) -> Started:
    with contextlib.ExitStack() as stack:
        copy = stack.enter_context(copy_of_folder(settings, path, "model_path"))
        read = functools.partial(read_update, copy, running)
        started = start_blueprint_in_worker(read, settings.step_timeout)
        kept = stack.pop_all()
    started.engine.stopped.add_done_callback(lambda _: kept.close())
    return started


def _write_error(error: ApiError) -> Response:
    return json_response({"success": False, "message": error.message}, error.status, error.headers)


ROUTES = [
    Route(
        "POST",
        "/update_weights_from_disk",
        update_weights_from_disk,
        "Answer new requests with the weights in a folder",
        UpdateBody,
        UpdateAnswer,
    ),
]
