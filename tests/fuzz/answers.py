"""What a model says, in harmony and in the formats with tags."""

import functools

from support.formats import FORMATS, NOTE, OTHER_FORMATS, TIME, WEATHER, chat_in, says

MARK = "Ω"  # no format gives it a meaning
_WORDS = [
    *(
        MARK,
        MARK,
        "🐔",
        "stop",
        "weather",
        "time",
        "note",
        "\\ud83d",
        "\\u",
        "1",
        *'{}[]",:;\\ \n<',
    ),
    *(
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "</tool",
        "_call>",
        '"type": "function"',
    ),
    *('{"name": "weather", ', '{"name": "note", ', '"name": "time"}', '{"input": "', '"}}', "{}"),
    *('"arguments": ', '"parameters": ', '{"arguments": {}, ', '"id": '),
    *(
        "<function=",
        "<parameter=city>",
        "</parameter>",
        "call:",
        "weather(",
        "city=",
        "'",
        ")",
        ">",
    ),
]
_HEADER_WORDS = ["final", "analysis", "commentary", "assistant", "user", "json", " to=functions."]
_CALLS = [("weather", '{"city": "Ω\\n"}'), ("time", "{}"), ("note", '{"input": "Ω"}')]
_TAGGED = [name for name in FORMATS | OTHER_FORMATS if name != "harmony"]


def tagged(choose, _):
    chat, turn = _turn(name := choose.of(_TAGGED))
    said = says(name, *choose.some(_CALLS, 2), reasoning=choose.of([None, MARK]))
    for _ in range(choose.below(4)):
        at, words = choose.below(len(said) + 1), choose.some([*_WORDS, *_tags(chat) * 2], 8)
        said = said[:at] + "".join(words) + said[at + choose.of([0, 1, 9, 999]) :]
    deltas = _read(choose, chat, turn, said)
    if any(delta.kind == "call" for delta in deltas):
        return "called"
    # What looked like a call and was none is text. A result's tag may end the answer.
    _, whole = chat.stream(turn, said)
    has_result = "tool_response" in said or "TOOL_RESULTS]" in said
    if not has_result and not any(delta.kind == "call" for delta in whole.deltas):
        assert "".join(delta.text for delta in whole.deltas).count(MARK) == said.count(MARK)
    return "answered"


def harmony(choose, _):
    chat, turn = _turn("harmony")
    bodies = ["".join([MARK, *choose.some(_WORDS + _HEADER_WORDS, 4)]) for _ in range(2)]
    sound = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}"
    assert [text for _, text in chat.items(turn, sound.format(*bodies))] == bodies

    words = [*_WORDS[:12], *_HEADER_WORDS, " to=functions.time", *_tags(chat), *_tags(chat)]
    deltas = _read(choose, chat, turn, "".join(choose.some(words, 24)))
    assert all(delta.kind != "call" for delta in deltas[:-1])  # a call ends the answer
    return "called" if any(delta.kind == "call" for delta in deltas) else "answered"


@functools.cache
def _turn(name):
    return (chat := chat_in(name)), chat.turn(tools=[WEATHER, TIME, NOTE])


def _tags(chat):
    return [text for text, id in chat.tokenizer.added_ids.items() if id != chat.end_id]


def _read(choose, chat, turn, said):
    """However the tokens arrive, the answer is the same, and nothing in it is made up."""
    ids = chat.ids(said)[: 255 - choose.below(255)] or chat.ids("a")
    options = {"stop": choose.of(["op\n", "never"]), "finish_reason": choose.of(["stop", "length"])}
    pieces, whole = chat.stream(turn, ids, 1 + choose.below(3), **options)
    at_once = chat.stream(turn, ids, 1000, **options)[1]
    assert whole._replace(part=whole.part[1:]) == at_once._replace(part=at_once.part[1:])
    order = [delta.item for piece in pieces for delta in piece.deltas]
    assert order == sorted(order)
    for kind in ("reasoning", "call"):  # a call may have been shown as reasoning first
        text = "".join(delta.text for delta in whole.deltas if delta.kind != kind)
        assert text.encode().count(MARK.encode()) <= said.count(MARK)  # half a character raises
    return whole.deltas
