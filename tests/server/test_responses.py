"""`/v1/responses` on a model with a chat template."""

import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.server.openai.responses.tools import Toolbox
from lockstep.text.prompts.truncation import truncated
from support import tiny
from support.responses import (
    WEATHER,
    create,
    gist,
    input_items,
    refusal,
    stream,
    streamed,
    text_of,
)
from support.serving import eventually, serve

PATH = "/v1/responses"
PING = {"type": "function", "name": "f"}
SHELL = {"type": "custom", "name": "sh"}
CALL = {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a": "é"}'}
RESULT = {"type": "function_call_output", "call_id": "1", "output": "pong"}
BOTH = pytest.mark.parametrize("ask", [create, streamed])


def said(role, content):
    return {"role": role, "content": content}


def call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def says(server, text):
    return server.says(text, server.model.eos_token_ids[0])


def prompt_of(server, **body):
    return create(server, max_output_tokens=1, return_token_ids=True, **body)["prompt_token_ids"]


def test_instructions_need_no_input(server):
    wanted = prompt_of(server, input=[said("system", "Greet.")])
    assert prompt_of(server, instructions="Greet.") == wanted
    counted = server.post(PATH + "/input_tokens", instructions="Greet.").json()
    assert counted["input_tokens"] == len(wanted)


@BOTH
def test_the_answer_has_the_tokens_and_logprobs_of_a_chat_completion(server, ask):
    options = {"temperature": 0.9, "top_k": 30, "seed": 5, "top_logprobs": 2, "ignore_eos": True}
    options |= {"return_token_ids": True, "logit_bias": dict.fromkeys(server.ids("the end"), 100)}
    messages = [said("system", "Be brief."), said("user", "Hi")]
    chat = server.post(
        "/v1/chat/completions", messages=messages, max_tokens=9, logprobs=True, **options
    ).json()
    before = server.metrics()
    response = ask(server, instructions="Be brief.", input="Hi", max_output_tokens=9, **options)
    (choice,), (part,) = chat["choices"], response["output"][0]["content"]
    assert (response["prompt_token_ids"], response["token_ids"]) == (
        chat["prompt_token_ids"],
        choice["token_ids"],
    )
    assert part["text"] == choice["message"]["content"]
    assert part["logprobs"] == choice["logprobs"]["content"]
    assert (response["seed"], response["system_fingerprint"]) == (5, chat["system_fingerprint"])
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    usage = response["usage"]
    assert (usage["output_tokens"], usage["total_tokens"]) == (9, chat["usage"]["total_tokens"])
    assert usage["input_tokens_details"]["cached_tokens"] == (usage["input_tokens"] - 1) // 16 * 16
    name = "lockstep_generated_tokens_total"
    assert server.metrics()[name] - before[name] == 9


def test_speculation_changes_no_event(server, tiny_model):
    def deltas(server):
        body = {"temperature": 0, "max_output_tokens": 40, "ignore_eos": True, "top_logprobs": 1}
        events = stream(server, input="a b a b a b", **body)
        return [(x["delta"], x["logprobs"]) for x in events if "delta" in x]

    with serve(tiny_model("llama"), speculate=str(tiny_model("llama"))) as drafting:
        assert deltas(drafting) == deltas(server) != []
        assert drafting.metrics()["lockstep_accepted_tokens_total"] > 0


def test_a_drawn_seed_repeats_the_answer(server):
    body = {"input": "Hi", "temperature": 1, "max_output_tokens": 8, "return_token_ids": True}
    first, second = create(server, **body), create(server, **body)
    assert first["seed"] != second["seed"]
    assert create(server, seed=first["seed"], **body)["token_ids"] == first["token_ids"]


def test_items_give_the_prompt_of_the_same_chat(server):
    custom = {"name": "sh", "input": "ls"}
    items = [
        said("developer", [{"type": "input_text", "text": text} for text in ("A", "<|end|>")]),
        said("user", "B"),
        said("assistant", [{"type": "output_text", "text": "C"}]),
        CALL,
        {"type": "custom_tool_call", "call_id": "2", **custom},
        RESULT,
        {
            "type": "custom_tool_call_output",
            "call_id": "2",
            "output": [{"type": "text", "text": "D"}],
        },
        said("assistant", "E"),
        said("assistant", [{"type": "refusal", "refusal": "F"}]),
        {"type": "message", **said("user", "G")},
    ]
    calls = [
        {"id": "1", "type": "function", "function": {"name": "f", "arguments": CALL["arguments"]}},
        {"id": "2", "type": "custom", "custom": custom},
    ]
    messages = [
        said("developer", "A<|end|>"),
        said("user", "B"),
        said("assistant", "C") | {"tool_calls": calls},
        said("tool", "pong") | {"tool_call_id": "1"},
        said("tool", "D") | {"tool_call_id": "2"},
        said("assistant", "E"),
        said("assistant", "F"),
        said("user", "G"),
    ]
    tools = [{"type": "function", "function": {"name": "f"}}]
    chat = server.post(
        "/v1/chat/completions", messages=messages, tools=tools, max_tokens=1, return_token_ids=True
    )
    prompt = prompt_of(server, input=items, tools=[PING])
    assert prompt == chat.json()["prompt_token_ids"]
    counted = server.post(PATH + "/input_tokens", input=items, tools=[PING]).json()
    assert counted == {"object": "response.input_tokens", "input_tokens": len(prompt)}
    assert (
        len(input_items(server, create(server, input=items, max_output_tokens=1)["id"])["data"])
        == 10
    )


def test_a_prompt_past_the_context_is_refused_but_can_be_counted(server):
    reply = server.post(PATH, input="a b " * 600)
    count = server.post(PATH + "/input_tokens", input="a b " * 600).json()["input_tokens"]
    assert f"has {count} tokens, and the context is 700" in refusal(reply)
    assert reply.json()["error"]["code"] == "context_length_exceeded"


@BOTH
def test_text_and_calls_become_items_and_go_back_as_they_came(server, ask):
    says(server, "Wait." + call("f", '{"a": 1}') + call("sh", '{"input": "ls\\n"}'))
    first = ask(server, instructions="Old.", input="Hi", tools=[PING, SHELL])
    done = "completed"
    assert gist(first) == [
        ("message", "Wait.", done),
        ("f", '{"a": 1}', done),
        ("sh", "ls\n", done),
    ]
    message, function, custom = first["output"]
    assert (message["phase"], custom["type"]) == ("commentary", "custom_tool_call")
    assert function["call_id"] != custom["call_id"]

    results = [
        {"type": item["type"] + "_output", "call_id": item["call_id"], "output": "ok"}
        for item in (function, custom)
    ]
    references = [{"type": "item_reference", "id": message["id"]}, {"id": function["id"]}, custom]
    prompt = prompt_of(server, previous_response_id=first["id"], input=results)
    for output in (first["output"], references):
        assert prompt_of(server, input=[said("user", "Hi"), *output, *results]) == prompt
    text = server.model.tokenizer.decode(prompt)
    assert ("Old." in text, text.count("<|start|>assistant")) == (False, 2)


@pytest.mark.parametrize(
    ("text", "limit", "phases"),
    [
        ("Yes.", None, ["final_answer"]),
        ("Yes.", 1, [None]),
        (call("f") + "Wait.", None, [None, "commentary"]),
    ],
)
def test_a_message_is_the_final_answer_only_if_nothing_is_left_to_do(server, text, limit, phases):
    says(server, text)
    output = streamed(server, input="a", tools=[PING], max_output_tokens=limit)["output"]
    assert [item.get("phase") for item in output] == phases


@pytest.mark.parametrize(("choice", "count"), [(PING, 1), ("required", 2)])
def test_a_named_tool_is_called_once(server, choice, count):
    shy = dict.fromkeys(server.model.eos_token_ids, -100)
    schema = {"properties": {"n": {"enum": [*range(9)]}}, "required": ["n"]}
    tool = PING | {"parameters": schema | {"additionalProperties": False}}  # so that calls differ
    body = {"tools": [tool], "tool_choice": choice, "logit_bias": shy, "max_output_tokens": 200}
    assert len(create(server, input="a", seed=1, **body)["output"][:2]) == count


@BOTH
def test_a_call_that_is_cut_off_is_incomplete(server, ask):
    script = says(server, call("f", '{"a": "one two three four five six seven').split("}")[0])
    for limit, reason in [(len(script) - 3, "max_output_tokens"), (None, None)]:
        response = ask(server, input="Hi", tools=[PING], max_output_tokens=limit)
        assert (response["status"], response["output"][-1]["status"]) == ("incomplete",) * 2
        assert response["incomplete_details"] == {"reason": reason}
        assert server.get(f"{PATH}/{response['id']}").json() == response


@BOTH
def test_an_empty_answer_is_an_empty_message_and_a_stop_string_ends_one(server, ask):
    says(server, "")
    assert gist(ask(server, input="Hi")) == [("message", "", "completed")]
    says(server, "one two three four")
    assert gist(ask(server, input="Hi", stop="two three")) == [("message", "one ", "completed")]


def test_thinking_becomes_an_item_and_goes_back_to_the_template(tiny_model, tmp_path):
    thought = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    template = tmp_path / "template.jinja"
    template.write_text(tiny.TEMPLATE.replace("{{ m.content }}", thought + "{{ m.content }}"))
    with serve(tiny_model("llama"), chat_template=str(template)) as server:
        says(server, "<think>So.</think>Yes.")
        first = streamed(server, input="a")
        assert gist(first) == [("reasoning", "So.", "completed"), ("message", "Yes.", "completed")]
        prompt = prompt_of(server, input="b", previous_response_id=first["id"])
        assert "<think>So.</think>Yes." in server.model.tokenizer.decode(prompt)
        summary = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "So."}]}
        summary["encrypted_content"] = "another server's"
        items = [said("user", "a"), summary, said("assistant", "Yes."), said("user", "b")]
        assert prompt_of(server, input=items) == prompt


