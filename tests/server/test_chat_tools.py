"""Tools, reasoning and formats on /v1/chat/completions, as the clients see them."""

import json
from typing import Literal

import openai
import pydantic
import pytest
import text_generation

from support.formats import CITY, HELLO, chat_in, save_tokenizer, says
from support.serving import serve_script

CHAT = "/v1/chat/completions"
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
NOTE = {"type": "custom", "custom": {"name": "note", "format": {"type": "text"}}}
OSLO, ROME = ("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Rome"}')
NAMES = ["thinking", "described", "llama", "mistral-list", "mistral", "harmony"]


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


def calls_in(name):
    return [OSLO] if name == "harmony" else [OSLO, ROME]


@pytest.fixture(scope="module")
def scripted(request, tmp_path_factory):
    """It calls tools, and then answers with JSON. Gives the format's name and the server."""
    name = request.param
    texts = [
        says(name, *calls_in(name), reasoning="Ask."),
        says(name, text=OSLO[1], reasoning="So."),
    ]
    # Llama's template has a turn for each call.
    turns = [chat_in(name).ids(text) for text in [*texts, texts[1]]]
    with serve_script(save_tokenizer(name, tmp_path_factory.mktemp(name)), turns) as server:
        yield name, server


def completions_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="x", max_retries=0).chat.completions


@pytest.mark.parametrize("scripted", NAMES, indirect=True)
def test_a_tool_loop_whole_and_streamed(scripted):
    name, server = scripted
    completions, reasons = completions_of(server), name in ("thinking", "harmony")
    body = {"model": "served/name", "messages": HELLO, "tools": [WEATHER], "seed": 1}
    whole = completions.create(**body)
    with completions.stream(**body, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for answer in (whole, streamed):
        (choice,) = answer.choices
        calls = choice.message.tool_calls
        assert [(call.function.name, call.function.arguments) for call in calls] == calls_in(name)
        assert [call.id for call in calls] == [c.id for c in whole.choices[0].message.tool_calls]
        assert len({call.id for call in calls}) == len(calls)
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
        assert getattr(choice.message, "reasoning_content", None) == ("Ask." if reasons else None)
        details = answer.usage.completion_tokens_details
        assert (details, bool(details)) == (whole.usage.completion_tokens_details, reasons)

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in calls]
    messages = [*HELLO, whole.choices[0].message, *results]
    strict = [openai.pydantic_function_tool(Place, name="weather")]
    (choice,) = completions.parse(
        model="served/name", messages=messages, tools=strict, response_format=Place
    ).choices
    assert (choice.finish_reason, choice.message.parsed) == ("stop", Place(city="Oslo"))


@pytest.mark.parametrize("scripted", ["thinking"], indirect=True)
class TestOneFormat:
    def test_each_choice_numbers_its_own_calls(self, scripted):
        body = {"model": "served/name", "messages": HELLO, "tools": [WEATHER], "n": 2}
        chunks = completions_of(scripted[1]).create(**body, stream=True)
        firsts = [
            (choice.index, call.index, call.id)
            for chunk in chunks
            for choice in chunk.choices
            for call in choice.delta.tool_calls or ()
            if call.id
        ]
        assert sorted(first[:2] for first in firsts) == [(0, 0), (0, 1), (1, 0), (1, 1)]
        assert len({first[2] for first in firsts}) == 4

    def test_a_call_that_is_cut_off_ends_by_length(self, scripted):
        name, server = scripted
        said = says(name, OSLO, reasoning="Ask.")
        length = len(chat_in(name).ids(said[: said.index("slo")]))
        body = {"model": "served/name", "messages": HELLO, "tools": [WEATHER], "max_tokens": length}
        (choice,) = completions_of(server).create(**body, logprobs=True).choices
        assert choice.message.tool_calls[0].function.arguments == '{"city": "O'
        assert len(choice.logprobs.content) == length
        *_, last = completions_of(server).create(**body, stream=True)
        assert choice.finish_reason == last.choices[0].finish_reason == "length"

    def test_the_effort_has_two_names_and_hints_change_nothing(self, scripted):
        def prompt(**body):
            return scripted[1].post("/chat_tokenize", messages=HELLO, **body).json()

        assert prompt(reasoning={"effort": "none"}) == prompt(reasoning_effort="none") != prompt()
        assert prompt(verbosity="low", reasoning={"summary": "detailed"}) == prompt()

    def test_a_custom_tool(self, scripted):
        name, server = scripted
        written = says(name, ("note", '{"input": "a \\"b\\"\\n"}'))
        server.says(written, server.model.end_of_text_id)
        body = {"model": "served/name", "messages": HELLO, "tools": [NOTE]}
        try:
            message = completions_of(server).create(**body).choices[0].message
        finally:
            server.reset()
        assert (message.tool_calls[0].type, message.tool_calls[0].custom.input) == (
            "custom",
            'a "b"\n',
        )
        body["messages"] = [*HELLO, message.to_dict()]
        assert (
            '"input": "a \\"b\\"\\n"'
            in server.post("/chat_tokenize", **body).json()["templated_text"]
        )

    def test_chat_tokenize_gives_the_prompt_with_tools_and_values(self, scripted):
        _, server = scripted
        said = {"role": "assistant", "content": "a", "reasoning": "Why."}
        body = {"messages": [*HELLO, said, *HELLO], "tools": [WEATHER], "max_tokens": 1}
        body["chat_template_kwargs"] = {"enable_thinking": False}
        listed = server.post("/chat_tokenize", **body).json()
        prompt = server.post(CHAT, **body, return_token_ids=True).json()["prompt_token_ids"]
        assert [token["id"] for token in listed["tokenize_response"]] == prompt
        assert all(text in listed["templated_text"] for text in ["Oslo", "Why.", "<think></think>"])


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    "choice",
    [
        named("weather"),
        {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "required", "tools": [named("weather")]},
        },
    ],
)
def test_random_weights_call_the_tool_that_is_forced(server, choice):
    body = {"messages": HELLO, "tools": [named("a"), WEATHER], "tool_choice": choice, "seed": 2}
    (answer,) = server.post(CHAT, **body, parallel_tool_calls=False).json()["choices"]
    (call,) = answer["message"]["tool_calls"]
    assert (answer["finish_reason"], call["function"]["name"]) == ("tool_calls", "weather")
    assert Place.model_validate_json(call["function"]["arguments"])


