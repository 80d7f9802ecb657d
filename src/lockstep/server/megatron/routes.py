"""Megatron's routes, which all take PUT. An error's body is a bare string."""

import functools
from typing import NotRequired

import msgspec
from starlette.responses import Response
from typing_extensions import TypedDict

from lockstep.checks import Checker
from lockstep.errors import RequestError
from lockstep.server.bodies import MAX_VALUES, parse_as
from lockstep.server.errors import ApiError, invalid
from lockstep.server.exchange import Exchange
from lockstep.server.fields import Fields
from lockstep.server.megatron.fields import ApiBody, require_list
from lockstep.server.megatron.generating import Sampled, Searched, api
from lockstep.server.routes import Route
from lockstep.server.wire import encode, json_response
from lockstep.text.tokenizers.base import Tokenizer

# A whole task's texts are tokenised in turns of about this size, between other requests' work.
_TURN_CHARS = 256 << 10
_CHARS_PER_CALL = 64  # what one more text costs, however short
_NULL = msgspec.Raw(b"null")

_check = Checker(RequestError)


class TokenizeTexts(TypedDict):
    prompts: list[str]
    is_continuation: NotRequired[bool]


class TokenLists(TypedDict):
    tokens: list[list[int]]


class DetokenizeLists(TypedDict):
    seqs: list[list[int]]


class DetokenizedTexts(TypedDict):
    text: list[str]


class Metadata(TypedDict):
    vocab_size: int
    eod_token_id: int | None
    max_length: int


_TOKENIZE_FIELDS = Fields(TokenizeTexts.__annotations__)
_DETOKENIZE_FIELDS = Fields(DetokenizeLists.__annotations__)


def write_error(error: ApiError) -> Response:
    return json_response(error.message, error.status, error.headers)


async def tokenize_texts(exchange: Exchange) -> Response:
    service = exchange.service
    texts, is_continuation = await exchange.offload(lambda: _read_texts(exchange))
    turn = functools.partial(_tokenize_turn, service.model.tokenizer, texts, is_continuation)
    pieces, start = [], 0
    while start < len(texts):
        piece, start = await exchange.offload(functools.partial(turn, start))
        pieces += [b",", piece]
    pieces[0] = b'{"tokens":['
    body = await exchange.offload(lambda: b"".join([*pieces, b"]}"]))
    return Response(body, media_type="application/json")


async def detokenize_lists(exchange: Exchange) -> Response:
    service, values = exchange.service, await exchange.json()
    lists = require_list(values, "seqs")

    def respond() -> Response:
        exchange.check_fields(_DETOKENIZE_FIELDS, values)
        rows = (service.builder.token_ids("a token id", _check.items("a seq", x)) for x in lists)
        return json_response(DetokenizedTexts(text=list(map(service.model.tokenizer.decode, rows))))

    return await exchange.offload(respond)


async def metadata(exchange: Exchange) -> Response:
    model, limit = exchange.service.model, exchange.service.settings.max_input_tokens
    return json_response(
        Metadata(
            vocab_size=model.vocab_size,
            eod_token_id=model.end_of_text_id,
            max_length=limit or model.max_context,
        )
    )


def _read_texts(exchange: Exchange) -> tuple[list[str], bool]:
    """This body may be huge, so nothing but the texts is ever built from it."""
    num_quotes = exchange.data.count(b'"') - exchange.data.count(b'\\"')
    if num_quotes // 2 > MAX_VALUES:
        raise ApiError(413, "too_large", f"the body has more than {MAX_VALUES} texts")
    body = parse_as(dict[str, msgspec.Raw], exchange.data, exchange.service.settings.max_json_depth)
    values = {}
    if "prompts" in body:
        try:
            values["prompts"] = msgspec.json.decode(body["prompts"], type=list[str])
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise invalid("prompts is not a list of strings") from None
    exchange.check_fields(_TOKENIZE_FIELDS, {name: x for name, x in body.items() if x != _NULL})
    if (flag := bytes(body.get("is_continuation", b"false"))) not in (b"true", b"false"):
        raise invalid("is_continuation must be a boolean value")
    texts = require_list(values, "prompts")
    exchange.service.check_text_length(max(texts, key=len))
    return texts, flag == b"true"


def _tokenize_turn(
    tokenizer: Tokenizer, texts: list[str], is_continuation: bool, start: int
) -> tuple[bytes, int]:
    """The ids of some texts from `start` on, as JSON without the brackets, and the next start."""
    rows: list[list[int]] = []
    num_chars = 0
    while num_chars < _TURN_CHARS and start + len(rows) < len(texts):
        text = texts[start + len(rows)]
        num_chars += len(text) + _CHARS_PER_CALL
        if is_continuation:
            rows.append(tokenizer.encode_continuation(text))
        else:
            rows.append(tokenizer.encode(text, add_special_tokens=False))
    return encode(rows)[1:-1], start + len(rows)


ROUTES = [
    Route("PUT", "/api", api, "Sample, score or search", ApiBody, Sampled | Searched | str),
    Route(
        "PUT",
        "/tokenize",
        tokenize_texts,
        "Ids for many texts",
        TokenizeTexts,
        TokenLists,
        size_limit="max_tokenize_size",
    ),
    Route(
        "PUT", "/detokenize", detokenize_lists, "Texts for ids", DetokenizeLists, DetokenizedTexts
    ),
    Route("PUT", "/metadata", metadata, "The vocabulary and the context", gives=Metadata),
]
