"""Puts the dialects' routes together, with their OpenAPI document."""

import functools
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any, NoReturn

from fastapi import FastAPI, Request
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route as StarletteRoute
from starlette.routing import compile_path

from lockstep.base.checks import shown
from lockstep.server import adapters, admin, status, tokenizing
from lockstep.server.anthropic import routes as anthropic
from lockstep.server.anthropic.errors import write_error as write_anthropic_error
from lockstep.server.errors import ApiError
from lockstep.server.gate import Gate
from lockstep.server.megatron import routes as megatron
from lockstep.server.openai import embeddings
from lockstep.server.openai import routes as openai
from lockstep.server.openai.common import write_error as write_openai_error
from lockstep.server.openai.responses import routes as responses
from lockstep.server.playground import routes as playground
from lockstep.server.routes import Route, RouteResponse
from lockstep.server.service import Service
from lockstep.server.tgi import routes as tgi
from lockstep.server.tgi.common import write_error as write_tgi_error
from lockstep.server.wire import ErrorWriter

_GROUPS = {
    "OpenAI": openai.ROUTES,
    "Responses": responses.ROUTES,
    "Embeddings": embeddings.ROUTES,
    "Anthropic": anthropic.ROUTES,
    "TGI": tgi.ROUTES,
    "Megatron": megatron.ROUTES,
    "Tokenizer": tokenizing.ROUTES,
    "Status": status.ROUTES,
}
ROUTES = [route for routes in _GROUPS.values() for route in routes]
_REFERENCE = "#/components/schemas/{model}"


def build_app(service: Service) -> FastAPI:
    groups = _GROUPS | (
        {"Admin": [*admin.ROUTES, *adapters.ROUTES]} if service.settings.admin else {}
    )
    served = [route for routes in groups.values() for route in routes]
    app = FastAPI(
        title="Lockstep",
        version=version("lockstep-llm"),
        # Both pages would run a third party's script in the server's origin.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: functools.partial(_refuse_unknown_route, served)},
    )
    for group, routes in groups.items():
        for route in routes:
            app.add_api_route(
                route.path,
                _endpoint(route),
                methods=[route.method],
                name=route.handler.__name__,
                summary=route.summary,
                tags=[group],
            )
            if route.method == "GET":  # for probes such as `wget --spider`
                app.add_route(route.path, _endpoint(route), ["HEAD"], include_in_schema=False)
    app.openapi = functools.cache(functools.partial(_describe, served, app.openapi))  # type: ignore[method-assign]
    schema = next(r for r in app.routes if isinstance(r, StarletteRoute) and r.name == "openapi")
    app.add_route("/api-doc/openapi.json", schema.endpoint, include_in_schema=False)  # as in TGI
    app.routes.extend(playground.ROUTES)

    app.add_middleware(Gate, service=service, error_writer_for=_error_writer_for)
    if origins := service.settings.cors_allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "PUT", "DELETE"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    return app


def _endpoint(route: Route) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return RouteResponse(route)

    return endpoint


def _error_writer_for(method: str, path: str) -> ErrorWriter:
    if method == "PUT" and not path.startswith("/v1/"):
        return megatron.write_error
    if path.startswith("/v1/messages"):
        return write_anthropic_error
    is_openai = path.startswith("/v1/") or path in ("/detokenize", "/tokenizer_info")
    return write_openai_error if is_openai else write_tgi_error


async def _refuse_unknown_route(
    routes: list[Route], request: Request, error: Exception
) -> NoReturn:
    path = request.scope["path"]
    methods = {x.method: None for x in routes if compile_path(x.path)[0].fullmatch(path)}
    if allowed := ", ".join(methods) or ("GET" if getattr(error, "status_code", 0) == 405 else ""):
        raise ApiError(405, "method", f"{path} takes {allowed}", headers={"allow": allowed})
    raise ApiError(404, "not_found", f"there is no route {shown(path)}; /openapi.json lists them")


def _describe(routes: list[Route], outline: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Returns the OpenAPI document, with the bodies that FastAPI cannot see in the handlers."""
    document = outline()
    schemas = document.setdefault("components", {}).setdefault("schemas", {})

    def json_content(shape: Any) -> dict[str, Any]:
        schema = TypeAdapter(shape).json_schema(ref_template=_REFERENCE)
        schemas.update(schema.pop("$defs", {}))
        return {"application/json": {"schema": schema}}

    for route in routes:
        _, path, path_parameters = compile_path(route.path)
        operation = document["paths"][path][route.method.lower()]
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in path_parameters
        ]
        if route.query is not None:
            operation["parameters"] += [
                {"name": name, "in": "query", "schema": schema}
                for name, schema in route.query.model_json_schema()["properties"].items()
            ]
        if route.takes is not None:
            operation["requestBody"] = {"required": True, "content": json_content(route.takes)}
        content = {} if route.gives is None else json_content(route.gives)
        if route.streams:
            content["text/event-stream"] = {}
        operation["responses"] = {
            "200": {"description": "The answer", "content": content},
            "default": {"description": "An error, in the dialect's own shape"},
        }
    return document
