"""Harmony, against openai-harmony and against what gpt-oss gets wrong."""

import json
from dataclasses import replace

import openai_harmony as theirs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep import RequestError
from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import open_model
from lockstep.loading.generation_config import find_eos_ids
from lockstep.text.conversation import Tool
from lockstep.text.grammars.grammar import Grammar
from lockstep.text.tokenizers.base import load_tokenizer
from support import o200k
from support.formats import CITY, DATE, FORMATS, HELLO, NOTE, TIME, WEATHER, Chat, call, chat_in

WORDS = ["a", "null", " ", "\n", "\r\n", "é🐔", '"', "\\", "<|end|>", "<|start|>", "I'LL", "12345"]
TEXT = st.lists(st.sampled_from(WORDS), max_size=4).map("".join)
NUMBERS = st.sampled_from([0, -3, 2**40, 0.5, 1.0, 1e-5, 2.5e-7, 1e15, 1.5e16])
VALUES = TEXT | NUMBERS | st.sampled_from([None, True, [], [1, "é"], {"b": 1, "a": [1e-9]}])
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
NOTES = {
    "description": TEXT,
    "title": TEXT,
    "default": VALUES,
    "nullable": st.booleans(),
    "enum": st.lists(VALUES, max_size=2),
    "examples": st.lists(VALUES, max_size=2),
}


def object_of(inner):
    keys = st.sampled_from(["b", "a", "c d"])
    shape = {"type": st.just("object"), "properties": st.dictionaries(keys, inner, min_size=1)}
    return st.fixed_dictionaries(shape, optional=NOTES | {"required": st.lists(keys, max_size=2)})


SCHEMAS = st.recursive(
    st.fixed_dictionaries(
        {"type": st.sampled_from([*TYPES, "string", ["integer", "null"], []])}, optional=NOTES
    )
    | st.sampled_from([True, {}, {"$ref": "#"}, {"anyOf": [{"type": "string"}]}, {"oneOf": 1}]),
    lambda inner: (
        object_of(inner)
        | st.fixed_dictionaries({"type": st.just("array"), "items": inner}, optional=NOTES)
        | st.fixed_dictionaries({"oneOf": st.lists(inner, max_size=3)}, optional=NOTES)
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def chat():
    return Chat(load_tokenizer(open_model(o200k.tokenizer_folder(), None, DiskCache())), None)


def message(role, content, **header):
    built = theirs.Message.from_role_and_content(theirs.Role(role), content)
    return built.model_copy(update=header)


def opening(instructions=None, tools=(), effort="medium"):
    system = theirs.SystemContent.new().with_conversation_start_date(str(DATE))
    messages = [
        message("system", system.with_reasoning_effort(theirs.ReasoningEffort(effort.title())))
    ]
    developer = theirs.DeveloperContent(instructions=instructions)
    if tools:
        developer.with_function_tools(
            [theirs.ToolDescription.new(t.name, t.description or "", t.parameters) for t in tools]
        )
    return messages + [message("developer", developer)] * (instructions is not None or bool(tools))


def rendered(messages, drops=False):
    return o200k.harmony_encoding().render_conversation_for_completion(
        theirs.Conversation.from_messages(messages),
        theirs.Role.ASSISTANT,
        theirs.RenderConversationConfig(auto_drop_analysis=drops),
    )


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.none() | TEXT, st.none() | object_of(SCHEMAS)), min_size=1, max_size=2)
)
def test_tools_equal_the_librarys(chat, described):
    tools = [Tool(f"tool_{index}", *fields) for index, fields in enumerate(described)]
    expected = rendered([*opening(tools=tools), message("user", "Hi")])
    assert chat.prompt(tools=tools) == o200k.harmony_encoding().decode(expected)
    assert chat.turn(tools=tools).prompt == expected


@settings(max_examples=60)
@given(
    instructions=st.none() | TEXT,
    effort=st.sampled_from(["low", "medium", "high"]),
    steps=st.lists(st.tuples(st.sampled_from(["user", "final", "call"]), TEXT, TEXT), max_size=5),
)
def test_conversations_equal_the_librarys(chat, instructions, effort, steps):
    ours = [{"role": "system", "content": instructions}] * (instructions is not None) + HELLO
    expected = [*opening(instructions, [WEATHER], effort), message("user", "Hi")]
    for index, (kind, text, thought) in enumerate(steps):
        said = {"role": "assistant", "reasoning_content": thought}
        if kind == "user":
            ours.append({"role": "user", "content": text, "name": "ann"})
            expected.append(
                message("user", text, author=theirs.Author.new(theirs.Role.USER, "ann"))
            )
        elif kind == "final":
            ours.append(said | {"content": f"{text}."})
            expected = [m for m in expected if m.channel != "analysis"]
            expected.append(message("assistant", f"{text}.", channel="final"))
        else:
            ours.append(said | {"content": text, "tool_calls": [call(f"{index}", "weather", text)]})
            ours.append({"role": "tool", "tool_call_id": f"{index}", "content": text})
            tool, channel = "functions.weather", "commentary"
            author = theirs.Author.new(theirs.Role.TOOL, tool)
            expected += [message("assistant", thought, channel="analysis")] * bool(thought)
            expected += [message("assistant", text, channel=channel)] * bool(text)
            expected += [
                message(
                    "assistant",
                    text,
                    channel=channel,
                    recipient=tool,
                    content_type="<|constrain|>json",
                ),
                message("tool", text, author=author, channel=channel, recipient="assistant"),
            ]
    assert chat.turn(ours, tools=[WEATHER], reasoning_effort=effort).prompt == rendered(expected)


