"""What release 0.1.0 computed and stored still holds. That release wrote tests/data/0.1.0.

Never change those files: they stand for the ones that users have.
"""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lockstep import LLM, SamplingParams
from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import FingerprintError
from lockstep.cli import app
from lockstep.tools.batch.running import run_batch
from support import tiny
from support.auditing import audit, on_a_thread, verdicts
from support.batches import COMPLETIONS, RESPONSES, read
from support.serving import serve

DATA = Path(__file__).parent / "data" / "0.1.0"
MODEL = DATA / "model"
ANSWERS = read(DATA / "answers.jsonl")
PARAMS = SamplingParams(max_tokens=4, seed=7)


@pytest.mark.parametrize("released", ANSWERS, ids=lambda x: "-".join(x["options"].values()))
def test_each_set_of_settings_keeps_its_bits_and_is_selected_by_its_fingerprint(released):
    # The changelog's step, for those who gave neither of the two.
    given = (
        released["options"]
        if "quantize" in released["options"]
        else {"activations": "f32"} | released["options"]
    )
    for options in (given, {"expect_fingerprint": released["fingerprint"]}):
        with LLM(MODEL, **options) as llm:
            (answer,) = llm.generate("The tide", PARAMS)
        for name in ("fingerprint", "token_ids", "logprobs"):
            assert getattr(answer, name) == released[name]


def test_where_no_settings_fit_the_error_says_what_differs(tmp_path):
    wanted = {"expect_fingerprint": ANSWERS[4]["fingerprint"]}
    LLM(MODEL, **wanted).close()
    with pytest.raises(FingerprintError, match=r"with --quantize q8 .* leave out --quantize q4"):
        LLM(MODEL, quantize="q4", **wanted)
    tiny.edit_json(tiny.copy(MODEL, tmp_path / "model") / "config.json", rms_norm_eps=0.5)
    with pytest.raises(FingerprintError, match=r"they differ in the config$"):
        LLM(tmp_path / "model", **wanted)
    with pytest.raises(FingerprintError, match="the model's files or --revision differ"):
        LLM(MODEL, expect_fingerprint="fp_unknown")


def test_a_batch_is_audited_and_goes_on_with_no_flags(tmp_path):
    shutil.copytree(DATA / "batch-v1", tmp_path, dirs_exist_ok=True)
    found = ["confirmed"] * 2 + ["failed", "confirmed", "failed"] + ["confirmed"] * 2
    assert verdicts(audit(MODEL, tmp_path)) == found
    whole = (output := tmp_path / "out.jsonl").read_bytes()
    output.write_bytes(whole[: whole.index(b'"custom_id":"d"')])
    with on_a_thread():
        assert run_batch(str(MODEL), tmp_path / "in.jsonl", output, {})[:2] == (7, 4)
    assert output.read_bytes() == whole


def test_an_audit_with_failed_lines_has_a_failing_status():
    files = [str(DATA / "batch-v1" / name) for name in ("in.jsonl", "out.jsonl")]
    with on_a_thread(), pytest.MonkeyPatch.context() as patch:
        patch.setattr("signal.signal", lambda *_: None)
        result = CliRunner().invoke(app, ["audit", str(MODEL), *files])
    assert (result.exit_code, "5 confirmed, 2 logged as errors" in result.stdout) == (5, True)


def test_a_recording_is_audited_and_goes_on_under_other_settings(tmp_path):
    shutil.copytree(DATA / "record-v1", tmp_path, dirs_exist_ok=True)
    with serve(MODEL, record=tmp_path, quantize="q4") as server:
        assert server.post(COMPLETIONS, prompt="The", max_tokens=3).ok
    assert verdicts(audit(MODEL, tmp_path)) == ["confirmed"] * 6
    other, *rest = audit(MODEL, tmp_path, activations="bf16")[::-1]
    assert (other.verdict, verdicts(rest)) == ("other_fingerprint", ["confirmed"] * 5)
    assert "with --quantize q4" in other.message


def test_a_store_opens_whole_for_any_caller(tmp_path):
    answers = [x["response"]["body"] for x in read(DATA / "record-v1" / "out.jsonl")]
    stored = [answer for answer in answers if answer["object"] == "response"]
    path = shutil.copy(DATA / "store-v1.db", tmp_path)
    with serve(MODEL, store=path) as server:
        for caller in (server, server.as_caller({"authorization": "Bearer someone"})):
            assert [caller.get(f"{RESPONSES}/{x['id']}").json() for x in stored] == stored
        later = server.post(
            RESPONSES, input="Last", previous_response_id=stored[-1]["id"], max_output_tokens=1
        )
        items = server.get(f"{RESPONSES}/{later.json()['id']}/input_items?order=asc").json()["data"]
    assert [item["content"][0]["text"] for item in items[::2]] == ["Hi 🐔", "More", "Last"]
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)


def test_its_disk_cache_is_not_trusted(tmp_path, monkeypatch):
    """It may hold the hash of one file under another's name, and weights under another's hash."""
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path))
    keys, read_into = [], DiskCache.read_into
    monkeypatch.setattr(DiskCache, "read_into", lambda *x: keys.append(x[1]) or read_into(*x))
    status = (path := MODEL / "model.safetensors").stat()
    stamp = (status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    DiskCache().write(f"sha256 {path.resolve()} {stamp}", hashlib.sha256().digest())
    with LLM(MODEL, quantize="q8") as llm:
        assert llm.fingerprint == ANSWERS[4]["fingerprint"]
    assert any("Format.q8" in key for key in keys)
    assert not any(key.startswith("Format.") for key in keys), json.dumps(keys)
