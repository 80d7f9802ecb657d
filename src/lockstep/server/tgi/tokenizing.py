"""TGI's lists of tokens with their places in the text."""

from collections.abc import Iterator

from starlette.responses import Response

from lockstep.api.images import ChatPrompt
from lockstep.base.errors import ContextError, RequestError
from lockstep.server.bodies import Json
from lockstep.server.errors import ApiError
from lockstep.server.exchange import Exchange
from lockstep.server.openai.conversations import read_conversation
from lockstep.server.service import Service
from lockstep.server.tgi.schemas import GenerateBody, TokenSpan
from lockstep.server.tgi.validation import FIELDS
from lockstep.text.tokenizers.spans import byte_spans


async def tokenize(exchange: Exchange, values: Json) -> Response:
    service, body = exchange.service, GenerateBody.read(values)

    def respond() -> Response:
        exchange.check_fields(FIELDS, values)
        return exchange.respond(_spans(service, body.inputs, service.encode(body.inputs)))

    return await exchange.offload(respond)


async def chat_tokenize(exchange: Exchange) -> Response:
    service, values = exchange.service, await exchange.json()

    def respond() -> Response:
        _, conversation = read_conversation(exchange, values)
        try:
            # Counting a conversation that is too long is one use of this route.
            prompt = ChatPrompt(service.model, conversation, service.check_text_length)
        except ContextError:
            raise
        except RequestError as error:
            raise ApiError(422, "template_error", f"Template error: {error}") from None
        spans = _spans(service, prompt.text, prompt.ids)
        return exchange.respond({"tokenize_response": spans, "templated_text": prompt.text})

    return await exchange.offload(respond)


def _spans(service: Service, text: str, ids: list[int]) -> Iterator[TokenSpan]:
    data = text.encode()
    spans = byte_spans(data, map(service.token_bytes, ids))
    return (
        TokenSpan(id=token_id, text=data[start:stop].decode(), start=start, stop=stop)
        for token_id, (start, stop) in zip(ids, spans, strict=True)
    )
