"""`lockstep serve --record`: what it keeps, also through restarts, kills and full disks."""

import contextlib
import errno
import json
import os
import re
import shutil
import stat
from pathlib import Path

import pytest
import requests

from lockstep import LLM, OptionError
from lockstep.base.errors import IncompleteError
from lockstep.server.recording import files, recorder
from support import command
from support.auditing import audit, batch, verdicts
from support.batches import CHAT, COMPLETIONS, RESPONSES, read
from support.formats import HELLO
from support.serving import eventually, frames, serve

SAMPLE = Path(__file__).parents[1] / "data" / "record-v1"
NAMES = ("in.jsonl", "out.jsonl")
SHORT = {"prompt": "The", "max_tokens": 5}


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama")


def recording(model, folder, **options):
    return serve(model, record=folder, threads=1, **options)


def answers(path):
    """By the id that the client got as x-request-id."""
    return {x["custom_id"].removeprefix("rec_"): x["response"]["body"] for x in read(path)}


def test_traffic_is_recorded_whole_and_a_batch_repeats_it(model, tmp_path):
    chat = {"messages": HELLO, "max_tokens": 9, "n": 2, "logprobs": True, "seed": 4}
    echo = {**SHORT, "prompt": ["A", "B"], "echo": True, "logprobs": 1, "seed": 5}
    with recording(model, tmp_path) as server:
        pairs = [
            [server.post(url, **body, stream=stream) for stream in (False, True)]
            for url, body in [(CHAT, chat), (COMPLETIONS, echo)]
        ]
        first = server.post(RESPONSES, input="Hi", max_output_tokens=6)
        goes_on = {"previous_response_id": first.json()["id"], "max_output_tokens": 6}
        second = server.post(RESPONSES, input="More", **goes_on, stream=True)
        reference = {"type": "item_reference", "id": first.json()["output"][0]["id"]}
        server.post(RESPONSES, input=[reference, *HELLO], max_output_tokens=3).raise_for_status()
        pretty = json.dumps(
            SHORT | {"prompt": "a\u2028b", "seed": -1}, indent=2, ensure_ascii=False
        )
        server.request("POST", "/invocations", data=pretty.encode()).raise_for_status()
        assert server.post(CHAT, messages=[]).status_code == 400

    kept = answers(tmp_path / "out.jsonl")
    assert len(kept) == 8
    for whole, streamed in pairs:
        one, other = (kept[x.headers["x-request-id"]] for x in (whole, streamed))
        assert one == whole.json()
        assert (other["object"], other["choices"]) == (one["object"], one["choices"])
    assert kept[second.headers["x-request-id"]] == frames_of_response(second)[-1]["response"]
    assert verdicts(audit(model, tmp_path)) == ["confirmed"] * 8

    batch(model, tmp_path / "in.jsonl", tmp_path / "again.jsonl")
    again = answers(tmp_path / "again.jsonl")
    assert {id: said(x) for id, x in again.items()} == {id: said(x) for id, x in kept.items()}


def frames_of_response(response):
    lines = response.content.splitlines()
    return [json.loads(text[6:]) for text in lines if text.startswith(b"data: ")]


def said(answer):
    return answer.get("choices") or [item["content"] for item in answer["output"]]


def test_tgi_is_recorded_as_completions(model, tmp_path):
    sampled = {"max_new_tokens": 12, "temperature": 0.7, "top_k": 50, "repetition_penalty": 1.3}
    regex = {"max_new_tokens": 8, "grammar": {"type": "regex", "value": "[a-z]+"}, "truncate": 2}
    with recording(model, tmp_path) as server:
        texts = [
            server.post("/generate", inputs="The old sea", parameters=x).json()["generated_text"]
            for x in (sampled | {"stop": ["e"]}, regex, sampled | {"best_of": 2})
        ]
        stream = server.post("/generate_stream", inputs="The", parameters=sampled | {"seed": 1})
        texts.append(frames(stream)[-1]["generated_text"])
    for text, answer in zip(texts, answers(tmp_path / "out.jsonl").values(), strict=True):
        assert text in [choice["text"] for choice in answer["choices"]]
    assert verdicts(audit(model, tmp_path)) == ["confirmed"] * 4


