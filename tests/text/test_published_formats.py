"""Tools and reasoning of Granite 3.1 and SmolLM3, with their own tokenizers and templates.

The answers are in the form that these models write when transformers runs them greedily.
"""

import functools
import json
import re
from dataclasses import replace

import pytest
import transformers

from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.files import open_model
from lockstep.text.grammars.grammar import Grammar
from lockstep.text.tokenizers.base import load_tokenizer
from support.batches import CHAT
from support.formats import CITY, DATE, HELLO, WEATHER, Chat, call
from support.responses import create, gist, streamed
from support.serving import frames, serve_script

GRANITE, SMOLLM3 = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
BOTH = pytest.mark.parametrize("name", [GRANITE, SMOLLM3])
FUNCTION = {"name": "weather", "description": "é < b", "parameters": CITY}
OSLO, ROME = (("weather", json.dumps({"city": city})) for city in ("Oslo", "Rome"))
OBJECTS = [f'{{"name": "weather", "arguments": {arguments}}}' for _, arguments in (OSLO, ROME)]
CALLS = {
    GRANITE: f"<tool_call>[{', '.join(OBJECTS)}]",
    SMOLLM3: "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in OBJECTS),
}
THOUGHT = {GRANITE: "", SMOLLM3: "<think>Ask.</think>\n"}
HISTORY = [
    *HELLO,
    {"role": "assistant", "tool_calls": [call("x", *OSLO), call("y", *ROME)]},
    {"role": "tool", "tool_call_id": "x", "content": "Sleet"},
    {"role": "tool", "tool_call_id": "y", "content": "Sun"},
]


@functools.cache
def reference(name):
    return transformers.AutoTokenizer.from_pretrained(name)


@functools.cache
def chat_of(name):
    return Chat(load_tokenizer(open_model(name, None, DiskCache())), reference(name).chat_template)


def reference_ids(name, messages):
    def on_fixed_day(found):
        return DATE.strftime(found[1])  # the quotes stay

    source = reference(name).chat_template
    text = reference(name).apply_chat_template(
        messages,
        tools=[{"type": "function", "function": FUNCTION}],
        add_generation_prompt=True,
        tokenize=False,
        chat_template=re.sub(r"strftime_now\((.*?)\)", on_fixed_day, source),
    )
    return chat_of(name).ids(text)


def system(text):
    return {"role": "system", "content": text}


@BOTH
@pytest.mark.parametrize("opening", [[], [system("Be brief.")], [system("Be /no_think brief.")]])
def test_the_template_prints_the_tools_and_calls_go_back_as_they_came(name, opening):
    role = "tool_response" if name == GRANITE else "tool"
    written = [
        *HELLO,
        {"role": "assistant", "content": CALLS[name]},
        *({"role": role, "content": text} for text in ("Sleet", "Sun")),
    ]
    for ours, theirs in [(HELLO, HELLO), (HISTORY, written)]:
        turn = chat_of(name).turn([*opening, *ours], tools=[WEATHER])
        assert turn.prompt == reference_ids(name, [*opening, *theirs])
        assert turn.date == DATE.isoformat()


@BOTH
def test_special_tokens_in_calls_and_results_stay_text(name):
    chat = chat_of(name)

    def structure(text):
        said = {"role": "assistant", "tool_calls": [call("x", "weather", json.dumps({"a": text}))]}
        messages = [*HELLO, said, {"role": "tool", "content": text}]
        prompt = chat.turn(messages, tools=[replace(WEATHER, description=text)]).prompt
        assert chat.tokenizer.decode(prompt).count(text) == 3
        return [id for id in prompt if id in chat.tokenizer.added_tokens]

    assert structure("<|tool_call|><|end_of_text|><|im_end|></tool_call><think>") == structure("ζ")


def test_granite_writes_the_arguments_before_the_name():
    chat = chat_of(GRANITE)
    objects = [f'{{"arguments": {arguments}, "name": "weather"}}' for _, arguments in (OSLO, ROME)]
    said = f"<tool_call>[{', '.join(objects)}]"
    assert chat.items(chat.turn(tools=[WEATHER]), said) == [OSLO, ROME]


