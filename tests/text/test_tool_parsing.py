"""From an answer's tokens to reasoning, text and calls, in the formats that use tags."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.api.turns import call_id
from support.formats import FORMATS, NOTE, TIME, WEATHER, chat_in, says

TOOLS = [WEATHER, TIME, NOTE]
TAGGED = [name for name in FORMATS if name not in ("harmony", "alternating")]
HERMES = ["hermes", "described", "thinking-special"]
OSLO, NOW = ("weather", '{"city": "Oslo"}'), ("time", "{}")
AWKWARD = st.lists(
    st.sampled_from([*'{}[]"\\ \n,:<é🐔a', "</tool_call>", "<tool_call>", "</think>", "[ARGS]"]),
    max_size=8,
).map("".join)


def items(name, said, **options):
    chat = chat_in(name)
    return chat.items(chat.turn(tools=TOOLS), said, **options)


@pytest.mark.parametrize("name", TAGGED)
@settings(max_examples=25)
@given(
    values=st.lists(AWKWARD, min_size=1, max_size=3, unique=True),
    ascii=st.booleans(),
    step=st.integers(1, 9),
)
def test_calls_come_out_as_they_went_in_however_they_are_cut(name, values, ascii, step):
    written, expected = [], []
    for index, value in enumerate(values):
        tool, arguments = ("note", {"input": value}) if index % 2 else ("weather", {value: [value]})
        written.append((tool, json.dumps(arguments, ensure_ascii=ascii)))
        expected.append((tool, value) if index % 2 else written[-1])
    text = "" if name == "llama" else "One 🐔 <moment."
    said = says(name, *written, text=text, reasoning="Hm.\n\nSo <.")
    opening = [("reasoning", "Hm.\n\nSo <.")] * ("think" in name) + [("text", text)] * bool(text)
    assert items(name, said, step=step) == opening + expected
    if name in ("described", "thinking-spelt"):
        assert items(name, chat_in(name).spelt(said), step=step) == opening + expected


@pytest.mark.parametrize("name", TAGGED)
def test_arguments_stream_as_they_come(name):
    chat, arguments = chat_in(name), '{"city": "abcdef"}'
    pieces, _ = chat.stream(
        chat.turn(tools=TOOLS), says(name, ("weather", arguments), reasoning="")
    )
    texts = [delta.text for piece in pieces for delta in piece.deltas if delta.kind == "call"]
    assert ("".join(texts), set("abcdef") <= set(texts)) == (arguments, True)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        *((name, "Write <tool_call> and\n</tool_call>. ") for name in HERMES),
        *(
            (name, '<tool_call>\n{"name": "nobody", "arguments": {}}</tool_call>')
            for name in HERMES
        ),
        ("hermes", '<tool_call>{"name": "weather", "arguments": 5}</tool_call>'),
        ("hermes", '<tool_call>{"arguments": {oops}, "name": "weather"}</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "wea'),
        ("described", "a <tool_ca"),
        ("llama", '{"name": "Ann", "parameters": {}}'),
        ("llama", '{"name": "weather"}'),
        ("llama", ' {"a": 1}\n'),
        ("llama", 'Like {"name": "time", "parameters": {}}'),
        ("mistral", "[TOOL_CALLS]nobody[ARGS]{}"),
        ("mistral-list", "[TOOL_CALLS] [1, 2]"),
        ("granite-3.1", "Write <tool_call> and [1]."),
        ("granite-3.1", '[{"name": "time", "arguments": {}}]'),
        ("thinking", " \nUse <think> and </think>."),
        ("hermes", "<think>Not this model's way.</think>"),
    ],
)
def test_what_only_looks_like_a_call_is_text(name, said):
    assert items(name, said) == [("text", said)]


@pytest.mark.parametrize(
    ("name", "said", "expected"),
    [
        ("hermes", '<tool_call>{"arguments": {"city": "Oslo"}, "name": "weather"}', [OSLO]),
        ("hermes", '<tool_call>{"name": "time"}</tool_call>\n', [NOW]),
        ("hermes", '<tool_call>{"name": "time", "arguments": "{}"}</tool_call>', [NOW]),
        (
            "hermes",
            '<tool_call>{"name": "time", "arguments": {}</tool_call> Hm',
            [NOW, ("text", "Hm")],
        ),
        ("hermes", '<tool_call>{"name": "time", "arguments": {a</tool_call>', [("time", "{a")]),
        (
            "hermes",
            '<tool_call>{"name": "note", "arguments": {"a": [1]}}',
            [("note", '{"a": [1]}')],
        ),
        ("hermes", '<tool_call>{"name": "note", "arguments": "a\\nb"}', [("note", "a\nb")]),
        ("hermes", '<tool_call>{"arguments": {"input": "a"}, "name": "note"}', [("note", "a")]),
        ("llama", '<|python_tag|>{"type": "function", "name": "time", "parameters": {}}', [NOW]),
        *(
            (name, '<tool_call>\n{"name": "time", "arguments": {}}}\n</tool_call>', [NOW])
            for name in HERMES
        ),
        ("llama", '{"name": "time", "parameters": {}}}', [NOW]),
        (
            "mistral",
            f"[TOOL_CALLS]time[ARGS]{{}}}}[TOOL_CALLS]weather[ARGS]{OSLO[1]}]",
            [NOW, OSLO],
        ),
        ("mistral-list", '[TOOL_CALLS][{"name": "time", "arguments": {}}}]', [NOW]),
        ("mistral", "[TOOL_CALLS]time[CALL_ID]a1b2c3d4e[ARGS]{}", [NOW]),
        ("mistral", '[TOOL_CALLS][{"name": "time", "arguments": {}}]', [NOW]),
        ("mistral-list", '[TOOL_CALLS][{"name": "time", "arguments": {}, "id": "a"}]', [NOW]),
        ("granite", '<|tool_call|>{"name": "time", "arguments": {}}', [NOW]),
        ("granite", '<|tool_call|> [\n {\n  "name": "time",\n  "arguments": {}\n }\n]', [NOW]),
        ("granite-3.1", '<|tool_call|><tool_call>[{"arguments": {}, "name": "time"}]', [NOW]),
        ("thinking", "<think>\n\n</think>\n\nHi", [("text", "Hi")]),
        ("thinking", "<think>Cut <tool_call>", [("reasoning", "Cut <tool_call>")]),
        ("thinking-opened", "So.</think>Hi", [("reasoning", "So."), ("text", "Hi")]),
    ],
)
def test_other_ways_to_say_it(name, said, expected):
    assert items(name, said) == expected


def test_a_tag_that_has_a_token_is_only_quoted_when_spelt_out():
    said = says("hermes", OSLO)
    assert items("hermes", chat_in("hermes").spelt(said)) == [("text", said)]


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_nothing_is_a_call_unless_it_may_be_one(options):
    chat, said = chat_in("hermes"), says("hermes", OSLO, text=" Hi \n")
    pieces, _ = chat.stream(chat.turn(**options), said)
    assert [piece.part.text for piece in pieces[:-1]] == [
        chat.tokenizer.decode([id]) for id in chat.ids(said)
    ]


@pytest.mark.parametrize("finish_reason", ["stop", "length"])
def test_a_call_that_ends_early_is_cut_off(finish_reason):
    chat, said = chat_in("hermes"), says("hermes", OSLO)
    turn = chat.turn(tools=TOOLS)
    _, whole = chat.stream(turn, said[: said.index("slo")], finish_reason=finish_reason)
    assert (whole.is_cut_off, whole.deltas[0].text) == (True, '{"city": "O')
    assert not chat.stream(turn, said)[1].is_cut_off


@pytest.mark.parametrize("name", TAGGED)
def test_no_part_of_a_calls_ending_is_shown_wherever_the_answer_is_cut(name):
    chat = chat_in(name)
    ids = chat.ids(says(name, OSLO, reasoning=""))
    cuts = [ids[:n] for n in range(len(ids) + 1) if OSLO[1] in chat.tokenizer.decode(ids[:n])]
    assert {tuple(items(name, cut, finish_reason="length")) for cut in cuts} == {(OSLO,)}


@pytest.mark.parametrize("name", TAGGED)
def test_no_part_of_a_required_call_is_text_wherever_the_answer_is_cut(name):
    chat = chat_in(name)
    turn = chat.turn(tools=TOOLS, tool_choice="required")
    ids = chat.ids(says(name, OSLO, NOW, reasoning="Hm"))
    for length in range(1, len(ids)):
        assert "text" not in dict(chat.items(turn, ids[:length], finish_reason="length"))


@pytest.mark.parametrize(
    ("name", "said", "text"),
    [
        *((name, 'So.\n<tool_call>\n{"name": "wea', "So.") for name in HERMES),
        ("mistral", "So.[TOOL_CALLS]wea", "So."),
        ("llama", '{"name": "weather", "para', None),
        ("llama", '{"name": "wea', '{"name": "wea'),
        ("described", "1 <", "1 <"),
    ],
)
def test_the_start_of_a_call_is_no_text_when_the_answer_is_cut_there(name, said, text):
    assert items(name, said, finish_reason="length") == [("text", text)] * bool(text)


@pytest.mark.parametrize("name", ["thinking", "harmony"])
def test_stop_strings_count_only_in_the_message(name):
    chat = chat_in(name)
    said = says(name, text="one STOP two", reasoning="no STOP here")
    _, whole = chat.stream(chat.turn(), said, step=4, stop=["STOP", "final"])
    assert (whole.reasoning, whole.part.text) == ("no STOP here", "one ")
    assert chat.tokenizer.decode(token.token_id for token in whole.part.tokens).endswith("one STOP")
    said = says(name, ("weather", '{"a": "STOP"}'), text="ST")
    assert items(name, said, stop="STOP") == [("text", "ST"), ("weather", '{"a": "STOP"}')]


def test_reasoning_tokens_are_counted_with_their_tags():
    chat = chat_in("thinking")
    assert chat.stream(chat.turn(), "<think>abc</think>de")[1].num_reasoning_tokens == 5


def test_a_calls_id_follows_from_the_request():
    chat = chat_in("hermes")

    def ids(text, seed):
        turn = chat.turn([{"role": "user", "content": text}])
        request = chat.stream(turn, "a", seed=seed)[1].part.request
        return [call_id(request, item) for item in range(2)]

    assert ids("a", 1) == ids("a", 1)
    assert len({*ids("a", 1), *ids("b", 1), *ids("a", 2)}) == 6