def test_what_cannot_be_recorded_is_refused(model, tmp_path):
    penalised = {"max_new_tokens": 2, "frequency_penalty": 1.0}
    with recording(model, tmp_path) as server:
        for refusal in [
            server.post("/generate", inputs="The", parameters=penalised),
            server.post("/generate_stream", inputs="The", parameters=penalised),
            server.put("/api", prompts=["The"], tokens_to_generate=2),
            server.put("/api", prompts=["The"], tokens_to_generate=2, beam_width=2),
        ]:
            assert "records every answer (--record)" in refusal.text
        assert server.puppet.num_steps == 0
    with pytest.raises(OptionError, match="--stream-bind"):
        recording(model, tmp_path, stream_bind="tcp://127.0.0.1:0").__enter__()


def test_without_its_folder_it_refuses_and_ends_with_a_failing_status(model, tmp_path):
    folder = tmp_path / "traffic"
    with command.started(model, "--port", 0, "--record", folder) as (process, url, _):
        assert requests.post(url + COMPLETIONS, json=SHORT).ok
        eventually(lambda: (folder / "out.jsonl").stat().st_size)
        shutil.rmtree(folder)
        for refusal in requests.post(url + COMPLETIONS, json=SHORT), requests.get(url + "/health"):
            assert (refusal.status_code, "records every answer" in refusal.text) == (503, True)
        folder.mkdir()
        eventually(lambda: requests.get(url + "/health").ok)
        assert requests.post(url + COMPLETIONS, json=SHORT).ok
        process.terminate()
        assert (process.wait(), "were deleted" in process.stderr.read()) == (5, True)
    assert verdicts(audit(model, folder)) == ["confirmed"]


def test_emptying_a_file_is_reported(model, tmp_path):
    with pytest.raises(IncompleteError, match="emptied"), recording(model, tmp_path) as server:  # noqa: PT012
        assert server.post(COMPLETIONS, **SHORT).ok
        eventually(lambda: server.service.recorder._files._identities[1].st_size)
        (tmp_path / "out.jsonl").write_bytes(b"")


def test_files_that_are_moved_away_are_followed_by_new_ones(model, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "RETRY_SECONDS", 0.01)
    with recording(model, folder := tmp_path / "now") as server:
        assert server.post(COMPLETIONS, **SHORT).ok
        eventually(lambda: (folder / "out.jsonl").stat().st_size)
        folder.rename(tmp_path / "earlier")
        folder.mkdir()
        eventually(lambda: server.post(COMPLETIONS, **SHORT).ok)
    assert [verdicts(audit(model, x)) for x in tmp_path.iterdir()] == [["confirmed"]] * 2


@pytest.mark.parametrize("url", [COMPLETIONS, RESPONSES])
def test_an_answer_that_its_client_left_is_kept_as_far_as_it_got(model, tmp_path, url):
    with recording(model, tmp_path) as server:
        server.puppet.allow(6)
        asked = {"prompt": "The", "n": 2} if url == COMPLETIONS else {"input": "Hi"}
        with server.open("POST", url, asked | {"ignore_eos": True, "stream": True}):
            num_tokens = 6 * asked.get("n", 1)
            eventually(lambda: server.service.metrics.num_generated_tokens == num_tokens)
        eventually(lambda: server.service.num_queued == 0)
    (record,) = read(tmp_path / "out.jsonl")
    assert (record["response"], record["error"]["code"]) == (None, "cancelled")
    (finding,) = audit(model, tmp_path)
    assert (finding.verdict, finding.num_tokens) == ("partial", num_tokens)
    record["lockstep"]["token_ids"][-1][5] ^= 1
    (tmp_path / "out.jsonl").write_text(json.dumps(record))
    assert audit(model, tmp_path)[0].token.index == 5


