"""`lockstep models`, and suggestions for a misspelt name."""

import json
import shutil

import pytest

from lockstep import LLM, ModelError
from lockstep.cli import app
from support import tiny_gguf


@pytest.fixture
def models(hub, tmp_path, monkeypatch, capsys):
    """Runs a subcommand, and returns the sizes that `list` then gives."""
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "cache"))

    def run(*arguments):
        app(["models", *map(str, arguments)], standalone_mode=False)
        capsys.readouterr()
        app(["models", "list", "--json"], standalone_mode=False)
        listed = json.loads(capsys.readouterr().out)
        return {x["model"]: (x["downloaded_bytes"], x["quantized_bytes"]) for x in listed}

    return run


def test_a_pulled_model_starts_offline(models, hub, llm):
    assert models("list") == {}
    downloaded, quantized = models("pull", "org/tiny")["org/tiny"]
    assert (downloaded > (hub.folder / "model.safetensors").stat().st_size, quantized) == (True, 0)
    hub.go_offline()
    with LLM("org/tiny") as pulled:
        assert pulled.fingerprint == llm.fingerprint


def test_removing_takes_one_models_download_and_quantised_weights(models, hub, tmp_path):
    own = tiny_gguf.save(hub.folder, tmp_path / "own.gguf")
    models("pull", "org/tiny", "--quantize", "q8")
    copy = hub.cache / "models--org--copy"  # with the same commit
    shutil.copytree(hub.cache / "models--org--tiny", copy, symlinks=True)
    before = models("pull", own, "--quantize", "q8")
    assert (before[str(own)][0], before[str(own)][1] > 0, min(before["org/tiny"]) > 0) == (0, 1, 1)
    with pytest.raises(ModelError, match=r"kept for org/tinny; did you mean org/tiny\?"):
        models("rm", "org/copy", "org/tinny")
    kept = before | {"org/tiny": (before["org/tiny"][0], 0)}
    assert models("rm", "org/tiny", "--keep-download") == kept
    assert models("rm", "org/tiny", own) == {"org/copy": before["org/copy"]}
    assert own.exists()
    assert sum(x.stat().st_size for x in (tmp_path / "cache").iterdir()) < 5000

    hub.commit = "d" * 40
    models("pull", "org/tiny")
    assert [x.name for x in hub.cache.glob("models--org--tiny/snapshots/*")] == [hub.commit]
    shutil.rmtree(copy / "snapshots")
    assert list(models("rm", "org/copy")) == ["org/tiny"]


def test_a_misspelt_name_gets_the_nearest_local_one(models, hub):
    models("pull", "org/tiny")
    for name, meant in [
        ("org/tinny", "org/tiny"),
        ("Tiny", "org/tiny"),
        ("other/tiny", "org/tiny"),
        (f"{hub.folder}l", hub.folder),
    ]:
        with pytest.raises(ModelError, match=rf"; did you mean {meant}\?$"):
            LLM(name)
    with pytest.raises(ModelError, match=r"HF_TOKEN is not set$"):
        LLM("org/unlike")


def test_an_adapter_is_pulled_too_and_is_no_model(models, hub, tiny_model, tiny_adapters):
    hub.folder = tiny_adapters["sparse"]
    assert list(models("pull", "org/tiny")) == ["org/tiny"]
    hub.go_offline()
    with LLM(tiny_model("llama"), lora={"pulled": "org/tiny", "own": hub.folder}) as llm:
        assert llm.with_lora("pulled").fingerprint == llm.with_lora("own").fingerprint
    with pytest.raises(ModelError, match="org/tiny is a LoRA adapter; load its base model"):
        LLM("org/tiny")