def test_tool_choice_decides_what_is_called(server):
    flag = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    function = PING | {"parameters": flag | {"additionalProperties": False}}
    digit = SHELL | {"format": {"type": "grammar", "syntax": "regex", "definition": "7{3}"}}
    group = {"type": "namespace", "name": "n", "description": "", "tools": [function]}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [SHELL, {"type": "mcp"}]}
    for tools, choice, expected in [
        ([function], "required", (None, "f")),
        ([function, SHELL], PING, (None, "f")),
        ([function, digit], SHELL, (None, "sh")),
        ([function, digit, {"type": "mcp"}], allowed, (None, "sh")),
        ([function, group], PING | {"name": "n.f"}, ("n", "f")),
    ]:
        body = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "seed": 1}
        response = streamed(server, input="a", **body)
        (item,) = response["output"]
        assert (item.get("namespace"), item["name"], item["status"]) == (*expected, "completed")
        assert "".join(text_of(item).split()) in ("777", '{"a":1}')
        assert response["tool_choice"] == choice


@pytest.mark.parametrize(
    ("choice", "meant"),
    [
        (None, ("auto", None)),
        ("none", ("none", None)),
        ({"type": "allowed_tools", "mode": "auto", "tools": [SHELL]}, ("auto", ["sh"])),
        ({"type": "allowed_tools", "mode": "auto", "tools": [{"type": "mcp"}]}, ("none", None)),
    ],
)
def test_tool_choice_may_leave_the_model_free_or_allow_nothing(choice, meant):
    assert Toolbox([PING, SHELL, {"type": "mcp"}]).read_choice(choice) == meant


