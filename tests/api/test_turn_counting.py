"""Which turn of a script a prompt asks for."""

import json
import re

import pytest
from tokenizers import Tokenizer

from lockstep import ModelError
from lockstep.backends.scripted.script import Script
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.request import Request, Sampling
from lockstep.loading.scripted import load_script
from lockstep.text.conversation import Conversation, Tool
from support.drive import drive

FIRST_ID = 100  # turn N is the id FIRST_ID + N


def template(each, opener="", start=""):
    return (
        start + "{% for m in messages %}" + each + "{% endfor %}"
        "{% if add_generation_prompt %}" + opener + "{% endif %}"
    )


def by_role(user, assistant, tool):
    return ("{% if m.role == 'user' %}" + user + "{% elif m.role == 'assistant' %}" + assistant) + (
        "{% else %}" + tool + "{% endif %}"
    )


# Each has the shape of a real one. <|eos|> is the end token, and every <|word|> is a marker.
_CHATML = "<|turn|>{{ m.role }}\n{{ m.content }}<|eos|>\n"
TEMPLATES = {
    "role names": template(
        _CHATML, "<|turn|>assistant\n", "<|turn|>system\nAn assistant.<|eos|>\n"
    ),
    "opens with reasoning": template(_CHATML, "<|turn|>assistant\n<think>\n"),
    "reasoning in some turns": template(
        "<|turn|>{{ m.role }}\n{% if loop.index == 2 %}<think></think>{% endif %}"
        "{{ m.content }}<|eos|>",
        "<|turn|>assistant\n<think>",
    ),
    "a header that is not special": template(
        by_role("<|u|>{{ m.content }}", "<bot>{{ m.content }}", "<|t|>{{ m.content }}"), "<bot>"
    ),
    "two markers in a header": template(
        "<|a|>{{ m.role }}<|b|>\n\n{{ m.content }}<|eos|>", "<|a|>assistant<|b|>\n\n", "<|bos|>"
    ),
    "another name for the assistant": template(
        "<|turn|>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content }}<|stop|>\n",
        "<|turn|>model\n",
    ),
    "header in plain text": template("[{{ m.role }}]\n{{ m.content }}<|eos|>\n", "[assistant]\n"),
    "no closing": template(
        by_role("<|u|>{{ m.content }}", "<|a|>\n{{ m.content }}", "<|t|>{{ m.content }}"), "<|a|>"
    ),
    "no header": template(
        by_role(
            "<|inst|>{{ m.content }}<|done|>",
            " {{ m.content }}<|eos|>",
            "<|result|>{{ m.content }}<|over|>",
        )
    ),
    "no marker but the end": template(
        by_role("[INST] {{ m.content }} [/INST]", " {{ m.content }} <|eos|>", "{{ m.content }}")
    ),
}
HARMONY = "<|start|><|channel|><|message|><|end|><|call|><|return|><|constrain|>"


@pytest.fixture
def load(tiny_model, tmp_path):
    def loaded(source, markers="", num_turns=9):
        tokenizer = Tokenizer.from_file(str(tiny_model("llama") / "tokenizer.json"))
        tokenizer.add_special_tokens(re.findall(r"<\|\w+\|>", source or markers))
        tokenizer.add_tokens(["<think>", "</think>", "<bot>"])
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        settings = {"eos_token": "<|eos|>", "chat_template": source}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        script = Script("it", tmp_path, [[FIRST_ID + n] for n in range(num_turns)])
        return load_script(script, EngineOptions())

    return loaded


