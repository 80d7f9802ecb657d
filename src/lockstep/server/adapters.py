"""vLLM's routes that load and unload LoRA adapters. Like those of `admin.py`, they need --admin."""

import asyncio
import functools
import logging

from starlette.responses import PlainTextResponse, Response

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import LockstepError, RequestError
from lockstep.engine.adapter import Adapter
from lockstep.loading.adapters import read_adapter
from lockstep.server.admin import copy_of_folder
from lockstep.server.bodies import Body
from lockstep.server.errors import ApiError, invalid
from lockstep.server.exchange import Exchange
from lockstep.server.fields import Fields
from lockstep.server.routes import Route
from lockstep.server.service import Service

MAX_ADAPTERS = 256
MAX_NAME_CHARS = 256

_check = Checker(RequestError)
_log = logging.getLogger("lockstep.server")


class UnloadAdapterBody(Body):
    lora_name: str


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: str
    load_inplace: bool | None = None


async def load_lora_adapter(exchange: Exchange) -> Response:
    service, values = exchange.service, await exchange.json()
    exchange.check_fields(Fields(LoadAdapterBody.model_fields), values)
    body = LoadAdapterBody.read(values)
    _check_name(service, body)
    # Not on a helper thread, which requests need.
    adapter = await asyncio.to_thread(functools.partial(_read, service, body))
    _check_name(service, body)  # another client may have taken it meanwhile
    fingerprint = service.model.adapted(adapter).fingerprint
    service.versions.adapters[body.lora_name] = adapter
    exchange.headers["x-lockstep-fingerprint"] = fingerprint
    _log.info("%s loaded the adapter of %s", exchange.id, fingerprint)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


async def unload_lora_adapter(exchange: Exchange) -> Response:
    values = await exchange.json()
    exchange.check_fields(Fields(UnloadAdapterBody.model_fields, ["lora_int_id"]), values)
    name = UnloadAdapterBody.read(values).lora_name
    if (adapter := exchange.service.versions.adapters.pop(name, None)) is None:
        message = f"this server has no adapter {shown(name)}"
        raise ApiError(404, "model_not_found", message, param="lora_name")
    _log.info("%s unloaded the adapter %s", exchange.id, adapter.digest)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


def _check_name(service: Service, body: LoadAdapterBody) -> None:
    name, loaded = _check.text("lora_name", body.lora_name), service.versions.adapters
    _check.integer("the length of lora_name", len(name), 1, MAX_NAME_CHARS)
    if service.settings.means_base_model(name):
        raise invalid(f"{shown(name)} names the base model", "lora_name")
    if name in loaded and not body.load_inplace:
        raise invalid(f"{shown(name)} is loaded; set load_inplace to replace it", "lora_name")
    if name not in loaded and len(loaded) >= MAX_ADAPTERS:
        raise invalid(f"{MAX_ADAPTERS} adapters are loaded, which is the limit; unload one")


def _read(service: Service, body: LoadAdapterBody) -> Adapter:
    model = service.model
    try:
        with copy_of_folder(service.settings, body.lora_path, "lora_path") as copy:
            return read_adapter(body.lora_name, copy, model.targets, model.options)
    except LockstepError as error:
        raise invalid(str(error), "lora_path") from None


ROUTES = [
    Route(
        "POST",
        "/v1/load_lora_adapter",
        load_lora_adapter,
        "Give the LoRA adapter in a folder a name that requests can use as their model",
        LoadAdapterBody,
    ),
    Route(
        "POST",
        "/v1/unload_lora_adapter",
        unload_lora_adapter,
        "Take an adapter's name away. Answers under way finish",
        UnloadAdapterBody,
    ),
]
