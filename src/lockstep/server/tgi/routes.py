"""TGI's routes. `POST /tokenize`, health and metrics are shared with other dialects."""

from importlib.metadata import version

from starlette.responses import Response

from lockstep.server.bodies import Json
from lockstep.server.errors import invalid
from lockstep.server.exchange import Exchange
from lockstep.server.openai import common as openai
from lockstep.server.openai.answering import respond
from lockstep.server.openai.chat import ChatCompletionAnswer
from lockstep.server.openai.completions import CompletionsAnswer
from lockstep.server.openai.schemas import ChatAnswer, ChatBody, CompletionAnswer, CompletionBody
from lockstep.server.routes import Route
from lockstep.server.service import NUM_HELPER_THREADS
from lockstep.server.tgi.common import max_input_tokens
from lockstep.server.tgi.generating import Generation
from lockstep.server.tgi.schemas import ChatTokenized, GenerateBody, Generated, Info, RootBody
from lockstep.server.tgi.tokenizing import chat_tokenize
from lockstep.server.wire import json_response

_VERSION = version("lockstep-llm")
_LLGUIDANCE_VERSION = version("llguidance")


async def generate(exchange: Exchange) -> Response:
    values = await exchange.json()
    return await Generation(exchange, values, GenerateBody.read(values), at_root=False).whole()


async def generate_stream(exchange: Exchange) -> Response:
    values = await exchange.json()
    return await Generation(exchange, values, GenerateBody.read(values), at_root=False).stream()


async def root(exchange: Exchange) -> Response:
    return await _at_root(exchange, await exchange.json())


async def invocations(exchange: Exchange) -> Response:
    values = await exchange.json()
    if "inputs" in values:
        return await _at_root(exchange, values)
    if not values.keys() & {"messages", "prompt"}:
        raise invalid("the body needs `inputs`, `messages` or `prompt`")
    exchange.write_error = openai.write_error
    kind = ChatCompletionAnswer if "messages" in values else CompletionsAnswer
    return await respond(exchange, lambda: kind(exchange, values))


async def info(exchange: Exchange) -> Response:
    model, settings = exchange.service.model, exchange.service.settings
    return json_response(
        Info(
            model_id=settings.served_model_name,
            model_sha=model.commit,
            model_pipeline_tag="text-generation",
            max_concurrent_requests=settings.max_queue,
            max_best_of=settings.max_n,
            max_stop_sequences=settings.max_stop_strings,
            max_input_tokens=max_input_tokens(exchange.service, model.max_context),
            max_total_tokens=model.max_context,
            validation_workers=NUM_HELPER_THREADS,
            max_client_batch_size=settings.max_prompts,
            router="lockstep",
            version=_VERSION,
            sha=None,
            docker_label=None,
            system_fingerprint=model.fingerprint,
            llguidance_version=_LLGUIDANCE_VERSION,
        )
    )


async def _at_root(exchange: Exchange, values: Json) -> Response:
    body = RootBody.read(values)
    generation = Generation(exchange, values, body, at_root=True)
    return await (generation.stream() if body.stream else generation.whole())


ROUTES = [
    Route(
        "POST", "/", root, "Generate, whole or streamed", RootBody, list[Generated], streams=True
    ),
    Route("POST", "/generate", generate, "Generate", GenerateBody, Generated),
    Route("POST", "/generate_stream", generate_stream, "Stream", GenerateBody, streams=True),
    Route("POST", "/chat_tokenize", chat_tokenize, "A chat's prompt", ChatBody, ChatTokenized),
    Route(
        "POST",
        "/invocations",
        invocations,
        "For SageMaker: as `POST /`, or either kind of completion",
        RootBody | ChatBody | CompletionBody,
        list[Generated] | ChatAnswer | CompletionAnswer,
        streams=True,
    ),
    Route("GET", "/info", info, "The model and the limits", gives=Info),
]
