"""The keys and names of published checkpoints, where transformers now saves others."""

import json
import math

import pytest
import transformers

from lockstep import ModelError
from lockstep.base.options import EngineOptions
from lockstep.loading.model import load
from support import tiny, tiny_gguf
from support.scoring import scores

OLDER_TYPES = ["mamba", "attention", "mamba"]


def edited(source, folder, **changes):
    tiny.edit_json(tiny.copy(source, folder) / "config.json", **changes)
    return folder


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("granite-hybrid", {"layer_types": OLDER_TYPES, "position_embedding_type": "nope"}),
        ("granite-hybrid", {"mamba_d_head": "auto", "time_step_limit": [0.0, math.inf]}),
        ("nemotron-h", {"layers_block_type": [*OLDER_TYPES, "mlp"]}),
        ("nemotron-moe", {"layers_block_type": None, "hybrid_override_pattern": "ME*E"}),
        ("glm4-moe-lite", {"mlp_layer_types": None, "head_dim": None, "first_k_dense_replace": 1}),
        ("olmo3", {"rope_parameters": None, "rope_theta": 5e5, "rope_scaling": tiny.YARN}),
        ("olmo3", {"rope_parameters": tiny.YARN | {"rope_theta": 5e5}}),
        ("qwen4", {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}),
        (
            "qwen4",
            {"layer_types": ["linear_attention", "qwen_sparse_attention", "linear_attention"]},
        ),
    ],
)
def test_older_keys_mean_the_same(tiny_model, tmp_path, variant, changes):
    folder = edited(tiny_model(variant), tmp_path / "model", **changes)
    assert scores(folder) == scores(tiny_model(variant))


@pytest.mark.parametrize(
    ("variant", "model_type", "prefix"),
    [
        ("ministral3", "mistral3", "language_model.model."),
        ("mistral", "mistral3", "model.language_model."),
        ("qwen4-exp", "qwen4_exp", "model.language_model."),
        ("qwen4", "qwen4", "model.language_model."),
    ],
)
def test_a_text_model_is_found_beside_a_vision_tower(
    tiny_model, tmp_path, variant, model_type, prefix
):
    def wrap(tensors):
        for name in [*tensors]:
            tensors[name.replace("model.", prefix, 1)] = tensors.pop(name)
        tensors["vision_tower.ln_pre.weight"] = tensors["lm_head.weight"][0].clone()

    folder = tiny.copy(tiny_model(variant), tmp_path / "model")
    tiny.edit_weights(folder, wrap)
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": text}))
    assert scores(folder) == scores(tiny_model(variant))


@pytest.mark.parametrize(
    "variant", ["nemotron-moe", "glm4-moe-lite", "granite-hybrid", "qwen4-exp"]
)
def test_tensors_may_be_saved_as_transformers_holds_them(tiny_model, tmp_path, variant):
    assert scores(tiny.save(variant, tmp_path, save_original_format=False)) == scores(
        tiny_model(variant)
    )


def test_granite_4_without_mamba_has_granite_3s_architecture_in_gguf(tmp_path):
    changes = {"layer_types": ["full_attention"] * 3, "position_embedding_type": "rope"}
    folder = tiny.save("granite-hybrid", tmp_path, changes | {"num_local_experts": 0})
    config = transformers.AutoConfig.from_pretrained(folder)
    metadata = {f"granite.{key}": value for key, value in tiny_gguf.settings_of(config).items()}
    metadata["general.architecture"] = "granite"
    assert scores(tiny_gguf.save(folder, tmp_path / "a.gguf", metadata=metadata)) == scores(folder)


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("nemotron-moe", {"n_group": 7}),
        ("nemotron-h", {"time_step_limit": [0.1, 9]}),
        ("nemotron-h", {"hybrid_override_pattern": "M*X", "layers_block_type": None}),
        ("qwen4", {"indexer_compress_ratio": 3}),
        ("glm4-moe-lite", {"num_attention_heads": 2**24}),
    ],
)
def test_what_is_not_built_is_refused_by_name(tiny_model, tmp_path, variant, changes):
    with pytest.raises(ModelError, match=next(iter(changes))):
        scores(edited(tiny_model(variant), tmp_path / "model", **changes))


def test_latent_attention_keeps_one_compressed_key_for_a_token(tmp_path):
    changes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "num_hidden_layers": 3}
    _, backend = load(tiny.save("glm4-moe-lite", tmp_path, changes), EngineOptions())
    assert backend.token_bytes == 3 * (512 + 64) * 2


def test_olmo_3s_first_ggufs_have_yarns_amplitude_as_a_factor(tiny_model, tmp_path):
    metadata = {"olmo2.rope.scaling.attn_factor": 0.1 * math.log(tiny.YARN["factor"]) + 1}
    path = tiny_gguf.save(tiny_model("olmo3"), tmp_path / "a.gguf", metadata=metadata)
    assert scores(path) == scores(tiny_model("olmo3"))


def test_a_gguf_may_leave_yarns_amplitude_alone_with_a_multiplier_of_zero(tiny_model, tmp_path):
    folder = tiny_model("ministral3")
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    rope |= {"mscale_all_dim": 0.0, "llama_4_scaling_beta": 0.0}
    folder = edited(folder, tmp_path / "model", rope_parameters=rope)
    assert scores(tiny_gguf.save(folder, tmp_path / "a.gguf")) == scores(folder)
