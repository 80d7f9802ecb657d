"""The routes under `/v1/messages`."""

from starlette.responses import Response

from lockstep.server.anthropic.answering import MessageAnswer
from lockstep.server.anthropic.request import read_conversation
from lockstep.server.anthropic.schemas import MessageObject, MessagesBody, MessageTokens
from lockstep.server.exchange import Exchange
from lockstep.server.openai.answering import respond
from lockstep.server.routes import Route
from lockstep.server.wire import json_response


async def create_message(exchange: Exchange) -> Response:
    exchange.headers["request-id"] = exchange.id  # where Anthropic's SDKs look for it
    values = await exchange.json()
    return await respond(exchange, lambda: MessageAnswer(exchange, values))


async def count_message_tokens(exchange: Exchange) -> Response:
    values = await exchange.json()

    def count() -> int:
        return len(exchange.service.prompt_of(read_conversation(exchange, values)[1]))

    return json_response(MessageTokens(input_tokens=await exchange.offload(count)))


ROUTES = [
    Route(
        "POST",
        MessageAnswer.PATH,
        create_message,
        "Answer a conversation of content blocks",
        MessagesBody,
        MessageObject,
        streams=True,
    ),
    Route(
        "POST",
        f"{MessageAnswer.PATH}/count_tokens",
        count_message_tokens,
        "The length of a request's prompt",
        MessagesBody,
        MessageTokens,
    ),
]
