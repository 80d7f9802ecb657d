"""Agents on `/v1/responses`: gpt-oss's answers, the OpenAI SDK, the Agents SDK and Codex."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import agents
import openai
import pydantic
import pytest

from support import o200k
from support.o200k import ANSWER_SCRIPT, CALL_SCRIPT
from support.responses import WEATHER, client_of, create, gist, stream, streamed, text_of
from support.serving import eventually, serve, serve_script

ANSWER = "2 + 2 = 4. 🐔"
THOUGHT = 'User asks: "What is 2 + 2?" Simple arithmetic. Provide answer.'
ANSWERED = [("reasoning", THOUGHT, "completed"), ("message", ANSWER, "completed")]
CALLED = [
    ("reasoning", "Need to use function get_weather.", "completed"),
    ("get_weather", '{"location":"San Francisco"}', "completed"),
]
PATCH = "*** Begin\n+a line\n*** End"
# After the call and the answer, the script has these turns.
LATER_TURNS = {
    "strict": '<|channel|>commentary to=functions.get_weather<|message|>{"location":"X"}<|call|>',
    "json": "<|channel|>analysis<|message|>Easy.<|end|>"
    '<|start|>assistant<|channel|>final<|message|>{"location":"Oslo"}<|return|>',
    "namespace": "<|channel|>analysis<|message|>Plan.<|end|>"
    "<|start|>assistant<|channel|>commentary<|message|>Looking.<|end|>"
    "<|start|>assistant<|channel|>commentary to=functions.goals__get<|message|>{}<|call|>",
    "patch": f"<|channel|>commentary to=functions.apply_patch<|message|>{PATCH}<|call|>",
    "last": "<|channel|>final<|message|>Done.<|return|>",
    "phases": "<|channel|>commentary<|message|>One.<|end|>"
    "<|start|>assistant<|channel|>final<|message|>Two.<|end|>"
    "<|start|>assistant<|channel|>commentary<|message|>Three.<|return|>",
}


def leading_to(turn):
    """An input that the script answers with that turn."""
    number = ["call", "answer", *LATER_TURNS].index(turn)
    exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    return [*exchange * number, {"role": "user", "content": "And now?"}]


FIRST_TURN = {"input": leading_to("call"), "tools": [WEATHER]}
SECOND_TURN = {"input": leading_to("answer")}


@pytest.fixture(scope="module")
def _oss():
    encoding = o200k.harmony_encoding()
    later = [encoding.encode(text, allowed_special="all") for text in LATER_TURNS.values()]
    with serve_script(o200k.tokenizer_folder(), [CALL_SCRIPT, ANSWER_SCRIPT, *later]) as opened:
        yield opened


@pytest.fixture
def oss(_oss):
    yield _oss
    _oss.reset()


def run_agent(server, tool, is_streamed=False, run_options=None, **settings):
    async def run():
        async with openai.AsyncOpenAI(base_url=server.url + "/v1", api_key="none") as client:
            agent = agents.Agent(
                name="Forecaster",
                instructions="Be brief.",
                model=agents.OpenAIResponsesModel("served/name", client),
                model_settings=agents.ModelSettings(**settings),
                tools=[agents.function_tool(tool)],
            )
            arguments = agent, "What is the weather in Paris?"
            if not is_streamed:
                return await agents.Runner.run(*arguments, **run_options or {})
            result = agents.Runner.run_streamed(*arguments, **run_options or {})
            assert [event async for event in result.stream_events()]
            return result

    agents.set_trace_processors([])  # its own would upload to OpenAI
    agents.set_tracing_disabled(True)
    return asyncio.run(run())


@pytest.mark.parametrize("ask", [create, streamed])
def test_gpt_oss_reasons_and_then_answers_or_calls(oss, ask):
    for body, script, expected in [
        (SECOND_TURN, ANSWER_SCRIPT, ANSWERED),
        (FIRST_TURN, CALL_SCRIPT, CALLED),
    ]:
        response = ask(oss, return_token_ids=True, **body)
        assert (gist(response), response["status"]) == (expected, "completed")
        assert (response["token_ids"], response["usage"]["output_tokens"]) == (script, len(script))
        num_thought = len(oss.ids(expected[0][1]))
        reasoning_tokens = response["usage"]["output_tokens_details"]["reasoning_tokens"]
        assert num_thought <= reasoning_tokens <= script.index(o200k.END) + 1


@pytest.mark.parametrize("ask", [create, streamed])
def test_four_at_once_each_get_their_own_answer(oss, ask):
    oss.puppet.allow(0)
    with ThreadPoolExecutor(4) as pool:
        responses = pool.map(lambda body: ask(oss, **body), [FIRST_TURN, SECOND_TURN] * 2)
        eventually(lambda: oss.service.num_queued == 4)
        oss.puppet.allow(None)
    assert list(map(gist, responses)) == [CALLED, ANSWERED] * 2


def test_logprobs_are_those_of_the_message_and_its_emoji_comes_whole(oss):
    events = stream(oss, include=["message.output_text.logprobs"], **SECOND_TURN)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    (part,) = events[-1]["response"]["output"][1]["content"]
    assert deltas[-1]["delta"].endswith("🐔")
    assert [token for delta in deltas for token in delta["logprobs"]] == part["logprobs"]
    assert b"".join(bytes(token["bytes"]) for token in part["logprobs"]).decode() == ANSWER


def test_an_answer_cut_anywhere_is_incomplete(oss):
    for limit in range(1, len(CALL_SCRIPT)):
        response = streamed(oss, max_output_tokens=limit, **FIRST_TURN)
        assert response["status"] == "incomplete"
        assert all(
            status == "incomplete" for name, _, status in gist(response) if name != "reasoning"
        )


def test_a_tool_loop_has_one_prompt_by_id_by_items_and_as_a_chat(oss):
    common = {"tools": [WEATHER], "instructions": "Be brief.", "reasoning": {"effort": "low"}}
    first = create(oss, input="The weather?", **common)
    id = first["output"][1]["call_id"]
    result = {"type": "function_call_output", "call_id": id, "output": "Sunny <|end|>"}
    question = {"role": "user", "content": "The weather?"}
    by_id, by_items = (
        create(oss, return_token_ids=True, **common, **body)["prompt_token_ids"]
        for body in (
            {"previous_response_id": first["id"], "input": [result]},
            {"input": [question, *first["output"], result]},
        )
    )

    def chat(*messages):
        function = {key: value for key, value in WEATHER.items() if key != "type"}
        return oss.post(
            "/v1/chat/completions",
            messages=[{"role": "system", "content": "Be brief."}, question, *messages],
            tools=[{"type": "function", "function": function}],
            reasoning_effort="low",
            return_token_ids=True,
        ).json()

    said = chat()["choices"][0]["message"]
    told = {
        "role": "tool",
        "tool_call_id": said["tool_calls"][0]["id"],
        "content": result["output"],
    }
    assert by_id == by_items == chat(said, told)["prompt_token_ids"]
    prompt = oss.model.tokenizer.decode(by_id)
    assert (CALLED[0][1] in prompt, "Reasoning: low" in prompt) == (True, True)


def test_a_messages_phase_is_its_channel_both_ways(oss):
    events = stream(oss, input=leading_to("phases"))
    added = [event["item"] for event in events if event["type"] == "response.output_item.added"]
    response = events[-1]["response"]
    for items in (added, response["output"]):
        assert [item["phase"] for item in items] == ["commentary", "final_answer", "commentary"]
    items = [*leading_to("call"), *response["output"], *leading_to("call")]
    prompt = create(oss, input=items, return_token_ids=True)["prompt_token_ids"]
    assert LATER_TURNS["phases"].replace("<|return|>", "<|end|>") in oss.model.tokenizer.decode(
        prompt
    )


def test_an_agent_with_no_model_and_no_settings_gets_its_answer(oss):
    async def run():
        async with openai.AsyncOpenAI(base_url=oss.url + "/v1", api_key="none") as client:
            provider = agents.OpenAIProvider(openai_client=client)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            agent = agents.Agent(name="Plain")
            return await agents.Runner.run(agent, leading_to("answer"), run_config=config)

    agents.set_trace_processors([])  # its own would upload to OpenAI
    assert asyncio.run(run()).final_output == ANSWER


class Place(pydantic.BaseModel):
    location: str


def test_the_sdk_streams(oss):
    with client_of(oss).responses.stream(model="served/name", **SECOND_TURN) as events:
        snapshots = [e.snapshot for e in events if e.type == "response.output_text.delta"]
        assert snapshots[-1] == events.get_final_response().output_text == ANSWER
    body = {"input": leading_to("strict"), "tools": [WEATHER | {"strict": True}]}
    with client_of(oss).responses.stream(model="served/name", **body) as events:
        assert events.get_final_response().output[0].parsed_arguments == {"location": "X"}


def test_the_sdk_parses(oss):
    responses = client_of(oss).responses
    body = {"model": "served/name", "input": leading_to("json")}
    assert responses.parse(text_format=Place, **body).output_parsed == Place(location="Oslo")
    with responses.stream(text_format=Place, **body) as events:
        assert events.get_final_response().output_parsed == Place(location="Oslo")


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("by_id", [False, True])
def test_an_agent_completes_a_tool_loop(oss, is_streamed, by_id):
    asked = []

    def get_weather(location: str) -> str:
        asked.append(location)
        return "Sunny"

    result = run_agent(oss, get_weather, is_streamed, {"auto_previous_response_id": by_id})
    assert (asked, result.final_output) == (["San Francisco"], ANSWER)
    headers = {"Authorization": "Bearer none"}  # a stored response is its caller's
    last = oss.get(f"/v1/responses/{result.last_response_id}", headers=headers).json()
    assert (last["previous_response_id"] is not None) == by_id


def test_a_session_in_the_shape_of_codexs(oss):
    def message(id, role, *texts):
        content = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": id, "role": role, "content": content}

    parameters = {"type": "object", "properties": {}, "additionalProperties": False}
    get = {"type": "function", "name": "get", "strict": False, "parameters": parameters}
    lark = 'start: "*** Begin" LF line+ "*** End"\nline: "+" /(.*)/ LF -> added\n%import common.LF'
    format = {"type": "grammar", "syntax": "lark", "definition": lark}
    body = {
        "tools": [
            {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": format},
            {"type": "namespace", "name": "goals", "description": "Long aims.", "tools": [get]},
            {"type": "tool_search", "execution": "client", "parameters": parameters},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a thread",
        "text": {"verbosity": "low"},
        "client_metadata": {"thread_id": "a thread"},
    }
    items = [
        message("msg_1", "developer", "You write code."),
        message("msg_2", "developer", "<skills/>", "<permissions/>"),
        message("msg_3", "user", "<environment/>"),
        *leading_to("namespace"),
    ]
    said = []
    for _ in range(3):
        response = streamed(oss, input=items, return_token_ids=True, **body)
        said += [
            (item.get("namespace"), item["type"], text_of(item)) for item in response["output"]
        ]
        for item in response["output"]:
            items.append(item | {"encrypted_content": None} if "summary" in item else item)
            if id := item.get("call_id"):
                items.append({"type": item["type"] + "_output", "call_id": id, "output": "Exit 0"})
    assert said == [
        (None, "reasoning", "Plan."),
        (None, "message", "Looking."),
        ("goals", "function_call", "{}"),
        (None, "custom_tool_call", PATCH),
        (None, "message", "Done."),
    ]
    prompt = oss.model.tokenizer.decode(response["prompt_token_ids"])
    for text in ("<permissions/>", "Long aims.", "Plan.", "to=functions.goals__get", PATCH):
        assert text in prompt
    assert "search" not in prompt


def test_an_agent_makes_a_real_model_call_its_tool(smollm_server):
    asked = []

    def get_weather(city: Literal["Paris", "Oslo"]) -> str:
        asked.append(city)
        return "Sunny"

    options = {"temperature": 0, "parallel_tool_calls": False, "extra_body": {"stop": [".", "\n"]}}
    result = run_agent(smollm_server, get_weather, tool_choice="get_weather", **options)
    assert (asked, len(result.raw_responses)) == (["Paris"], 2)
    assert "sunny" in result.final_output.lower()


def test_the_sdk_parses_a_real_models_answer(smollm_server):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Oslo"]

    body = {"model": "served/name", "input": "What is the capital of France?", "temperature": 0}
    responses = client_of(smollm_server).responses
    assert responses.parse(text_format=Capital, **body).output_parsed == Capital(city="Paris")
    with responses.stream(text_format=Capital, **body) as events:
        assert events.get_final_response().output_parsed == Capital(city="Paris")


def test_a_default_seed_replays_an_agents_whole_run(tiny_model):
    def pick(a: Literal[1, 2, 3, 4, 5, 6, 7, 8, 9]) -> int:
        return a * a

    def run(default_seed):
        with serve(tiny_model("llama"), default_seed=default_seed) as server:
            steps, submit = [], server.service.engine.submit

            def record(requests, sink):
                steps.append(list(requests[0].prompt))
                submit(requests, sink)

            server.service.engine.submit = record
            ending = {"logit_bias": {server.model.eos_token_ids[0]: 4}}
            options = {"temperature": 1, "parallel_tool_calls": False, "extra_body": ending}
            result = run_agent(server, pick, tool_choice="required", **options)
            return steps, result.final_output

    prompts, answer = run(7)
    assert len(prompts) == 2
    assert run(7) == (prompts, answer) != run(8)
