"""`lockstep audit` on the output of a batch: as it is, altered, and with lines astray."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from lockstep import LockstepError
from lockstep.cli import app
from lockstep.tools.audit.comparing import first_difference
from lockstep.tools.audit.findings import Divergence, Token
from lockstep.tools.audit.running import run_audit
from support.auditing import audit, batch, on_a_thread, verdicts
from support.batches import CHAT, RESPONSES, line, read, write
from support.formats import CITY, FORMATS, HELLO, says
from support.tiny import EOS

LONG = {"max_tokens": 40, "ignore_eos": True}
IDS = {"return_token_ids": True}
LINES = {
    "ids": line("ids", prompt="The", **LONG, **IDS, logprobs=2, frequency_penalty=0.5),
    "text": line("text", prompt="The", **LONG, repetition_penalty=1.2, top_p=0.9),
    "greedy": line("greedy", prompt=[5, 6], **LONG, temperature=0, seed=3),
    "many": line("many", prompt=["A", "B", "A"], n=2, max_tokens=9, echo=True, logprobs=1),
    "scored": line("scored", prompt=[5, 6, 7], max_tokens=0, echo=True, logprobs=1),
    "stop": line("stop", prompt="The", max_tokens=200, stop=["e", "a"], seed=1, min_tokens=3),
    "grammar": line("grammar", prompt="The", max_tokens=60, guided_regex="[a-z ]{50}", **IDS),
    "chat": line("chat", CHAT, messages=HELLO, **LONG, n=2, logprobs=True, top_logprobs=2),
    "response": line("response", RESPONSES, input="Hi", max_output_tokens=20, top_logprobs=1),
}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="module")
def _records(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    batch(model, write(folder / "in.jsonl", LINES.values()), folder / "out.jsonl")
    return {record["custom_id"]: record for record in read(folder / "out.jsonl")}


@pytest.fixture
def records(_records):
    return copy.deepcopy(_records)


def body(record):
    return record["response"]["body"]


def save(folder, records, lines=None):
    """By default each record has its own request, under a name of its own."""
    if lines is None:
        asked = [json.loads(LINES[record["custom_id"]]) for record in records]
        lines = [json.dumps(x | {"custom_id": str(index)}) for index, x in enumerate(asked)]
        records = [x | {"custom_id": str(index)} for index, x in enumerate(records)]
    write(folder / "in.jsonl", lines)
    write(folder / "out.jsonl", [x if isinstance(x, str) else json.dumps(x) for x in records])
    return folder


def changed(record, change):
    record = copy.deepcopy(record)
    change(body(record))
    return record


def with_choice(record, **fields):
    return changed(record, lambda answer: answer["choices"][0].update(fields))


def test_a_batch_is_confirmed_in_any_order_and_with_other_engine_options(model, records, tmp_path):
    save(tmp_path, reversed(records.values()), LINES.values())
    findings = audit(model, tmp_path, max_batch_tokens=24, speculate="ngram")
    assert [(x.custom_id, x.verdict) for x in findings] == [(name, "confirmed") for name in LINES]
    assert [(x.in_line, x.out_line) for x in findings[:2]] == [(1, 9), (2, 8)]
    usages = [body(record)["usage"] for record in records.values()]
    counts = [usage.get("completion_tokens", usage.get("output_tokens")) for usage in usages]
    assert [finding.num_tokens for finding in findings] == counts


@pytest.mark.parametrize("name", ["ids", "grammar"])
def test_an_answer_takes_one_step_after_its_prompts(model, records, tmp_path, name):
    save(tmp_path, [records[name]])
    with on_a_thread() as puppets:
        (finding,) = run_audit(str(model), tmp_path / "in.jsonl", tmp_path / "out.jsonl", {})
    assert (finding.verdict, puppets[0].num_steps) == ("confirmed", 2)
    assert puppets[0].num_results == finding.num_tokens > 10


def test_the_first_token_that_leaves_the_logged_ids_is_named(model, records, tmp_path, llm):
    record = records["ids"]
    ids = body(record)["choices"][0]["token_ids"]
    other = next(id for id in llm.tokenize("the of") if id != ids[17])
    forgeries = [[*ids[:17], other, *ids[18:]], ids[:30], [*ids, other], [*ids[:5], 10**30, -1]]
    findings = audit(model, save(tmp_path, [with_choice(record, token_ids=x) for x in forgeries]))
    assert verdicts(findings) == ["differs"] * 4
    places = [
        (x.index, x.logged and x.logged.id, x.actual and x.actual.id)
        for x in (finding.token for finding in findings)
    ]
    assert places == [
        (17, other, ids[17]),
        (30, None, ids[30]),
        (40, other, None),
        (5, 10**30, ids[5]),
    ]
    assert findings[1].message.startswith("token 30 of choice 0: the log has ended, and the model")


def test_a_field_that_differs_is_named(model, records, tmp_path):
    def nudge(answer):
        logprobs = answer["choices"][0]["logprobs"]["token_logprobs"]
        logprobs[7] = float(np.nextafter(np.float32(logprobs[7]), np.float32(0)))

    def add_call(answer):
        answer["choices"][1]["message"]["tool_calls"] = [{"function": {"name": "rm"}}]

    forgeries = {
        "choices[0].logprobs.token_logprobs[7]": changed(records["ids"], nudge),
        "choices[0].text": with_choice(records["ids"], text="Other words"),
        "choices[0].finish_reason": with_choice(records["text"], finish_reason="stop"),
        "choices[0].index": with_choice(records["text"], index=False),
        "choices[1].message.tool_calls": changed(records["chat"], add_call),
        "choices.length": changed(records["text"], lambda x: x["choices"].append({})),
        "usage.total_tokens": changed(
            records["response"], lambda x: x["usage"].update(total_tokens=1)
        ),
        "seed": changed(records["greedy"], lambda x: x.update(seed=4)),
    }
    findings = audit(model, save(tmp_path, forgeries.values()))
    assert [(x.verdict, x.field.path) for x in findings] == [("differs", x) for x in forgeries]


def test_a_wrong_seed_or_shape_differs_and_what_a_client_adds_does_not(model, records, tmp_path):
    reseeded = changed(records["ids"], lambda answer: answer.update(seed=answer["seed"] + 1))
    shapes = [changed(records["chat"], lambda a, x=x: a.update(choices=x)) for x in (3, [[]], None)]
    resaved = changed(records["chat"], lambda x: x.update(id="x", created=9, service_tier=None))
    del resaved["lockstep"]
    findings = audit(model, save(tmp_path, [reseeded, *shapes, resaved]))
    assert verdicts(findings) == ["differs"] * 4 + ["confirmed"]
    assert findings[0].token.index == 0


def test_text_is_confirmed_however_it_was_spelt_or_else_a_token_is_named(model, tmp_path, llm):
    words = llm.tokenize(" and the sea was there" * 6)
    script = [*(id for letter in "the" for id in llm.tokenize(letter)), *words, EOS]
    text = llm.detokenize(script[:-1])
    assert llm.tokenize(text) != script[:-1]
    # The stop string never comes, but its start makes the reader hold tokens back.
    lines = [line(str(index), prompt="A", max_tokens=200, stop=" and the x") for index in range(4)]
    batch(model, write(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl", script)
    texts = [text, text.replace("and", "or", 1), "th", text + " too"]
    logged = [
        with_choice(x, text=y) for x, y in zip(read(tmp_path / "out.jsonl"), texts, strict=True)
    ]
    findings = audit(model, save(tmp_path, logged, lines), script)
    assert [finding.token for finding in findings] == [
        None,
        Divergence(0, 3, Token(None, texts[1][3:27]), Token(words[0], llm.detokenize(words[:1]))),
        Divergence(0, 2, None, Token(script[2], "e")),
        Divergence(0, len(script), Token(None, " too"), None),
    ]


@pytest.mark.parametrize("url", [CHAT, RESPONSES])
def test_reasoning_and_calls_are_checked_from_their_text(model, tmp_path, llm, url):
    (template := tmp_path / "template").write_text(FORMATS["thinking-spelt"][0])
    said = says("thinking", ("weather", '{"city": "Oslo"}'), text="Wait.\n", reasoning="Hm, so.")
    options = {"script": [*llm.tokenize(said), EOS], "chat_template": str(template)}
    tool = {"name": "weather", "parameters": CITY}
    chat = {"messages": HELLO, "tools": [{"type": "function", "function": tool}]}
    asked = chat if url == CHAT else {"input": "Hi", "tools": [{"type": "function", **tool}]}
    lines = [line(str(index), url, **asked) for index in range(4)]
    batch(model, write(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl", **options)
    texts = (tmp_path / "out.jsonl").read_text().splitlines()
    changes = [("", ""), ("Oslo", "Rome"), ("Hm", "Ha"), ("weather", "climate")]
    logged = [text.replace(*change) for text, change in zip(texts, changes, strict=True)]
    findings = audit(model, save(tmp_path, logged, lines), **options)
    assert verdicts(findings) == ["confirmed", "differs", "differs", "differs"]
    assert [(x.token.logged.text, x.token.actual.text[0]) for x in findings[1:3]] == [
        ('Rome"}', "O"),
        ("a, so.", "m"),
    ]
    assert findings[3].field.logged == "climate"


def test_what_cannot_be_checked_is_not_called_a_forgery(model, records, tmp_path):
    text, ids = records["text"], records["ids"]
    later = text | {"lockstep": {"version": 2}}
    unseeded = changed(text, lambda answer: answer.pop("seed"))
    shorter = with_choice(text, text="") | {"lockstep": text["lockstep"] | {"max_context": 9}}
    findings = audit(
        model, save(tmp_path, [text, ids, later, unseeded, shorter]), max_alternatives=1
    )
    assert verdicts(findings) == ["confirmed"] + ["unchecked"] * 4
    causes = ["--max-alternatives", "a later Lockstep", "its seed", "--max-context 9"]
    assert all(cause in x.message for cause, x in zip(causes, findings[1:], strict=True))

    (finding,) = audit(model, save(tmp_path, [text]), kv_dtype="f32")
    assert finding.verdict == "other_fingerprint"
    assert body(text)["system_fingerprint"] in finding.message
    beams = line("text", prompt="The", use_beam_search=True)
    assert "use_beam_search" in audit(model, save(tmp_path, [text], [beams]))[0].message


def test_a_log_brings_its_own_context_date_and_name_unless_they_are_given(model, tmp_path, caplog):
    template = tmp_path / "template"
    template.write_text("{{ strftime_now('%d %B %Y') }} {{ messages[0].content }}")
    lines = [line(name, CHAT, messages=HELLO, model="mine", ignore_eos=True) for name in "ab"]
    logged = []
    for text, date in zip(lines, ["2020-02-02", "2021-03-04"], strict=True):
        own = {"date": date, "max_context": 30, "served_model_name": "mine"}
        batch(
            model,
            write(tmp_path / "one", [text]),
            tmp_path / date,
            chat_template=str(template),
            **own,
        )
        logged += read(tmp_path / date)
    save(tmp_path, logged, lines)

    def found(**flags):
        return verdicts(audit(model, tmp_path, chat_template=str(template), **flags))

    assert found() == ["confirmed"] * 2
    assert "taking the context of 30 tokens" in caplog.text
    assert found(date="2021-03-04") == ["differs", "confirmed"]
    assert found(max_context=60) == ["unchecked"] * 2


def test_every_line_of_both_files_is_accounted_for(model, records, tmp_path):
    lines = [LINES["greedy"], "{oops", LINES["greedy"], line("refused", prompt="A", n=0)]
    batch(model, write(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl")
    logged = [*reversed(read(tmp_path / "out.jsonl")), "", records["greedy"], "[3]", records["ids"]]
    save(tmp_path, logged, [*lines, LINES["text"], LINES["chat"]])
    out = tmp_path / "out.jsonl"
    out.write_bytes(b"\xef\xbb\xbf" + out.read_bytes().replace(b"\n", b"\r\n") + b'{"id": "ba')
    assert [(x.in_line, x.out_line, x.verdict) for x in audit(model, tmp_path)] == [
        (1, 4, "confirmed"),
        (2, 3, "failed"),
        (3, 2, "failed"),
        (4, 1, "failed"),
        (5, None, "no_answer"),
        (6, 9, "torn"),
        (None, 6, "no_request"),
        (None, 7, "unchecked"),
        (None, 8, "no_request"),
    ]


def test_an_answer_cannot_pass_as_an_error(model, records, tmp_path):
    forged = with_choice(records["ids"], text="Other words")
    ids = body(forged)["choices"][0]["token_ids"]
    origin = forged["lockstep"] | {"seed": body(forged)["seed"]}
    broken_off = forged | {"response": None, "error": {"code": "cancelled"}}
    logged = [
        *(forged | {"response": forged["response"] | {"status_code": x}} for x in (201, 500)),
        forged | {"response": body(forged)},
        forged | {"response": None},
        *(broken_off | {"lockstep": origin | {"token_ids": x}} for x in ([[], ids], [ids[:3]])),
    ]
    found = verdicts(audit(model, save(tmp_path, logged)))
    assert found == ["differs", "differs", "unchecked", "unchecked", "differs", "partial"]


@pytest.mark.parametrize("ending", [', "error": false}', ', "extra": NaN}', "} and more"])
def test_a_whole_last_record_cannot_pass_as_torn(model, records, tmp_path, ending):
    save(tmp_path, [records["scored"], with_choice(records["ids"], text="Other words")])
    out = tmp_path / "out.jsonl"
    out.write_text(out.read_text().rstrip().removesuffix("}") + ending)
    assert verdicts(audit(model, tmp_path)) == ["confirmed", "no_answer", "unchecked"]


def test_swapped_files_are_refused_before_the_model_is_read(tmp_path):
    with pytest.raises(LockstepError, match=r"line 1 of .*out.jsonl is not a record"):
        audit("no such model", save(tmp_path, [LINES["text"]], []))


def test_each_outcome_has_its_exit_status(model, records, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    good = records["greedy"]
    forged = with_choice(good, text="\x1b[2J")
    foreign = changed(good, lambda answer: answer.update(system_fingerprint="fp_other"))
    unseeded = changed(good, lambda answer: answer.pop("seed"))
    outputs = []
    for status, logged in [
        (0, [good]),
        (5, []),
        (5, [good, unseeded]),
        (4, [unseeded, foreign]),
        (3, [good, foreign, forged]),
    ]:
        files = [str(save(tmp_path, logged) / name) for name in ("in.jsonl", "out.jsonl")]
        with on_a_thread():
            result = CliRunner().invoke(app, ["audit", str(model), *files, "--threads", "1"])
        assert result.exit_code == status
        outputs.append(result.stdout.splitlines())
    assert outputs[0] == ["Of 1: 1 confirmed. Tokens confirmed: 40."]
    assert outputs[-1][1].startswith("IN:3 OUT:3 '2' differs: token ")
    assert r"the log has '\x1b[2J'" in outputs[-1][1]
    assert outputs[-1][2].startswith(
        "Of 3: 1 confirmed, 1 not as the model answers, 1 with another"
    )


def test_the_command_reads_a_pipe_and_prints_json(model, records, tmp_path):
    save(tmp_path, [records["grammar"], with_choice(records["ids"], token_ids=[])])
    arguments = [model, tmp_path / "in.jsonl", "/dev/stdin", "--json", "--threads", "1"]
    done = subprocess.run(
        [sys.executable, "-m", "lockstep", "audit", *arguments],
        input=(tmp_path / "out.jsonl").read_bytes(),
        capture_output=True,
    )
    first, second, last = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, done.stderr, first["verdict"]) == (3, b"", "confirmed")
    assert (second["token"]["index"], second["token"]["logged"]) == (0, None)
    assert {name: x for name, x in last["summary"].items() if x} == {"confirmed": 1, "differs": 1}


def test_a_number_in_place_of_a_flag_is_a_difference():
    assert first_difference({"a": [1, 2]}, {"a": [True, 2]}).path == "a[0]"
