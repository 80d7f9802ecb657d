"""Calls whose name stands outside JSON: Qwen's XML, Gemma 4, GLM, Python, DeepSeek and Muse."""

import json
from dataclasses import replace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep import RequestError
from lockstep.text.conversation import Tool
from lockstep.text.grammars.grammar import Grammar
from lockstep.text.grammars.strings import FORMAT_PATTERNS
from support.formats import (
    HELLO,
    NOTE,
    OTHER_FORMATS,
    TIME,
    WEATHER,
    call,
    chat_in,
    closers,
    says,
    wander,
)

EVERY_FORMAT = pytest.mark.parametrize("name", OTHER_FORMATS)
# One for each way to write a value.
NOTATIONS = pytest.mark.parametrize("name", ["qwen-xml", "glm", "deepseek-v4", "gemma-4", "lfm"])
TOOLS = [WEATHER, TIME, NOTE]
OSLO, ROME, NOW = ("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Rome"}'), ("time", "{}")
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def strict(chat, schema):
    tools = [Tool("f", None, schema, is_strict=True)]
    return chat.turn(tools=tools, tool_choice="required", parallel_calls=False)


def calling(name, arguments):
    return says(name, ("f", json.dumps(arguments)))


def xml(*pairs):
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in pairs)
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


PIECES = [*"{}[]()\"'\\ \n,:<>=é🐔a1", "</think>", "</function>", "null", "True"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
KEYS = st.sampled_from(["a", "b c", "é", "name", "x-1"])
SCALARS = TEXTS | st.integers(-99, 99) | st.sampled_from([None, True, False, -1.5, 1e-07])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=5
)
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
TYPES |= {dict: "object", type(None): "null"}


@EVERY_FORMAT
@settings(max_examples=25)
@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3), step=st.integers(1, 9))
def test_a_rendered_call_is_allowed_and_read_back_however_it_is_cut(name, arguments, step):
    chat, properties = chat_in(name), {k: {"type": TYPES[type(v)]} for k, v in arguments.items()}
    tool = Tool("f", None, closed(**properties))
    said = says(name, ("f", json.dumps(arguments, ensure_ascii=False)), NOW)
    assert said in chat.prompt(
        [*HELLO, {"role": "assistant", "tool_calls": [call("x", "f", arguments), call("y", *NOW)]}],
        tools=[tool, TIME],
    )
    for choice in ("auto", "required"):
        turn = chat.turn(tools=[tool, TIME], tool_choice=choice)
        (first, text), second = chat.items(turn, said, step=step)
        assert (first, second) == ("f", NOW)
        assert json.dumps(json.loads(text), sort_keys=True) == json.dumps(arguments, sort_keys=True)
    assert chat.may_say(turn, said)


@EVERY_FORMAT
def test_text_calls_and_a_custom_tools_input_come_apart(name):
    chat, text = chat_in(name), "" if name == "pythonic" else "One <moment."
    said = says(name, OSLO, ("note", json.dumps({"input": '1\n"a"'})), text=text)
    expected = [("text", text)] * bool(text) + [OSLO, ("note", '1\n"a"')]
    assert chat.items(chat.turn(tools=TOOLS), said) == expected
    assert chat.may_say(chat.turn(tools=[replace(WEATHER, is_strict=True), NOTE]), said)


@EVERY_FORMAT
@pytest.mark.parametrize("rule", [STRING, {"type": ["string", "null"]}, {}])
def test_a_string_streams_as_it_comes(name, rule):
    chat = chat_in(name)
    turn = chat.turn(tools=[Tool("f", None, closed(a=rule))])
    pieces, _ = chat.stream(turn, calling(name, {"a": "uvwxyz"}))
    texts = [delta.text for piece in pieces for delta in piece.deltas]
    assert "".join(texts) == '{"a": "uvwxyz"}'
    assert set("vwxyz") <= set(texts)


@EVERY_FORMAT
def test_wherever_a_required_answer_is_cut_it_is_the_start_of_the_whole_one(name):
    chat = chat_in(name)
    tool = Tool("f", None, closed(a=STRING, b={"type": "array"}, c=INTEGER))
    turn = chat.turn(tools=[tool, TIME], tool_choice="required")
    whole = [("f", '{"a": "x y", "b": [1, "z"], "c": 2}'), NOW]
    ids = chat.ids(says(name, *whole))
    for length in range(1, len(ids)):
        found = chat.items(turn, ids[:length], finish_reason="length")
        for (kind, text), (tool_name, arguments) in zip(found, whole, strict=False):
            assert (kind, text) == (tool_name, arguments[: len(text)])


