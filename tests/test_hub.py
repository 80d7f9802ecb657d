"""Hub ids, against a stand-in for the hub's client that serves a small model."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

from lockstep import LLM, ModelError
from support import tiny

COMMIT = "c" * 40


@pytest.fixture
def hub(model_copy, tmp_path, monkeypatch):
    hub = SimpleNamespace(calls=[], is_up=True, folder=model_copy)
    repository = tmp_path / "hub" / "models--org--tiny"

    def call(what):
        hub.calls.append(what)
        if not hub.is_up:
            raise ConnectionError("no route\nto host")

    def model_info(name, revision, timeout):
        call("list")
        files = [SimpleNamespace(rfilename=path.name) for path in model_copy.iterdir()]
        return SimpleNamespace(sha=COMMIT, siblings=files)

    def download(name, filename, revision):
        call(filename)
        (repository / "snapshots" / revision).mkdir(parents=True, exist_ok=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(revision)
        return shutil.copy(model_copy / filename, repository / "snapshots" / revision)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return hub


def fingerprint(**options):
    with LLM("org/tiny", **options) as llm:
        return llm.fingerprint


def test_only_what_is_needed_is_downloaded_and_only_once(hub, llm):
    (hub.folder / "pytorch_model.bin").touch()
    assert fingerprint() == llm.fingerprint
    assert "pytorch_model.bin" not in hub.calls
    hub.calls.clear()
    assert fingerprint() == llm.fingerprint
    assert hub.calls == []
    fingerprint(revision="main")
    assert hub.calls == ["list", "config.json"]


def test_without_the_hub_earlier_downloads_serve(hub, llm, tmp_path, monkeypatch, caplog):
    fingerprint()
    hub.is_up = False
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "empty"))
    assert fingerprint() == llm.fingerprint
    assert "using the files downloaded earlier" in caplog.text


def test_an_unknown_id_is_named(hub):
    hub.is_up = False
    with pytest.raises(ModelError, match=r"org/tiny is not a folder.*no route to host"):
        fingerprint()


@pytest.mark.parametrize(
    "change", [{"model_type": "bert"}, {"vocab_size": 2**24, "hidden_size": 60000}]
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(hub, change):
    tiny.edit_json(hub.folder / "config.json", **change)
    with pytest.raises(ModelError, match=r"bert|memory"):
        fingerprint()
    assert "model.safetensors" not in hub.calls
