"""`lockstep batch`: its records, its bad lines, and how many lines it keeps under way."""

import bz2
import codecs
import functools
import gzip
import json
import lzma
import os
import pty
import subprocess
import threading
from concurrent.futures import Future

import pytest
from openai.types import BatchError, Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from lockstep import LockstepError
from lockstep.loading.starting import load_weights, start_here
from lockstep.text.grammars import vocabulary
from lockstep.tools.batch import answering, ordering
from lockstep.tools.batch.lines import Line
from lockstep.tools.batch.running import run_batch
from support import auditing
from support.batches import CHAT, DATE, RESPONSES, command, line, mixed_lines, read, run, write
from support.serving import Puppet, eventually

HELLO = [{"role": "user", "content": "Hello"}]
GOOD = line("good", prompt="The", max_tokens=3)


@pytest.fixture
def engines(monkeypatch):
    """Puts each run's engine on a thread, which is quick to start. `prepare` sees its puppet."""

    class Engines:
        def prepare(self, puppet):
            pass

    def load(name, options):
        loaded = load_weights(name, options)
        seen.puppet = Puppet(loaded.backend)
        seen.prepare(seen.puppet)
        return loaded._replace(backend=seen.puppet)

    def start(name, options, *_):
        started = start_here(functools.partial(load, name), options)
        seen.engine = started.engine
        return started

    seen = Engines()
    monkeypatch.setattr(answering, "start_in_worker", start)
    return seen


@pytest.fixture
def answer(tiny_model, tmp_path, engines):
    """The records of these lines or bytes, from a new output."""

    def answer(lines, **flags):
        source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        source.write_bytes(lines) if isinstance(lines, bytes) else write(source, lines)
        target.unlink(missing_ok=True)
        flags = {"date": DATE, "served_model_name": "served/name"} | flags
        run_batch(str(tiny_model("llama")), source, target, flags)
        return read(target)

    return answer


def body_of(record):
    return record["response"]["body"]


def test_the_vocabulary_is_indexed_only_for_a_grammar(answer, monkeypatch):
    indexed, index = [], vocabulary.index_tokens
    monkeypatch.setattr(vocabulary, "index_tokens", lambda x: indexed.append(x) or index(x))
    answer([GOOD])
    assert len(indexed) == 0
    answer([line("json", prompt="The", max_tokens=3, response_format={"type": "json_object"})])
    assert len(indexed) == 1


def without(value, names):
    if isinstance(value, dict):
        return {key: without(x, names) for key, x in value.items() if key not in names}
    return [without(x, names) for x in value] if isinstance(value, list) else value


def test_each_route_answers_as_the_server_does_in_the_sdks_types(answer, server):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["\u2028"]}}}
    tool = {"type": "function", "name": "f", "parameters": {"type": "object", "properties": {}}}
    cases = [
        (Completion, "/v1/completions", {"prompt": ["A", "B"], "logprobs": 2, "seed": 5}),
        (ChatCompletion, CHAT, {"messages": HELLO, "max_tokens": 9, "n": 2, "logprobs": True}),
        (ChatCompletion, CHAT, {"messages": HELLO, "response_format": schema}),
        (Response, RESPONSES, {"input": "Hello", "max_output_tokens": 9, "top_logprobs": 2}),
        (Response, RESPONSES, {"input": "Hi", "tools": [tool], "max_output_tokens": 9}),
    ]
    records = answer([line(f"é{n}", url, **body) for n, (_, url, body) in enumerate(cases)])
    assert [record["custom_id"] for record in records] == [f"é{n}" for n in range(len(cases))]
    assert body_of(records[0])["seed"] == 5
    unsteady = {"id", "created", "created_at", "completed_at", "cached_tokens"}
    for record, (shape, url, body) in zip(records, cases, strict=True):
        assert (record["error"], record["response"]["status_code"]) == (None, 200)
        shape.model_validate(body_of(record))
        served = server.post(url, **body | {"seed": body_of(record)["seed"], "store": False})
        assert without(body_of(record), unsteady) == without(served.json(), unsteady)


def test_the_records_do_not_depend_on_the_clock_the_cache_or_the_batch(answer):
    lines = [*mixed_lines(30), line("ends", RESPONSES, input="A", logit_bias={"0": 100})]
    records = answer(lines)
    assert records == answer(lines, prefix_cache=False, max_batch_tokens=17)
    assert {body_of(x).get("created", 0) for x in records if x["response"]} == {0}
    assert (body_of(records[-1])["created_at"], body_of(records[-1])["completed_at"]) == (0, 0)


