"""LoRA adapters: their agreement with peft, their bits, and what is refused."""

import gc
import hashlib
import json
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from lockstep import LLM, ModelError, OptionError, RequestError, SamplingParams
from lockstep.base.errors import FingerprintError
from lockstep.base.options import EngineOptions
from lockstep.cli import app
from lockstep.integrations.ray.placing import read_for_ray
from lockstep.loading.adapters import Targets, read_adapter
from lockstep.loading.model import load
from lockstep.tools.verify.model.cases import CaseWriter
from lockstep.tools.verify.model.rig import Rig
from lockstep.tools.verify.model.verification import ModelVerification
from lockstep.tools.verify.rows import judge
from support import adapters, blocks, effort, oracle, tiny, tiny_gguf
from support.bits import ARITHMETIC, bits
from support.hub import local_hub

IDS = tiny.token_ids(1, 40)
EXACT = {"activations": "f32", "kv_dtype": "f32"}
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"k_proj": 3, r"layers\.1\.mlp\.up_proj": 37},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 2.5, "q_proj": 1, "own_proj": 90},
}
SOME = {"target_modules": ["v_proj", "gate_proj"], "layers_to_transform": [1]}
MORE = ["qwen3", "gemma3", "granite", "lfm2", "olmo3", "smollm3"]


def scores(llm, name=None):
    return llm.with_lora(name).score(IDS)[0].logprobs[1:]


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("llama", PATTERNS),
        ("llama-tied-biased", SOME),
        *((variant, {}) for variant in ["phi3", "gpt2", "neox", *effort.count([], MORE)]),
    ],
)
def test_it_agrees_with_peft_on_safetensors_and_on_gguf(tiny_model, tmp_path, variant, settings):
    model = tiny_model(variant)
    folder = adapters.save(model, tmp_path / "a", **settings)
    theirs = adapters.load(model, folder)
    for path in model, tiny_gguf.save(model, tmp_path / "model.gguf"):
        with LLM(path, lora={"a": folder}, **EXACT) as llm:
            assert oracle.errors(theirs, IDS, scores(llm, "a")).max() < oracle.ROUNDING
            assert oracle.errors(theirs, IDS, scores(llm)).max() > 100 * oracle.ROUNDING


@pytest.mark.parametrize("variant", ["qwen3.5", "gemma4-moe", "granite-hybrid", "qwen4-exp"])
def test_it_agrees_with_peft_in_recurrent_layers_and_beside_experts(tiny_model, tmp_path, variant):
    folder = adapters.save(model := tiny_model(variant), tmp_path / "a")
    with LLM(model, lora={"a": folder}, **EXACT) as llm:
        errors = oracle.errors(adapters.load(model, folder), IDS, scores(llm, "a"))
    assert errors.max() < oracle.ROUNDING


@pytest.mark.parametrize("mode", ["bf16x2", "q8", "q4", "mixed.gguf"])
def test_on_rounded_weights_it_errs_about_as_the_base_model_does(tiny_model, tmp_path, mode):
    """The errors are the base model's, which an adapter's larger activations may double."""
    model = floats = path = tiny_model("llama-blocks" if mode in blocks.MIXES else "llama")
    folder, options = adapters.save(model, tmp_path / "a"), ARITHMETIC.get(mode, {})
    if mode in blocks.MIXES:  # its gates and values, and its queries and keys, differ in type
        path, floats = tiny_model(mode), blocks.save_mixed(model, tmp_path / mode, expanded=True)
    with LLM(path, lora={"a": folder}, **options) as llm:
        ours = torch.tensor([scores(llm), scores(llm, "a")])
    with LLM(floats, lora={"a": folder}, **EXACT) as llm:
        exact = torch.tensor([scores(llm), scores(llm, "a")])
    plain, adapted = (ours - exact).abs().mean(1)
    assert adapted < 2 * plain < (exact[0] - exact[1]).abs().mean()