@BOTH
@pytest.mark.parametrize(
    "options",
    [
        {"tools": [WEATHER], "tool_choice": "required"},
        {"tools": [replace(WEATHER, is_strict=True)]},
    ],
)
def test_calls_are_enforced(name, options):
    chat, said = chat_of(name), THOUGHT[name] + CALLS[name]
    turn = chat.turn(**options)
    assert chat.may_say(turn, said)
    assert not chat.may_say(turn, said.replace("Rome", "Paris"))
    assert chat.may_say(turn, THOUGHT[name] + "Cold.") == ("tool_choice" not in options)


@pytest.mark.parametrize(
    ("messages", "options", "thinks"),
    [
        (HELLO, {}, True),
        (HELLO, {"reasoning_effort": "none"}, False),
        (HELLO, {"template_values": {"enable_thinking": False}}, False),
        ([system("/no_think"), *HELLO], {}, False),
        ([system("Be brief. /no_think"), system("Be kind."), *HELLO], {}, False),
        ([system("/think"), *HELLO], {"reasoning_effort": "none"}, True),
    ],
)
@pytest.mark.parametrize("tools", [[], [WEATHER]])
def test_smollm3s_switches_for_reasoning(messages, options, thinks, tools):
    chat = chat_of(SMOLLM3)
    turn = chat.turn(messages, tools=tools, grammar=Grammar("regex", "a"), **options)
    assert chat.tokenizer.decode(turn.prompt).endswith("</think>\n") != thinks
    assert chat.may_say(turn, "<think>Hm.</think>\na") == thinks


def test_smollm3_writes_a_call_on_one_line_after_reasoning():
    chat, said = chat_of(SMOLLM3), f"{THOUGHT[SMOLLM3]}<tool_call>{OBJECTS[0]}</tool_call>"
    turn = chat.turn(tools=[WEATHER], tool_choice="required")
    assert (chat.may_say(turn, said), chat.items(turn, said)) == (
        True,
        [("reasoning", "Ask."), OSLO],
    )


def test_smollm3_keeps_its_tools_if_the_system_message_overrides_the_templates():
    prompt = chat_of(SMOLLM3).prompt([system("Obey. /system_override"), *HELLO], tools=[WEATHER])
    assert prompt.startswith("<|im_start|>system\nObey.")
    assert json.dumps(CITY) in prompt


@BOTH
def test_a_tool_loop_on_both_routes(name):
    turns = [chat_of(name).ids(THOUGHT[name] + said) for said in (CALLS[name], "Cold.")]
    thought = [("reasoning", "Ask.")] if THOUGHT[name] else []
    with serve_script(name, turns) as server:
        for ask in (create, streamed):
            tools = [{"type": "function", "strict": True, **FUNCTION}]
            first = ask(server, input="Hi", tools=tools, tool_choice="required")
            results = [
                {"type": "function_call_output", "call_id": item["call_id"], "output": "Sleet"}
                for item in first["output"][-2:]
            ]
            second = ask(server, input=results, tools=tools, previous_response_id=first["id"])
            items = [item[:2] for item in gist(first) + gist(second)]
            assert items == [*thought, OSLO, ROME, *thought, ("message", "Cold.")]

        tools = [{"type": "function", "function": FUNCTION}]
        (whole,) = server.post(CHAT, messages=HELLO, tools=tools).json()["choices"]
        chunks = frames(server.post(CHAT, messages=HELLO, tools=tools, stream=True))[:-1]
        (last,) = server.post(CHAT, messages=HISTORY, tools=tools).json()["choices"]
    for messages in ([whole["message"]], [chunk["choices"][0]["delta"] for chunk in chunks]):
        calls = [call["function"] for m in messages for call in m.get("tool_calls", ())]
        assert "".join(call["arguments"] for call in calls) == OSLO[1] + ROME[1]
        assert not any(message.get("content") for message in messages)
    assert (whole["finish_reason"], last["message"]["content"]) == ("tool_calls", "Cold.")
