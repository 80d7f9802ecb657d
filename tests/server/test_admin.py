"""`--admin` and `/update_weights_from_disk`."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from lockstep import LLM, ModelError, OptionError, SamplingParams
from lockstep.checkpoint.snapshot import snapshot
from lockstep.server.settings import ServerSettings
from lockstep.stream import Client
from support import tiny
from support.auditing import audit, verdicts
from support.batches import COMPLETIONS
from support.bits import bits
from support.crashing import descendants, is_gone
from support.serving import eventually, serve, serve_script
from support.training import train

UPDATE = "/update_weights_from_disk"
OPTIONS = {"max_tokens": 9, "seed": 2, "ignore_eos": True, "logprobs": 0}
PROMPT = tiny.token_ids(4, 40)


def ask(server):
    response = server.post(COMPLETIONS, prompt=PROMPT, **OPTIONS)
    fingerprint, (choice,) = response.json()["system_fingerprint"], response.json()["choices"]
    assert response.headers["x-lockstep-fingerprint"] == fingerprint
    return fingerprint, bits(choice["logprobs"]["token_logprobs"])


def fresh(folder):
    with LLM(folder, quantize="q8") as llm:
        (answer,) = llm.generate(PROMPT, SamplingParams(**OPTIONS))
    return answer.fingerprint, bits(answer.logprobs)


def workers():
    return descendants(psutil.Process(), "runtime.workers.main")


def test_a_training_run(tiny_model, model_copy, tmp_path, monkeypatch):
    first, log, others = tiny_model("llama"), tmp_path / "log", set(workers())
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    expected = [fresh(first)]
    with serve(first, admin=tmp_path, record=log, quantize="q8", threads=1) as server:
        # The server answers with the new weights while an older answer is held up.
        server.puppet.allow(3)
        with ThreadPoolExecutor() as pool:
            held_up = pool.submit(ask, server)
            eventually(lambda: server.puppet.num_steps == 3)
            reply = server.post(UPDATE, model_path=str(train(model_copy))).json()
            expected.append(fresh(model_copy))
            assert (reply["success"], reply["fingerprint"]) == (True, expected[1][0])
            assert ask(server) == expected[1] != expected[0]
            assert server.metrics()["lockstep_answers_running"] == 1
            server.puppet.allow(None)
            assert held_up.result() == expected[0]
        second = tiny.copy(model_copy, tmp_path / "second")

        # A bad step takes the folder's place, and then the worker is lost.
        os.truncate(model_copy / "model.safetensors", 1000)
        refused = server.post(UPDATE, model_path=str(model_copy))
        assert (refused.status_code, refused.json()["success"]) == (400, False)
        assert f"{model_copy}/model.safetensors is truncated" in refused.json()["message"]
        (worker,) = set(workers()) - others
        worker.kill()
        assert ask(server) == expected[1]

        (worker,) = set(workers()) - others
        shutil.copy(second / "model.safetensors", model_copy)
        cached = set(Path(os.environ["LOCKSTEP_CACHE_DIR"]).iterdir())
        server.post(UPDATE, model_path=str(train(model_copy))).raise_for_status()
        added = set(Path(os.environ["LOCKSTEP_CACHE_DIR"]).iterdir()) - cached
        assert max(path.stat().st_size for path in added) < 4096
        expected.append(fresh(model_copy))
        assert ask(server) == expected[2]
        eventually(lambda: is_gone(worker))
        eventually(lambda: len(list(Path(tempfile.tempdir).glob("*/config.json"))) == 1)
        metrics = server.metrics()
        assert metrics["lockstep_worker_restarts_total"] == 1
        assert ("lockstep_info", expected[2][0]) in metrics
    assert set(workers()) == others
    assert list(Path(tempfile.tempdir).iterdir()) == []

    for folder, (fingerprint, _), count in [(first, expected[0], 1), (second, expected[1], 2)]:
        found = sorted(verdicts(audit(folder, log, expect_fingerprint=fingerprint)))
        assert found == ["confirmed"] * count + ["other_fingerprint"] * (4 - count)


def test_only_the_named_folders_are_read(tiny_model, tmp_path):
    outside, inside = tiny_model("llama"), tmp_path / "run"
    inside.mkdir()
    (inside / "link").symlink_to(outside)
    (inside / "links").mkdir()
    for path in outside.iterdir():
        (inside / "links" / path.name).symlink_to(path)
    (inside / "pipe").mkdir()
    os.mkfifo(inside / "pipe" / "config.json")
    with serve(outside, admin=[inside], stream_bind="tcp://127.0.0.1:0") as server:
        for path, status, cause in [
            (outside, 403, "--admin"),
            (f"{inside}/../missing", 403, "--admin"),
            (f"{inside}2", 403, "--admin"),
            (inside / "link", 403, "--admin"),
            (inside / "links", 403, "--admin"),
            (f"{inside}/\0", 403, "--admin"),
            (inside / "missing", 400, "there is no folder"),
            (inside / ("x" * 300), 400, "there is no folder"),
            (inside / "pipe", 400, "is not a file"),
            (inside, 400, f"{inside} has no config.json"),
        ]:
            refused = server.post(UPDATE, model_path=str(path))
            assert (refused.status_code, refused.json()["success"]) == (status, False), path
            assert cause in refused.json()["message"]
        assert "model_path is required" in server.post(UPDATE).text
        assert "abort_all_requests" in server.post(UPDATE, abort_all_requests=True).text
        assert UPDATE in server.get("/openapi.json").json()["paths"]
        assert server.get(UPDATE).status_code == 405
        with Client(server.listener.stream.endpoint) as client:
            client.submit(PROMPT, SamplingParams(max_tokens=1))
            ((chunk,),) = client.frames()
        assert chunk.fingerprint == server.model.fingerprint


def test_a_folder_that_is_still_being_written_is_refused(model_copy, monkeypatch):
    def copy_while_written(source, target, copy=shutil.copyfile):
        copy(source, target)
        with source.open("ab") as file:
            file.write(b" ")

    monkeypatch.setattr(shutil, "copyfile", copy_while_written)
    with pytest.raises(ModelError, match="changed while"), snapshot(model_copy, Path.resolve):
        pass


def test_the_route_needs_admin_and_admin_needs_a_local_model(server, tiny_model, tmp_path):
    assert server.post(UPDATE, model_path=str(tmp_path)).status_code == 404
    assert UPDATE not in server.get("/openapi.json").json()["paths"]
    for options, cause in [({"ray": "local"}, "Ray"), ({"admin": [""]}, "a folder that exists")]:
        with pytest.raises(OptionError, match=cause):
            ServerSettings.parse({"served_model_name": "a", "admin": tmp_path} | options)
    script = serve_script(tiny_model("llama"), [[5]], admin=tmp_path)
    with pytest.raises(OptionError, match="no weights"), script:
        pass
