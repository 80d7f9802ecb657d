"""The ways in which one model may be saved, and what goes into its fingerprint."""

import json
import os

import pytest
import torch

from lockstep import LLM, ModelError, SamplingParams, _native
from support import tiny
from support.bits import bits

IDS = tiny.token_ids(0, 120)


def scores_of(folder, **options):
    with LLM(folder, **options) as llm:
        return bits(llm.score(IDS))


def fingerprint_of(folder, **options):
    with LLM(folder, **options) as llm:
        return llm.fingerprint


def test_shards_give_the_same_bits(tiny_model, tmp_path):
    tiny.save("llama", tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert scores_of(tmp_path) == scores_of(tiny_model("llama"))


@pytest.mark.parametrize("options", [{"activations": "f32"}, {"quantize": "q8"}], ids=["f32", "q8"])
@pytest.mark.parametrize("variant", ["llama", "neox", "gpt2-rescaled"])
@pytest.mark.parametrize("widened", ["", "k_proj", "up_proj"])
def test_weights_widened_to_fp32_give_the_same_bits(
    tiny_model, tmp_path, variant, options, widened
):
    folder = tiny.copy(tiny_model(variant), tmp_path / "model")
    tiny.edit_weights(
        folder, lambda t: t.update({k: v.float() for k, v in t.items() if widened in k})
    )
    assert scores_of(folder, **options) == scores_of(tiny_model(variant), **options)


@pytest.mark.parametrize(
    ("variant", "activations"), [("llama", "bf16"), ("neox", "f32"), ("mixed.gguf", "f32")]
)
def test_only_bf16_weights_get_bf16_activations_by_default(tiny_model, variant, activations):
    model = tiny_model(variant)
    assert fingerprint_of(model) == fingerprint_of(model, activations=activations)
    assert scores_of(model) == scores_of(model, activations=activations)


@pytest.mark.parametrize("variant", ["llama", "llama-linear", "llama-llama3", "llama-yarn", "neox"])
def test_the_old_config_layout_gives_the_same_bits(tiny_model, tmp_path, variant):
    folder = tiny.copy(tiny_model(variant), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    if variant == "neox":
        config |= {
            "rotary_emb_base": rope["rope_theta"],
            "rotary_pct": rope["partial_rotary_factor"],
        }
    else:
        config["rope_theta"], rope["type"] = rope.pop("rope_theta"), rope.pop("rope_type")
        config["rope_scaling"] = None if variant == "llama" else rope
    (folder / "config.json").write_text(json.dumps(config))
    assert scores_of(folder) == scores_of(tiny_model(variant))


def test_names_without_the_models_prefix_are_found(tiny_model, tmp_path):
    def strip(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)

    folder = tiny.copy(tiny_model("gpt2"), tmp_path / "model")
    tiny.edit_weights(folder, strip)
    assert scores_of(folder) == scores_of(tiny_model("gpt2"))


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "score.weight",
    ],
)
def test_a_tensor_that_the_config_has_no_use_for_is_refused(model_copy, name):
    tiny.edit_weights(model_copy, lambda tensors: tensors.update({name: torch.ones(168)}))
    with pytest.raises(ModelError, match=f"have {name}, which config.json has no use for"):
        LLM(model_copy)


@pytest.mark.parametrize(("variant", "key"), [("llama", "num_hidden_layers"), ("gpt2", "n_layer")])
def test_a_config_with_fewer_layers_than_the_weights_is_refused(tiny_model, tmp_path, variant, key):
    folder = tiny.copy(tiny_model(variant), tmp_path / "model")
    tiny.edit_json(folder / "config.json", **{key: 1})
    with pytest.raises(
        ModelError, match=f"{key} in config.json is 1, but the weights have 2 layers"
    ):
        LLM(folder)


def test_tensors_that_are_known_to_be_spare_change_nothing(tiny_model, model_copy, caplog):
    names = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.vision_tower.encoder.layers.7.mlp.fc1.weight",
        "model.mtp_layers.0.input_proj.weight",
        "mtp.layers.0.mlp.up_proj.weight",
        "model.layers.2.eh_proj.weight",
        "v_head.summary.weight",
    ]
    tiny.edit_weights(model_copy, lambda x: x.update({name: torch.ones(3) for name in names}))
    tiny.edit_json(model_copy / "config.json", num_nextn_predict_layers=1)
    assert scores_of(model_copy) == scores_of(tiny_model("llama"))
    assert caplog.text == ""


def test_every_end_of_text_id_in_the_models_files_ends_an_answer(model_copy):
    tiny.edit_json(model_copy / "config.json", eos_token_id=10)
    tiny.edit_json(model_copy / "generation_config.json", eos_token_id=[11, 12])
    tiny.edit_json(model_copy / "tokenizer_config.json", eos_token={"content": "<|end|>"})
    ids = [10, 11, 12, tiny.END, 13, tiny.EOS]
    with LLM(model_copy) as llm:
        params = [SamplingParams(max_tokens=3, logit_bias={id: 100}) for id in ids]
        answers = llm.generate(["x"] * len(ids), params)
    assert [answer.finish_reason for answer in answers] == ["stop"] * 4 + ["length"] * 2


def test_the_generation_config_gives_defaults_that_a_request_overrides(llm, model_copy):
    def tokens(subject, **options):
        return subject.generate("x", SamplingParams(max_tokens=20, seed=1, **options))[0].token_ids

    tiny.edit_json(model_copy / "generation_config.json", temperature=0.3, top_k=4)
    with LLM(model_copy) as tuned:
        assert tokens(tuned) == tokens(llm, temperature=0.3, top_k=4) != tokens(llm)
        assert tokens(tuned, temperature=1, top_k=0) == tokens(llm)
    tiny.edit_json(model_copy / "generation_config.json", do_sample=False)
    with LLM(model_copy) as greedy:
        assert tokens(greedy) == tokens(llm, temperature=0)


