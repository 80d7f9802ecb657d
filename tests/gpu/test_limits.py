"""What the GPU refuses by the config alone."""

import pytest
import torch

from lockstep import LLM, ModelError
from lockstep.backends.cuda.limits import check_supported
from lockstep.base import machine
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.config import Config
from lockstep.loading.blueprint import read_blueprint
from lockstep.models.family import build_graph
from support import tiny


def check(variant, **changes):
    values = {"vocab_size": 100, "num_hidden_layers": 2} | tiny.VARIANTS[variant] | changes
    check_supported(build_graph(Config("config.json", values)), EngineOptions())


def test_latent_attention_may_have_its_published_size():
    check("glm4-moe-lite", kv_lora_rank=512, qk_rope_head_dim=64)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("glm4-moe-lite", {"kv_lora_rank": 513, "qk_rope_head_dim": 64}, "head size is 577"),
        ("qwen4", {"indexer_head_dim": 1024}, "head size is 1024"),
    ],
)
def test_what_the_kernels_cannot_run_is_refused(variant, changes, message):
    with pytest.raises(ModelError, match=message):
        check(variant, **changes)


@pytest.mark.parametrize(
    ("has_gpus", "options", "device"),
    [
        (True, {}, "cuda"),
        (False, {}, "cpu"),
        (True, {"activations": "f32"}, "cpu"),
        (True, {"speculate": "self"}, "cpu"),
        (True, {"quantize": "q4", "tp": 2}, "cpu"),
    ],
)
def test_auto_takes_a_usable_card_unless_an_option_needs_the_cpu(
    monkeypatch, tiny_model, has_gpus, options, device
):
    def taken(device):
        parsed = EngineOptions.parse({"device": device, **options})
        return read_blueprint(tiny_model("llama"), parsed).options

    monkeypatch.setattr(machine, "has_usable_gpus", lambda _: has_gpus)
    assert taken("auto") == taken(device)


def test_auto_follows_a_fingerprint_of_the_cpus_floats(monkeypatch, tiny_model, llm):
    monkeypatch.setattr(machine, "has_usable_gpus", lambda _: True)
    with LLM(tiny_model("llama"), device="auto", expect_fingerprint=llm.fingerprint) as taken:
        assert taken.fingerprint == llm.fingerprint


def test_a_driver_alone_is_no_usable_card(monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda _: None)
    assert machine.has_usable_gpus(1) == torch.cuda.is_available()