def test_each_request_of_a_batch_gets_its_own_adapters_bits(llm, tiny_model, tiny_adapters):
    names = [None, *tiny_adapters] * 5
    params = [SamplingParams(max_tokens=6, seed=3, ignore_eos=True, lora=name) for name in names]
    alone = {None: llm.generate(IDS, params[0])[0]}
    for name, folder in tiny_adapters.items():
        with LLM(tiny_model("llama"), lora={"other name": folder}) as single:
            (alone[name],) = single.with_lora("other name").generate(IDS, params[0])
    assert len({answer.fingerprint for answer in alone.values()}) == len(alone)
    assert len({tuple(answer.logprobs) for answer in alone.values()}) == len(alone)
    with LLM(tiny_model("llama"), lora=tiny_adapters, threads=3) as mixed:
        assert mixed.fingerprint == llm.fingerprint
        for _ in "cold", "cached":
            answers = mixed.generate([IDS] * len(names), params)
            assert bits(answers) == bits([alone[name] for name in names])
        assert all(answer.num_cached_tokens for answer in answers)
        view = mixed.with_lora("odd")
        (best, _) = view.beam_search(IDS, 2, max_tokens=3, ignore_eos=True)
        assert bits(view.score(IDS + best.token_ids)[0].logprobs[-3:]) == bits(best.logprobs)
        with pytest.raises(RequestError, match=r"no adapter 'od'; the engine has \['whole', "):
            mixed.generate(IDS, SamplingParams(lora="od"))


@pytest.mark.parametrize("mode", effort.count(["q8"], ["stored", "bf16x2", "q8", "q4"]))
def test_verify_mixes_adapters_on_every_axis(tiny_model, tiny_adapters, mode):
    options = EngineOptions.parse({"threads": 1, "lora": tiny_adapters, **ARITHMETIC[mode]})
    verification = ModelVerification(str(tiny_model("llama")), options)
    assert len({case.adapter for case in verification.subject.cases}) == 4
    verdicts = {row.axis: row.verdict for row in verification.rows() if row.axis != "device"}
    assert verdicts.keys() > {"adapters", "ranks", "killed worker", "draft model", "isa scalar"}
    assert set(verdicts.values()) == {"same"}


def test_verify_finds_pages_that_adapters_share(tiny_model, tiny_adapters, monkeypatch):
    monkeypatch.setattr("lockstep.engine.request.Request.page_salt", b"")
    options = EngineOptions.parse({"lora": tiny_adapters})
    own = ModelVerification(str(tiny_model("llama")), options)
    assert judge("", lambda: own.axes["adapters"](own.subject)).verdict == "different"


def test_a_back_end_frees_an_adapter_that_nothing_holds(tiny_model, tiny_adapters):
    model, backend = load(tiny_model("llama"), EngineOptions.parse({"lora": tiny_adapters}))

    def run(model):
        Rig(backend, 64).together(CaseWriter(model, tiny.CONTEXT).cases()[:1])
        gc.collect()
        return len(backend._adapters._packed)

    assert run(model.adapted(model.adapters["odd"])) == run(model) == 1
    del model.adapters["odd"]
    assert run(model) == 0


def test_a_fingerprint_selects_its_settings_and_needs_its_adapter(tiny_model, tiny_adapters):
    model = tiny_model("llama")
    with LLM(model, lora=tiny_adapters, kv_dtype="f32") as llm:
        wanted = llm.with_lora("odd").fingerprint
    assert wanted == f"{llm.fingerprint}+{llm._model.adapters['odd'].digest}"
    with LLM(model, lora=tiny_adapters, expect_fingerprint=wanted) as llm:
        assert llm.with_lora("odd").fingerprint == wanted
    with pytest.raises(FingerprintError, match="give it as --lora"):
        LLM(model, lora={"odd": tiny_adapters["whole"]}, expect_fingerprint=wanted)