def test_a_line_with_no_seed_gets_one_from_the_runs_seed_and_its_custom_id(answer):
    def texts(ids, **flags):
        records = answer([line(id, prompt=["The"] * 2) for id in ids], **flags)
        return [choice["text"] for record in records for choice in body_of(record)["choices"]]

    both = texts("ab")
    assert texts("b") == both[2:]
    assert len({*both, *texts("ab", default_seed=1)}) == 8


def test_a_line_that_asks_for_a_stream_gets_its_whole_answer(answer):
    (streamed,) = answer([line("a", CHAT, messages=HELLO, max_tokens=5, stream=True)])
    (whole,) = answer([line("a", CHAT, messages=HELLO, max_tokens=5)])
    assert without(streamed, {"id", "request_id"}) == without(whole, {"id", "request_id"})


def test_each_bad_line_gets_a_record_with_its_number_and_harms_no_other(answer):
    def with_fields(id, **fields):
        return json.dumps(json.loads(line(id, prompt="A")) | fields)

    cases = [
        # The line, then its record's custom_id, status and code, and part of its message.
        ('{"custom_id": "a",', None, None, "invalid_json_line", "truncated"),
        ("[1]", None, None, "invalid_json_line", "got `array`"),
        ('{"a":' + "[" * 20_000, None, None, "invalid_json_line", "nested too deeply"),
        ('{"\udcff": 1}', None, None, "invalid_json_line", "UTF-8"),
        (line("b", prompt="x" * 40_000), None, None, "too_large", "30000 bytes (--max-body-size)"),
        ("{}", None, None, "missing_required_parameter", "custom_id is required"),
        (line(7), None, None, "invalid_type", "custom_id must be a string"),
        (GOOD, "good", None, "duplicate_custom_id", "line 1 has"),
        (with_fields("c", method="GET"), "c", None, "invalid_method", "'GET'"),
        (line("d", "/v1/moderations"), "d", None, "invalid_url", "'/v1/moderations'"),
        (f'{{"custom_id": "e", "url": "{CHAT}"}}', "e", None, "missing_required_parameter", "body"),
        (with_fields("f", body=None), "f", 400, "invalid_json", "must be a JSON object"),
        (line("g", prompt="?").replace("?", "\udce9"), "g", 400, "invalid_json", "UTF-8"),
        (line("h", prompt="A", model="other"), "h", 404, "model_not_found", "'served/name'"),
        (line("i", prompt=[5] * 701), "i", 400, "context_length_exceeded", "701"),
        (line("j", prompt="A", n=3), "j", 400, "validation", "--max-n"),
        (line("k", RESPONSES, previous_response_id="x"), "k", 400, "validation", "stores no"),
    ]
    lines = [GOOD, "", *(case[0] for case in cases), line("last", prompt="A")]
    data = "\n".join(lines).encode(errors="surrogateescape")
    first, *records, last = answer(data, max_body_size=30_000, max_n=2)
    assert (first["error"], last["error"], last["custom_id"]) == (None, None, "last")
    for number, (record, (_, *facts, words)) in enumerate(zip(records, cases, strict=True), 3):
        error = BatchError.model_validate(record["error"])
        status = record["response"] and record["response"]["status_code"]
        assert (record["custom_id"], status, error.code, error.line) == (*facts, number)
        assert words in error.message.replace("utf-8", "UTF-8")
        assert status is None or body_of(record)["error"]["message"] == error.message


def test_marks_crlf_blank_lines_and_a_missing_last_newline_change_nothing(answer):
    a, b, c = (text.encode() for text in mixed_lines(3))
    mark = codecs.BOM_UTF8
    records = answer(b"%b%b\r\n\r\n \t\n%b%b\r\n  %b" % (mark, a, mark, b, c))
    assert (len(records), records) == (3, answer(mixed_lines(3)))
    with pytest.raises(LockstepError, match="has no request: it is empty"):
        answer(mark + b"\r\n")


def test_utf16_from_powershell_gives_the_records_of_utf8(answer):
    text = GOOD + "\r\n" + GOOD.replace('"custom_id": "', '"custom_id": "é🐔') + "\r\n"
    expected = answer(text.encode())
    assert expected[1]["custom_id"].startswith("é🐔")
    for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        assert answer(text.encode(encoding)) == expected