@pytest.mark.parametrize(("choice", "count"), [(named("a"), 1), ("a", 1), ("required", 2)])
def test_a_named_tool_is_called_once(server, choice, count):
    tool = {"name": "a", "parameters": {"properties": {"n": {"enum": [*range(9)]}}}}
    tool["parameters"] |= {"required": ["n"], "additionalProperties": False}
    shy = dict.fromkeys(server.model.eos_token_ids, -100)
    body = {"tools": [{"function": tool}], "tool_choice": choice, "logit_bias": shy, "seed": 1}
    (answer,) = server.post(CHAT, messages=HELLO, max_tokens=200, **body).json()["choices"]
    assert len(answer["message"]["tool_calls"][:2]) == count


def test_a_real_model_that_must_call_does_not_repeat_itself_to_the_limit(smollm_server):
    messages = [{"role": "user", "content": "Is it raining in Oslo?"}]
    body = {"tools": [WEATHER], "tool_choice": "required", "max_tokens": 120, "seed": 1, "n": 6}
    for choice in smollm_server.post(CHAT, messages=messages, **body).json()["choices"]:
        cities = [json.loads(c["function"]["arguments"]) for c in choice["message"]["tool_calls"]]
        assert choice["finish_reason"] == "tool_calls"
        assert len(cities) == len({arguments["city"] for arguments in cities})


def test_text_generations_client_gets_its_own_dialect(server):
    client = text_generation.Client(server.url)
    options = {"messages": HELLO, "tools": [WEATHER], "tool_choice": "weather", "seed": 2}
    (call,) = client.chat(**options).choices[0].message.tool_calls
    deltas = [chunk.choices[0].delta.tool_calls for chunk in client.chat(**options, stream=True)]
    arguments = "".join(delta.function.arguments for delta in deltas if delta)
    assert arguments == call["function"]["arguments"]
    assert json.loads(arguments)["city"] in ("Oslo", "Rome")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"tools": {}}, "tools must be a list"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type must be one of function, custom"),
        ({"tools": [{"function": {"name": "a", "parameters": 1}}]}, "parameters must be an object"),
        ({"tools": [{"function": {"name": "a", "strict": 1}}]}, "strict must be true or false"),
        ({"tools": [WEATHER], "tool_choice": named("x")}, "'x', which is not among the tools"),
        ({"tools": [WEATHER], "tool_choice": 5}, "tool_choice must be an object"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs must be an object"),
        ({"response_format": {"type": "yaml"}}, "response_format.type must be"),
        ({"text": {"format": {"type": "json_object"}}}, "here it is `response_format`"),
        ({"reasoning": {"max_tokens": 9}}, "`reasoning.max_tokens` is not supported"),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "high"}, "differ"),
        ({"functions": [{"name": "a"}]}, "`functions` is not supported"),
    ],
)
def test_a_refusal_names_its_cause(server, body, cause):
    response = server.post(CHAT, messages=HELLO, **body)
    assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True)
