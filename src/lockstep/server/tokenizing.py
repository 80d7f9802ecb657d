"""The tokenizer routes that lm-eval uses, which have vLLM's shapes."""

from pydantic import SkipValidation
from starlette.responses import Response
from typing_extensions import TypedDict

from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError
from lockstep.server.bodies import Body
from lockstep.server.errors import invalid
from lockstep.server.exchange import Exchange
from lockstep.server.fields import Fields
from lockstep.server.openai.common import pick_model, write_error
from lockstep.server.routes import Route
from lockstep.server.tgi import tokenizing as tgi
from lockstep.server.tgi.common import write_error as write_tgi_error
from lockstep.server.tgi.schemas import GenerateBody, TokenSpan
from lockstep.server.wire import LongText, json_response

_check = Checker(RequestError)


class TokenizeBody(Body):
    prompt: str
    model: str | None = None
    add_special_tokens: bool = True


class Tokenized(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeBody(Body):
    tokens: SkipValidation[list[int]]
    model: str | None = None


class Detokenized(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    eos_token: str | None
    bos_token: str | None
    pad_token: str | None
    chat_template: str | None


_TOKENIZE_FIELDS = Fields(TokenizeBody.model_fields)
_DETOKENIZE_FIELDS = Fields(DetokenizeBody.model_fields)


async def tokenize(exchange: Exchange) -> Response:
    values = await exchange.json()
    if "inputs" in values:
        exchange.write_error = write_tgi_error
        return await tgi.tokenize(exchange, values)
    exchange.write_error = write_error
    if "messages" in values:  # which vLLM takes here
        raise invalid("for the tokens of messages, post them to /chat_tokenize", "messages")
    body, model = TokenizeBody.read(values), exchange.service.model
    pick_model(exchange, body.model)

    def respond() -> Response:
        exchange.check_fields(_TOKENIZE_FIELDS, values)
        ids = exchange.service.encode(body.prompt, add_special_tokens=body.add_special_tokens)
        return exchange.respond(
            Tokenized(tokens=ids, count=len(ids), max_model_len=model.max_context)
        )

    return await exchange.offload(respond)


async def detokenize(exchange: Exchange) -> Response:
    values = await exchange.json()
    body, service = DetokenizeBody.read(values), exchange.service
    pick_model(exchange, body.model)

    def respond() -> Response:
        exchange.check_fields(_DETOKENIZE_FIELDS, values)
        ids = service.builder.token_ids("a token id", _check.items("tokens", body.tokens))
        return exchange.respond({"prompt": LongText(service.model.tokenizer.decode_in_pieces(ids))})

    return await exchange.offload(respond)


async def tokenizer_info(exchange: Exchange) -> Response:
    model = exchange.service.model
    named, eos_id = model.tokenizer.named_tokens, model.end_of_text_id
    return json_response(
        TokenizerInfo(
            eos_token=None if eos_id is None else model.tokenizer.decode([eos_id]),
            bos_token=named.get("bos_token"),
            pad_token=named.get("pad_token"),
            chat_template=model.chat_template.source,
        )
    )


ROUTES = [
    Route(
        "POST",
        "/tokenize",
        tokenize,
        "Ids for `prompt`, or TGI's list of tokens for `inputs`",
        TokenizeBody | GenerateBody,
        Tokenized | list[TokenSpan],
    ),
    Route("POST", "/detokenize", detokenize, "Text for ids", DetokenizeBody, Detokenized),
    Route("GET", "/tokenizer_info", tokenizer_info, "The named tokens", gives=TokenizerInfo),
]