@EVERY_FORMAT
def test_a_call_of_an_unknown_tool_is_text_and_a_repeated_one_ends_the_answer(name):
    chat = chat_in(name)
    turn, said = chat.turn(tools=TOOLS), says(name, ("other", '{"a": "b"}'))
    assert chat.items(turn, said) == [("text", said.lstrip())]
    assert chat.items(turn, says(name, OSLO, ROME, OSLO, NOW)) == [OSLO, ROME]


@pytest.mark.parametrize(
    ("rule", "written", "value"),
    [
        (STRING, "12", "12"),
        (STRING, " [1]\n", " [1]\n"),
        (STRING, "", ""),
        (INTEGER, " 12 ", 12),
        (INTEGER, "12 days", "12 days"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "Nonesuch", "Nonesuch"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "array"}, "['a', None,]", ["a", None]),
        ({"type": "array"}, "['a", "['a"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "007", "007"),
        ({"type": {}, "anyOf": 1, "$ref": 2}, "1", 1),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(rule, written, value):
    chat = chat_in("qwen-xml")
    turn = chat.turn(tools=[Tool("f", None, closed(a=rule) | {"$defs": {"text": STRING}})])
    assert chat.items(turn, xml(("a", written))) == [("f", json.dumps({"a": value}))]


@pytest.mark.parametrize(
    ("name", "said", "expected"),
    [
        ("qwen-xml", "<function=weather><parameter=city>Oslo</parameter></function>", [OSLO]),
        ("qwen-xml", "<tool_call>\n<function=time>\n</function>", [NOW]),
        ("qwen-xml", says("qwen-xml", NOW) + "\n<tool_response>Noon", [NOW]),
        ("qwen-xml", "Use <function=x> so.", [("text", "Use <function=x> so.")]),
        ("glm", says("glm", OSLO).replace("<arg_", "\n<arg_").replace("</t", "\n</t"), [OSLO]),
        ("gemma-4", '<|tool_call>call:weather{city: "Oslo"}<tool_call|>', [OSLO]),
        ("gemma-4", says("gemma-4", NOW) + "<|tool_response>response", [NOW]),
        ("pythonic", " [weather(city = 'Oslo'), time( ),]", [OSLO, NOW]),
        ("pythonic", "[weather(city='It's \\'\\u00e9')]", [("weather", '{"city": "It\'s \'é"}')]),
        ("pythonic", "[weather(city=New York )]", [("weather", '{"city": "New York"}')]),
        ("pythonic", "[1, 2] and [time()]", [("text", "[1, 2] and [time()]")]),
        ("muse", "<|message|>Hi", [("text", "Hi")]),
    ],
)
def test_other_ways_to_say_it(name, said, expected):
    chat = chat_in(name)
    assert chat.items(chat.turn(tools=TOOLS), said) == expected


TREE = {"anyOf": [INTEGER, closed(of={"type": "array", "items": {"$ref": "#/$defs/tree"}})]}
RULES = [
    ({"enum": ["a", "a b", 2, None]}, ["a b", 2, None], ["b", 3]),
    ({"type": "string", "pattern": "^a\\d+$|b$"}, ["a12", "xb"], ["a", "xa1", "bx"]),
    ({"type": "string", "minLength": 2, "maxLength": 3}, ["ab", "é\n🐔"], ["a", "abcd"]),
    ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29"]),
    ({"type": "integer", "minimum": 3, "exclusiveMaximum": 20}, [3, 19], [2, 20, 3.5]),
    ({"anyOf": [{"type": "string", "maxLength": 1}, {"type": "null"}]}, ["n", None], ["nu"]),
    ({"type": ["string", "number"], "minimum": 5}, ["a", 5.5], [4]),
    ({"type": ["string", "array"], "items": INTEGER}, ["a", [1]], [["a"]]),
    ({"type": "array", "items": {"enum": ["a"]}, "maxItems": 2}, [[], ["a"] * 2], [["a"] * 3]),
    ({"type": "array", "prefixItems": [INTEGER, STRING], "items": False}, [[1, "a"]], [[1, 1]]),
    ({"type": "array", "minItems": 2, "items": INTEGER}, [[1, 2], [1, 2, 3]], [[1]]),
    ({"type": "object", "additionalProperties": INTEGER}, [{}, {"x": 1, "y": 2}], [{"x": "a"}]),
    (
        {
            "type": "object",
            "properties": {"a": INTEGER, "b": INTEGER, "c": STRING},
            "required": ["b"],
        },
        [{"b": 1}, {"a": 1, "b": 1, "c": "", "d": [None]}],
        [{"a": 1}, {"b": 1, "c": 1}],
    ),
    ({"$ref": "#/$defs/tree"}, [1, {"of": [{"of": []}, 2]}], [{"of": [{}]}]),
    ({"allOf": [closed(a=INTEGER), {"properties": {"a": {"minimum": 2}}}]}, [{"a": 2}], [{"a": 1}]),
    ({"oneOf": [INTEGER, {"type": "boolean"}]}, [1, True], [None]),
]


@NOTATIONS
@pytest.mark.parametrize(("rule", "good", "bad"), RULES)
def test_a_schema_is_enforced(name, rule, good, bad):
    chat, schema = chat_in(name), closed(v=rule) | {"$defs": {"tree": TREE}}
    turn = strict(chat, schema)
    assert [x for x in good + bad if chat.may_say(turn, calling(name, {"v": x}))] == good
    ends = ['"', '<|"|>', "</arg_value>", "\n</parameter>", *closers(name)]
    words = [*ends, *(f"b{end}" for end in ends), *"')[{", "null", "12", '">']
    answers = list(filter(None, (wander(chat, turn, seed, words, 400) for seed in range(8))))
    assert answers
    for ids in answers:
        calls = [item for item in chat.items(turn, ids) if item[0] != "reasoning"]
        assert {tool for tool, _ in calls} == {"f"}
        for _, text in calls:
            jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("format", FORMAT_PATTERNS)
def test_a_bare_string_of_a_format_is_one_that_json_would_allow(format):
    chat, schema = chat_in("glm"), closed(v={"type": "string", "format": format})
    turn, in_json = strict(chat, schema), strict(chat_in("hermes"), schema)
    answers = list(filter(None, (wander(chat, turn, seed, "@.:/-1") for seed in range(10))))
    assert answers
    for ids in answers:
        assert chat_in("hermes").may_say(in_json, says("hermes", chat.items(turn, ids)[0]))


@NOTATIONS
@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"type": "object", "minProperties": 1}, "minProperties"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"const": [1]}, "an array or an object in const"),
        ({"type": "array", "maxItems": "1"}, "maxItems"),
        ({"type": "float"}, "float"),
    ],
)
def test_what_cannot_be_enforced_is_refused_if_strict_and_otherwise_left_out(name, rule, cause):
    chat, schema = chat_in(name), closed(a=rule, b={"enum": ["b"]})
    with pytest.raises(RequestError, match=f"the tool 'f': .*{cause}"):
        chat.matcher(strict(chat, schema))
    turn = chat.turn(tools=[Tool("f", None, schema)], tool_choice="required")
    value = {"object": {}, "array": []}.get(rule.get("type"), 1)
    assert [chat.may_say(turn, calling(name, {"a": value, "b": b})) for b in "bc"] == [True, False]


