"""LFM's three versions: their sizes, their routing, and the spellings of their files."""

import json
import random

import pytest

from lockstep import LLM, ModelError
from lockstep.base.options import EngineOptions
from lockstep.loading.model import load
from support import oracle, tiny, tiny_gguf
from support.oracle import ROUNDING
from support.scoring import IDS, scores

VARIANTS = ["lfm2", "lfm2-moe", "lfm3"]


@pytest.mark.parametrize("seed", range(9))
def test_any_sizes_match_transformers_from_both_formats(tmp_path, seed):
    rng, variant = random.Random(seed), VARIANTS[seed % 3]
    draw, kinds = rng.randint, tiny.VARIANTS[variant]["layer_types"]
    layer_types = ["full_attention", *rng.choices(kinds, k=draw(1, 4))]
    rng.shuffle(layer_types)
    num_kv_heads, group = draw(1, 3), draw(1, 3)
    sizes = {
        "hidden_size": num_kv_heads * group * 2 * draw(3, 12),
        "intermediate_size": draw(20, 90),
        "num_hidden_layers": len(layer_types),
        "layer_types": layer_types,
        "num_key_value_heads": num_kv_heads,
        "num_attention_heads": num_kv_heads * group,
        "conv_L_cache": draw(2, 9),
        "tie_word_embeddings": draw(0, 1) == 1,
    }
    if variant == "lfm2-moe":
        sizes |= {"num_experts": draw(3, 12), "num_experts_per_tok": draw(1, 3)}
    if variant == "lfm3":
        sizes |= {"head_dim": 4 * draw(2, 9), "sliding_window": draw(2, 100)}
        sizes["use_sandwich_norm"] = draw(0, 1) == 1
    folder = tiny.save(variant, tmp_path, sizes)
    theirs = oracle.load(folder)
    for model in (folder, tiny_gguf.save(folder, tmp_path / "model.gguf")):
        assert oracle.errors(theirs, IDS, scores(model)).max() < ROUNDING


def test_experts_may_be_chosen_with_no_bias_and_weighed_by_their_plain_scores(tmp_path):
    changes = {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5}
    folder = tiny.save("lfm2-moe", tmp_path, changes)
    assert oracle.errors(oracle.load(folder), IDS, scores(folder)).max() < ROUNDING


def test_the_first_releases_keys_mean_the_same(tiny_model, tmp_path):
    folder = tiny.copy(tiny_model("lfm2"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    config |= {"full_attn_idxs": [1], "block_ff_dim": config.pop("intermediate_size")}
    config |= {"tie_embedding": config.pop("tie_word_embeddings"), "rope_theta": 1e6}
    (folder / "config.json").write_text(json.dumps(config))
    assert scores(folder) == scores(tiny_model("lfm2"))


def test_a_convolution_with_a_bias_is_refused(tmp_path):
    with pytest.raises(ModelError, match="conv_bias"):
        LLM(tiny.save("lfm2", tmp_path, {"conv_bias": True}))


def test_small_states_leave_most_of_the_cache_to_keys(tmp_path):
    folder = tiny.save("lfm2", tmp_path, {"layer_types": ["conv", *["full_attention"] * 3]})
    _, backend = load(folder, EngineOptions.parse({"kv_cache_size": "4MiB"}))
    assert backend.token_bytes * backend.cache.count_tokens(backend.cache.num_pages) > 0.9 * 2**22
    assert backend.cache.num_states > backend.cache.num_pages // 8
