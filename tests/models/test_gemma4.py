"""Gemma 4: its sizes, the spellings of its files, and the layers that share keys."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from lockstep import LLM, ModelError
from lockstep.checkpoint.config import Config
from lockstep.graph.memory import layers_of
from lockstep.graph.ops import Attend
from lockstep.graph.passes import prepare
from lockstep.graph.work import Work
from lockstep.models.family import build_graph
from support import oracle, tiny, tiny_gguf
from support.oracle import ROUNDING
from support.scoring import IDS, scores

VARIANTS = ["gemma4", "gemma4-moe", "gemma4-unified"]


@pytest.mark.parametrize("seed", range(9))
def test_any_sizes_match_transformers_from_both_formats(tmp_path, seed):
    draw, variant = random.Random(seed).randint, VARIANTS[seed % 3]
    period, num_periods, num_kv_heads = draw(2, 3), draw(1, 3), draw(1, 3)
    sizes = {
        "hidden_size": draw(20, 90),
        "intermediate_size": draw(20, 90),
        "num_hidden_layers": period * num_periods,
        "layer_types": [*["sliding_attention"] * (period - 1), "full_attention"] * num_periods,
        "num_kv_shared_layers": draw(0, period * (num_periods - 1)),
        "sliding_window": draw(2, 100),
        "head_dim": 2 * draw(2, 20),
        "global_head_dim": 2 * draw(4, 40),
        "num_key_value_heads": num_kv_heads,
        "num_attention_heads": num_kv_heads * draw(1, 3),
        "attention_k_eq_v": draw(0, 1) == 1,
        "use_double_wide_mlp": draw(0, 1) == 1,
        "final_logit_softcapping": draw(0, 5) * 1.5 or None,
    }
    if variant != "gemma4-unified":
        sizes["hidden_size_per_layer_input"] = draw(2, 40)
    folder = tiny.save(variant, tmp_path, sizes)
    theirs = oracle.load(folder)
    for model in (folder, tiny_gguf.save(folder, tmp_path / "model.gguf")):
        assert oracle.errors(theirs, IDS, scores(model)).max() < ROUNDING


def test_the_older_keys_for_the_global_heads_mean_the_same(tiny_model, tmp_path):
    folder = tiny.copy(tiny_model("gemma4-moe"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    del config["per_layer_config"]
    config |= {"global_head_dim": 48, "num_global_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    assert scores(folder) == scores(tiny_model("gemma4-moe"))


def test_a_layer_that_shares_keys_may_still_have_weights_for_its_own(tiny_model, tmp_path):
    folder = tiny.copy(tiny_model("gemma4"), tmp_path / "model")
    expected = scores(folder), scores(tiny_gguf.save(folder, tmp_path / "without.gguf"))

    def add_keys(tensors):
        for name in ("k_proj", "v_proj", "k_norm"):
            earlier = tensors[f"model.layers.0.self_attn.{name}.weight"]
            tensors[f"model.layers.2.self_attn.{name}.weight"] = earlier.clone()

    tiny.edit_weights(folder, add_keys)
    assert (scores(folder), scores(tiny_gguf.save(folder, tmp_path / "with.gguf"))) == expected


@pytest.mark.parametrize("variant", ["gemma4", "gemma4-unified"])
def test_the_text_model_is_found_beside_those_for_images_and_sound(tiny_model, tmp_path, variant):
    text = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(variant))
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    small |= {"position_embedding_size": 4, "mm_embed_dim": 16, "output_proj_dims": 16}
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict(),
        vision_config=dict(small),
        audio_config=dict(small) if variant == "gemma4" else {},
    )
    both = transformers.AutoModelForImageTextToText.from_config(config).to(torch.bfloat16)
    both.model.language_model.load_state_dict(text.model.state_dict())
    both.save_pretrained(folder := tiny.copy(tiny_model(variant), tmp_path / "model"))
    assert scores(folder) == scores(tiny_model(variant))


def test_a_prompt_does_not_pass_the_layers_that_share_keys(tiny_model):
    config = Config("config.json", json.loads((tiny_model("gemma4") / "config.json").read_text()))
    graph = prepare(build_graph(config), tiny.CONTEXT)
    assert [op in graph.body for op in graph.all(Attend)] == [True, True, False, False]
    work = Work.of(graph)
    assert work.per_token < work.per_reading / 2


def test_the_12b_models_few_global_keys_fill_their_pages():
    sizes = {"num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 8}
    sizes |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    graph = build_graph(Config("config.json", {"model_type": "gemma4_unified_text", **sizes}))
    widths = Counter()
    for layer in layers_of(prepare(graph, 262144)).values():
        widths[layer.group] += layer.num_heads * layer.head_size
    assert widths[0] == max(widths.values()) == 8 * 512


def test_a_gguf_file_may_join_the_projections_of_layers_that_store(tiny_model, tmp_path):
    def join(tensors):
        parts = [tensors.pop(f"blk.1.attn_{name}.weight") for name in "qkv"]
        tensors["blk.1.attn_qkv.weight"] = np.concatenate(parts)

    folder = tiny_model("gemma4")
    joined = tiny_gguf.save(folder, tmp_path / "joined.gguf", edit=join)
    assert scores(joined, tp=2) == scores(tiny_gguf.save(folder, tmp_path / "apart.gguf"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_kv_shared_layers": 3}, "leaves one of layer_types with no layer that stores keys"),
        ({"per_layer_config": {"9": {"head_dim": 8}}}, "may set only a layer's head_dim and"),
        ({"per_layer_config": {"1": {"head_dim": 48}}}, "gives layer 3 other heads than it reads"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
    ],
)
def test_what_cannot_work_is_refused(tiny_model, tmp_path, changes, cause):
    folder = tiny.copy(tiny_model("gemma4"), tmp_path / "model")
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(ModelError, match=cause):
        LLM(folder)
