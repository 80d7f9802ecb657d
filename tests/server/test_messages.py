"""Anthropic's Messages API, through its SDK and on the wire, beside chat completions."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types.beta.message_create_params import MessageCreateParamsBase

from lockstep.server import run
from lockstep.server.anthropic.schemas import MessagesBody
from support import tiny
from support.auditing import audit, batch, verdicts
from support.batches import CHAT, line, read, write
from support.formats import CITY, HELLO, chat_in, save_tokenizer, says
from support.serving import serve

MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
KEY = "sesame"
WEATHER = {"name": "weather", "description": "Looks outside.", "input_schema": CITY}
FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": CITY}
OSLO = ("weather", '{"city": "Oslo"}')
CALL = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def thinker(tiny_model, tmp_path_factory):
    """A model whose template has tools and reasoning."""
    folder = tiny.copy(tiny_model("llama"), tmp_path_factory.mktemp("thinker") / "model")
    tiny.edit_json(folder / "config.json", eos_token_id=None)
    (folder / "generation_config.json").unlink()
    settings = save_tokenizer("thinking", folder) / "tokenizer_config.json"
    source = json.loads(settings.read_text())["chat_template"]
    tiny.edit_json(
        settings, chat_template="[{{ enable_thinking }} {{ reasoning_effort }}]" + source
    )
    return folder


@pytest.fixture(scope="module")
def _served(thinker):
    with serve(thinker, api_key=KEY, threads=1) as opened:
        yield opened.as_caller({"x-api-key": KEY})


@pytest.fixture
def served(_served):
    yield _served
    _served.reset()


@pytest.fixture(scope="module")
def client(_served):
    with anthropic.Anthropic(base_url=_served.url, api_key=KEY, max_retries=0) as opened:
        yield opened


def script(*calls, **more):
    return chat_in("thinking").ids(says("thinking", *calls, **more) + "<|im_end|>")


def text(words):
    return {"type": "text", "text": words}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def events_in(lines):
    for name, data in zip(*[filter(None, lines)] * 2, strict=True):
        event = json.loads(data.removeprefix(b"data: "))
        assert name.decode() == f"event: {event['type']}"
        yield event


def ask(client, **body):
    """The message, once the SDK has joined its stream to the same one."""
    body = {"model": "served/name", "max_tokens": 200, "messages": HELLO} | body
    body["extra_body"] = {"seed": 7}
    whole = client.messages.create(**body)
    Message.model_validate(whole.to_dict(), strict=True)
    with client.messages.stream(**body) as stream:
        joined = stream.get_final_message()
    both = [json.loads(x.to_json(exclude_none=True, warnings=False)) for x in (whole, joined)]
    for message in both:
        usage = message["usage"]
        usage["input_tokens"] += usage.pop("cache_read_input_tokens")
        del message["id"]
    assert both[0] == both[1]
    return whole


def gist(message):
    keys = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(x.type, getattr(x, keys[x.type])) for x in message.content], message.stop_reason


def prompt_of(server, **body):
    reply = server.post(MESSAGES, **{"messages": HELLO} | body, max_tokens=0, return_token_ids=True)
    return server.model.tokenizer.decode(reply.json()["prompt_token_ids"])


def test_a_tool_loop_with_thinking(served, client):
    said = served.says(*script(OSLO, ("weather", '{"city":"Rø"}'), text="Wait.", reasoning="Ask."))
    first = ask(client, tools=[WEATHER], thinking={"type": "adaptive"})
    calls = [("tool_use", {"city": "Oslo"}), ("tool_use", {"city": "Rø"})]
    assert gist(first) == ([("thinking", "Ask."), ("text", "Wait."), *calls], "tool_use")
    assert first.content[0].signature
    assert first.usage.output_tokens == len(said)
    assert 0 < first.usage.output_tokens_details.thinking_tokens < len(said)
    assert first._request_id == first.id.removeprefix("msg_")

    one, other = [{"type": "tool_result", "tool_use_id": x.id} for x in first.content[2:]]
    one["content"] = [text("Wet"), {"type": "tool_reference", "tool_name": "weather"}]
    results = user(other | {"content": "Lost", "is_error": True}, one)
    history = [*HELLO, {"role": "assistant", "content": first.content}, results]
    served.says(*script(text="Cold."))
    second = ask(client, tools=[WEATHER], messages=history)
    assert gist(second) == ([("text", "Cold.")], "end_turn")
    history[1]["content"] = first.to_dict()["content"]
    prompt = prompt_of(served, messages=history)
    assert "<think>Ask.</think>Wait.<tool_call>" in prompt
    assert prompt.index(">Wet\nYou can now call weather.<") < prompt.index(">Error: Lost<")


def test_events_have_the_sdks_types_in_anthropics_order(served):
    served.says(*script(OSLO, text="Wait.", reasoning="Ask."))
    reply = served.post(MESSAGES, messages=HELLO, tools=[WEATHER], stream=True)
    names = []
    for event in events_in(reply.content.splitlines()):
        if event["type"] != "ping":
            EVENT.validate_python(event, strict=True)
            names.append((event.get("delta", {}).get("type", event["type"]), event.get("index")))
    deltas = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]]
    blocks = [["content_block_start", *own, "content_block_stop"] for own in deltas]
    assert list(dict.fromkeys(names)) == [
        ("message_start", None),
        *((name, index) for index, own in enumerate(blocks) for name in own),
        ("message_delta", None),
        ("message_stop", None),
    ]


CALLED = {"id": "c", "type": "function", "function": {"name": OSLO[0], "arguments": OSLO[1]}}
TOOLS = {"tools": [WEATHER]}, {"tools": [{"type": "function", "function": FUNCTION}]}
SAME_IN_CHAT = {
    "history": (
        TOOLS[0]
        | {
            "system": [text("Be "), text("brief.")],
            "messages": [
                user(text("H"), text("i")),
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Ask.", "signature": "from elsewhere"},
                        {"type": "redacted_thinking", "data": "x"},
                        text("Wait."),
                        CALL,
                    ],
                },
                user({"type": "tool_result", "tool_use_id": "c", "content": "Wet"}, text("So?")),
                {"role": "system", "content": "It is late."},
            ],
        },
        TOOLS[1]
        | {
            "messages": [
                {"role": "system", "content": "Be brief."},
                *HELLO,
                {"role": "assistant", "content": "Wait.", "reasoning_content": "Ask."}
                | {"tool_calls": [CALLED]},
                {"role": "tool", "tool_call_id": "c", "content": "Wet"},
                {"role": "user", "content": "So?"},
                {"role": "system", "content": "It is late."},
            ]
        },
    ),
    "prefill": (
        prefill := {"messages": [*HELLO, {"role": "assistant", "content": "The"}]},
        prefill | {"continue_final_message": True},
    ),
    "any": (
        TOOLS[0] | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        TOOLS[1] | {"tool_choice": "required", "parallel_tool_calls": False},
    ),
    "named": (
        TOOLS[0] | {"tool_choice": {"type": "tool", "name": "weather"}},
        TOOLS[1] | {"tool_choice": {"type": "function", "function": {"name": "weather"}}},
    ),
    "none": (TOOLS[0] | {"tool_choice": {"type": "none"}}, TOOLS[1] | {"tool_choice": "none"}),
    "format": (
        {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}},
    ),
    "effort": ({"output_config": {"effort": "high"}}, {"reasoning_effort": "high"}),
    "thinking": (
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ),
    "no thinking": (
        {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
        {"reasoning_effort": "none"},
    ),
}


@pytest.mark.parametrize("name", SAME_IN_CHAT)
def test_a_conversation_gives_the_tokens_of_a_chat_completion(served, name):
    ours, theirs = SAME_IN_CHAT[name]
    common = {"messages": HELLO, "max_tokens": 12, "top_k": 50, "return_token_ids": True}
    reply = served.post(MESSAGES, **common | ours)
    message = reply.json()
    chat = served.post(CHAT, **common | theirs, seed=message["seed"]).json()
    assert message["prompt_token_ids"] == chat["prompt_token_ids"]
    assert message["token_ids"] == chat["choices"][0]["token_ids"]
    assert message["system_fingerprint"] == chat["system_fingerprint"]
    assert reply.headers["x-lockstep-seed"] == str(message["seed"])
    count = served.post(COUNT, **common | ours).json()
    assert count == {"input_tokens": len(chat["prompt_token_ids"])}


@pytest.mark.parametrize("stop", ["two", "<|im_start|>"])
def test_the_stop_sequence_is_named(served, client, stop):
    served.says(*script(text=f"One {stop} three"))
    message = ask(client, stop_sequences=["three", stop])
    assert (*gist(message), message.stop_sequence) == ([("text", "One ")], "stop_sequence", stop)


def test_only_blank_text_is_left_out(served, client):
    served.says(*script(text=" \n"))
    assert gist(ask(client)) == ([], "end_turn")
    served.says(*script(text=" \n A \n"))
    assert gist(ask(client)) == ([("text", " \n A \n")], "end_turn")


def test_arguments_that_are_not_json_reach_the_client_and_come_back(served, client):
    said = served.says(*script(("weather", '{"city": Oslo}')))
    message = ask(client, tools=[WEATHER])
    assert gist(message) == ([("tool_use", {"invalid_json": '{"city": Oslo}'})], "tool_use")
    result = {"type": "tool_result", "tool_use_id": message.content[0].id}
    history = [*HELLO, {"role": "assistant", "content": message.to_dict()["content"]}, user(result)]
    assert r'"arguments": "{\"city\": Oslo}"' in prompt_of(served, messages=history)

    cut = ask(client, tools=[WEATHER], max_tokens=len(said) - 6)
    assert (list(cut.content[0].input), cut.stop_reason) == (["invalid_json"], "max_tokens")


def test_claude_codes_request_passes_and_its_billing_header_keeps_the_cache(served, client):
    def create(header):
        cached = {"cache_control": {"type": "ephemeral"}}
        return client.beta.messages.create(
            model="served/name",
            max_tokens=1,
            betas=["claude-code-20250219"],
            system=[text(f"x-anthropic-billing-header: cch={header};"), text("Be brief.") | cached],
            messages=[user(text("Hi") | cached), {"role": "system", "content": "It is late."}],
            tools=[WEATHER | {"defer_loading": False}, {"type": "advisor_20260301", "name": "a"}],
            thinking={"type": "adaptive", "display": "updates"},
            output_config={"effort": "high", "task_budget": {"type": "tokens", "total": 9}},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": "someone"},
            extra_body={"safeguards": [{"type": "new"}], "cache_salt": "its own"},
        ).usage

    first, second = create("1a2b3"), create("4c5d6")
    assert first.cache_read_input_tokens == 0
    assert second.input_tokens <= 16 < second.cache_read_input_tokens
    assert second.input_tokens + second.cache_read_input_tokens == first.input_tokens
    header = "x-anthropic-billing-header: cch=1;\n"
    assert prompt_of(served, system=f"{header}Be.") == prompt_of(served, system="Be.")


def test_none_of_anthropics_other_fields_is_taken_for_a_typo(served):
    others = MessageCreateParamsBase.__annotations__.keys() - MessagesBody.model_fields.keys()
    fields = dict.fromkeys(others - {"thread", "compaction"}, "a")
    assert "speed" in fields
    assert prompt_of(served, **fields) == prompt_of(served)


def test_max_tokens_is_lowered_to_fit_but_a_prompt_is_too_long(served, client):
    context, options = served.model.full_context, {"model": "served/name"}
    size = client.messages.count_tokens(**options, messages=[user(text(""))]).input_tokens
    served.says("\1" * 3)
    for room in (0, -1, -100_000):
        messages = [user(text("\1" * (context - size - room)))]
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long: the prompt "):
            client.messages.create(**options, messages=messages, max_tokens=1)
    longer = client.messages.count_tokens(**options, messages=[user(text("\1" * context))])
    assert longer.input_tokens == context + size
    messages = [user(text("\1" * (context - size - 3)))]
    for asked, reason in [(3, "max_tokens"), (20_000, "model_context_window_exceeded")]:
        message = ask(client, messages=messages, max_tokens=asked)
        assert (message.usage.output_tokens, message.stop_reason) == (3, reason)


def test_a_small_cache_takes_a_large_max_tokens_and_cuts_no_answer(thinker):
    with serve(thinker, kv_cache_size="64KiB", threads=1) as server:
        assert server.model.max_context < server.model.full_context
        body = {"messages": HELLO, "max_tokens": 32_000}
        server.says(*script(text="Hello."))
        assert server.post(MESSAGES, **body).json()["content"] == [text("Hello.")]
        error = server.post(MESSAGES, **body, ignore_eos=True).json()["error"]
        assert "the answer would go on" in error["message"]


def test_a_silent_stream_gets_pings(served, monkeypatch):
    monkeypatch.setattr(run, "KEEP_ALIVE_SECONDS", 0.01)
    served.puppet.allow(0)
    body = {"messages": HELLO, "max_tokens": 1, "stream": True}
    with served.request("POST", MESSAGES, body, stream=True) as reply:
        events = (event["type"] for event in events_in(reply.iter_lines(None)))
        assert [next(events) for _ in range(3)] == ["message_start", "ping", "ping"]
        served.puppet.allow(None)
        assert "message_stop" in list(events)


def test_a_failure_in_a_stream_is_an_error_event(served, client):
    served.says("One two three")
    reply = served.post(MESSAGES, messages=HELLO, max_tokens=0, return_token_ids=True)
    served.puppet.failing_prompt = reply.json()["prompt_token_ids"]
    stream = client.messages.create(model="served/name", messages=HELLO, max_tokens=9, stream=True)
    with pytest.raises(anthropic.APIStatusError) as caught:
        list(stream)
    assert caught.value.body["error"]["type"] == "api_error"


IMAGE = {"type": "image", "source": {"type": "url", "url": "https://a.invalid/a.png"}}
AFTER_CALL = [*HELLO, {"role": "assistant", "content": [CALL]}]
RESULT = {"type": "tool_result", "tool_use_id": "c"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": [user(IMAGE)]}, "only text (capability_rejected: image_block)"),
        ({"messages": [user({"type": "document"})]}, "'document', and Lockstep reads no doc"),
        (
            {"messages": [*AFTER_CALL, user(RESULT | {"content": [IMAGE]})]},
            "messages[2].content[0].content[0] has the type 'image'",
        ),
        ({"system": "Be.", "messages": [user(RESULT)]}, "messages[0].content[0] is the result of"),
        ({"system": "Be.", "messages": []}, "at least one message"),
        ({"messages": [user(CALL)]}, "content[0].type must be one of text, image, tool_result"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role must be one of"),
        ({"messages": [{"role": "user"}]}, "must be a string or a list of blocks"),
        ({"system": [text(1)]}, "system[0].text must be a string"),
        (TOOLS[1], "tools[0].input_schema must be a JSON schema"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "'f', which is not among the tools"),
        ({"thinking": {"type": "on"}}, "thinking.type must be"),
        ({"stop_sequences": "a"}, "stop_sequences must be a list"),
        ({"stop": ["a"]}, "here it is `stop_sequences`"),
        ({"output_format": {"type": "json_schema"}}, "here it is `output_config.format`"),
        ({"thread": {"type": "continue"}}, "`thread` is not supported"),
        ({"n": 2}, "`n` is not supported"),
        ({"prompt_logprobs": 0}, "`prompt_logprobs` is not supported"),
    ],
)
def test_bad_input_is_refused_by_name(served, body, words):
    reply = served.post(MESSAGES, **{"messages": HELLO} | body)
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    assert reply.json()["error"]["type"] == "invalid_request_error"
    assert words in reply.json()["error"]["message"]


def test_the_key_comes_in_either_header_and_is_one_caller(served, client):
    body = {"model": "served/name", "max_tokens": 1, "messages": [user(text("Whose? " * 9))]}
    with pytest.raises(anthropic.AuthenticationError) as caught:
        client.with_options(api_key="sesam").messages.create(**body)
    assert caught.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.create(**body | {"model": "claude"})

    def is_cached(headers):
        usage = served.as_caller(headers).post(MESSAGES, **body).json()["usage"]
        return usage["cache_read_input_tokens"] > 0

    assert not is_cached({"x-api-key": KEY})
    assert is_cached({"authorization": f"Bearer {KEY}"})
    assert not is_cached({"x-api-key": KEY, "authorization": "Bearer a tenant's"})


def test_a_recording_and_a_batch_are_audited(thinker, tmp_path):
    said = script(("fetch", '{"url":"Oslo"}'), text="Wait.", reasoning="Ask.")
    # Elsewhere in a body, a recording takes `url` for a secret.
    schema = {"type": "object", "properties": {"url": {"type": "string"}}}
    body = {"messages": HELLO, "tools": [{"name": "fetch", "input_schema": schema}]}
    recorded, answered = tmp_path / "traffic", tmp_path / "batch"
    with serve(thinker, record=recorded, threads=1) as server:
        server.says(*said)
        whole = server.post(MESSAGES, **body, max_tokens=32_000).json()
        server.post(MESSAGES, **body, max_tokens=len(said) - 4, stream=True).raise_for_status()
    assert whole in [record["response"]["body"] for record in read(recorded / "out.jsonl")]

    answered.mkdir()
    lines = (recorded / "in.jsonl").read_text().splitlines()
    write(answered / "in.jsonl", [*lines, line("bad", MESSAGES, messages=[])])
    batch(thinker, answered / "in.jsonl", answered / "out.jsonl", said)
    *good, bad = [record["response"]["body"] for record in read(answered / "out.jsonl")]
    assert whole["content"] in [message["content"] for message in good]
    assert {(x["usage"]["input_tokens"], x["usage"]["cache_read_input_tokens"]) for x in good} == {
        (whole["usage"]["input_tokens"], 0)
    }
    assert (bad["type"], bad["error"]["type"]) == ("error", "invalid_request_error")

    for folder in (recorded, answered):  # only the first has token ids
        log = (folder / "out.jsonl").read_text()
        for changed, verdict in [(log, "confirmed"), (log.replace("Os", "Ro"), "differs")]:
            (folder / "out.jsonl").write_text(changed)
            assert verdicts(audit(thinker, folder, said))[:2] == [verdict] * 2
