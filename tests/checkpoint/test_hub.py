"""Hub ids, with the real client and a local hub that serves a small model."""

import shutil

import huggingface_hub
import pytest

from lockstep import LLM, ModelError
from lockstep.base.options import EngineOptions
from lockstep.loading.blueprint import follow_recipe, read_blueprint
from support import tiny, tiny_gguf
from support.hub import COMMIT


def fingerprint(model="org/tiny", **options):
    with LLM(model, **options) as llm:
        return llm.fingerprint


def test_only_what_is_needed_is_downloaded_and_only_once(hub, llm):
    (hub.folder / "pytorch_model.bin").touch()
    assert fingerprint() == llm.fingerprint
    assert "pytorch_model.bin" not in hub.calls
    hub.calls.clear()
    assert fingerprint() == llm.fingerprint
    assert hub.calls == []
    fingerprint(revision="main")
    assert hub.calls == ["list"]


@pytest.fixture
def keep_only_the_hubs_cache(hub, tmp_path, monkeypatch):
    """As a copy to a machine with no network does. It returns the snapshot."""

    def keep():
        moved = hub.cache.rename(tmp_path / "moved")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(moved))
        monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "empty"))
        hub.go_offline()
        return moved / "models--org--tiny" / "snapshots" / COMMIT

    return keep


def download_as_the_first_release_did(hub):
    for file in hub.folder.iterdir():
        huggingface_hub.hf_hub_download("org/tiny", file.name, revision=COMMIT)


DOWNLOADS = {
    "Lockstep": lambda hub: fingerprint(),
    "Lockstep 0.1.0": download_as_the_first_release_did,
    "hf download": lambda hub: huggingface_hub.snapshot_download("org/tiny"),
}


@pytest.mark.parametrize("program", DOWNLOADS)
def test_the_hubs_cache_alone_serves_offline(hub, llm, keep_only_the_hubs_cache, program):
    DOWNLOADS[program](hub)
    keep_only_the_hubs_cache()
    assert fingerprint() == llm.fingerprint


@pytest.mark.parametrize("program", DOWNLOADS)
@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer_config.json"])
def test_a_partly_filled_cache_is_refused(hub, keep_only_the_hubs_cache, program, name):
    DOWNLOADS[program](hub)
    (keep_only_the_hubs_cache() / name).unlink()
    with pytest.raises(ModelError, match=f"cannot download {name} of org/tiny"):
        fingerprint()


def test_other_programs_find_a_download_and_do_not_prune_it(hub):
    fingerprint()
    found = huggingface_hub.scan_cache_dir(hub.cache)
    ((revision,),) = (repository.revisions for repository in found.repos)
    assert (revision.commit_hash, revision.refs, found.warnings) == (COMMIT, {"main"}, [])
    hub.go_offline()
    assert huggingface_hub.hf_hub_download("org/tiny", "model.safetensors")


def test_a_base_model_of_the_first_release_serves_and_gets_a_ref(hub, keep_only_the_hubs_cache):
    (hub.folder / "tokenizer_config.json").write_text('{"eos_token": "<|eos|>"}')
    download_as_the_first_release_did(hub)
    snapshot = keep_only_the_hubs_cache()
    assert fingerprint() == fingerprint() == fingerprint(hub.folder)
    assert (snapshot.parents[1] / "refs" / "main").read_text() == COMMIT


@pytest.mark.parametrize("who", ["Lockstep", "another program"])
def test_half_an_update_leaves_the_model_as_it_was(hub, llm, keep_only_the_hubs_cache, who):
    fingerprint()
    hub.commit = "d" * 40
    tiny.edit_json(hub.folder / "config.json", model_type="t5")
    if who == "Lockstep":
        with pytest.raises(ModelError, match="t5"):
            fingerprint(revision="main")
        assert (hub.cache / "models--org--tiny" / "refs" / "main").read_text() == COMMIT
    else:
        huggingface_hub.hf_hub_download("org/tiny", "config.json")
    keep_only_the_hubs_cache()
    assert fingerprint() == llm.fingerprint


def test_a_busy_hub_is_asked_again_but_not_waited_for_needlessly(hub, llm, caplog):
    hub.statuses += [429, 503]
    assert (fingerprint(), hub.statuses) == (llm.fingerprint, [])
    hub.statuses += [429, 429]
    assert (fingerprint(revision="main"), hub.statuses) == (llm.fingerprint, [429])
    assert "using the files downloaded earlier" in caplog.text


