"""A file of weights that changes during a load never gives other bits under its fingerprint."""

import contextlib
import mmap
import os
import shutil
import tempfile

import pytest

from lockstep import LLM, ModelError
from lockstep.backends.cpu.weights import PackedWeights
from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint import weight_file
from lockstep.checkpoint.tensors import Tensors
from support import tiny_gguf

IDS = list(range(5, 40))


def outcome(model, **options):
    with LLM(model, **options) as llm:
        return llm.fingerprint, llm.score(IDS)[0].logprobs


@pytest.fixture(params=["safetensors", "gguf"])
def files(request, model_copy, tmp_path, monkeypatch):
    """The model, its file of weights, that file's bytes, and other bytes that would load too."""
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "cache"))
    model, path = model_copy, model_copy / "model.safetensors"
    if request.param == "gguf":
        model = path = tiny_gguf.save(model_copy, tmp_path / "model.gguf")
    data = path.read_bytes()
    half = len(data) // 4 * 2
    return model, path, data, data[:half] + bytes(len(data) - half)


def before(monkeypatch, owner, name, action):
    """Runs the action once, before the first call of that method."""
    original, actions = getattr(owner, name), [action]

    def wrapper(*arguments):
        if actions:
            actions.pop()()
        return original(*arguments)

    monkeypatch.setattr(owner, name, wrapper)


def overwrite(path, data):
    """In place, and with its time set back, as `cp -p` and rsync do."""
    status = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("quantize", [None, "q8", "q4"])
def test_weights_that_are_overwritten_in_a_load_are_refused_and_not_cached(
    files, monkeypatch, tmp_path, quantize
):
    model, path, data, other = files
    with monkeypatch.context() as patch:
        patch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "other cache"))
        expected = outcome(model, quantize=quantize)
    before(monkeypatch, PackedWeights, "_fill", lambda: overwrite(path, other))
    with pytest.raises(ModelError, match="has changed since"):
        outcome(model, quantize=quantize)
    overwrite(path, data)
    assert outcome(model, quantize=quantize) == expected


def test_weights_that_are_moved_back_in_a_load_are_not_taken_for_those_that_were_opened(
    files, monkeypatch, tmp_path
):
    model, path, _, other = files
    original = path.rename(tmp_path / "original")
    path.write_bytes(other)
    before(monkeypatch, Tensors, "get", lambda: original.replace(path))
    with pytest.raises(ModelError, match="has changed since"):
        outcome(model, quantize="q8")


def test_a_write_that_is_under_way_leaves_no_digest(files, monkeypatch, tmp_path):
    _, path, _, other = files
    file = weight_file.WeightFile(path)
    stamp = file._current_stamp()
    monkeypatch.setattr(file, "_current_stamp", lambda: stamp)  # its times were set before
    before(monkeypatch, file, "_chunks", lambda: before(monkeypatch, file, "_chunks", write))

    def write():
        overwrite(path, other)

    with pytest.raises(ModelError, match="has changed since"):
        file.digest(DiskCache())
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("place", ["/dev/shm", None], ids=["memory", "disk"])
def test_a_write_through_a_mapping_is_noticed(model_copy, tmp_path, monkeypatch, place):
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "cache"))
    with tempfile.TemporaryDirectory(dir=place) as folder:
        model = shutil.copytree(model_copy, f"{folder}/model")
        with open(f"{model}/model.safetensors", "r+b") as file:  # noqa: PTH123
            mapping = mmap.mmap(file.fileno(), 0)
        tail = mapping[-50_000:]
        mapping[-50_000:] = tail  # so that its pages are dirty already
        expected = outcome(model)
        mapping[-50_000:] = bytes(50_000)
        with contextlib.suppress(ModelError):
            assert outcome(model, quantize="q8")[0] != outcome(model_copy, quantize="q8")[0]
        assert outcome(model)[0] != expected[0]
        mapping[-50_000:] = tail
        with contextlib.suppress(ModelError):
            outcome(model)
        monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "other cache"))
        clean = outcome(model_copy, quantize="q8")
        monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(tmp_path / "cache"))
        assert (outcome(model), outcome(model, quantize="q8")) == (expected, clean)
