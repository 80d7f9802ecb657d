"""What a turn's grammar lets a model say, and that the parser reads the same into it."""

import json
import re
from dataclasses import replace

import pytest

from lockstep import RequestError
from lockstep.text.answers import tool_schemas
from lockstep.text.conversation import Tool
from lockstep.text.grammars.grammar import Grammar
from lockstep.text.prompts.messages import MAX_TOOLS
from support.formats import (
    CITY,
    FORMATS,
    NOTE,
    OTHER_FORMATS,
    TIME,
    WEATHER,
    chat_in,
    closers,
    says,
    wander,
)

NAMES = [name for name in FORMATS | OTHER_FORMATS if name != "alternating"]
EVERY_FORMAT = pytest.mark.parametrize("name", NAMES)
TOOLS = [WEATHER, TIME]
STRICT = [replace(WEATHER, is_strict=True), TIME]
OSLO, PARIS, NOW = ("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Paris"}'), ("time", "{}")
NAMED = {
    "type": "object",
    "properties": {"name": {"enum": ["Ann"]}},
    "required": ["name"],
    "additionalProperties": False,
}
ANSWERS = {
    "text": ((), "It is <b>."),
    "json": ((), '{"name": "Ann"}'),
    "oslo": ([OSLO], ""),
    "paris": ([PARIS], ""),
    "now": ([NOW], ""),
    "both": ([OSLO, NOW], ""),
    "unknown": ([("other", "{}")], ""),
}
PATCH = replace(
    NOTE, grammar=Grammar("lark", 'start: "begin\\n" LINE+ "end"\nLINE: /\\+["a\\\\]*\\n/')
)


@EVERY_FORMAT
@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, "oslo now both"),
        ({"tools": TOOLS, "tool_choice": "required", "allowed_tools": ["weather"]}, "oslo"),
        ({"tools": TOOLS, "tool_choice": "required", "parallel_calls": False}, "oslo now"),
        ({"tools": TOOLS, "allowed_tools": ["time"]}, "text json now"),
        ({"tools": TOOLS, "tool_choice": "none"}, "text json"),
        ({"tools": STRICT}, "text json oslo now both"),
        ({"tools": STRICT, "parallel_calls": False}, "text json oslo now"),
        ({"grammar": Grammar("json_schema", NAMED)}, "json"),
        ({"grammar": Grammar("regex", "It is .*")}, "text"),
        ({"tools": TOOLS, "grammar": Grammar("json_schema", NAMED)}, "json oslo paris now both"),
    ],
)
def test_what_may_be_said(name, options, allowed):
    chat, allowed = chat_in(name), set(allowed.split())
    turn = chat.turn(**options)
    if name in ("llama", "harmony"):  # one call ends the answer
        allowed.discard("both")
    # With no tag, a call is text unless it names a tool.
    is_untagged = name in ("llama", "pythonic")
    answers = {k: v for k, v in ANSWERS.items() if not (is_untagged and k == "unknown")}
    for reasoning in ["a <tool_call> b", None][: 1 if name == "thinking-opened" else 2]:
        if name == "thinking-special" and reasoning:
            reasoning = "a b"
        said = {
            key: says(name, *calls, text=text, reasoning=reasoning)
            for key, (calls, text) in answers.items()
        }
        assert {key for key in said if chat.may_say(turn, said[key])} == allowed


@EVERY_FORMAT
def test_a_grammar_is_used_only_where_it_is_needed(name):
    assert chat_in(name).turn().grammar is None
    assert chat_in(name).turn(tools=[*TOOLS, NOTE]).grammar is None


