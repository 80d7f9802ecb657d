"""A chat template that loops or grows without end is stopped, and a real one is not."""

import time
import tracemalloc

import pytest

from lockstep import LLM, ModelError, RequestError
from lockstep.text.prompts import sandbox
from lockstep.text.prompts.sandbox import Template
from support import tiny
from support.formats import FORMATS, HELLO, TIME, chat_in
from support.serving import serve

SLOW, LONG, PRINTS = "s of CPU time", "string or list longer than", "prints more than"
NUMBER, DEEP = "number of more than 1024 bits", "recursion goes too deep"
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture
def little_time(monkeypatch):
    monkeypatch.setattr(sandbox, "BASE_CPU_SECONDS", 0.2)


def repeated(start, step):
    return (
        f"{{% set ns = namespace(x={start}) %}}"
        f"{{% for i in range(99999) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    )


ENDLESS = [
    LOOPS,
    "{% set all = range(99999) | list %}" + LOOPS.replace("range(99999)", "all"),
    "{% set s = 'x' * 99999 %}{% for a in s %}{% for b in s if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{% set x = [f(n - 1), f(n - 1)] %}{% endif %}{% endmacro %}"
    "{{ f(60) }}",
    "{{ [1] | slice(10**10) | select('none') | list }}",
]
HUGE = [
    ("{{ 'x' * 10**10 }}", LONG),
    ("{{ 10**10 * [0] }}", LONG),
    ("{{ ['x' * 99999] * 99999 }}", LONG),
    ("{{ 2 ** (10**10) }}", NUMBER),
    ("{{ 10**10**10**10 }}", NUMBER),
    (repeated("3", "ns.x * ns.x"), NUMBER),
    (repeated("'x'", "ns.x + ns.x"), LONG),
    (repeated("'x'", "ns.x ~ ns.x"), LONG),
    (repeated("'x'", "[ns.x, ns.x] | join"), LONG),
    (repeated("'x'", "ns.x.replace('x', 'xx')"), LONG),
    (repeated("[0]", "ns.x + ns.x"), LONG),
    ("{% for i in range(99999) %}{{ 'x' * 999 }}{% endfor %}", PRINTS),
    ("{% set x %}{% for i in range(99999) %}" + "x" * 999 + "{% endfor %}{% endset %}", PRINTS),
    ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", DEEP),
]


@pytest.mark.parametrize("source", ENDLESS, ids=range(len(ENDLESS)))
def test_an_endless_template_is_stopped(source, little_time):
    with pytest.raises(RequestError, match=f"the chat template was stopped: .*{SLOW}"):
        chat_in("described", source).prompt()


@pytest.mark.parametrize(("source", "cause"), HUGE, ids=range(len(HUGE)))
def test_a_huge_value_is_refused(source, cause):
    with pytest.raises(RequestError, match=f"the chat template was stopped: .*{cause}"):
        chat_in("described", source).prompt()


def test_a_huge_product_is_not_made_first_not_even_to_compile():
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=LONG):
            Template("{{ 'x' * 100000000 }}").render({})
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_time_spent_waiting_for_a_core_does_not_count(little_time):
    assert Template("{{ wait(0.4) }}").render({"wait": time.sleep}) == "None"


def test_a_probe_that_was_stopped_does_not_change_later_prompts(monkeypatch):
    source = FORMATS["hermes"][0] + "{# not yet probed #}"
    chat = chat_in("hermes", source)
    chat.prompt()
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "BASE_CPU_SECONDS", -1)
        with pytest.raises(RequestError, match=SLOW):
            chat.prompt(tools=[TIME])
    assert chat.prompt(tools=[TIME]) == chat_in("hermes").prompt(tools=[TIME])


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ("messages | map(attribute='role')", "an object's address"),
        ("'a' ~ [messages[0]['items']]", "an object's address"),
        ("strftime_now", "an object's address"),
        ("(messages[0].keys() - []) | first", "makes a set"),
        ("messages | random", "No filter named 'random'"),
    ],
)
def test_what_differs_between_runs_is_refused(expression, cause):
    with pytest.raises((RequestError, ModelError), match=cause):
        chat_in("described", f"{{{{ {expression} }}}}").prompt()


def test_a_message_may_hold_an_address():
    text = f"What is {object()}?"
    assert text in chat_in("described").prompt([{"role": "user", "content": text}])


def test_the_checks_leave_every_kind_of_block_as_it_is():
    source = (
        "{% macro twice() %}{{ caller() * 2 }}{% endmacro %}{% call twice() %}a{% endcall %}"
        "{% filter upper | trim %} b {% endfilter %}{% set c | upper %}c{% endset %}{{ c }}"
        "{% for x in [[1, 2], 3] if x recursive %}"
        "{{ loop(x) if x is iterable else loop.length }}{% endfor %}"
        "{% block d %}{{ 'd' | upper }}{% endblock %}{% with e = 1.5 * 2 %}{{ e }}{% endwith %}"
    )
    assert Template(source).render({}) == "aaBC222D3.0"


def test_what_is_lazy_can_be_written_as_json():
    """llama.cpp's template for DeepSeek R1 does that."""
    source = "{{ messages | map(attribute='role') | tojson }}"
    assert Template(source).render({"messages": HELLO}) == '["user"]'


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x" * 300_000, "the limit is 262144"),
        ("{{ " + "(" * 5000, "nested too deeply"),
        ("{% for a in b %}" * 30 + "{% endfor %}" * 30, "too many statically nested blocks"),
        ("{% break %}", "'break' outside loop"),
    ],
    ids=range(4),
)
def test_a_template_that_cannot_be_compiled(source, cause):
    with pytest.raises(ModelError, match=cause):
        Template(source)


@pytest.mark.parametrize(("count", "length"), [(400, 1), (400, 4000), (2, 2_000_000)])
def test_a_quadratic_template_takes_a_long_conversation(count, length):
    source = (
        "{% set ns = namespace(text='') %}{% for m in messages %}"
        "{% for later in messages[loop.index:] if later.role == 'tool' %}?{% endfor %}"
        "{% set one = namespace(a=m.content, b=m.content) %}"
        "{% set ns.text = ns.text + (one.a.split('|')[-1] | trim | replace('a', 'b')) %}"
        "{% endfor %}{{ ns.text }}"
    )
    messages = [{"role": "user", "content": "a" * length}] * count
    assert Template(source).render({"messages": messages}) == "b" * length * count


def test_the_server_goes_on_after_a_message_that_a_template_loops_on(model_copy, little_time):
    source = "{% if messages[0].content == 'loop' %}" + LOOPS + "{% endif %}" + tiny.TEMPLATE
    (model_copy / "chat_template.jinja").write_text(source)
    with serve(model_copy) as server:
        looping, usual = (
            server.post("/v1/chat/completions", messages=messages, max_tokens=1)
            for messages in ([{"role": "user", "content": "loop"}], HELLO)
        )
    assert (looping.status_code, SLOW in looping.text, usual.status_code) == (400, True, 200)


def test_a_broken_template_for_tools_stops_the_servers_start(model_copy):
    (model_copy / "additional_chat_templates").mkdir()
    (model_copy / "additional_chat_templates" / "tool_use.jinja").write_text("{% for %}")
    with pytest.raises(ModelError, match="line 1 of the chat template"), serve(model_copy):
        pass


def test_a_given_template_that_never_ends_is_refused_at_load(tiny_model, tmp_path, little_time):
    (path := tmp_path / "mine.jinja").write_text(LOOPS)
    with pytest.raises(ModelError, match=f"mine.jinja.*{SLOW}"):
        LLM(tiny_model("llama"), chat_template=path)