def test_an_anchor_within_a_bare_strings_pattern_is_refused():
    chat = chat_in("qwen-xml")
    with pytest.raises(RequestError, match="the tool 'f'"):
        chat.matcher(strict(chat, closed(a={"type": "string", "pattern": "(^a|^b)c"})))


@NOTATIONS
def test_many_tools_with_many_optional_parameters_fit_a_grammar(name):
    def tool(index, count):
        properties = {f"p{i:03}": [STRING, INTEGER, {}][(i + index) % 3] for i in range(count)}
        return Tool(f"f{index or ''}", None, {"properties": properties | {f"q{index}": STRING}})

    chat, tools = chat_in(name), [tool(0, 200), *(tool(index, 6) for index in range(1, 60))]
    turn = chat.turn(tools=tools, tool_choice="required")
    assert chat.may_say(turn, calling(name, {"p199": 1}))
    assert not chat.may_say(turn, calling(name, {"p199": 1.5}))


def test_a_call_may_begin_before_the_reasoning_is_closed():
    chat = chat_in("qwen-xml", OTHER_FORMATS["qwen-xml"][0] + "<think>\n")
    said = "Ask.\n" + says("qwen-xml", OSLO)
    for choice in ("auto", "required"):
        turn = chat.turn(tools=TOOLS, tool_choice=choice)
        assert chat.items(turn, said) == [("reasoning", "Ask."), OSLO]
    assert (chat.may_say(turn, said), chat.may_say(turn, said.replace("Os", "X"))) == (True, False)


def test_a_broken_draft_ends_where_the_next_begins():
    chat = chat_in("qwen-xml", OTHER_FORMATS["qwen-xml"][0] + "<think>\n")
    broken = "<tool_call>\n<function=weather>\n<parameter=city>\nNo."
    found = chat.items(chat.turn(tools=TOOLS), broken + says("qwen-xml", OSLO))
    assert found == [("reasoning", broken), OSLO]


