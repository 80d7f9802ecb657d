"""Asks `/v1/responses`, and holds all that it says to the SDK's types and the order of events."""

import json

import pydantic
from openai import OpenAI
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent

_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
# Lockstep's own fields, and those that the SDK types in some places but not in others.
_EXTRAS = {
    "Response": {"seed", "date", "system_fingerprint", "prompt_token_ids", "token_ids", "store"},
    "ResponseCustomToolCall": {"status"},
    "Logprob": {"bytes"},
    "LogprobTopLogprob": {"bytes"},
}
_TEXT_KEYS = {"function_call": "arguments", "custom_tool_call": "input"}

WEATHER = {
    "type": "function",
    "name": "get_weather",
    "description": "The weather in a place.",
    "parameters": {
        "type": "object",
        "properties": {"location": {"type": "string"}},
        "required": ["location"],
        "additionalProperties": False,
    },
}


def client_of(server):
    return OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


def _check_keys(value):
    if isinstance(value, pydantic.BaseModel):
        assert set(value.model_extra) <= _EXTRAS.get(type(value).__name__, set()), value
        _check_keys(list(vars(value).values()))
    elif isinstance(value, list):
        for item in value:
            _check_keys(item)


def checked(reply, shape=Response):
    assert reply.status_code == 200, reply.text
    _check_keys(shape.model_validate_json(reply.content, strict=True))
    return reply.json()


def create(server, **body):
    return checked(server.post("/v1/responses", **body))


def input_items(server, id, **query):
    return checked(server.get(f"/v1/responses/{id}/input_items", params=query), ResponseItemList)


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def text_of(item):
    if key := _TEXT_KEYS.get(item["type"]):
        return item[key]
    return "".join(part["text"] for part in item["content"])


def gist(response):
    """What does not change from one run to the next."""
    return [(x.get("name", x["type"]), text_of(x), x["status"]) for x in response["output"]]


def stream(server, **body):
    """The events, once it is sure that they add up to the response in the last."""
    reply = server.post("/v1/responses", stream=True, **body)
    assert reply.status_code == 200, reply.text
    *frames, rest = reply.content.decode().split("\n\n")
    assert rest == ""
    events = []
    for frame in (frame for frame in frames if frame != ":"):
        name, data = frame.splitlines()
        _check_keys(_EVENT.validate_json(data.removeprefix("data: "), strict=True))
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == "event: " + events[-1]["type"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    created, in_progress, *middle, last = events
    response = last["response"]
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert (created["response"]["id"], created["response"]["output"]) == (response["id"], [])
    assert last["type"] == "response." + response["status"]
    if response["status"] != "failed":
        for index, item in enumerate(response["output"]):
            count = sum(event["output_index"] == index for event in middle)
            _check_item(item, middle[:count])
            middle = middle[count:]
        assert middle == []
    return events


def _check_item(item, events):
    added, *inner, done = events
    assert (added["type"], done["type"]) == tuple(
        f"response.output_item.{stage}" for stage in ("added", "done")
    )
    assert (done["item"], text_of(added["item"])) == (item, "")
    assert added["item"]["status"] == "in_progress"
    for key in ("id", "call_id", "name", "namespace"):
        assert added["item"].get(key) == item.get(key)
    assert {event["item_id"] for event in inner} == {item["id"]}
    if "content" in item:
        opened, *inner, closed = inner
        assert (opened["type"], opened["part"]["text"]) == ("response.content_part.added", "")
        assert (closed["type"], [closed["part"]]) == ("response.content_part.done", item["content"])
    *deltas, whole = inner
    assert {event["type"] for event in deltas} <= {whole["type"].replace(".done", ".delta")}
    assert "".join(event["delta"] for event in deltas) == text_of(item)
    assert whole[_TEXT_KEYS.get(item["type"], "text")] == text_of(item)


def streamed(server, **body):
    return stream(server, **body)[-1]["response"]
