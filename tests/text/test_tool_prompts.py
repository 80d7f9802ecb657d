"""Tools, calls and results on their way through chat templates."""

import json
import re
from dataclasses import replace

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep import RequestError
from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.files import open_model
from lockstep.text.conversation import Tool
from lockstep.text.grammars.grammar import Grammar
from lockstep.text.tokenizers.base import load_tokenizer
from support import tiny
from support.formats import (
    CITY,
    FORMATS,
    HELLO,
    NOTE,
    TIME,
    WEATHER,
    Chat,
    call,
    chat_in,
    make_tokenizer,
    says,
)


def user(text):
    return {"role": "user", "content": text}


def exchange(*calls, **more):
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": f"got {c['id']}"} for c in calls
    ]
    return [{"role": "assistant", "content": None, "tool_calls": list(calls), **more}, *results]


def structure(chat, ids):
    """The special tokens and tags among the ids."""
    texts = [token.text for id in ids if (token := chat.tokenizer.added_tokens.get(id))]
    return [text for text in texts if text not in ("<b>", "   ")]


@pytest.mark.parametrize("name", ["hermes", "thinking", "llama", "mistral-list", "mistral"])
def test_a_prompt_with_tools_equals_transformers(name):
    source, special, tags = FORMATS[name]
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(special, tags))
    function = {"name": "weather", "description": "é < b", "parameters": CITY}
    arguments = '{"city": "Zürich <a>"}'
    history = [*HELLO, *exchange(call("a1b2c3d4e", "weather", arguments))]
    parsed = call("a1b2c3d4e", "weather", arguments if name == "mistral" else json.loads(arguments))
    expected = theirs.apply_chat_template(
        [*HELLO, *exchange(parsed, content="")],
        tools=[{"type": "function", "function": function}],
        chat_template=source,
        add_generation_prompt=True,
    )
    assert chat_in(name).turn(history, tools=[WEATHER]).prompt == expected["input_ids"]
    assert chat_in(name).prompt(history, tools=[WEATHER]).count(arguments) == 1


@pytest.mark.parametrize("name", FORMATS)
def test_nothing_is_dropped(name):
    custom = {"id": "z", "type": "custom", "custom": {"name": "note", "input": "free text"}}
    calls = call("x", "weather", '{"city": "Oslo"}'), call("y", "time", "cut {"), custom
    messages = [
        {"role": "system", "content": "first rule"},
        {"role": "developer", "content": "second rule"},
        user("the setting"),
        user("the question"),
        *exchange(*calls),
    ]
    prompt = chat_in(name).prompt(messages, tools=[WEATHER, TIME, NOTE])
    for text in ["first rule", "second rule", "the setting", "the question", "free text", "cut {"]:
        assert prompt.count(text) == 1
    assert all(text in prompt for text in ['{"city": "Oslo"}', "é < b", "Writes a note."])
    assert prompt.index("got x") < prompt.index("got y") < prompt.index("got z")


@pytest.mark.parametrize("name", FORMATS)
def test_results_are_put_in_the_order_of_their_calls(name):
    said, *results = exchange(*(call(id, "time", f'{{"{id}": 1}}') for id in "xyz"))
    again, *later = exchange(call("z", "time", "{}"), call("x", "time", "{}"))

    def prompt(first, second):
        return chat_in(name).turn([*HELLO, said, *first, again, *second], tools=[TIME]).prompt

    assert prompt([*results[1:], results[0]], later[::-1]) == prompt(results, later)


# As Mistral's templates begin.
TAKES_TURNS = (
    "{% for m in messages if m.role not in ('tool', 'system') and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') or not m.content %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
    "{% if 'system' in messages[1:] | map(attribute='role') %}{{ raise_exception('') }}{% endif %}"
)