def test_a_new_worker_keeps_to_its_servers_commit(hub):
    recipe = read_blueprint("org/tiny", EngineOptions()).recipe()
    hub.calls.clear()
    assert (follow_recipe(recipe).commit, hub.calls) == (COMMIT, [])
    hub.commit = "d" * 40
    tiny.edit_json(hub.folder / "config.json", rms_norm_eps=0.5)
    assert read_blueprint("org/tiny", EngineOptions(revision="main")).commit == hub.commit
    hub.go_offline()
    assert follow_recipe(recipe).commit == COMMIT


def test_an_unknown_id_is_named(hub):
    with pytest.raises(ModelError, match=r"org/other is not a folder.*no such model"):
        fingerprint("org/other")


@pytest.mark.parametrize(
    "change", [{"model_type": "t5"}, {"vocab_size": 2**24, "hidden_size": 60000}]
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(hub, change):
    tiny.edit_json(hub.folder / "config.json", **change)
    with pytest.raises(ModelError, match=r"t5|memory"):
        fingerprint()
    assert "model.safetensors" not in hub.calls


@pytest.fixture
def gguf_hub(hub, tiny_model):
    """With only GGUF files, and among them a split one in a folder of its own."""
    shutil.rmtree(hub.folder)
    (hub.folder / "BF16").mkdir(parents=True)
    tiny_gguf.save(tiny_model("llama"), hub.folder / "BF16/tiny-BF16.gguf", split_max_tensors=12)
    tiny_gguf.save(tiny_model("llama-wide-heads"), hub.folder / "tiny-f16.gguf")
    for name in ("mmproj-tiny-f16.gguf", "tiny-IQ1_S.gguf"):
        (hub.folder / name).touch()
    return hub


def test_a_tag_downloads_only_its_files_and_only_once(gguf_hub):
    hub, shards = gguf_hub, [f"BF16/tiny-BF16-0000{n}-of-00002.gguf" for n in (1, 2)]
    expected = fingerprint(hub.folder / shards[0])
    assert fingerprint("org/tiny:bf16") == fingerprint("org/tiny:BF16") == expected
    assert fingerprint("org/tiny:F16") == fingerprint(hub.folder / "tiny-f16.gguf") != expected
    assert fingerprint("org/tiny:BF16", revision=COMMIT[:7]) == expected
    assert hub.calls == ["list", *shards, "tiny-f16.gguf", "list"]


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_without_the_hub_an_earlier_gguf_serves(gguf_hub, tmp_path, monkeypatch, revision):
    expected = fingerprint("org/tiny:BF16")
    gguf_hub.go_offline()
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "empty"))
    assert fingerprint("org/tiny:BF16", revision=revision) == expected


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("org/tiny", "has 3 GGUF files; give org/tiny:TYPE with one of BF16, IQ1_S, F16$"),
        ("org/tiny:Q8_0", "has no GGUF files for 'Q8_0'; .* BF16, IQ1_S, F16$"),
        ("org/tiny:iq1_s", "tiny-IQ1_S.gguf is stored as IQ1_S"),
    ],
)
def test_a_choice_that_cannot_be_made_downloads_nothing(gguf_hub, model, message):
    with pytest.raises(ModelError, match=message):
        fingerprint(model)
    assert gguf_hub.calls == ["list"]


@pytest.mark.parametrize("label", ["MXFP4", "Q4_K_M", "Q8_0"])
def test_a_name_with_a_readable_type_is_downloaded(gguf_hub, label):
    path = (gguf_hub.folder / "tiny-f16.gguf").rename(gguf_hub.folder / f"tiny-{label}.gguf")
    assert fingerprint(f"org/tiny:{label}") == fingerprint(path)


def test_safetensors_come_before_gguf_and_a_lone_config_does_not(hub, llm, tiny_model):
    expected = fingerprint(tiny_gguf.save(tiny_model("llama"), hub.folder / "tiny.F16.gguf"))
    assert fingerprint() == llm.fingerprint != expected
    assert fingerprint("org/tiny:F16") == expected
    (hub.folder / "model.safetensors").unlink()
    assert fingerprint(revision="main") == expected