def test_a_full_disk_refuses_new_requests_and_loses_nothing(model, tmp_path, monkeypatch, caplog):
    def write_half(file, data):
        os.write(file.fileno(), data if is_request(data) else data[:50])
        if not is_request(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def is_request(data):
        return data.startswith(b'{"custom_id"')

    monkeypatch.setattr(recorder, "RETRY_SECONDS", 0.01)
    fails = pytest.raises(IncompleteError, match="lacks 1 of the answers")
    with fails, recording(model, tmp_path) as server:
        with monkeypatch.context() as patch:
            patch.setattr(files, "_write", write_half)
            assert server.post(COMPLETIONS, **SHORT).status_code == 200
            eventually(lambda: not server.get("/health").ok)
            for refusal in server.post(COMPLETIONS, **SHORT), server.get("/health"):
                assert (refusal.status_code, "No space left" in refusal.text) == (503, True)
        eventually(lambda: server.get("/health").ok)
        assert server.post(COMPLETIONS, **SHORT).ok
        eventually(lambda: (tmp_path / "out.jsonl").read_bytes().count(b"\n") == 2)
        monkeypatch.setattr(files, "_write", write_half)
        lost = server.post(COMPLETIONS, **SHORT).headers["x-request-id"]
    assert verdicts(audit(model, tmp_path)) == ["confirmed"] * 2
    assert f"cannot record in {tmp_path}: No space left" in caplog.text
    assert f"{lost} was NOT recorded" in caplog.text


@pytest.fixture
def sample(model, tmp_path):
    """With this model's fingerprint, for the settings that were the defaults then."""
    with LLM(model, activations="f32") as llm:
        fingerprint = llm.fingerprint.encode()
    for name in NAMES:
        text = (SAMPLE / name).read_bytes()
        (tmp_path / name).write_bytes(re.sub(rb"fp_\w+", fingerprint, text))
    return tmp_path


def test_a_recording_of_version_1_is_audited_and_continued(model, sample):
    with recording(model, sample) as server:
        server.post(COMPLETIONS, **SHORT)
    # The new answer has today's defaults, and the rarer fingerprint comes first.
    assert verdicts(audit(model, sample)) == ["confirmed"] * 4 + ["partial"]


@pytest.mark.parametrize(
    ("cuts", "at_once", "after_restart"),
    [((0, 9), "torn", ["failed"]), ((9, None), "torn", []), ((0, None), "no_answer", ["failed"])],
)
def test_a_kill_in_a_write_costs_only_that_request(model, sample, cuts, at_once, after_restart):
    for name, cut in zip(NAMES, cuts, strict=True):
        *lines, last = (sample / name).read_bytes().splitlines(keepends=True)
        (sample / name).write_bytes(
            b"".join(lines) + (b"" if cut is None else last[: -cut or None])
        )
    assert verdicts(audit(model, sample)) == ["confirmed"] * 3 + [at_once]
    with recording(model, sample) as server:
        server.post(COMPLETIONS, **SHORT)
    assert verdicts(audit(model, sample)) == ["confirmed"] * 4 + after_restart


def test_a_batch_answers_all_but_a_torn_last_line(model, sample):
    (source := sample / "in.jsonl").write_bytes(source.read_bytes()[:-9])
    assert batch(model, source, sample / "again.jsonl")[:3] == (4, 0, 1)


def test_files_that_are_not_its_own_are_left_alone(tmp_path):
    shutil.copytree(SAMPLE.with_name("batch-v1"), folder := tmp_path / "batch")
    before = [(folder / name).read_bytes() for name in NAMES]
    for taken, cause in [(folder, "is not a recording"), (folder / "in.jsonl", "cannot record in")]:
        with pytest.raises(OptionError, match=cause):
            files.Files(taken)
    assert [(folder / name).read_bytes() for name in NAMES] == before
    with contextlib.closing(files.Files(tmp_path)), pytest.raises(OptionError, match="another pro"):
        files.Files(tmp_path)


def test_the_command_keeps_private_files_with_no_secrets_through_a_kill(model, tmp_path):
    folder = tmp_path / "new" / "folder"
    arguments = model, "--port", 0, "--threads", 1, "--record", folder, "--api-key", "sk-secret"
    with command.started(*arguments) as (_, url, banner):
        key = {"authorization": "Bearer sk-secret"}
        requests.post(url + COMPLETIONS, json=SHORT | {"cache_salt": "secret"}, headers=key)
        eventually(lambda: (folder / "out.jsonl").read_bytes().endswith(b"\n"))
    assert f"in {folder}\n" in banner
    paths = [folder / name for name in NAMES]
    assert [stat.S_IMODE(path.stat().st_mode) for path in [folder, *paths]] == [0o700, 0o600, 0o600]
    assert not any(b"secret" in path.read_bytes() for path in paths)
    assert verdicts(audit(model, folder)) == ["confirmed"]