def test_a_grammar_in_the_form_of_chat_completions_is_shown_in_this_apis(server):
    grammar = {"syntax": "regex", "definition": "7"}
    tools = [SHELL | {"format": {"type": "grammar", "grammar": grammar}}]
    response = create(server, input="a", tools=tools, max_output_tokens=1)
    assert response["tools"][0]["format"] == {"type": "grammar", **grammar}


def test_a_format_is_enforced(server):
    format = {"type": "json_schema", "name": "n", "schema": {"enum": ["yes"]}}
    response = create(server, input="a", text={"format": format})
    assert (gist(response), response["text"]["format"]) == (
        [("message", '"yes"', "completed")],
        format,
    )
    assert gist(create(server, input="a", guided_regex="no"))[0][1] == "no"


def test_built_in_tools_are_left_out_and_logged(server, caplog):
    hosted = [{"type": "web_search"}, {"type": "code_interpreter"}, {"type": "new\nline"}]
    with caplog.at_level(logging.WARNING, "lockstep.server"):
        assert prompt_of(server, input="a", tools=hosted) == prompt_of(server, input="a")
    (line,) = caplog.messages
    assert line.endswith("left out of the prompt: 'code_interpreter', 'new\\nline', 'web_search'")
    response = create(server, input="a", tools=[*hosted, WEATHER], max_output_tokens=1)
    assert response["tools"] == [WEATHER | {"strict": False}]