def test_older_and_looser_generation_settings(llm, model_copy):
    (model_copy / "generation_config.json").unlink()
    settings = {"temperature": 0.3, "top_k": -1, "eos_token_id": -1}
    tiny.edit_json(model_copy / "config.json", **settings)
    with LLM(model_copy) as older:
        (answer,) = older.generate("x", SamplingParams(max_tokens=20, seed=1))
    (expected,) = llm.generate("x", SamplingParams(max_tokens=20, seed=1, temperature=0.3))
    assert answer.token_ids == expected.token_ids


def test_a_stored_head_is_used_although_the_config_says_tied(tiny_model, model_copy, caplog):
    tiny.edit_json(model_copy / "config.json", tie_word_embeddings=True)
    assert scores_of(model_copy) == scores_of(tiny_model("llama"))
    embedding = "model.embed_tokens.weight"
    tiny.edit_weights(model_copy, lambda t: t.update({"lm_head.weight": t[embedding].clone()}))
    tied = scores_of(model_copy, quantize="q8")
    tiny.edit_weights(model_copy, lambda tensors: tensors.pop(embedding))
    assert scores_of(model_copy, quantize="q8") == tied
    assert caplog.text == ""


def test_scaled_rope_allows_the_context_that_it_reaches(tiny_model):
    with LLM(tiny_model("llama-linear"), max_context=3 * tiny.CONTEXT) as llm:
        assert len(llm.score(IDS * 17)[0].logprobs) == 2040


def test_the_context_is_the_least_of_model_cache_and_option(model_copy):
    page_bytes = 5 * 2 * _native.PAGE_SIZE * 32 * 2  # 4 heads and a spare, padded to 32, in fp16
    for options, expected in [
        ({}, tiny.CONTEXT),
        ({"max_context": 50}, 50),
        ({"kv_cache_size": 3 * page_bytes}, 48),
    ]:
        with LLM(model_copy, **options) as llm:
            max_tokens = expected - 2 if "kv_cache_size" in options else None
            (answer,) = llm.generate([5, 6], SamplingParams(max_tokens=max_tokens, ignore_eos=True))
            assert (llm.max_context, len(answer.token_ids)) == (expected, expected - 2)


def test_the_fingerprint_ignores_what_leaves_the_bits_alone(llm, model_copy):
    options = {"threads": 3, "isa": "scalar", "max_batch_tokens": 7, "prefix_cache": False}
    assert (
        fingerprint_of(model_copy, kv_cache_size="1MiB", kv_dtype="f16", **options)
        == llm.fingerprint
    )


def test_the_fingerprint_follows_whatever_changes_the_bits(model_copy):
    def flip_a_bit():
        path = model_copy / "model.safetensors"
        status, data = path.stat(), bytearray(path.read_bytes())
        data[-2] ^= 1
        path.write_bytes(data)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    seen = [
        fingerprint_of(model_copy, **o)
        for o in (
            {},
            {"quantize": "q8"},
            {"quantize": "q4"},
            {"kv_dtype": "f32"},
            {"kv_dtype": "q8"},
            {"activations": "f32"},
        )
    ]
    for change in [
        flip_a_bit,
        lambda: tiny.edit_json(model_copy / "config.json", rms_norm_eps=0.1),
        lambda: tiny.edit_json(model_copy / "generation_config.json", top_p=0.5),
        lambda: tiny.edit_json(model_copy / "generation_config.json", eos_token_id=9),
        lambda: tiny.edit_json(model_copy / "tokenizer.json", normalizer={"type": "Lowercase"}),
        lambda: (model_copy / "chat_template.jinja").write_text("x"),
    ]:
        change()
        seen.append(fingerprint_of(model_copy))
    assert len(set(seen)) == len(seen)


def test_quantised_weights_are_cached_and_damage_is_repaired(model_copy, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(cache))
    expected = scores_of(model_copy, quantize="q8")
    entries = {path: (path.stat().st_ino, path.read_bytes()) for path in cache.iterdir()}
    # The layers' matrices, the head, the file's hash and check, and the fingerprint's parts.
    assert len(entries) == 2 * 4 + 1 + 3
    assert scores_of(model_copy, quantize="q8") == expected
    assert {path: (path.stat().st_ino, path.read_bytes()) for path in entries} == entries

    for index, (path, (_, data)) in enumerate(entries.items()):
        path.write_bytes([b"\xff" * len(data), data[:-20], data + b"x", b""][index % 4])
    assert scores_of(model_copy, quantize="q8") == expected
    assert [path.read_bytes() for path in entries] == [data for _, data in entries.values()]


def test_q4_is_made_again_whole_if_any_of_it_is_lost(model_copy, monkeypatch, tmp_path):
    cache = tmp_path / "cache"
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(cache))
    expected = scores_of(model_copy, quantize="q4")
    entries = {path: path.stat().st_ino for path in cache.iterdir()}
    assert scores_of(model_copy, quantize="q4", kv_dtype="f16", threads=3) == expected
    assert {path: path.stat().st_ino for path in cache.iterdir()} == entries
    for path in entries:
        path.write_bytes(b"\xff" * path.stat().st_size)
        assert scores_of(model_copy, quantize="q4") == expected


def test_q4s_cache_follows_the_config(model_copy, monkeypatch):
    scores_of(model_copy, quantize="q4")
    tiny.edit_json(model_copy / "config.json", rms_norm_eps=0.1)
    after_another = scores_of(model_copy, quantize="q4")
    monkeypatch.setenv("LOCKSTEP_CACHE_SIZE", "0")
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(model_copy / "empty"))
    assert scores_of(model_copy, quantize="q4") == after_another
