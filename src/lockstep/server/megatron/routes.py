"""Megatron's routes, which all take PUT. An error's body is a bare string."""

import re
from collections.abc import AsyncIterator, Iterator
from typing import NotRequired

import msgspec
from starlette.responses import Response
from typing_extensions import TypedDict

from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError
from lockstep.server import costs
from lockstep.server.bodies import MAX_VALUES, parse_as
from lockstep.server.errors import ApiError, invalid
from lockstep.server.exchange import Exchange
from lockstep.server.fields import Fields
from lockstep.server.megatron.fields import ApiBody, require_list
from lockstep.server.megatron.generating import Sampled, Searched, api
from lockstep.server.routes import Route
from lockstep.server.wire import Chunked, LongText, encode, json_response
from lockstep.text.tokenizers.base import Tokenizer

# A whole task's texts are tokenised in batches of about this size, between other requests' work.
_BATCH_CHARS = 256 << 10
_CHARS_PER_CALL = 64  # the overhead of one more text, however short
# Matches the next item of a valid JSON list, if that item is a string.
_LISTED_TEXT = re.compile(rb'\s*("(?:[^"\\]++|\\.)*+")\s*[,\]]')
_KEY_BYTES = 200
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
    """Tokenises a body that may be huge, holding only one batch of texts and ids at a time."""
    prompts, is_continuation, batch_bytes = await exchange.offload(lambda: _read_texts(exchange))
    exchange.memory.take(batch_bytes)  # now, since nothing can be refused once the answer has begun
    tokenizer, texts = exchange.service.model.tokenizer, map(_decode_text, _raw_texts(prompts))

    async def chunks() -> AsyncIterator[bytes]:
        opening = b'{"tokens":['
        while rows := await exchange.offload(lambda: _tokenize(tokenizer, texts, is_continuation)):
            yield opening + rows
            opening = b","
        yield b"]}"

    return Chunked(chunks())


async def detokenize_lists(exchange: Exchange) -> Response:
    service, values = exchange.service, await exchange.json()
    lists = require_list(values, "seqs")

    def respond() -> Response:
        exchange.check_fields(_DETOKENIZE_FIELDS, values)
        rows = (service.builder.token_ids("a token id", _check.items("a seq", x)) for x in lists)
        texts = map(LongText, map(service.model.tokenizer.decode_in_pieces, rows))
        return exchange.respond({"text": texts})

    return await exchange.offload(respond)


async def metadata(exchange: Exchange) -> Response:
    model, limit = exchange.service.model, exchange.service.settings.max_input_tokens
    return json_response(
        Metadata(
            vocab_size=model.vocab_size,
            eod_token_id=model.end_of_text_id,
            max_length=limit or model.full_context,  # clients cut their windows by it
        )
    )


def _read_texts(exchange: Exchange) -> tuple[memoryview, bool, int]:
    """Checks all texts. Returns their JSON, `is_continuation`, and the memory for one batch."""
    data, service = exchange.data, exchange.service
    if (num_strings := (data.count(b'"') - data.count(b'\\"')) // 2) > MAX_VALUES:
        raise ApiError(413, "too_large", f"the body has more than {MAX_VALUES} texts")
    exchange.memory.need_scratch(_KEY_BYTES * min(2 * num_strings, data.count(b":")))
    body = parse_as(dict[str, msgspec.Raw], data, service.settings.max_json_depth)
    if "prompts" not in body:
        raise invalid("prompts argument required")
    prompts, most = memoryview(body["prompts"]), 0
    for raw in _raw_texts(prompts):
        exchange.memory.need_scratch(4 * len(raw))
        service.check_text_length(text := _decode_text(raw))
        most = max(most, costs.of_tokenising(text))
    exchange.check_fields(_TOKENIZE_FIELDS, {name: x for name, x in body.items() if x != _NULL})
    if (flag := bytes(body.get("is_continuation", b"false"))) not in (b"true", b"false"):
        raise invalid("is_continuation must be a boolean value")
    return prompts, flag == b"true", most + costs.TOKEN_ID * min(len(prompts), _BATCH_CHARS)


def _raw_texts(prompts: memoryview) -> Iterator[memoryview]:
    if re.fullmatch(rb"\[\s*\]", prompts):
        raise invalid("prompts is empty")
    position = 1
    while prompts[0] == ord("[") and (found := _LISTED_TEXT.match(prompts, position)):
        yield prompts[found.start(1) : found.end(1)]
        if (position := found.end()) == len(prompts):
            return
    raise invalid("prompts is not a list of strings")


def _decode_text(raw: memoryview) -> str:
    try:
        return msgspec.json.decode(raw, type=str)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise invalid("prompts is not a list of strings") from None


def _tokenize(tokenizer: Tokenizer, texts: Iterator[str], is_continuation: bool) -> bytes:
    """Returns the ids of the next batch of texts, as a JSON list without its brackets."""
    rows: list[bytes] = []
    num_chars = 0
    while num_chars < _BATCH_CHARS and (text := next(texts, None)) is not None:
        num_chars += len(text) + _CHARS_PER_CALL
        if is_continuation:
            rows.append(encode(tokenizer.encode_continuation(text)))
        else:
            rows.append(encode(tokenizer.encode(text, add_special_tokens=False)))
    return b",".join(rows)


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
