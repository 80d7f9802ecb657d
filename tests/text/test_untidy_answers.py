"""Answers with a call in their reasoning, a result that is made up, or a call that is repeated."""

import json
import random
from dataclasses import replace

import pytest

from lockstep.engine.constraint import allows
from lockstep.text.grammars.grammar import Grammar
from support.formats import FORMATS, HELLO, NOTE, TIME, WEATHER, call, chat_in, says

TOOLS = [WEATHER, TIME, NOTE]
STRICT = [replace(WEATHER, is_strict=True), TIME]
OSLO, ROME, PARIS = (("weather", f'{{"city": "{city}"}}') for city in ("Oslo", "Rome", "Paris"))
NOW, ASKED = ("time", "{}"), ("reasoning", "Ask.")
AFTER_RESULT = [
    *HELLO,
    {"role": "assistant", "tool_calls": [call("x", *OSLO)]},
    {"role": "tool", "tool_call_id": "x", "content": "Sleet"},
]
TAGGED = [name for name in FORMATS if name not in ("harmony", "alternating")]
THINKING = [name for name in FORMATS if name.startswith("thinking")]
MISTRAL = ["mistral", "mistral-list"]
GRANITE = ["granite", "granite-3.1"]


def thinker(name):
    """A chat that reasons, and what its answers begin with."""
    if name in THINKING:
        return chat_in(name), "" if name == "thinking-opened" else "<think>"
    return chat_in(name, FORMATS[name][0] + "{# <think> #}"), "<think>"


def items(chat, turn, said, **options):
    """They are the same, however the tokens arrive."""
    found = chat.items(turn, said, **options)
    assert found == chat.items(turn, said, step=1000, **options)
    return found


@pytest.mark.parametrize("name", [*THINKING, *MISTRAL, *GRANITE, "llama"])
@pytest.mark.parametrize("end", ["", "\n", "</think>", "\n</think>\n\n"])
def test_calls_that_end_the_reasoning_are_the_answer(name, end):
    chat, start = thinker(name)
    said = f"{start}Ask.\n{says(name, OSLO, NOW)}{end}"
    assert items(chat, chat.turn(tools=TOOLS), said) == [ASKED, OSLO, NOW]
    if name == "llama":
        return
    for options in [{"tool_choice": "required"}, {"grammar": Grammar("regex", "a")}, {}]:
        turn = chat.turn(tools=STRICT, **options)
        assert (chat.may_say(turn, said), items(chat, turn, said)) == (True, [ASKED, OSLO, NOW])
        assert not chat.may_say(turn, said.replace("Oslo", "Paris"))
    assert items(chat, chat.turn(tools=TOOLS, parallel_calls=False), said) == [ASKED, OSLO]


DRAFT = says("hermes", OSLO)


@pytest.mark.parametrize("name", THINKING)
@pytest.mark.parametrize(
    ("thought", "rest", "expected"),
    [
        (f"{DRAFT} Now I wait.", "", [OSLO]),
        (f"{DRAFT} Now I wait.", "</think>", [OSLO]),
        (f"{DRAFT} and {DRAFT} and {says('hermes', NOW)} do.", "</think>", [OSLO, NOW]),
        (f"Ask. {DRAFT}", "</think>\n\nWait.", [("text", "Wait."), OSLO]),
        (f"{DRAFT} No, I know it.", "</think>\n\nCold.", [("text", "Cold.")]),
        (f"Like this: {DRAFT}", f"\n</think>\n\n{DRAFT}", [OSLO]),
        (f"Like this: {DRAFT}", f"</think>\n\n{says('hermes', ROME)}", [ROME]),
        ("Use <tool_call> tags.", "</think>", []),
        (says("hermes", ("other", "{}")), "</think>", []),
        (says("hermes", ("time", "{...}")), "</think>", []),
        ('<tool_call>{"name": "time", "arguments": {"', "</think>Hi", [("text", "Hi")]),
    ],
)
def test_a_call_in_the_reasoning_is_a_draft_if_another_answer_follows(
    name, thought, rest, expected
):
    chat, start = thinker(name)
    found = items(chat, chat.turn(tools=TOOLS), start + thought + rest)
    assert found == [("reasoning", thought), *expected]


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_reasoning_holds_no_call_unless_one_may_be_made(options):
    chat = chat_in("thinking")
    assert items(chat, chat.turn(**options), f"<think>{DRAFT}</think>") == [("reasoning", DRAFT)]


def test_reasoning_that_is_cut_short_makes_only_a_whole_call_at_its_end():
    chat = chat_in("thinking")
    for thought, expected in [
        (DRAFT, [OSLO]),
        (f"{DRAFT} But", [("reasoning", f"{DRAFT} But")]),
        (DRAFT[:-20], [("reasoning", DRAFT[:-20])]),
        (f"{DRAFT}</think>But", [("reasoning", DRAFT), ("text", "But")]),
    ]:
        turn = chat.turn(tools=TOOLS)
        assert items(chat, turn, f"<think>{thought}", finish_reason="length") == expected


def test_a_broken_draft_does_not_hold_up_the_answer():
    chat = chat_in("thinking")
    said = '<think><tool_call>{"name": "time", "arguments": {"</think>abc'
    pieces, _ = chat.stream(chat.turn(tools=TOOLS), said)
    assert [piece.part.text for piece in pieces[-4:]] == [*"abc", ""]