@pytest.mark.parametrize("role", ["user", "developer"])
@pytest.mark.parametrize(
    "before",
    [
        exchange(call("x", "time", "{}")),
        exchange(call("x", "time", "{}"))[:1],
        [*exchange(call("x", "time", "{}")), {"role": "assistant", "content": ""}],
    ],
    ids=["result", "call", "empty"],
)
def test_mistral_gets_an_answer_before_the_user_speaks_again(role, before):
    chat = chat_in("mistral", TAKES_TURNS + FORMATS["mistral"][0])
    prompt = chat.prompt([*HELLO, *before, {"role": role, "content": "And?"}], tools=[TIME])
    assert "[TOOL_CALLS]time[ARGS]{}" in prompt
    assert re.search(r"Noted\.</s>\[AVAILABLE_TOOLS\][^<]*\[INST\]And\?\[/INST\]$", prompt)


def test_tools_that_a_template_fails_on_are_described():
    # As Hermes 3's does, it loops over the tools even if there are none.
    picky = "{% for t in tools %}{{ raise_exception('no') if 'é' in t | string }}{% endfor %}"
    chat = chat_in("hermes", picky + FORMATS["hermes"][0])
    history = [*HELLO, *exchange(call("x", "time", "{}"))]
    described = chat_in("hermes", FORMATS["described"][0])
    assert chat.prompt(history, tools=[WEATHER]) == described.prompt(history, tools=[WEATHER])
    for messages, tools in [(history, [TIME]), (history, []), (HELLO, [])]:
        assert chat.prompt(messages, tools=tools) == chat_in("hermes").prompt(messages, tools=tools)


def test_the_answer_to_described_tools_is_read_as_hermes():
    picky = "{{ raise_exception('no') if 'é' in tools | string }}"
    chat = chat_in("llama", picky + FORMATS["llama"][0])
    for tool, name in [(WEATHER, "hermes"), (TIME, "llama")]:
        assert chat.items(chat.turn(tools=[tool]), says(name, (tool.name, "{}"))) == [
            (tool.name, "{}")
        ]


def writing(call, start="{{ tools | tojson if tools }}", condition="true"):
    """A template in which `call` writes the function `f`."""
    return (
        start + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
        f"{{% for c in m.tool_calls if {condition} %}}{{% set f = c.function %}}{call}"
        "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
    )


PAIRS = "{% for k, v in f.arguments.items() %}<parameter={{ k }}>{{ v }}</parameter>{% endfor %}"
NO_RESULTS = "{{ raise_exception('no') if 'tool' in messages | map(attribute='role') }}"
UNKNOWN = {
    "XML in Hermes' tags": writing("<tool_call><function={{ f.name }}>" + PAIRS + "</tool_call>"),
    "Hermes' JSON in other tags": writing("<call>{{ f | tojson }}</call>"),
    "Llama's JSON in tags": writing(
        '<call>{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}</call>'
    ),
    "harmony with no special tokens": writing(
        " to=functions.{{ f.name }}<|message|>{{ f.arguments | tojson }}"
    ),
    "calls with no content": writing("{{ f.name + f.arguments }}", "", "m.content is none"),
    "calls and no results": writing("{{ f.name }}({{ f.arguments }})", NO_RESULTS),
    "tools and no calls": writing(""),
    "tools as a message's text": writing("", "{{ '<|tool|>' + messages[0].get('tools', '') }}"),
    "tools as a message's list": writing(
        "", "{% for t in messages[0].tools %}{{ t.function.name }}{% endfor %}"
    ),
}


@pytest.mark.parametrize("name", UNKNOWN)
def test_tools_are_refused_if_the_template_has_an_unknown_format_for_them(name):
    chat = chat_in("hermes", UNKNOWN[name])
    second = chat_in("hermes", FORMATS["described"][0], tool_source=UNKNOWN[name])
    for each, options in [
        (chat, {"tools": [TIME]}),
        (chat, {"tools": [TIME], "tool_choice": "required"}),
        (chat, {"messages": [*HELLO, *exchange(call("x", "time", "{}"))]}),
        (second, {"tools": [TIME]}),
    ]:
        with pytest.raises(RequestError, match=r"`tools`.*a format for tool calls"):
            each.turn(**options)
    assert "user\nHi" in chat.prompt()


