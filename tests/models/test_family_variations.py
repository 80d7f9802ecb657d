"""Experts and windows, and the layouts in which the families are published."""

import json

import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from lockstep import LLM, GenerationError, ModelError, OptionError, SamplingParams
from lockstep.base.options import EngineOptions
from lockstep.loading.model import load
from support import oracle, tiny, tiny_gguf
from support.oracle import ROUNDING

IDS = tiny.token_ids(0, 300)


def scores(model, ids=IDS, **options):
    with LLM(
        model, **options if "quantize" in options else {"activations": "f32"} | options
    ) as llm:
        return llm.score(ids)[0].logprobs[1:]


@pytest.fixture
def copy_of(tiny_model, tmp_path):
    def copy_of(variant, drop=(), **changes):
        folder = tiny.copy(tiny_model(variant), tmp_path / "model")
        config = json.loads((folder / "config.json").read_text())
        kept = {key: value for key, value in config.items() if key not in drop}
        (folder / "config.json").write_text(json.dumps(kept | changes))
        return folder

    return copy_of


@pytest.mark.parametrize(
    ("variant", "options", "precision"),
    [
        (tiny.MXFP4, {}, 2**-7),  # its activations have 8 bits
        (tiny.MXFP4, {"quantize": "q8"}, 2**-7),
        (tiny.MXFP4, {"activations": "bf16"}, 2**-7),
        ("gpt-oss", {"quantize": "q8"}, 2**-7),
        ("qwen3-moe", {"quantize": "q4"}, 2**-4),
        ("gemma3", {"quantize": "q4"}, 2**-4),
    ],
)
def test_narrower_types_cost_what_their_precision_implies(tiny_model, variant, options, precision):
    errors = oracle.errors(
        oracle.load(tiny_model(variant)), IDS, scores(tiny_model(variant), **options)
    )
    # As in test_families.py, but the median: now and then a rounding picks another expert.
    assert precision / 20 < errors.median() < precision * 10


def test_experts_in_mxfp4_stay_packed(tiny_model):
    packed, floats = (
        load(tiny_model(variant), EngineOptions())[1].weight_bytes
        for variant in (tiny.MXFP4, "gpt-oss")
    )
    sizes = tiny.VARIANTS["gpt-oss"]
    num_matrices = 3 * sizes["num_local_experts"] * sizes["num_hidden_layers"]
    num_weights = num_matrices * sizes["hidden_size"] * sizes["intermediate_size"]
    # Widened even to 8 bits, a weight would save only one of bfloat16's two bytes.
    assert floats - packed > num_weights


@pytest.mark.parametrize("length", [127, 129, 300])
def test_gpt_oss_generates_as_its_reference_on_both_sides_of_the_window(tiny_model, length):
    params = SamplingParams(max_tokens=4, seed=1, ignore_eos=True)
    with LLM(tiny_model("gpt-oss"), activations="f32", kv_dtype="f32") as llm:
        (answer,) = llm.generate(IDS[:length], params)
    ids = IDS[:length] + answer.token_ids
    assert oracle.errors(oracle.load(tiny_model("gpt-oss")), ids, answer.logprobs).max() < ROUNDING


def test_a_window_shows_in_the_first_token_past_it(tiny_model, copy_of):
    wider = scores(copy_of("gpt-oss", sliding_window=129))
    usual = scores(tiny_model("gpt-oss"))
    assert wider[:128] == usual[:128]
    assert wider[128] != usual[128]


_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
_LINEAR = {"rope_type": "linear", "factor": 8.0}
_ORIGINAL = "original_max_position_embeddings"
_FACTORS = tiny.VARIANTS["phi3-longrope"]["rope_parameters"]


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("gpt-oss", {"rope_theta": 150000, "rope_scaling": _YARN | {"truncate": False}}),
        ("gpt-oss", {}),
        ("gpt-oss", {"rope_parameters": None, "rope_scaling": _YARN | {"truncate": False}}),
        ("gemma3", {"rope_scaling": _LINEAR, "rope_parameters": {"full_attention": _LINEAR}}),
        ("gemma3", {"rope_scaling": _LINEAR}),
        ("qwen2", {"rope_theta": 10000.0, "sliding_window": 4, "use_sliding_window": False}),
        ("qwen2-windowed", {}),
        ("qwen3-moe", {"num_experts": 7}),
        (
            "phi3-longrope",
            {
                "partial_rotary_factor": 0.5,
                "rope_scaling": {"type": "su"}
                | {key: _FACTORS[key] for key in ("short_factor", "long_factor")},
            },
        ),
    ],
)
def test_configs_as_they_were_published(tiny_model, copy_of, variant, settings):
    newer = ["rope_parameters", "layer_types", *(["num_local_experts"] * ("qwen" in variant))]
    assert scores(copy_of(variant, newer, **settings)) == scores(tiny_model(variant))