def test_another_kind_of_file_is_refused_before_there_is_an_output(answer, tmp_path):
    for data, cause in [
        (GOOD.encode("utf-16")[:-1], r"is not valid UTF-16-LE \(truncated data"),
        (f"[{GOOD}]".encode("utf-16"), "is a JSON array"),
        *((x.compress(GOOD.encode()), "is compressed") for x in (gzip, bz2, lzma)),
        (json.dumps([json.loads(GOOD)], indent=2).encode("utf-8-sig"), "is a JSON array"),
        (b"id,prompt\n1,Hi\n", "has no request: on line 1, the line is not a JSON object"),
        (b"PAR1\x15\x04", "is a Parquet file"),
    ]:
        with pytest.raises(LockstepError, match=cause):
            answer(data)
        assert not (tmp_path / "out.jsonl").exists()


def test_an_answer_that_fails_gets_an_error_and_fails_alone(answer, engines):
    engines.prepare = lambda puppet: setattr(puppet, "failing_prompt", [5, 6])
    failed, good = answer([line("nan", prompt=[5, 6], ignore_eos=True), GOOD])
    assert (failed["response"]["status_code"], failed["error"]["line"]) == (500, 1)
    assert good["error"] is None


def test_an_engine_that_stops_ends_the_run_and_blames_no_line(answer, engines, tmp_path):
    def prepare(puppet):
        puppet.run = lambda plan: (engines.engine.close(), Puppet.run(puppet, plan))[1]

    engines.prepare = prepare
    with pytest.raises(LockstepError, match="the engine is closed"):
        answer([line(str(n), prompt="A", ignore_eos=True) for n in range(5)])
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(("n", "num_lines"), [(1, 100), (8, 20)])
def test_the_engine_is_given_enough_to_fill_its_batch_and_no_more(
    answer, engines, monkeypatch, n, num_lines
):
    monkeypatch.setattr(answering, "MAX_QUEUED", 40)
    services, loads = [], []
    monkeypatch.setattr(answering.Service, "check_input_length", lambda x, _: services.append(x))

    def prepare(puppet):
        def run(plan):
            eventually(lambda: loads or services[0].num_queued >= 40)
            loads.append(services[0].num_queued)
            return Puppet.run(puppet, plan)

        puppet.run = run

    engines.prepare = prepare
    lines = [line(str(id), prompt="A", n=n, max_tokens=8) for id in range(num_lines)]
    assert [record["error"] for record in answer(lines)] == [None] * num_lines
    assert 40 <= max(loads) < 40 + n


def test_lines_go_on_behind_a_slow_one_until_their_records_fill_the_allowance(monkeypatch):
    monkeypatch.setattr(ordering, "MAX_HELD_BYTES", 1000)
    slow, submitted = Future(), []

    def submit(line):
        submitted.append(line.number)
        if line.number == 100:  # the last that there is room for
            threading.Timer(0.05, slow.set_result, [b"%10d" % 0]).start()
        future = Future()
        future.set_result(b"%10d" % line.number)
        return future if line.number else slow

    records = ordering.in_order((Line(number, "") for number in range(500)), submit, 4)
    assert (int(next(records)), len(submitted)) == (0, 101)
    assert list(map(int, records)) == list(range(1, 500))


def test_the_command_reads_a_pipe_and_sums_up(tiny_model, tmp_path):
    target = tmp_path / "out.jsonl"
    status, words = run(tiny_model("llama"), "/dev/stdin", target, input=f"{GOOD}\n\n{{}}\n")
    counts = f"2 records in {target}; 1 cut short by the length limit; 1 failed"
    summary = f"error: {counts}, the first on line 3: 'custom_id is required'\n"
    assert (status, words, len(read(target))) == (5, summary, 2)


def test_a_run_with_no_answer_leaves_nothing_in_the_way_of_the_next(tiny_model, tmp_path):
    source = write(tmp_path / "in", [line("a", prompt="A", model="gpt-4o")])
    status, words = run(tiny_model("llama"), source, target := tmp_path / "out")
    assert (status, target.exists(), "--served-model-name" in words) == (1, False, True)
    assert run(tiny_model("llama"), source, target, "--served-model-name", "gpt-4o")[0] == 0


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_the_output_is_no_more_open_than_the_input(tiny_model, tmp_path, mode):
    write(source := tmp_path / "in", [GOOD]).chmod(mode)
    auditing.batch(tiny_model("llama"), source, tmp_path / "out")
    assert (tmp_path / "out").stat().st_mode & 0o077 & ~mode == 0


def test_a_terminal_gets_a_progress_bar(tiny_model, tmp_path):
    ours, theirs = pty.openpty()
    arguments = tiny_model("llama"), write(tmp_path / "in", [GOOD]), tmp_path / "out"
    variables = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command(*arguments), stderr=theirs, env=variables) as process:
        os.close(theirs)
        shown = b""
        while b"1 record" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert (process.returncode, b"100%" in shown.rpartition(b"Answering")[2]) == (0, True)