def test_a_failure_ends_the_stream_and_is_not_stored(server):
    server.puppet.failing_prompt = prompt_of(server, input="a")
    says(server, "one two three four")
    *_, error, failed = events = stream(server, input="a")
    response = failed["response"]
    assert (error["type"], error["code"], failed["type"]) == (
        "error",
        "generation",
        "response.failed",
    )
    assert response["error"]["message"] == error["message"]
    sent = "".join(event.get("delta", "") for event in events)
    assert gist(response) == [("message", sent, "incomplete")]
    assert not any(event["type"].endswith(".done") for event in events)
    assert server.get(f"{PATH}/{response['id']}").status_code == 404
    assert refusal(server.post(PATH, input="a"), 500) == error["message"]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_client_that_leaves_cancels_its_answer(server, is_streamed):
    server.puppet.allow(2)
    with server.open("POST", PATH, {"input": "a", "ignore_eos": True, "stream": is_streamed}):
        eventually(lambda: server.service.engine.load.num_running == 1)
    eventually(lambda: server.service.num_queued == 0)


def test_the_key_the_queue_and_cors_apply(tiny_model):
    page = {"origin": "http://page.test"}
    options = {"api_key": "k", "max_queue": 1, "cors_allow_origin": [page["origin"]]}
    with serve(tiny_model("llama"), **options) as server:
        key, body = {"authorization": "Bearer k"}, {"input": "a", "max_output_tokens": 1}
        path = PATH + "/" + server.request("POST", PATH, body, headers=key).json()["id"]
        for method, route in [("POST", PATH), ("GET", path), ("DELETE", path)]:
            assert server.request(method, route).status_code == 401
        asking = page | {"access-control-request-method": "DELETE"}
        assert server.request("OPTIONS", path, headers=asking).status_code == 200
        assert server.request("DELETE", path, headers=key | page).json()["deleted"]
        assert server.request("POST", path, {}, headers=key).headers["allow"] == "GET, DELETE"
        server.service.num_queued += 1
        assert server.request("POST", PATH, body, headers=key).status_code == 429


def test_truncation_drops_the_oldest_exchanges(server):
    items = [said("developer", "Keep this.")]
    for number in range(40):
        items += [said("user", f"Question {number}"), said("assistant", f"Answer {number}")]
    items.append(said("user", "The last."))
    assert "the context is 700" in refusal(server.post(PATH, input=items))
    says(server, "")
    body = {"input": items, "truncation": "auto", "return_token_ids": True}
    for limit, room in [(None, 700 // 8), (300, 300)]:
        prompt = create(server, max_output_tokens=limit, **body)["prompt_token_ids"]
        count = server.model.tokenizer.decode(prompt).count("Question")
        assert prompt == prompt_of(server, input=[items[0], *items[-2 * count - 1 :]])
        assert (
            len(prompt)
            <= 700 - room
            < len(prompt_of(server, input=items[:1] + items[-2 * count - 3 :]))
        )


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(["s", "u", "a", "at", "att"]), min_size=1, max_size=9),
    st.integers(0, 12),
)
def test_truncation_keeps_instructions_the_question_and_each_results_call(steps, room):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    messages = [
        {"role": roles[letter], "step": index, "place": place}
        for index, step in enumerate(steps)
        for place, letter in enumerate(step)
    ]
    kept = truncated(messages, lambda messages: len(messages) <= room)
    indices = sorted({message["step"] for message in kept})
    assert kept == [message for message in messages if message["step"] in indices]
    needed = [i for i, step in enumerate(steps) if step == "s"] + [len(steps) - 1]
    needed += [i for i, step in enumerate(steps) if step == "u"][-1:]
    assert set(needed) <= set(indices)
    assert len(kept) <= room or kept == truncated(messages, lambda _: False)
    assert kept == messages or len(messages) > room


@pytest.mark.parametrize("room", range(9))
def test_truncation_keeps_the_call_that_a_user_spoke_after(room):
    roles = ["user", "assistant", "user", "assistant", "user", "tool", "assistant", "user", "tool"]
    messages = [{"role": role, "place": place} for place, role in enumerate(roles)]
    kept = {message["place"] for message in truncated(messages, lambda x: len(x) <= room)}
    assert ({6, 7, 8} <= kept, 5 in kept) == (True, 3 in kept)