@pytest.mark.parametrize("original", [True, False])
def test_gemmas_text_model_is_found_beside_its_vision_model(tiny_model, copy_of, caplog, original):
    text = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("gemma3"))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision | {"num_attention_heads": 1}
    )
    both = transformers.Gemma3ForConditionalGeneration(config).to(text.dtype)
    both.model.language_model.load_state_dict(text.model.state_dict())
    both.save_pretrained(folder := copy_of("gemma3"), save_original_format=original)
    caplog.clear()
    assert scores(folder) == scores(tiny_model("gemma3"))
    assert not caplog.records


@pytest.mark.parametrize("is_gguf", [False, True])
def test_gemmas_context_is_not_stretched_a_second_time(tiny_model, tmp_path, is_gguf):
    model = tiny_gguf.save(tiny_model("gemma3"), tmp_path / "x.gguf") if is_gguf else None
    with pytest.raises(OptionError, match="the model's limit is 700"):
        LLM(model or tiny_model("gemma3"), max_context=701)


@pytest.mark.parametrize("variant", ["qwen3-moe-sparser", "granite-moe"])
def test_experts_may_be_saved_as_transformers_holds_them(tiny_model, tmp_path, variant):
    folder = tiny.save(variant, tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (folder / "model.safetensors").read_bytes()
    assert scores(folder) == scores(tiny_model(variant))


@pytest.mark.parametrize("variant", ["gpt-oss", "qwen3-moe"])
def test_experts_gates_and_values_may_differ_in_type(tiny_model, tmp_path, variant):
    def encode(name, floats):
        return (Type.F32, floats) if "gate_exps" in name else None

    path = tiny_gguf.save(tiny_model(variant), tmp_path / "model.gguf", encode)
    assert scores(path) == scores(tiny_model(variant))


def test_tied_experts_go_to_the_lowest_numbers(copy_of):
    folder = copy_of("qwen3-moe")

    def edit(part, change):
        tiny.edit_weights(folder, lambda x: [change(x[name]) for name in x if part in name])
        return scores(folder)

    tied = edit("mlp.gate.weight", torch.Tensor.zero_)
    assert edit("experts.3.", torch.Tensor.zero_) == tied != edit("experts.2.", torch.Tensor.zero_)


@pytest.mark.parametrize("expert", [0, 5])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_broken_router_fails_the_load_or_else_the_request(copy_of, monkeypatch, expert, value):
    folder = copy_of("gpt-oss")
    tiny.edit_weights(folder, lambda x: x["model.layers.0.mlp.router.bias"][expert].fill_(value))
    with pytest.raises(ModelError, match=r"router\.bias holds NaN or infinity"):
        scores(folder)
    # Finite weights can give such scores too, by overflow.
    monkeypatch.setattr("lockstep.loading.sources.is_finite", lambda tensor: True)
    with pytest.raises(GenerationError, match="NaN"):
        scores(folder)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("gpt-oss", {"swiglu_limit": 9.0}, "swiglu_limit in config.json must be 7"),
        ("gpt-oss", {"num_experts_per_tok": 7}, "num_experts_per_tok .* 6"),
        ("gpt-oss", {"num_local_experts": 10**7}, "num_local_experts .* 32768"),
        ("gpt-oss", {"layer_types": ["full_attention"]}, "layer_types .* a list of 2"),
        ("gpt-oss", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gpt-oss", {"sliding_window": None}, "lacks sliding_window"),
        (tiny.MXFP4, {"intermediate_size": 128}, r"gate_up_proj_blocks has shape"),
        (tiny.MXFP4, {"quantization_config": None}, r"gate_up_proj_blocks has shape"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping .* left out"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("phi3-longrope", {"rope_parameters": _FACTORS | {"long_factor": [1]}}, "a list of 7"),
        ("llama", {"is_causal": False}, "is_causal in config.json must be True"),
        ("phi3-longrope", {_ORIGINAL: None}, f"lacks {_ORIGINAL}"),
        ("phi3-longrope", {"rope_parameters": _FACTORS | _YARN}, "rope_type .* not 'yarn'"),
        ("gpt-oss", {"rope_parameters": None}, "rope_parameters in config.json is null"),
        ("llama", {"rope_scaling": _YARN | {"truncate": None}}, "truncate in config.json is null"),
        (
            "gemma3",
            {"rope_scaling": _YARN, "rope_parameters": {"full_attention": {"rope_theta": 50}}},
            "rope_scaling in config.json disagrees with rope_parameters",
        ),
    ],
)
def test_what_is_not_built_or_does_not_fit_is_refused(copy_of, variant, changes, message):
    with pytest.raises(ModelError, match=message):
        LLM(copy_of(variant, **changes))