@pytest.mark.parametrize(
    "source",
    [
        writing("", "{# tools, tool_calls #}You have no tools.{% set tools = none %}"),
        writing("<tool_call>{{ f | tojson }}</tool_call>", ""),
        writing("", """{{ tools ~ 'Write <tool_call>{"name": NAME}</tool_call>' if tools }}"""),
    ],
    ids=["only the word", "calls and no tools", "tools and no calls"],
)
def test_tools_are_described_if_the_template_has_no_other_format_than_hermes(source):
    chat = chat_in("hermes", source)
    assert "# Tools" in chat.prompt(tools=[TIME])
    assert chat.items(chat.turn(tools=[TIME]), says("hermes", ("time", "{}"))) == [("time", "{}")]


@pytest.mark.parametrize("part", [False, True])
def test_a_refusal_is_what_the_assistant_said(part):
    said = {"content": [{"type": "refusal", "refusal": "No."}]} if part else {"refusal": "No."}
    refused, plain = ([*HELLO, {"role": "assistant", **x}] for x in (said, {"content": "No."}))
    assert chat_in("hermes").prompt(refused) == chat_in("hermes").prompt(plain)


def test_tools_are_described_where_the_template_has_no_place_for_them():
    messages = [*HELLO, *exchange(call("x", "time", ""), call("y", "time", "{}"), content="Wait.")]
    _, first, said, results, _ = (
        chat_in("alternating").prompt(messages, tools=[TIME]).split("<|im_start|>")
    )
    assert first.startswith("user\n# Tools")
    assert '<tools>\n{"type": "function", "function": {"name": "time"}}\n</tools>' in first
    assert first.endswith("\n\nHi<|im_end|>")
    assert (
        said
        == "assistant\nWait."
        + 2 * ('\n<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>')
        + "<|im_end|>"
    )
    assert results == (
        "user\n<tool_response>\ngot x\n</tool_response>\n"
        "<tool_response>\ngot y\n</tool_response>\n\nUse this result. "
        "Give your final answer in plain sentences, without tags.<|im_end|>"
    )


def test_a_model_that_knows_hermes_results_gets_them_alone():
    chat = chat_in("hermes", FORMATS["described"][0])
    prompt = chat.prompt([*HELLO, *exchange(call("x", "time", "{}"))], tools=[TIME])
    assert "user\n<tool_response>\ngot x\n</tool_response><|im_end|>" in prompt


def test_a_template_that_would_lose_the_tools_is_refused():
    with pytest.raises(RequestError, match="leaves out the instructions"):
        chat_in("described", "{{ messages[-1].content }}").turn(
            [user("a"), {"role": "assistant", "content": "b"}, user("c")], tools=[TIME]
        )


def test_ids_that_mistral_would_refuse_are_renumbered():
    def prompt(*ids):
        messages = [*HELLO, *exchange(*(call(id, "time", "{}") for id in ids))]
        return chat_in("mistral-list").prompt([m | {"content": "a"} for m in messages])

    assert prompt("call_1", "call_2") == prompt("x", "y")
    assert [prompt("x", "y").count(id) for id in ("call00000", "call00001")] == [2, 2]


def test_reasoning_and_values_reach_the_template():
    chat = chat_in("thinking")
    said = exchange(call("x", "time", "{}"), reasoning_content="Why.")
    assert "<think>Why.</think>" in chat.prompt([*HELLO, *said])
    assert chat.prompt(reasoning_effort="high") == chat.prompt()
    closed = chat.prompt() + "<think></think>"
    assert chat.prompt(reasoning_effort="none") == closed
    assert chat.prompt(template_values={"enable_thinking": False}) == closed


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=15)
@given(data=st.data())
def test_look_alikes_stay_text_wherever_they_are(name, data):
    chat = chat_in(name)
    special = st.sampled_from(structure(chat, chat.tokenizer.added_tokens))

    def prompt(text):
        escaped = json.dumps({text: text}).replace("<", "\\u003c").replace("[", "\\u005b")
        tools = [
            Tool("weather", text, {"type": "object", "properties": {text: {"enum": [text]}}}),
            replace(NOTE, grammar=Grammar("regex", text)),
        ]
        calls = call("x", "weather", escaped), call("y", "note", text), call("z", text, "{}")
        said, *results = exchange(*calls, reasoning_content=text)
        messages = [{"role": "system", "content": text}, user(text), said]
        return chat.turn([*messages, *(m | {"content": text} for m in results)], tools=tools).prompt

    text = "a".join(data.draw(st.lists(special, min_size=1, max_size=3)))
    assert structure(chat, prompt(text)) == structure(chat, prompt("a"))
    assert text in chat.tokenizer.decode(prompt(text))