def test_the_digest_is_of_names_and_scaled_weights(tmp_path):
    """Stored answers have it, so it must never change."""
    factors = {"A": torch.arange(6.0).reshape(2, 3), "B": torch.ones(4, 2, dtype=torch.bfloat16)}
    tensors = {f"base_model.model.m.lora_{x}.weight": factor for x, factor in factors.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    tiny.edit_json(tmp_path / "adapter_config.json", peft_type="LORA", r=2, lora_alpha=3)
    adapter = read_adapter("a", tmp_path, Targets({"m": (4, 3)}), EngineOptions())
    contents = b"m 2 24 32\n" + struct.pack("<14f", *range(6), *[3 / 2] * 8)
    assert adapter.digest == hashlib.sha256(contents).hexdigest()[:32]


def test_generate_uses_its_adapter_from_the_hub(tiny_model, tiny_adapters, tmp_path, monkeypatch):
    model, folder = tiny_model("llama"), tiny_adapters["sparse"]
    with LLM(model, lora={"a": folder}) as llm:
        expected = llm.with_lora("a").fingerprint
    command = ["generate", str(model), "The tide", "--max-tokens", "1", "--json"]
    with local_hub(folder, tmp_path, monkeypatch):
        result = CliRunner().invoke(app, [*command, "--lora", "a=org/tiny"])
    assert result.exception is None
    assert json.loads(result.stdout)["fingerprint"] == expected
    result = CliRunner().invoke(app, [*command, "--lora", "a=x", "--lora", "b=y"])
    assert "give only one lora" in str(result.exception)


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): x for name, x in tensors.items()}


def each(change):
    return lambda tensors: {name: change(x).contiguous() for name, x in tensors.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "sets 'use_dora'"),
        ({"modules_to_save": ["lm_head"]}, "sets 'modules_to_save'"),
        ({"target_parameters": ["experts.down_proj"]}, "sets 'target_parameters'"),
        ({"invented_later": [1]}, "sets 'invented_later'"),
        ({"bias": "all"}, "bias in adapter_config.json must be none"),
        ({"peft_type": "IA3"}, "must be one of LORA, not 'IA3'"),
        ({"init_lora_weights": "pissa"}, "'pissa', which changes the base model's weights"),
        ({"r": 4}, "gives it a rank of 4"),
        ({"rank_pattern": {"(": 4}}, "which is no regex"),
        (renamed("model.layers.1.mlp.down_proj", "lm_head"), "it changes 'lm_head'"),
        (renamed("mlp.", "mlp.experts.0."), "it changes 'model.layers.1.mlp.experts.0.down_proj'"),
        (renamed("k_proj", "q_proj"), "it was trained for another model"),
        (renamed("lora_B.weight", "lora_B.bias"), "lora_B.bias', which is not a linear layer's"),
        (renamed("k_proj.lora_B", "v_proj.lora_B"), "k_proj' has no lora_B"),
        (each(lambda x: x / 0), "holds NaN or infinity"),
        (each(lambda x: x.int()), "is not a matrix of BF16"),
        (lambda _: {}, "has no tensors"),
        (None, "pickle files are never loaded"),
    ],
)
def test_what_is_not_computed_is_refused(llm, tiny_adapters, tmp_path, change, message):
    folder = tiny.copy(tiny_adapters["sparse"], tmp_path / "a")
    weights = folder / "adapter_model.safetensors"
    if change is None:
        weights.rename(folder / "adapter_model.bin")
    elif callable(change):
        save_file(change({name: x.clone() for name, x in load_file(weights).items()}), weights)
    else:
        tiny.edit_json(folder / "adapter_config.json", **change)
    with pytest.raises(ModelError, match=f"^cannot load the adapter 'a': .*{message}"):
        read_adapter("a", folder, llm._model.targets, EngineOptions())


def test_the_option_is_checked(llm, tiny_model):
    for given, message in [("a", "NAME=PATH"), ({"": "a"}, "NAME=PATH"), (["a=b", "a=c"], "twice")]:
        with pytest.raises(OptionError, match=message):
            EngineOptions.parse({"lora": given})
    with pytest.raises(OptionError, match="the GPU back end has no LoRA adapters"):
        read_adapter("a", "b", llm._model.targets, EngineOptions(device="cuda"))
    with pytest.raises(OptionError, match="Ray take no LoRA adapters"):
        read_for_ray(str(tiny_model("llama")), EngineOptions.parse({"lora": "a=b"}))