def test_reasoning_is_dropped_as_the_library_drops_it(chat):
    said = {"role": "assistant", "reasoning_content": "Hm.", "content": "Hello"}
    expected = [
        *opening(),
        message("user", "Hi"),
        message("assistant", "Hm.", channel="analysis"),
        message("assistant", "Hello", channel="final"),
        message("user", "Hi"),
    ]
    assert chat.turn([*HELLO, said, *HELLO]).prompt == rendered(expected, drops=True)


def test_a_response_format_ends_the_developer_message(chat):
    prompt = chat.turn(
        [{"role": "developer", "content": "Be brief."}, *HELLO],
        grammar=Grammar("json_schema", CITY),
        format_name="place",
        format_description="Where.",
    ).prompt
    schema = json.dumps(CITY, separators=(",", ":"))
    text = f"Be brief.\n\n# Response Formats\n\n## place\n\n// Where.\n{schema}"
    assert prompt == rendered([*opening(text), message("user", "Hi")])


def test_a_custom_tool_takes_a_string(chat):
    as_function = replace(NOTE, parameters={"type": "string"})
    expected = rendered([*opening(tools=[as_function], effort="low"), message("user", "Hi")])
    assert chat.turn(tools=[NOTE], reasoning_effort="minimal").prompt == expected


@pytest.mark.parametrize("step", [1, 3, 100])
def test_the_two_scripts(chat, step):
    pieces, answer = chat.stream(chat.turn(), o200k.ANSWER_SCRIPT[:-1], step)
    assert answer.reasoning == 'User asks: "What is 2 + 2?" Simple arithmetic. Provide answer.'
    assert answer.part.text == "2 + 2 = 4. 🐔"
    assert not any("\ufffd" in piece.part.text for piece in pieces)
    assert chat.items(chat.turn(), o200k.CALL_SCRIPT[:-1], step=step) == [
        ("reasoning", "Need to use function get_weather."),
        ("get_weather", '{"location":"San Francisco"}'),
    ]


def test_a_grammar_lets_the_two_scripts_through(chat):
    turn = chat.turn(tools=[Tool("get_weather", None, {"required": ["location"]}, is_strict=True)])
    assert chat.may_say(turn, o200k.ANSWER_SCRIPT[:-1])
    assert chat.may_say(turn, o200k.CALL_SCRIPT[:-1])


def test_an_answer_ends_at_a_call_and_not_at_the_end_of_a_message(chat):
    listed = Config("generation_config.json", {"eos_token_id": [o200k.END]})
    assert find_eos_ids([listed], chat.tokenizer, 201088) == (o200k.RETURN, o200k.CALL)


def expanded(text):
    for short, name in zip(
        "SCKMELR",
        ["start", "channel", "constrain", "message", "end", "call", "return"],
        strict=True,
    ):
        text = text.replace(f"<{short}>", f"<|{name}|>")
    return text


