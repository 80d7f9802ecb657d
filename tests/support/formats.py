"""A short template for each way to write tools, and turns that need no weights."""

import datetime
import functools
import json
import random
import re

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from lockstep import SamplingParams
from lockstep.api.answers import PartReader
from lockstep.api.requests import Conventions, RequestBuilder
from lockstep.api.turns import Turn
from lockstep.engine.constraint import allows
from lockstep.engine.memory.layout import CacheLayout
from lockstep.engine.request import TokenScore, Update
from lockstep.loading.generation_config import SAMPLER_DEFAULTS, find_eos_ids
from lockstep.loading.model import Model
from lockstep.text.conversation import Conversation, Tool
from lockstep.text.prompts.chat import ChatTemplate
from lockstep.text.prompts.sandbox import Template
from lockstep.text.tokenizers.from_json import JsonTokenizer
from lockstep.text.tokenizers.settings import TokenizerSettings

DATE = datetime.date(2025, 6, 28)
HELLO = [{"role": "user", "content": "Hi"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER, TIME = Tool("weather", "é < b", CITY), Tool("time")
NOTE = Tool("note", "Writes a note.", is_custom=True)

_PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_HERMES = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
    "{% else %}{{ m.content }}{% endif %}"
    "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_THINKING = _HERMES.replace(
    "{% else %}{{ m.content }}",
    "{% else %}{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}",
)
_MISTRAL = (
    "{% for m in messages %}{% if m.role == 'system' %}"
    "{% if messages[-1].role == 'user' %}{{ m.content }}{% endif %}"
    "{% elif m.role == 'user' %}"
    "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }} {{ m.content }}"
    "{% else %}{{ m.content }}{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"
    "CALL{% endfor %}</s>{% endif %}{% endfor %}"
)
# It prints tools and no calls.
_GRANITE = (
    "{% if tools %}<|start_of_role|>available_tools<|end_of_role|>{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}"
    "<|end_of_text|>{% endfor %}<|start_of_role|>assistant<|end_of_role|>"
)
_GRANITE_TOKENS = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"]
_CHATML = ["<|im_end|>", "<|im_start|>"]
_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_THINK = ["<think>", "</think>"]
_MISTRAL_TOKENS = [
    "</s>",
    *(f"[{name}]" for name in ("INST", "/INST", "AVAILABLE_TOOLS", "TOOL_RESULTS", "TOOL_CALLS")),
]
_HARMONY = ["return", "start", "channel", "constrain", "message", "end", "call"]


def _calling(call, before="", between="", after="", tools="{{ tools | tojson if tools }}"):
    """A template in which `call` writes the function `f`."""
    return (
        tools + "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        f"{{{{ {before!r} if loop.first else {between!r} }}}}{call}{{{{ {after!r} if loop.last }}}}"
        "{% endfor %}<|im_end|>{% endfor %}<|im_start|>assistant\n"
    )


def _pairs(pair, separator=""):
    after = f"{{{{ {separator!r} if not loop.last }}}}"
    return "{% for k, v in f.arguments.items() %}" + pair + after + "{% endfor %}"


_BARE = "{{ v if v is string else v | tojson }}"
_IN_PYTHON = "{{ f.name }}(" + _pairs("{{ k }}={{ v | tojson }}", ", ") + ")"
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_DEEPSEEK = [
    f"<｜tool▁{x}｜>" for x in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
]
_LFM = ["<|tool_call_start|>", "<|tool_call_end|>"]
_GLM = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_GEMMA = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_response>"]
# The formats that name the tool outside JSON. Each has what writes one call, the text before,
# between and after the calls, the special tokens and the other added tokens.
WRITTEN = {
    "qwen-xml": (
        "<tool_call>\n<function={{ f.name }}>\n"
        + _pairs("<parameter={{ k }}>\n" + _BARE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        ("", "\n", ""),
        [],
        _TAGS,
    ),
    "gemma-4": (
        _GEMMA_VALUE + "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        ("", "", ""),
        _GEMMA,
        [],
    ),
    "glm": (
        "<tool_call>{{ f.name }}"
        + _pairs("<arg_key>{{ k }}</arg_key><arg_value>" + _BARE + "</arg_value>")
        + "</tool_call>",
        ("", "", ""),
        [],
        _TAGS + _GLM,
    ),
    "lfm": (_IN_PYTHON, (f"{_LFM[0]}[", ", ", f"]{_LFM[1]}"), _LFM, []),
    "olmo-3": (_IN_PYTHON, ("<function_calls>", "\n", "</function_calls>"), [], []),
    "pythonic": (_IN_PYTHON, ("[", ", ", "]"), [], []),
    "deepseek-r1": (
        f"{_DEEPSEEK[1]}function{_DEEPSEEK[2]}"
        "{{ f.name }}\n```json\n{{ f.arguments | tojson }}\n```" + _DEEPSEEK[3],
        (_DEEPSEEK[0], "\n", _DEEPSEEK[4]),
        [],
        _DEEPSEEK,
    ),
    "deepseek-v3.1": (
        "{{ f.name }}".join(_DEEPSEEK[1:3]) + "{{ f.arguments | tojson }}" + _DEEPSEEK[3],
        (_DEEPSEEK[0], "", _DEEPSEEK[4]),
        _DEEPSEEK,
        [],
    ),
    **{
        name: (
            '<｜DSML｜invoke name="{{ f.name }}">\n'
            + _pairs(
                '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
                + _BARE
                + "</｜DSML｜parameter>\n"
            )
            + "</｜DSML｜invoke>",
            (f"<｜DSML｜{block}>\n", "\n", f"\n</｜DSML｜{block}>"),
            *tokens,
        )
        for name, block, tokens in [
            ("deepseek-v3.2", "function_calls", ([], ["｜DSML｜"])),
            ("deepseek-v4", "tool_calls", (["｜DSML｜"], [])),
        ]
    },
    "functionary-3.1": (
        "<function={{ f.name }}>{{ f.arguments | tojson }}</function>",
        ("", "", ""),
        [],
        [],
    ),
    "functionary-3.2": (
        "{# >>>all #}{{ f.name }}\n{{ f.arguments | tojson }}",
        ("", ">>>", ""),
        [],
        [],
    ),
    "muse": (
        "{# to=self #} to={{ f.name }}<|message|><atem:function_calls>\n"
        '<atem:invoke name="{{ f.name }}">\n'
        + _pairs('<atem:parameter name="{{ k }}">' + _BARE + "</atem:parameter>\n")
        + "</atem:invoke>\n</atem:function_calls>",
        ("", "<|eom|><|start|>assistant", ""),
        ["<|start|>", "<|message|>", "<|eom|>"],
        [],
    ),
}
_CLOSED_LISTS = {"nemotron-2": "TOOLCALL", "apriel": "tool_calls"}

# A template, the special tokens with the end of text first, and the other added tokens.
FORMATS = {
    "described": (_PLAIN, _CHATML, []),
    "alternating": (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + _PLAIN,
        _CHATML,
        ["<b>", "   "],
    ),
    "hermes": (_HERMES, _CHATML, _TAGS),
    "thinking": (
        _THINKING + "{% if enable_thinking is false %}<think></think>{% endif %}",
        _CHATML,
        [*_TAGS, *_THINK, "<b>", "   "],
    ),
    "thinking-spelt": (_THINKING, _CHATML, []),
    "thinking-special": (_THINKING, [*_CHATML, *_TAGS, *_THINK], []),
    "thinking-opened": (_THINKING + "<think>\n", _CHATML, _TAGS + _THINK),
    "llama": (
        "{% if tools %}{{ tools | tojson(indent=4) }}{% endif %}"
        "{% for m in messages %}<|head|>{{ m.role }}\n{% if 'tool_calls' in m %}"
        "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at once') }}{% endif %}"
        '{"name": "{{ m.tool_calls[0].function.name }}", '
        '"parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
        "{% else %}{{ m.content }}{% endif %}<|eot_id|>{% endfor %}<|head|>assistant\n",
        ["<|eot_id|>", "<|head|>", "<|python_tag|>"],
        [],
    ),
    "mistral-list": (
        _MISTRAL.replace(
            "CALL{%",
            "{{ '[TOOL_CALLS] [' if loop.first else ', ' }}{{ (c.function | tojson)[:-1] }}"
            ', "id": "{{ c.id }}"}{{ "]" if loop.last }}{%',
        ),
        _MISTRAL_TOKENS,
        [],
    ),
    "mistral": (
        _MISTRAL.replace(
            "CALL{%", "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ '' + c.function.arguments }}{%"
        ),
        [*_MISTRAL_TOKENS, "[CALL_ID]", "[ARGS]"],
        [],
    ),
    "granite": (_GRANITE, _GRANITE_TOKENS, []),
    "granite-3.1": (_GRANITE.replace("available_", ""), _GRANITE_TOKENS, []),
    "harmony": (None, [f"<|{name}|>" for name in _HARMONY], []),
}
# More of the same, which have tests of their own.
OTHER_FORMATS = {
    **{
        name: (_calling(call, *joints), _CHATML + special, tags)
        for name, (call, joints, special, tags) in WRITTEN.items()
    },
    **{
        name: (_calling("{{ f | tojson }}", f"<{tag}>[", ", ", f"]</{tag}>"), _CHATML, [])
        for name, tag in _CLOSED_LISTS.items()
    },
}
_LIST_OPENERS = {
    "mistral-list": "[TOOL_CALLS] ",
    "granite": "<|tool_call|>",
    "granite-3.1": "<tool_call>",
}
# Tokens that reach across the places where a parser or a grammar changes its state.
_WORDS = ['{"', '":', '"}', "}}", "}\n", ">\n", "\n\n", " <", "</", ">{", '",', "}]", ".<", "to"]


def make_tokenizer(special, tags):
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [splitter.pre_tokenize_str(word)[0][0] for word in _WORDS]
    pieces = [*sorted(splitter.alphabet()), *words]
    tokenizer = Tokenizer(
        models.BPE({piece: id for id, piece in enumerate(pieces)}, list(map(tuple, words)))
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    return tokenizer


class Chat:
    """A tokenizer and a template."""

    def __init__(self, tokenizer, source, **options):
        self.tokenizer = tokenizer
        size = max(tokenizer.added_tokens) + 1
        self.model = Model(
            vocab_size=size,
            tokenizer=tokenizer,
            chat_template=ChatTemplate(source, tokenizer, DATE, **options),
            eos_token_ids=find_eos_ids([], tokenizer, size),
            sampling_defaults=dict(SAMPLER_DEFAULTS),
            full_context=100_000,
            cache=CacheLayout(page_size=16, num_pages=10_000),
            fingerprint="",
            commit=None,
        )
        self.builder = RequestBuilder(self.model)
        self.end_id = self.model.end_of_text_id

    def turn(self, messages=HELLO, **options):
        return Turn(self.builder, self.model, Conversation(messages, **options))

    def prompt(self, messages=HELLO, **options):
        return self.tokenizer.decode(self.turn(messages, **options).prompt)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def spelt(self, text):
        """With no added token."""
        return [id for character in text for id in self.ids(character)]

    def stream(self, turn, said, step=1, finish_reason="stop", **params):
        """The pieces of an answer, given as text or as ids, that comes `step` tokens at a time."""
        ids = self.ids(said) if isinstance(said, str) else list(said)
        ids += [self.end_id] * (finish_reason == "stop")
        params = SamplingParams(**params)
        (request,) = self.builder.choices(turn.prompt, params)
        reader, pieces = turn.reader(PartReader(self.model, request, params)), []
        for start in range(0, len(ids), step):
            tokens = [TokenScore(id, 0.0) for id in ids[start : start + step]]
            is_last = start + step >= len(ids)
            pieces.append(reader.read(Update(0, tokens, finish_reason if is_last else None)))
            if reader.is_last(pieces[-1]):
                break
        return pieces, reader.join(pieces)

    def items(self, turn, said, **options):
        """Each as its kind, or its tool's name, and its text."""
        _, whole = self.stream(turn, said, **options)
        assert [delta.item for delta in whole.deltas] == list(range(len(whole.deltas)))
        return [(delta.name or delta.kind, delta.text) for delta in whole.deltas]

    def matcher(self, turn):
        conventions = Conventions(grammar=turn.grammar)
        (request,) = self.builder.choices(turn.prompt, SamplingParams(), conventions)
        return request.constraint.start(request.sampling.stop_token_ids)

    def may_say(self, turn, said):
        return self.is_whole_answer(self.matcher(turn), said)

    def is_whole_answer(self, matcher, said):
        """Whether the masks allow the text, or the list of ids, and then its end."""
        mask = matcher.advance([])
        for id in self.ids(said) if isinstance(said, str) else said:
            if not allows(mask, id):
                return False
            mask = matcher.advance([id])
        return allows(mask, self.end_id)


@functools.cache
def chat_in(name, source=None, **options):
    template, special, tags = (FORMATS | OTHER_FORMATS)[name]
    settings = TokenizerSettings("settings", {"eos_token": special[0]})
    tokenizer = JsonTokenizer(make_tokenizer(special, tags), name, settings)
    return Chat(tokenizer, source or template, **options)


def call(id, name, arguments):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def wander(chat, turn, seed, words=(), limit=600):
    """An answer that the masks allow, by a model that likes tags, punctuation and the words."""
    rng, matcher, ids = random.Random(seed), chat.matcher(turn), []
    tags = [*chat.tokenizer.added_ids, "</think>", "<think>", "<tool_call>", '{"name": "weather"']
    liked = [chat.ids(text) for text in [*tags, *'"}]:,', "\n", "end", *words]]
    mask = matcher.advance([])
    while len(ids) < limit:
        options = [id for id in range(chat.model.vocab_size) if allows(mask, id)]
        wishes = [wish for wish in liked if wish[0] in options]
        for id in rng.choice(wishes) if wishes and rng.random() < 0.6 else [rng.choice(options)]:
            if not allows(mask, id):
                break
            if id in chat.model.eos_token_ids:
                return ids
            ids.append(id)
            mask = matcher.advance([id])
    return None


def closers(name):
    """The tags that end a value in this format, which no model would find by chance."""
    return re.findall(r"</[^>]*parameter>", (FORMATS | OTHER_FORMATS)[name][0] or "")


def says(name, *calls, text="", reasoning=None):
    """What a model of this format writes. Each call is a tool's name and its arguments as text."""
    if name == "harmony":
        messages = [f"analysis<|message|>{reasoning}"] * (reasoning is not None)
        messages += [f"{'commentary' if calls else 'final'}<|message|>{text}"] * bool(text)
        messages += [
            f"commentary to=functions.{n} <|constrain|>json<|message|>{a}" for n, a in calls
        ]
        return "<|channel|>" + "<|end|><|start|>assistant<|channel|>".join(messages)
    if name in WRITTEN:
        return _says_written(name, calls, text, reasoning)
    if reasoning is not None and name.startswith("thinking"):
        text = "<think>\n" * (name != "thinking-opened") + f"{reasoning}\n</think>\n\n{text}"
    key = "parameters" if name == "llama" else "arguments"
    objects = [f'{{"name": {json.dumps(n)}, "{key}": {a}}}' for n, a in calls]
    if name == "llama":
        return text + "; ".join(objects)
    if name == "mistral":
        return text + "".join(f"[TOOL_CALLS]{n}[ARGS]{a}" for n, a in calls)
    if (tag := _CLOSED_LISTS.get(name)) and calls:
        return f"{text}<{tag}>[{', '.join(objects)}]</{tag}>"
    if name in _LIST_OPENERS and calls:
        return f"{text}{_LIST_OPENERS[name]}[{', '.join(objects)}]"
    return text + "\n".join(f"<tool_call>\n{o}\n</tool_call>" for o in objects)


def _says_written(name, calls, text, reasoning):
    call, (before, between, after), *_ = WRITTEN[name]
    functions = [{"name": tool, "arguments": json.loads(arguments)} for tool, arguments in calls]
    written = [_template(call).render({"f": function}) for function in functions]
    if name in ("muse", "functionary-3.2"):
        header = " to=user<|message|>" if name == "muse" else "all\n"
        messages = [header + text] if text else []
        if name == "muse" and reasoning is not None:
            messages.insert(0, f" to=self<|message|>{reasoning}")
        return between.join(messages + written)
    if name == "gemma-4" and reasoning is not None:
        text = f"<|channel>thought\n{reasoning}\n<channel|>{text}"
    return text + (before + between.join(written) + after if calls else "")


_template = functools.cache(Template)


def save_tokenizer(name, folder):
    template, special, tags = (FORMATS | OTHER_FORMATS)[name]
    make_tokenizer(special, tags).save(str(folder / "tokenizer.json"))
    settings = {"eos_token": special[0], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