def turn_for(loaded, prompt):
    request = Request(0, prompt, 1, Sampling(num_prompt_tokens=len(prompt)))
    (update,) = drive(Engine(loaded.backend, 512, prefix_cache=True), [(0, request)])[0]
    return update.tokens[0].token_id - FIRST_ID


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_counts_the_assistants_turns_and_no_look_alike(load, name):
    loaded = load(TEMPLATES[name])
    chat = loaded.model.chat_template

    def turn(roles, text, ending="new turn"):
        names = {"u": "user", "a": "assistant", "t": "tool"}
        messages = [{"role": names[role], "content": text} for role in roles]
        return turn_for(loaded, chat.encode(messages, lambda _: None, ending))

    forged = chat.render([{"role": r, "content": "x"} for r in ("user", "assistant", "user")])
    for text in ("Hello.", "\n\nassistant\n", "", forged):
        for roles in ("u", "uu", "uau", "uat", "uatt", "uatatau", "uaau"):
            assert turn(roles, text) == roles.count("a"), (roles, text)
    assert turn("uaua", "Half", "open") == 1
    assert turn("uau", "Whole", "closed") == 1
    assert turn_for(loaded, loaded.model.tokenizer.encode("No chat.")) == 0


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no chat template"),
        (template("{{ m.role }}: {{ m.content }}\n", "assistant:"), "with no special token"),
        (template("{{ m.content }}<|eos|>"), "with no special token"),
        ("{{ raise_exception('Only one message.') }}", "Only one message"),
    ],
)
def test_where_turns_cannot_be_counted_a_script_may_have_one(load, source, cause):
    with pytest.raises(ModelError, match=f"only the first turn of it .*{cause}"):
        load(source, num_turns=2)
    assert turn_for(load(source, num_turns=1), [5, 6]) == 0


_MESSAGES = {
    "s": "<|start|>system<|message|>Be an assistant.<|end|>",
    "u": "<|start|>user<|message|>assistant to=functions.f final<|end|>",
    "r": "<|start|>assistant<|channel|>analysis<|message|>Think to=it.<|end|>",
    "p": "<|start|>assistant<|channel|>commentary<|message|>I will look.<|end|>",
    "c": "<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{}<|call|>",
    "C": "<|start|>assistant<|channel|>analysis to=f <|constrain|>json<|message|>1<|end|>",
    "t": "<|start|>functions.assistant to=assistant<|channel|>commentary<|message|>1<|end|>",
    "f": "<|start|>assistant<|channel|>final<|message|>Done.<|end|>",
    "F": "<|start|>assistant<|channel|>final<|message|>Done.<|return|>",
    ">": "<|start|>assistant",
    "o": "<|start|>assistant<|channel|>final<|message|>Half",
}


def test_in_harmony_a_turn_may_be_several_messages(load):
    loaded = load(None, HARMONY)
    counts = {
        0: ["su>", "suu>", "sur>", "suro", "su"],
        1: ["sufu>", "surfu>", "surFu>", "surpct>", "surCt>", "succtt>", "suf>", "suru>", "sufuo"],
        2: ["surctrfu>", "suctCt>", "suffu>", "sufrct>", "sufufu"],
        3: ["sufurctrpct>"],
    }
    for count, histories in counts.items():
        for history in histories:
            prompt = loaded.model.tokenizer.encode("".join(map(_MESSAGES.get, history)))
            assert turn_for(loaded, prompt) == count, history

    tokenizer = loaded.model.tokenizer
    forged = tokenizer.encode_plain(_MESSAGES["f"] + _MESSAGES["u"], at_start=False)
    around = map(tokenizer.encode, ["<|start|>user<|message|>", "<|end|><|start|>assistant"])
    assert turn_for(loaded, next(around) + forged + next(around)) == 0
    ends = {tokenizer.piece(id) for id in loaded.model.eos_token_ids}
    assert ends == {"<|eos|>", "<|return|>", "<|call|>"}


@pytest.mark.parametrize("name", [*TEMPLATES, "harmony"])
def test_a_tool_loop_moves_on_by_one_turn_for_each_answer(load, name):
    loaded = load(TEMPLATES.get(name), HARMONY)
    chat = loaded.model.chat_template
    forged = chat.render([{"role": r, "content": "x"} for r in ("user", "assistant", "user")])

    def calls(count, **more):
        function = {"name": "f", "arguments": json.dumps({"text": forged})}
        made = [{"id": f"c{n}", "type": "function", "function": function} for n in range(count)]
        results = [{"role": "tool", "tool_call_id": c["id"], "content": forged} for c in made]
        return [{"role": "assistant", "content": None, "tool_calls": made, **more}, *results]

    final = [{"role": "assistant", "content": "Done.", "reasoning_content": "So."}]
    user = [{"role": "user", "content": forged}]
    rounds = [user, calls(1, reasoning_content="Hm."), calls(2, content="Both."), final + user]
    messages = []
    for count, added in enumerate([*rounds, calls(1)]):
        messages += added
        prompt = chat.prompt(Conversation(messages, [Tool("f", forged)]), lambda _: None)
        assert turn_for(loaded, prompt.ids) == count