GOOD = "<S>assistant<C>final<M>Hi"
CALLS = "<C>commentary to=functions.time<M>{}"
RESULT = "<S>functions.time to=assistant<C>commentary"
HI, NOW = ("text", "Hi"), ("time", "{}")


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("Hi", [HI]),
        ("Hi<E>", [HI]),
        ("<M>Hi", [HI]),
        ("<C>final Hi<E>", [HI]),
        ("<C>finalHi", [HI]),
        ("<C>analysis Hm<E><S>assistant Hi", [("reasoning", "Hm"), HI]),
        ("<C>Let me see<E>" + GOOD, [("reasoning", "Let me see"), HI]),
        ("<C>Let me see" + GOOD, [("reasoning", "Let me see"), HI]),
        ("<C>what?<M>Hm<E>" + GOOD, [("reasoning", "Hm"), HI]),
        ("<C>what?<M>Hi", [HI]),
        ("<C><C>" + GOOD, [HI]),
        ("<C><C>final<M>Hi", [HI]),
        ("<C>analysis<M>Hm<C>final<M>Hi", [("reasoning", "Hm"), HI]),
        ("<C>analysis<M>Hm" + GOOD, [("reasoning", "Hm"), HI]),
        ("<C>final<M>Hi<E>", [HI]),
        ("<C>final<M>Hi<E>stray", [HI]),
        ("<C>final<M>Hi<E><R>" + GOOD, [HI]),
        ("<C>final <K>json<M>Hi", [HI]),
        ("<C>commentary<M>Hi<E><S>assistant<C>commentary to=functions.time<M>{}", [HI, NOW]),
        (" to=functions.time<C>commentary json<M>{}<L>" + GOOD, [NOW]),
        ("<C>commentary to=functions.time<K>json<M>{}", [NOW]),
        ("<C>final to=functions.time<C>commentary<M>{}", [NOW]),
        ("<C>commentary to=functions.time <K>json{}", [NOW]),
        ("<C>analysis to=python code<M>1", [("python", "1")]),
        ("<C>commentary to=functions.time<M><L>", [NOW]),
        ("<C>commentary to=functions.time<L>", [NOW]),
        ("<C>commentary to=functions.time <K>json<E>", [NOW]),
        (f"{CALLS}<E><S>assistant{CALLS}<L>", [NOW]),
        (f"{CALLS}{CALLS}", [NOW]),
        (f"{CALLS}<E>{RESULT}<M>Noon<E>{GOOD}", [NOW]),
        (f"<C>analysis<M>Hm<E>{RESULT}<M>Noon<E>{GOOD}", [("reasoning", "Hm")]),
        (f"<C>analysis<M>Hm<E>{RESULT} Noon", [("reasoning", "Hm")]),
        ("<C>final<M>Hi<E><S>time to=assistant<C>commentary<M>Noon", [HI]),
        ("<C>final<M>Hi<E><S>user<C>final<M>More<E>" + GOOD, [HI]),
        ("user names are short", [("text", "user names are short")]),
        ("<C>commentary to=assistant<M>Hi", [HI]),
    ],
)
def test_what_models_get_wrong_is_understood(said, expected):
    chat = chat_in("harmony")
    turn, said = chat.turn(), expanded(said)
    assert chat.items(turn, said, ignore_eos=True) == expected
    if "<|return|>" not in said and "<|call|>" not in said:
        assert chat.items(turn, said) == expected


def test_a_call_ends_the_answer_although_the_model_goes_on():
    chat = chat_in("harmony")
    turn, first = chat.turn(tools=[TIME], parallel_calls=False), chat.ids(expanded(CALLS + "<E>"))
    ids = first + chat.ids(expanded(f"<S>assistant{CALLS}"))
    for step in (1, 100):
        part = chat.stream(turn, ids, step, finish_reason="length")[1].part
        assert ([token.token_id for token in part.tokens], part.finish_reason) == (first, "stop")
    for params in ({"ignore_eos": True}, {"min_tokens": len(ids)}):
        assert len(chat.stream(turn, ids, 1, "length", **params)[1].part.tokens) == len(ids)


@pytest.mark.parametrize(
    ("said", "text", "is_cut_off"),
    [
        ('time<M>{"a": "O<R>', '{"a": "O', True),
        ("time<M><R>", "", True),
        ("time<R>", "", True),
        ("time<M>{}<R>", "{}", False),
        ('time<M>{"a": 1<L>', '{"a": 1', False),  # it is wrong, but the model has finished it
        ("note<M>{ free<R>", "{ free", False),
    ],
)
def test_a_call_that_the_model_breaks_off_is_cut_off(said, text, is_cut_off):
    chat = chat_in("harmony")
    said = expanded(f"<C>commentary to=functions.{said}")
    _, whole = chat.stream(chat.turn(tools=[TIME, NOTE]), said)
    assert ([delta.text for delta in whole.deltas], whole.is_cut_off) == ([text], is_cut_off)


def test_no_part_of_a_header_is_shown_wherever_the_answer_is_cut():
    chat = chat_in("harmony")
    said = "<C>analysis<M>Hm<E><S>assistant<C>commentary to=functions.time <K>json<M>{}<E>"
    ids, turn = chat.ids(expanded(said + "<S>assistant to=functions.time<C>analysis")), chat.turn()
    for length in range(1, len(ids)):
        items = chat.items(turn, ids[:length], finish_reason="length")
        assert [kind for kind, _ in items] == ["reasoning", "time"][: len(items)]
        assert "Hm{}".startswith("".join(text for _, text in items))


def test_a_template_is_used_only_if_it_is_given():
    source = expanded(
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<S>{{ m.role }}"
        "{% for c in m.tool_calls %} to=functions.{{ c.function.name }}"
        "<M>{{ c.function.arguments | tojson }}{% else %}<M>{{ m.content }}{% endfor %}<E>"
        "{% endfor %}<S>assistant"
    )
    assert chat_in("harmony", source).prompt() == chat_in("harmony").prompt()
    chat = chat_in("harmony", source, is_given=True)
    assert chat.prompt() == expanded("<S>user<M>Hi<E><S>assistant")
    turn, said = (
        chat.turn(tools=[TIME], tool_choice="required"),
        expanded(" to=functions.time<C>commentary<M>{}"),
    )
    assert (chat.may_say(turn, said), chat.items(turn, said)) == (True, [NOW])

    plain = chat_in("harmony", FORMATS["described"][0], is_given=True)
    assert plain.items(plain.turn(), "Hi") == [HI]
    with pytest.raises(RequestError, match="no place for tools"):
        chat_in("harmony", expanded("<M>{{ messages[0].content }}"), is_given=True).turn(
            tools=[TIME]
        )
