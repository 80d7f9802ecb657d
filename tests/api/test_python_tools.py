"""Tools and pydantic's models in `LLM.chat`."""

import asyncio
import json
from typing import Literal

import pydantic
import pytest

from lockstep import AsyncLLM, RequestError, SamplingParams
from support.formats import HELLO


def weather(city: Literal["Oslo", "Rome"]) -> str:
    """Tells the weather."""
    return f"Rain in {city}"


class Verdict(pydantic.BaseModel, extra="forbid"):
    """Gives a verdict."""

    is_good: bool


def described(name, description, properties):
    parameters = {"additionalProperties": False, "properties": properties}
    parameters |= {"required": list(properties)} | ({"title": name} if name.istitle() else {})
    function = {"name": name, "description": description}
    return {
        "type": "function",
        "function": function | {"parameters": parameters | {"type": "object"}},
    }


CITY = {"city": {"enum": ["Oslo", "Rome"], "title": "City", "type": "string"}}
WEATHER = described("weather", "Tells the weather.", CITY)
VERDICT = described(
    "Verdict", "Gives a verdict.", {"is_good": {"title": "Is Good", "type": "boolean"}}
)
PARAMS = SamplingParams(seed=1, max_tokens=100)


def test_a_function_or_a_model_is_offered_as_its_description_is(llm):
    for tool, description in [(weather, WEATHER), (Verdict, VERDICT)]:
        ids = llm.tokenize_chat(HELLO, tools=[tool])
        assert ids == llm.tokenize_chat(HELLO, tools=[description]) != llm.tokenize_chat(HELLO)


def test_a_call_is_the_servers_and_the_conversation_goes_on(llm, server, tiny_model):
    offer = {"tools": [WEATHER], "tool_choice": "weather"}
    (answer,) = llm.chat(HELLO, PARAMS, **offer)
    served = server.post("/v1/chat/completions", messages=HELLO, seed=1, max_tokens=100, **offer)
    assert answer.message == served.json()["choices"][0]["message"] | {"content": ""}
    (call,) = answer.tool_calls
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": weather(**json.loads(call.arguments)),
    }
    assert "Rain in" in llm.detokenize(llm.tokenize_chat([*HELLO, answer.message, result]))

    async def ask():
        async with AsyncLLM(tiny_model("llama")) as other:
            return await other.chat(HELLO, PARAMS, tools=[weather], tool_choice="weather")

    assert asyncio.run(ask()) == [answer]


def test_a_pydantic_model_is_a_schema(llm):
    params = SamplingParams(seed=1, json_schema=Verdict)
    assert params == SamplingParams(seed=1, json_schema=Verdict.model_json_schema())
    assert Verdict.model_validate_json(llm.chat(HELLO, params)[0].text).is_good in (True, False)


@pytest.mark.parametrize(
    ("offer", "cause"),
    [
        ({"tools": weather}, "tools must be a list"),
        ({"tools": ["weather"]}, r"tools\[0\] must be a function, a pydantic model"),
        ({"tools": [AsyncLLM]}, r"tools\[0\] has no JSON schema"),
        ({"tools": [weather], "tool_choice": "whether"}, "whether"),
    ],
)
def test_a_bad_offer_is_refused(llm, offer, cause):
    with pytest.raises(RequestError, match=cause):
        llm.chat(HELLO, PARAMS, **offer)
