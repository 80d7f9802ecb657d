"""The date in a prompt is UTC's. Every way in reports it and takes it, and logs keep it."""

import datetime
import json
import time

import pytest

from lockstep import LLM, RequestError, SamplingParams
from lockstep.stream import Client
from lockstep.text.prompts import clock
from support.auditing import audit, batch, verdicts
from support.batches import CHAT, RESPONSES, line, read, write
from support.formats import HELLO
from support.serving import frames, serve

DAY = "2024-02-29"
ASKED = {
    CHAT: {"messages": HELLO, "max_tokens": 4, "seed": 1, "return_token_ids": True},
    RESPONSES: {"input": "Hi", "max_output_tokens": 4, "seed": 1, "return_token_ids": True},
}


@pytest.fixture
def dated(model_copy):
    template = "{{ strftime_now('%F %T') }} {{ messages[-1].content }}"
    (model_copy / "chat_template.jinja").write_text(template)
    return model_copy


@pytest.fixture(params=["<+14>-14", "<-12>12"])
def far_zone(request):
    """At any hour, one of the two has another date than UTC."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", request.param)
        time.tzset()
        yield
    time.tzset()


def utc_day():
    return time.strftime("%F", time.gmtime())


def test_the_date_is_utcs_and_is_reported_and_accepted(dated, far_zone):
    with serve(dated) as server:
        for url, body in ASKED.items():
            before, usual = utc_day(), server.post(url, **body).json()
            assert usual["date"] in (before, utc_day())
            given = server.post(url, **body, date=DAY).json()
            assert given["date"] == DAY
            for answer in (usual, given):
                prompt = server.model.tokenizer.decode(answer["prompt_token_ids"])
                assert prompt.startswith(f"{answer['date']} 00:00:00 ")
            refusal = server.post(url, **body, date="29/02/2024")
            assert (refusal.status_code, "YYYY-MM-DD" in refusal.text) == (400, True)
        *chunks, _ = frames(server.post(CHAT, **ASKED[CHAT], date=DAY, stream=True))
        assert {chunk["date"] for chunk in chunks} == {DAY}
        counted = server.post("/chat_tokenize", messages=HELLO, date=DAY).json()
        assert counted["templated_text"].startswith(DAY)


def test_a_template_with_no_date_reports_none(server, llm):
    assert "date" not in server.post(CHAT, **ASKED[CHAT]).json()
    assert llm.chat(HELLO, SamplingParams(max_tokens=1))[0].date is None


def test_python_and_the_stream_report_and_take_it(dated):
    params = SamplingParams(max_tokens=6, seed=1, date=datetime.date.fromisoformat(DAY))
    with LLM(dated, date="2020-01-01") as llm:
        assert llm.chat(HELLO, SamplingParams(max_tokens=1))[0].date == "2020-01-01"
        (answer,) = llm.chat(HELLO, params)
        assert (answer.date, llm.detokenize(answer.prompt_token_ids)[:10]) == (DAY, DAY)
    with (
        serve(dated, stream_bind="tcp://127.0.0.1:0") as server,
        Client(server.listener.stream.endpoint) as client,
    ):
        client.submit(HELLO, params)
        chunks = [chunk for frame in client.frames() for chunk in frame]
    assert chunks[0].date == DAY
    assert [x for chunk in chunks for x in chunk.logprobs] == answer.logprobs
    with pytest.raises(RequestError, match="YYYY-MM-DD"):
        SamplingParams(date="soon")


def test_a_recording_is_audited_and_repeated_on_another_day(dated, tmp_path):
    with serve(dated, record=tmp_path, date=DAY) as server:
        answers = [server.post(url, **body).json() for url, body in ASKED.items()]
    assert [record["lockstep"]["date"] for record in read(tmp_path / "out.jsonl")] == [DAY] * 2
    assert verdicts(audit(dated, tmp_path)) == ["confirmed"] * 2
    batch(dated, tmp_path / "in.jsonl", tmp_path / "again.jsonl")
    again = [record["response"]["body"] for record in read(tmp_path / "again.jsonl")]
    assert [x["prompt_token_ids"] for x in again] == [x["prompt_token_ids"] for x in answers]


def test_an_audit_takes_the_date_from_a_clients_own_log(dated, tmp_path):
    with serve(dated, date=DAY) as server:
        answer = server.post(CHAT, **ASKED[CHAT]).json()
    write(tmp_path / "in.jsonl", [line("a", CHAT, **ASKED[CHAT])])
    write(tmp_path / "out.jsonl", [json.dumps({"custom_id": "a", "response": {"body": answer}})])
    assert verdicts(audit(dated, tmp_path)) == ["confirmed"]


def test_a_date_is_written_as_in_the_c_locale_and_utc(far_zone):
    moment = datetime.datetime(2024, 2, 9, 13, 5)
    format = "%A %a %B %b %h %p %c %x %X %r %-d %%A %%%b"
    assert clock.strftime(moment, format) == moment.strftime(format)
    assert clock.strftime(datetime.date(1970, 1, 2), "%s") == "86400"