def test_options_are_repeated_and_harmless_ones_pass(server):
    repeated = {
        "instructions": "",
        "metadata": {"a": "b"},
        "parallel_tool_calls": False,
        "prompt_cache_key": "k",
        "temperature": 0.3,
        "top_p": 0.7,
        "truncation": "auto",
        "store": False,
        "user": "u",
        "max_output_tokens": 1,
    }
    harmless = {"background": False, "service_tier": "auto", "text": {"verbosity": "low"}}
    harmless["reasoning"] = {"summary": "detailed", "generate_summary": "concise"}
    assert create(server, input="a", **repeated, **harmless).items() >= repeated.items()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": None}, "input is required"),
        ({"input": []}, "at least one item"),
        ({"input": 3}, "input must be a string or a list"),
        ({"input": [{}] * 10_001}, "from 0 to 10000"),
        ({"input": ["a"]}, "input[0] must be an object"),
        ({"input": [said("tool", "a")]}, "input[0].role must be one of"),
        ({"input": [said("user", None)]}, "input[0].content must be"),
        ({"input": [said("user", [{"type": "input_file"}])]}, "'input_file'"),
        ({"input": [said("user", [{"type": "input_image"}])]}, "image_url must be a string"),
        ({"input": [CALL, RESULT | {"output": [{"type": "input_file"}]}]}, "'input_file'"),
        ({"input": [{"type": "web_search_call"}]}, "'web_search_call'"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "encrypted_content"),
        ({"input": [CALL | {"arguments": {}}]}, "input[0].arguments must be a string"),
        ({"input": [RESULT], "instructions": "a"}, "input[0] is the output of '1', an unknown"),
        ({"background": True}, "`background`"),
        ({"conversation": "c"}, "`conversation`"),
        ({"prompt": {"id": "p"}}, "`prompt`"),
        ({"context_management": [{"type": "compaction"}]}, "`context_management`"),
        ({"reasoning": {"summary": "long"}}, "reasoning.summary must be"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort must be"),
        ({"text": {"verbosity": "terse"}}, "text.verbosity must be"),
        ({"text": {"type": "json_object"}}, "text has the key 'type'"),
        ({"max_output_tokens": 700}, "and max_output_tokens of 700"),
        ({"max_output_tokens": 1, "min_tokens": 2}, "more than max_output_tokens (1)"),
        ({"text": {"format": {"type": "xml"}}}, "text.format.type"),
        ({"text": {"format": {"type": "json_schema", "schema": True}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_object"}}, "guided_regex": "a"}, "rule each other out"),
        ({"n": 2}, "`n`"),
        ({"max_tokens": 2}, "here it is `max_output_tokens`"),
        ({"max_output_tokens": 0}, "max_output_tokens must be"),
        ({"top_logprobs": 21}, "--max-alternatives"),
        ({"include": ["all"]}, "an entry of include"),
        ({"metadata": {"a": 1}}, "metadata['a'] must be a string"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "from 0 to 16"),
        ({"tools": [{"type": "function", "function": PING}]}, "tools[0].name must be a string"),
        ({"tools": [PING, PING]}, "two tools have the name 'f'"),
        ({"tools": [PING | {"parameters": []}]}, "tools[0].parameters"),
        ({"tools": [PING | {"async": True}]}, "`tools[0].async`"),
        ({"tools": [PING | {"allowed_callers": ["programmatic"]}]}, "allowed_callers"),
        ({"tools": [PING], "tool_choice": SHELL | {"name": "f"}}, "no custom tool"),
        ({"tools": [{"type": "mcp"}], "tool_choice": {"type": "mcp"}}, "runs no built-in tool"),
        ({"tools": [{"type": "mcp"}], "tool_choice": "required"}, "no tool to call"),
        ({"tool_choice": "any"}, "tool_choice must be one of"),
    ],
)
def test_a_refusal_names_its_cause(server, body, cause):
    assert cause in refusal(server.post(PATH, **{"input": "a", "stream": True} | body))


def test_routes_that_are_not_built_say_so(server):
    assert "compaction" in refusal(server.post(PATH + "/compact", input="a"))
    assert "`background`" in refusal(server.post(PATH + "/resp_1/cancel"))
    assert "`stream`" in refusal(server.get(PATH + "/resp_1?stream=true"))
    assert "not 'other'" in refusal(server.post(PATH, model="other", input="a"), 404)