@pytest.mark.parametrize("name", [*THINKING, *MISTRAL, *GRANITE, "described"])
def test_no_call_escapes_its_schema(name):
    """The model would call with a wrong city, in and out of reasoning and of the result's tags."""
    chat, start = thinker(name) if name != "described" else (chat_in(name), "<tool_response>")
    turn, rng, cities = chat.turn(tools=STRICT), random.Random(0), []
    bare = f'\n{{"name": "weather", "arguments": {PARIS[1]}}}'
    words = [says(name, PARIS), says(name, OSLO), bare, "So", "\n", "</think>\n\n", "<tool_call>"]
    for _ in range(150):
        said = rng.choice([start, start + "</think>\n\n<tool_response>"])
        said += "".join(rng.choices(words, k=rng.randrange(1, 5)))
        matcher, ids = chat.matcher(turn), []
        mask = matcher.advance([])
        for id in chat.ids(said):
            if allows(mask, id):
                ids.append(id)
                mask = matcher.advance([id])
        if allows(mask, chat.end_id):
            cities += [json.loads(x) for kind, x in chat.items(turn, ids) if kind == "weather"]
    assert {arguments["city"] for arguments in cities} == {"Oslo"}


def ends_early(chat, turn, said):
    """The items of an answer that must end before its last token."""
    said += " and so on"
    _, whole = chat.stream(turn, said, finish_reason="length")
    assert (whole.part.finish_reason, whole.is_cut_off) == ("stop", False)
    assert len(whole.part.tokens) < len(chat.ids(said))
    return items(chat, turn, said)


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize("again", [OSLO[1], '{ "city":"\\u004fslo" }'])
def test_an_answer_ends_where_it_repeats_a_call(name, again):
    chat = chat_in(name)
    said = says(name, OSLO, ROME, NOW, ("weather", again), PARIS, reasoning="")
    assert ends_early(chat, chat.turn(tools=TOOLS), said) == [OSLO, ROME, NOW]


@pytest.mark.parametrize("name", THINKING)
@pytest.mark.parametrize("rest", [DRAFT, "<tool_response>"])
def test_reasoning_ends_where_it_repeats_its_call_or_makes_up_the_result(name, rest):
    chat, start = thinker(name)
    assert ends_early(chat, chat.turn(tools=TOOLS), f"{start}Ask.{DRAFT}\n{rest}") == [ASKED, OSLO]


def test_a_tools_second_call_that_is_cut_short_is_still_shown():
    chat, said = chat_in("hermes"), says("hermes", OSLO, ROME)
    _, whole = chat.stream(chat.turn(tools=TOOLS), said[: said.index("ome")])
    assert (whole.is_cut_off, whole.deltas[1].text) == (True, '{"city": "R')


@pytest.mark.parametrize("name", ["hermes", "described", "thinking-special", *MISTRAL])
@pytest.mark.parametrize("messages", [HELLO, AFTER_RESULT])
def test_an_answer_ends_where_it_starts_a_result(name, messages):
    chat, tag = chat_in(name), "[TOOL_RESULTS]" if name in MISTRAL else "<tool_response>"
    turn = chat.turn(messages, tools=TOOLS)
    made_up = f"{tag}\nSunny\n{says(name, NOW)}"
    assert ends_early(chat, turn, f"{says(name, OSLO)}\n{made_up}") == [OSLO]
    assert ends_early(chat, turn, f"Wait. {made_up}") == [("text", "Wait.")]
    for options in [{"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}]:
        ((_, text),) = ends_early(chat, chat.turn(messages, **options), f"Wait.\n{tag}Sunny")
        assert text.strip() == "Wait."


def test_an_answer_ends_where_it_closes_a_result():
    chat = chat_in("described")
    turn = chat.turn(AFTER_RESULT, tools=TOOLS)
    assert ends_early(chat, turn, "Sleet\n</tool_response>") == [("text", "Sleet")]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "<tool_response>\nSunny"),
        ({"tools": TOOLS}, "It comes between <tool_response> and </tool_response>\nas text."),
        ({"tools": TOOLS, "tool_choice": "none"}, "It comes after <tool_response> as text."),
        ({"tools": TOOLS, "grammar": Grammar("regex", "(?s:.*)")}, "<tool_response>\nSunny"),
    ],
)
def test_the_results_tag_is_text_where_it_starts_no_result(options, said):
    chat = chat_in("described")
    assert items(chat, chat.turn(**options), said) == [("text", said)]


@pytest.mark.parametrize(
    ("messages", "inside", "expected"),
    [
        (HELLO, DRAFT, [OSLO]),
        (HELLO, f'{{"name": "weather", "arguments": {OSLO[1]}}}', [OSLO]),
        (HELLO, '{"name": "time"}', []),
        (HELLO, '{"name": "weather", "content": "Sunny"}', []),
        (HELLO, "Sunny", []),
        (AFTER_RESULT, DRAFT, [OSLO]),
        (AFTER_RESULT, "There is sleet.", [("text", "There is sleet.")]),
    ],
)
def test_a_small_model_may_put_its_call_or_its_answer_in_a_results_tags(messages, inside, expected):
    chat, said = chat_in("described"), f"<tool_response>\n{inside}\n</tool_response>"
    assert ends_early(chat, chat.turn(messages, tools=TOOLS), said) == expected