@EVERY_FORMAT
@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": "required"},
        {"parallel_calls": False},
        {"grammar": Grammar("regex", r" ?\n?[ab]{2} ")},
        {"grammar": Grammar("json_schema", NAMED)},
    ],
)
def test_whatever_the_masks_allow_is_read_as_what_was_asked(name, options):
    chat = chat_in(name)
    turn = chat.turn(tools=[STRICT[0], replace(TIME, is_strict=True), NOTE], **options)
    attempts = [wander(chat, turn, seed, closers(name)) for seed in range(12)]
    answers = [ids for ids in attempts if ids is not None]
    assert len(answers) >= 8
    for ids in answers:
        items = [item for item in chat.items(turn, ids) if item[0] != "reasoning"]
        calls = [(tool, text) for tool, text in items if tool != "text"]
        for tool, text in calls:
            if tool == "weather":
                assert json.loads(text) in [{"city": c} for c in CITY["properties"]["city"]["enum"]]
            assert tool != "time" or json.loads(text) == {}
        if "tool_choice" in options:
            assert items == calls != []
        elif "parallel_calls" in options:
            assert len(calls) <= 1
        elif items != calls or not items:
            ((_, text),) = items
            if options["grammar"].kind == "regex":
                assert re.fullmatch(options["grammar"].source, text)
            else:
                assert json.loads(text) == {"name": "Ann"}


@EVERY_FORMAT
def test_a_custom_tools_grammar_holds_for_its_input(name):
    chat = chat_in(name)
    turn = chat.turn(tools=[PATCH], tool_choice="required")
    assert "must match this grammar" in chat.tokenizer.decode(turn.prompt)
    inputs = []
    for seed in range(6):
        tool, text = chat.items(turn, wander(chat, turn, seed, limit=3000))[-1]
        assert (tool, bool(re.fullmatch(r'begin\n(\+["a\\]*\n)+end', text))) == ("note", True)
        inputs.append(text)
    assert '"' in "".join(inputs)


@pytest.mark.parametrize(
    "name", ["hermes", "described", "mistral", "mistral-list", "granite", "granite-3.1", "harmony"]
)
def test_text_may_come_before_a_strict_call(name):
    chat = chat_in(name)
    turn = chat.turn(tools=STRICT)
    assert chat.may_say(turn, says(name, OSLO, text="One <tool moment."))
    assert not chat.may_say(turn, says(name, PARIS, text="One moment."))


@pytest.mark.parametrize("name", ["granite", "granite-3.1"])
@pytest.mark.parametrize("written_as", ["granite", "granite-3.1"])
@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}])
def test_granite_is_held_to_its_schemas_after_either_tag(name, written_as, options):
    chat = chat_in(name)
    turn = chat.turn(tools=STRICT, **options)
    good, bad = says(written_as, OSLO), says(written_as, PARIS)
    assert (chat.may_say(turn, good), chat.may_say(turn, bad)) == (True, False)
    assert chat.items(turn, good) == [OSLO]


def test_no_reasoning_comes_after_the_prompt_has_closed_it():
    chat, grammar = chat_in("thinking"), Grammar("regex", "a")
    assert chat.turn(grammar=grammar, reasoning_effort="none").grammar == grammar


@pytest.mark.parametrize(
    ("name", "message", "rest"),
    [
        ("thinking", {"content": "<think>So"}, " it is.</think>\n\nab"),
        ("thinking", {"content": "It is "}, "ab"),
        ("harmony", {"content": "It is "}, "ab"),
        (
            "harmony",
            {"reasoning_content": "So"},
            " it is.<|end|><|start|>assistant<|channel|>final<|message|>ab",
        ),
    ],
)
def test_a_message_is_continued_where_it_stands(name, message, rest):
    chat = chat_in(name)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", **message}]
    turn = chat.turn(messages, ending="open", grammar=Grammar("regex", "ab"))
    assert chat.may_say(turn, rest)
    items = [(kind, text.strip()) for kind, text in chat.items(turn, rest)]
    assert items == [("reasoning", "it is.")] * (rest != "ab") + [("text", "ab")]


@pytest.mark.parametrize("name", ["hermes", "harmony"])
@pytest.mark.parametrize("rule", [{"not": {"type": "string"}}, {"pattern": "a(?!b)"}])
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_it_is_strict(name, rule, caplog):
    chat, odd = chat_in(name), Tool("odd", None, {"properties": {"a": rule}})
    turn = chat.turn(tools=[odd, WEATHER], tool_choice="required")
    calls = [("odd", '{"a": "ab"}'), OSLO, ("odd", "[]"), PARIS]
    assert [chat.may_say(turn, says(name, call)) for call in calls] == [True, True, False, False]
    assert "'odd'" in caplog.text
    with pytest.raises(RequestError, match=r"the tool 'odd': .*('not'|look-around)"):
        chat.matcher(chat.turn(tools=[WEATHER, replace(odd, is_strict=True)]))


