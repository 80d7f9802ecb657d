"""The routes under `/v1`."""

from starlette.responses import Response

from lockstep.server.exchange import Exchange
from lockstep.server.openai.answering import respond
from lockstep.server.openai.chat import ChatCompletionAnswer
from lockstep.server.openai.common import pick_model
from lockstep.server.openai.completions import CompletionsAnswer
from lockstep.server.openai.conversations import is_from_text_generation
from lockstep.server.openai.schemas import (
    ChatAnswer,
    ChatBody,
    CompletionAnswer,
    CompletionBody,
    ModelCard,
    ModelList,
)
from lockstep.server.routes import Route
from lockstep.server.service import Service
from lockstep.server.tgi.common import write_stream_error
from lockstep.server.wire import json_response


async def completions(exchange: Exchange) -> Response:
    values = await exchange.json()
    return await respond(exchange, lambda: CompletionsAnswer(exchange, values))


async def chat_completions(exchange: Exchange) -> Response:
    values = await exchange.json()
    if is_from_text_generation(values) and values.get("stream") is True:
        exchange.write_error = write_stream_error  # that client reads only events
    return await respond(exchange, lambda: ChatCompletionAnswer(exchange, values))


async def list_models(exchange: Exchange) -> Response:
    service = exchange.service
    names = *service.settings.served_names, *service.versions.adapters
    cards = [_card(service, name) for name in names]
    return json_response(ModelList(object="list", data=cards))


async def retrieve_model(exchange: Exchange) -> Response:
    service, name = exchange.service, exchange.request.path_params["name"]
    pick_model(exchange, name)
    is_served = name in service.settings.served_names
    return json_response(_card(service, name if is_served else service.model_name))


def _card(service: Service, name: str) -> ModelCard:
    card = ModelCard(
        id=name,
        object="model",
        created=service.started_at,
        owned_by="lockstep",
        max_model_len=service.model.max_context,
    )
    if name not in service.settings.served_names:
        card["parent"] = service.settings.served_model_name
    return card


ROUTES = [
    Route(
        "POST",
        "/v1/completions",
        completions,
        "Continue or score prompts",
        CompletionBody,
        CompletionAnswer,
        streams=True,
    ),
    Route(
        "POST",
        "/v1/chat/completions",
        chat_completions,
        "Answer a conversation",
        ChatBody,
        ChatAnswer,
        streams=True,
    ),
    Route("GET", "/v1/models", list_models, "The model and its adapters", gives=ModelList),
    Route("GET", "/v1/models/{name:path}", retrieve_model, "The served model", gives=ModelCard),
]