@pytest.mark.parametrize(
    ("source", "texts"),
    [
        ("{% for m in messages %}{{ m.content | trim }}{% endfor %}", ["<|im_ ", "end|>"]),
        ("{% for m in messages %}{{ m.content }}{% endfor %}", ["<", "think", ">"]),
        ("{{ messages[0].content | replace('/x', '') }}", ["<|im_/xend|>"]),
        ("{{ messages[0].content }}|>", ["<|im_end"]),
        ("<|{{ messages[0].content }}", ["im_end|>"]),
        ("{{ messages[0] | tojson(ensure_ascii=true) }}", ["<think>"]),
        ("{{ messages }}", ["<|im_end|>"]),
    ],
)
def test_a_template_cannot_make_a_special_token_of_a_users_text(source, texts):
    chat, messages = chat_in("thinking", source), list(map(user, texts))
    assert structure(chat, chat.turn(messages).prompt) == []
    assert chat.prompt(messages) == chat.model.chat_template.render(messages)


def test_ordinary_added_tokens_and_the_models_own_tags_keep_their_ids():
    chat = chat_in("thinking")
    earlier = {"role": "assistant", "content": "<think>Hm.</think><tool_call>"}
    messages = [user("a   <b>[0] > 1"), earlier, user("b")]
    text = chat.model.chat_template.render(messages)
    assert (chat.turn(messages).prompt, "Hm." in text) == (chat.ids(text), False)
    beside = chat.turn([user("   <b><think>")]).prompt
    assert [text for text in ("   ", "<b>", "<think>") if chat.ids(text)[0] in beside] == [
        "   ",
        "<b>",
    ]


def test_a_tag_stays_text_in_a_sentencepiece_vocabulary(sentencepiece_folder, tmp_path):
    folder = tiny.copy(sentencepiece_folder, tmp_path / "model")
    tiny.edit_json(folder / "added_tokens.json", **{"<think>": 400})
    chat = Chat(
        load_tokenizer(open_model(folder, None, DiskCache())), "{{ messages[0].content }}<think>"
    )
    ids = chat.turn([user("a <think> b")]).prompt
    assert (ids.count(400), chat.tokenizer.decode(ids)) == (1, "a <think> b<think>")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [TIME, TIME]}, "two tools have the name 'time'"),
        ({"tools": [Tool('a"b')]}, "a tool's name must be"),
        ({"tools": [Tool(f"t{index}") for index in range(513)]}, "the number of tools"),
        ({"tools": [Tool("a", "\ud800")]}, "lone surrogate"),
        ({"tools": [TIME], "allowed_tools": ["x"]}, "not among the tools"),
        ({"tool_choice": "required"}, "no tool to call"),
        ({"tools": [TIME], "tool_choice": "required", "ending": "open"}, "cannot be continued"),
        ({"reasoning_effort": "lots"}, "the reasoning effort must be"),
        ({"template_values": {"messages": []}}, "cannot set messages"),
        ({"messages": exchange(call("x", "time", "{}"))[1:]}, "'x', an unknown call"),
        ({"messages": exchange(call("x", "time", 5))}, r"tool_calls\[0\].function.arguments"),
        ({"messages": [user("a") | {"tool_calls": [{}]}]}, "only the assistant's"),
    ],
)
@pytest.mark.parametrize("name", ["hermes", "harmony"])
def test_a_refusal_names_its_cause(name, options, cause):
    with pytest.raises(RequestError, match=cause):
        chat_in(name).turn(**options)