@pytest.mark.parametrize("name", ["hermes", "harmony"])
@pytest.mark.parametrize(
    ("rule", "good", "bad"),
    [
        ({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, ["a"], [1]),
        ({"type": "string", "not": {"const": "a"}}, "b", 1),
        ({"type": "string", "pattern": "a(?!b)", "maxLength": 2}, "ac", "acc"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, "a"),
        ({"type": "float", "minimum": 1}, 1.5, 0),
        ({"type": "integer", "$ref": "other.json"}, 1, "a"),
        (
            {
                "type": "object",
                "patternProperties": {"a": {}, "b": {}},
                "additionalProperties": False,
            },
            {"a": 1},
            1,
        ),
    ],
)
def test_the_rest_of_a_schema_that_is_not_strict_is_enforced(name, rule, good, bad):
    properties = {"a": rule, "b": {"type": "string", "pattern": "^b"}}
    tool = Tool("odd", None, {"properties": properties, "required": ["a", "b"]})
    turn = chat_in(name).turn(tools=[tool], tool_choice="required")
    calls = [{"a": good, "b": "b"}, {"a": bad, "b": "b"}, {"a": good, "b": "c"}, {"a": good}]
    allowed = [chat_in(name).may_say(turn, says(name, ("odd", json.dumps(x)))) for x in calls]
    assert allowed == [True, False, False, False]


def test_an_unknown_format_is_refused_only_in_a_strict_tool():
    chat, tool = chat_in("hermes"), Tool("odd", None, {"properties": {"a": {"format": "uuid4"}}})
    turn = chat.turn(tools=[tool], tool_choice="required")
    assert chat.may_say(turn, says("hermes", ("odd", '{"a": "b"}')))
    with pytest.raises(RequestError, match=r"the tool 'odd': .* format 'uuid4'"):
        chat.matcher(chat.turn(tools=[replace(tool, is_strict=True)]))


def test_a_fault_is_blamed_on_a_tool_only_if_it_is_the_tools(monkeypatch):
    chat, broken = chat_in("hermes"), Grammar("regex", "(")
    with pytest.raises(RequestError, match="the tool 'note': "):
        chat.matcher(chat.turn(tools=[replace(NOTE, grammar=broken)]))
    with pytest.raises(RequestError, match=r"^the schema or grammar"):
        chat.matcher(chat.turn(tools=STRICT, grammar=broken))
    monkeypatch.setattr(tool_schemas, "MAX_SEARCH_CPU_SECONDS", -1)
    with pytest.raises(RequestError, match="one by one"):
        chat.matcher(chat.turn(tools=STRICT, grammar=broken))


@pytest.mark.parametrize(
    "options", [{}, {"tool_choice": "required"}, {"grammar": Grammar("json_schema", NAMED)}]
)
@pytest.mark.parametrize("start", ['{"type": "function", "name": ', '{"type":"function","name":'])
def test_llama_may_begin_a_call_with_its_type(options, start):
    chat = chat_in("llama")
    turn = chat.turn(tools=STRICT, **options)
    good, bad = (f'{start}"weather", "parameters": {call[1]}}}' for call in (OSLO, PARIS))
    assert (chat.may_say(turn, good), chat.may_say(turn, bad)) == (True, False)
    assert chat.items(turn, good) == [OSLO]


@pytest.mark.parametrize("start", ['{"n\\u0061me"', '{"type": "f", "name"', '{"id": "a", "name"'])
def test_what_llamas_grammar_takes_for_text_is_no_call(start):
    chat, said = chat_in("llama"), f'{start}: "weather", "parameters": {PARIS[1]}}}'
    turn = chat.turn(tools=STRICT)
    assert (chat.may_say(turn, said), chat.items(turn, said)) == (True, [("text", said)])


@pytest.mark.parametrize("name", ["thinking", "llama", "harmony", "qwen-xml", "pythonic", "muse"])
def test_the_most_tools_still_fit_a_grammar(name):
    names = [f"server_{index % 7}.tool_{index}_with_a_long_name" for index in range(MAX_TOOLS)]
    turn = chat_in(name).turn(tools=[Tool(tool, is_strict=True) for tool in names])
    assert chat_in(name).may_say(turn, says(name, (names[-1], "{}")))
