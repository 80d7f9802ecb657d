"""The routes under `/v1/responses`."""

from typing import NoReturn

from starlette.responses import Response

from lockstep.base.checks import shown
from lockstep.server.bodies import refuse_unsupported
from lockstep.server.errors import invalid
from lockstep.server.exchange import Exchange
from lockstep.server.openai.responses.answering import ResponseAnswer
from lockstep.server.openai.responses.request import read_request
from lockstep.server.openai.responses.schemas import (
    DeletedResponse,
    InputTokens,
    ItemList,
    Paging,
    ResponseBody,
    ResponseObject,
)
from lockstep.server.recording.entry import Transcript
from lockstep.server.routes import Route
from lockstep.server.wire import EventStream, json_response


async def create_response(exchange: Exchange) -> Response:
    values = await exchange.json()
    exchange.take_place()
    request = await read_request(exchange, values)
    if request.is_stored:
        await exchange.service.store.check_room()
    answer = await exchange.offload(lambda: ResponseAnswer(exchange, request))
    exchange.record(
        Transcript("/v1/responses", [answer.reader], answer.transcribe, request.self_contained)
    )
    run = exchange.start([answer.reader], stream=True)  # a whole one is made from the events too
    return EventStream(answer.stream(run)) if request.body.stream else await answer.whole(run)


async def count_input_tokens(exchange: Exchange) -> Response:
    request = await read_request(exchange, await exchange.json())
    prompt = await exchange.offload(lambda: exchange.service.prompt_of(request.conversation()))
    return json_response(InputTokens(object="response.input_tokens", input_tokens=len(prompt)))


async def retrieve_response(exchange: Exchange) -> Response:
    refuse_unsupported(
        dict(exchange.request.query_params), {"stream": ("false",), "starting_after": ()}
    )
    id = exchange.request.path_params["id"]
    response = await exchange.service.store.response(exchange.caller, id, exchange.memory)
    return await exchange.offload(lambda: exchange.respond(response))


async def delete_response(exchange: Exchange) -> Response:
    id = exchange.request.path_params["id"]
    await exchange.service.store.delete(exchange.caller, id)
    return json_response(DeletedResponse(id=id, object="response", deleted=True))


async def list_input_items(exchange: Exchange) -> Response:
    paging = Paging.read(dict(exchange.request.query_params))
    store, id = exchange.service.store, exchange.request.path_params["id"]
    items, exchange.num_stored_bytes = await store.history(
        exchange.caller, id, exchange.memory, with_output=False
    )

    def respond() -> Response:
        rest = items if paging.order == "asc" else items[::-1]
        if paging.after is not None:
            ids = [item["id"] for item in rest]
            if paging.after not in ids:
                raise invalid(f"after is {shown(paging.after)}, which is no input item", "after")
            rest = rest[ids.index(paging.after) + 1 :]
        page = rest[: paging.limit]
        first, last = (page[0]["id"], page[-1]["id"]) if page else ("", "")
        ends = {"first_id": first, "last_id": last, "has_more": len(rest) > len(page)}
        return exchange.respond({"object": "list", "data": iter(page), **ends})

    return await exchange.offload(respond)


async def cancel_response(exchange: Exchange) -> NoReturn:
    raise invalid("`background` is not supported by Lockstep; to cancel, close the connection")


async def compact_conversation(exchange: Exchange) -> NoReturn:
    await exchange.json()
    raise invalid('compaction is not supported by Lockstep; `truncation: "auto"` drops old items')


ROUTES = [
    Route(
        "POST",
        "/v1/responses",
        create_response,
        "Answer a conversation of items",
        ResponseBody,
        ResponseObject,
        streams=True,
    ),
    Route(
        "POST",
        "/v1/responses/input_tokens",
        count_input_tokens,
        "The length of a request's prompt",
        ResponseBody,
        InputTokens,
    ),
    Route("POST", "/v1/responses/compact", compact_conversation, "Refused"),
    Route("POST", "/v1/responses/{id}/cancel", cancel_response, "Refused"),
    Route("GET", "/v1/responses/{id}", retrieve_response, "A stored one", gives=ResponseObject),
    Route("DELETE", "/v1/responses/{id}", delete_response, "Delete it", gives=DeletedResponse),
    Route(
        "GET",
        "/v1/responses/{id}/input_items",
        list_input_items,
        "The items that it answered, a page at a time",
        gives=ItemList,
        query=Paging,
    ),
]