def test_a_call_with_no_tag_stays_reasoning():
    chat, said = (
        chat_in("pythonic", OTHER_FORMATS["pythonic"][0] + "<think>"),
        says("pythonic", NOW),
    )
    assert chat.items(chat.turn(tools=TOOLS), said) == [("reasoning", said)]


@pytest.mark.parametrize("name", ["gemma-4", "muse"])
def test_reasoning_has_its_own_channel(name):
    chat, thought = chat_in(name), ("reasoning", "Hm. So.")
    said = says(name, text="ab", reasoning="Hm. So.")
    for turn in (chat.turn(), chat.turn(grammar=Grammar("regex", "ab"))):
        assert chat.items(turn, said) == [thought, ("text", "ab")]
    assert (chat.may_say(turn, said), chat.may_say(turn, said + "c")) == (True, False)
    turn, said = (
        chat.turn(tools=TOOLS, tool_choice="required"),
        says(name, OSLO, reasoning="Hm. So."),
    )
    assert (chat.may_say(turn, said), chat.items(turn, said)) == (True, [thought, OSLO])


def test_muse_continues_a_message_without_a_header():
    chat, messages = chat_in("muse"), [*HELLO, {"role": "assistant", "content": "It"}]
    turn = chat.turn(messages, ending="open", grammar=Grammar("regex", " is"))
    assert (chat.may_say(turn, " is"), chat.items(turn, " is")) == (True, [("text", " is")])


def test_the_text_follows_the_reasoning_as_closely_as_in_the_template():
    source = OTHER_FORMATS["glm"][0].replace("{{ m.content }}", "</think>{{ m.content }}")
    chat = chat_in("glm", source + "<think>")
    assert chat.may_say(chat.turn(grammar=Grammar("regex", "a")), "Hm</think>a")


def exchange(arguments, content="", result="Sleet"):
    said = {
        "role": "assistant",
        "content": content,
        "tool_calls": [call("x", "weather", arguments)],
    }
    return [*HELLO, said, {"role": "tool", "tool_call_id": "x", "content": result}]


LFM_2 = (
    "{% if tools %}List of tools: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
)


@pytest.mark.parametrize(("name", "source"), [*((x, None) for x in OTHER_FORMATS), ("lfm", LFM_2)])
def test_look_alikes_stay_text_and_broken_arguments_are_kept(name, source):
    chat = chat_in(name, source)

    def tokens(text):
        messages = exchange(json.dumps({text: text}), result=text)
        prompt = chat.turn(messages, tools=[replace(WEATHER, description=text)]).prompt
        return [id for id in prompt if id in chat.tokenizer.added_tokens]

    assert tokens(" ".join(chat.tokenizer.added_ids)) == tokens("a")
    prompt = chat.prompt(exchange("cut {"), tools=TOOLS)
    assert ("cut {" in prompt, "# Tools" in prompt) == (True, False)


def test_calls_are_written_out_for_a_template_that_prints_only_tools():
    prompt = chat_in("lfm", LFM_2).prompt(exchange(OSLO[1]), tools=TOOLS)
    assert f"assistant\n{says('lfm', OSLO)}<|im_end|><|im_start|>tool\nSleet" in prompt


def test_tools_are_described_in_the_models_own_format_if_the_template_prints_only_calls():
    name = "deepseek-r1"
    chat = chat_in(name, OTHER_FORMATS[name][0].replace("tools | tojson if tools", "''"))
    prompt = chat.prompt(exchange(OSLO[1]), tools=TOOLS)
    example = says(name, ("function_name", '{"parameter_name": "its value"}'))
    assert all(text in prompt for text in ["Writes a note.", example, says(name, OSLO)])


GEMMA = OTHER_FORMATS["gemma-4"][0]
MISPLACING = {
    "loses the call": GEMMA.replace("in m.tool_calls", "in m.tool_calls if not m.content"),
    "prints the text last": GEMMA.replace("m.content", "m.content if not m.tool_calls")
    + "{% for m in messages if m.tool_calls %}{{ m.content }}{% endfor %}",
}


@pytest.mark.parametrize("fault", MISPLACING)
def test_text_beside_a_call_is_left_out_if_the_template_cannot_place_it(fault):
    messages = exchange(OSLO[1], "Wait.")
    prompt = chat_in("gemma-4", MISPLACING[fault]).prompt(messages, tools=TOOLS)
    assert (says("gemma-4", OSLO) in prompt, "Wait." in prompt) == (True, False)
    assert "Wait." in chat_in("gemma-4").prompt(messages, tools=TOOLS)
