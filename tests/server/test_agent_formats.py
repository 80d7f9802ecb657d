"""A tool loop on `/v1/responses` in each way to write calls, and harmony's under an audit."""

import json

import pytest

from support import tiny
from support.auditing import audit, verdicts
from support.batches import CHAT, read
from support.formats import CITY, HELLO, chat_in, save_tokenizer, says
from support.responses import create, gist, streamed
from support.serving import frames, serve, serve_script

FUNCTION = {"name": "weather", "parameters": CITY}
TOOLS = [{"type": "function", **FUNCTION}]
OSLO = ("weather", '{"city": "Oslo"}')


def result_of(response):
    id = response["output"][-1]["call_id"]
    result = {"type": "function_call_output", "call_id": id, "output": "Sleet"}
    return {"previous_response_id": response["id"], "input": [result]}


@pytest.mark.parametrize("name", ["thinking", "llama", "mistral-list", "mistral", "granite"])
def test_a_tool_loop_in_each_format(name, tmp_path):
    texts = [says(name, OSLO, reasoning="Ask."), says(name, text="Cold.", reasoning="So.")]
    with serve_script(save_tokenizer(name, tmp_path), map(chat_in(name).ids, texts)) as server:
        for ask in (create, streamed):
            first = ask(server, input="Hi", tools=TOOLS)
            second = ask(server, tools=TOOLS, return_token_ids=True, **result_of(first))
            expected = [("reasoning", "Ask."), OSLO, ("reasoning", "So."), ("message", "Cold.")]
            assert gist(first) + gist(second) == [
                (kind, text, "completed")
                for kind, text in expected
                if kind != "reasoning" or name == "thinking"
            ]
            prompt = server.model.tokenizer.decode(second["prompt_token_ids"])
            assert (OSLO[1] in prompt, "Sleet" in prompt) == (True, True)


@pytest.mark.parametrize("name", ["qwen-xml", "gemma-4", "glm", "lfm", "deepseek-v4", "muse"])
def test_a_required_call_that_is_not_json_comes_as_json_on_each_route(name, tmp_path):
    texts = [says(name, OSLO, reasoning="Ask."), says(name, text="Cold.")]
    thought = [("reasoning", "Ask.")] if name in ("gemma-4", "muse") else []
    with serve_script(save_tokenizer(name, tmp_path), map(chat_in(name).ids, texts)) as server:
        for ask in (create, streamed):
            first = ask(server, input="Hi", tools=TOOLS, tool_choice="required")
            second = ask(server, tools=TOOLS, return_token_ids=True, **result_of(first))
            items = [item[:2] for item in gist(first) + gist(second)]
            assert items == [*thought, OSLO, ("message", "Cold.")]
            assert says(name, OSLO) in server.model.tokenizer.decode(second["prompt_token_ids"])
        named = {"type": "function", "function": {"name": "weather"}}
        body = {"messages": HELLO, "tools": [named | {"function": FUNCTION}], "tool_choice": named}
        (whole,) = server.post(CHAT, **body).json()["choices"]
        chunks = [x["choices"][0] for x in frames(server.post(CHAT, **body, stream=True))[:-1]]
    for messages in ([whole["message"]], [chunk["delta"] for chunk in chunks]):
        calls = [call["function"] for m in messages for call in m.get("tool_calls", ())]
        assert "".join(call["arguments"] for call in calls) == OSLO[1]
        assert not any(message.get("content") for message in messages)


CALL = says("hermes", OSLO)


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize(
    "said",
    [f"Ask.\n{CALL}\n</think>", f"Ask.\n{CALL}", f"Ask.</think>\n\n{CALL}\n{CALL}\n{CALL}"],
    ids=["before the end of reasoning", "reasoning never closed", "repeated"],
)
def test_an_untidy_call_is_one_call_on_each_route(said, is_strict, tmp_path):
    script, function = chat_in("thinking").ids(f"<think>{said}"), FUNCTION | {"strict": is_strict}
    with serve_script(save_tokenizer("thinking", tmp_path), [script]) as server:
        for ask in (create, streamed):
            response = ask(server, input="Hi", tools=[{"type": "function", **function}])
            assert gist(response) == [("reasoning", "Ask.", "completed"), (*OSLO, "completed")]
        body = {"messages": HELLO, "tools": [{"type": "function", "function": function}]}
        (whole,) = server.post(CHAT, **body).json()["choices"]
        chunks = [x["choices"][0] for x in frames(server.post(CHAT, **body, stream=True))[:-1]]
    for messages, last in [([whole["message"]], whole), ([c["delta"] for c in chunks], chunks[-1])]:
        calls = [call["function"] for m in messages for call in m.get("tool_calls", ())]
        assert "".join(call["arguments"] for call in calls) == OSLO[1]
        assert "".join(m.get("reasoning_content", "") for m in messages) == "Ask."
        assert last["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_recording_of_harmony_is_confirmed_and_a_changed_call_is_not(
    tiny_model, tmp_path, has_ids
):
    model = save_tokenizer("harmony", tiny.copy(tiny_model("gpt-oss"), tmp_path / "model"))
    tiny.edit_json(model / "config.json", max_position_embeddings=1000, eos_token_id=None)
    (model / "generation_config.json").unlink()
    said = says("harmony", OSLO, text="Wait 🐔", reasoning="Ask.") + "<|call|>"
    script, folder = chat_in("harmony").ids(said), tmp_path / "traffic"
    with serve(model, record=folder, threads=1) as server:
        server.says(*script)
        first = create(server, input="Hi", tools=TOOLS)
        assert [item[:2] for item in gist(first)] == [
            ("reasoning", "Ask."),
            ("message", "Wait 🐔"),
            OSLO,
        ]
        streamed(server, tools=TOOLS, **result_of(first))
        streamed(server, input="Hi", tools=TOOLS, max_output_tokens=len(script) - 4)
        chat = {"messages": HELLO, "tools": [{"type": "function", "function": FUNCTION}]}
        for stream in (False, True):
            server.post(CHAT, **chat, stream=stream).raise_for_status()

    records = read(folder / "out.jsonl")
    if not has_ids:
        for record in records:
            del record["lockstep"]["token_ids"]
    log = "".join(json.dumps(record) + "\n" for record in records)
    for text, verdict in [(log, "confirmed"), (log.replace("Osl", "Rom"), "differs")]:
        (folder / "out.jsonl").write_text(text)
        assert verdicts(audit(model, folder, script)) == [verdict] * 5
