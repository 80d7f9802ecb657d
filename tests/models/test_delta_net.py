"""Qwen's models with gated delta nets: their sizes, their files, and their prefix cache."""

import random

import numpy as np
import pytest
import torch
import transformers

from lockstep import LLM, ModelError, OptionError, RequestError, SamplingParams
from support import oracle, tiny, tiny_gguf
from support.bits import bits
from support.oracle import ROUNDING
from support.scoring import IDS, scores

VARIANTS = ["qwen3.5", "qwen3.5-moe", "qwen3-next"]


@pytest.mark.parametrize("seed", range(9))
def test_any_sizes_match_transformers_from_both_formats(tmp_path, seed):
    draw = random.Random(seed).randint
    num_key_heads, num_kv_heads, num_layers = draw(1, 3), draw(1, 2), draw(2, 4)
    sizes = {
        "hidden_size": draw(20, 90),
        "num_hidden_layers": num_layers,
        "full_attention_interval": draw(2, num_layers),
        "head_dim": 8 * draw(1, 5),
        "num_key_value_heads": num_kv_heads,
        "num_attention_heads": num_kv_heads * draw(1, 3),
        "linear_conv_kernel_dim": draw(2, 7),
        "linear_num_key_heads": num_key_heads,
        "linear_num_value_heads": num_key_heads * draw(1, 3),
        "linear_key_head_dim": draw(3, 70),
        "linear_value_head_dim": draw(3, 70),
    }
    folder = tiny.save(VARIANTS[seed % 3], tmp_path, sizes)
    theirs = oracle.load(folder)
    for model in (folder, tiny_gguf.save(folder, tmp_path / "model.gguf")):
        assert oracle.errors(theirs, IDS, scores(model)).max() < ROUNDING


def test_a_gguf_file_may_join_projections_and_hold_an_mtp_layer(tiny_model, tmp_path):
    def join(tensors):
        for whole, parts in [
            ("blk.0.attn_qkv_gate", ["blk.0.attn_qkv", "blk.0.attn_gate"]),
            ("blk.0.ssm_beta_alpha", ["blk.0.ssm_beta", "blk.0.ssm_alpha"]),
            ("blk.1.attn_qkv", ["blk.1.attn_q", "blk.1.attn_k", "blk.1.attn_v"]),
        ]:
            tensors[f"{whole}.weight"] = np.concatenate([tensors.pop(f"{x}.weight") for x in parts])
        tensors["blk.3.nextn.enorm.weight"] = np.ones(168, np.float32)
        for layer in range(3):  # as llama-quantize leaves it
            name = f"blk.{layer}.ffn_gate_inp_shexp.weight"
            tensors[name] = tensors[name][0]

    folder = tiny_model("qwen3.5-moe")
    metadata = {"qwen35moe.block_count": 4, "qwen35moe.nextn_predict_layers": 1}
    joined = tiny_gguf.save(folder, tmp_path / "joined.gguf", edit=join, metadata=metadata)
    assert scores(joined) == scores(joined, tp=2) == scores(tiny_gguf.save(folder, tmp_path / "x"))


@pytest.mark.parametrize("variant", VARIANTS[:2])
def test_the_text_model_is_found_beside_a_vision_tower_and_mtp(tiny_model, tmp_path, variant):
    text = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(variant))
    config = transformers.AutoConfig.for_model(
        text.config.model_type.removesuffix("_text"),
        text_config=text.config.to_dict(),
        vision_config={"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1},
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    both = transformers.AutoModelForImageTextToText.from_config(config).to(text.dtype)
    both.model.language_model.load_state_dict(text.model.state_dict())
    both.lm_head.load_state_dict(text.lm_head.state_dict())
    both.save_pretrained(folder := tiny.copy(tiny_model(variant), tmp_path / "model"))
    tiny.edit_weights(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(3)}))
    assert scores(folder) == scores(tiny_model(variant))


@pytest.mark.parametrize("keeps_answers", [True, False])
def test_each_turn_of_a_chat_computes_little_more_than_its_new_tokens(tiny_model, keeps_answers):
    """A template may drop an answer's reasoning, and so go on from before the answer."""
    params = SamplingParams(max_tokens=45, seed=1, ignore_eos=True, logprobs=1)
    folder, prompt, num_old = tiny_model("qwen3.5"), tiny.token_ids(0, 200), 0
    with LLM(folder) as llm, LLM(folder, prefix_cache=False) as fresh:
        for turn in range(1, 8):
            (answer,), (expected,) = llm.generate(prompt, params), fresh.generate(prompt, params)
            assert bits(answer.top_logprobs) == bits(expected.top_logprobs)
            assert num_old - 64 <= answer.num_cached_tokens <= num_old
            kept = prompt + answer.token_ids if keeps_answers else prompt[:-4]
            prompt, num_old = kept + tiny.token_ids(turn, 20), len(kept)


def test_a_second_question_goes_on_from_the_system_prompt_even_with_ignore_eos(tiny_model):
    system, params = (
        [*tiny.token_ids(0, 300), tiny.EOS],
        SamplingParams(max_tokens=1, ignore_eos=True),
    )
    with LLM(tiny_model("qwen3.5")) as llm:
        _, (second,) = (llm.generate(system + tiny.token_ids(x, 90), params) for x in (1, 2))
    assert second.num_cached_tokens == 288


def test_what_cannot_work_is_refused(tiny_model, tmp_path):
    with pytest.raises(OptionError, match="has recurrent layers, so it drafts only for such"):
        LLM(tiny_model("llama"), speculate=tiny_model("qwen3.5"))
    with (
        LLM(tiny_model("qwen3.5"), kv_cache_size="200KiB") as llm,
        pytest.raises(RequestError, match="8 beams need as many recurrent states"),
    ):
        llm.beam_search([5], 8, max_tokens=1)
    folder = tiny.copy(tiny_model("qwen3.5"), tmp_path / "model")
    for changes, cause in [
        ({"linear_conv_kernel_dim": 17}, "has 17 taps; the limit is 16"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types has no layer with attention"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type"),
        ({"attn_output_gate": False}, "attn_output_gate"),
    ]:
        tiny.edit_json(folder / "config.json", **changes)
        with pytest.raises(ModelError, match=cause):
            LLM(folder)


@pytest.mark.parametrize("draft", ["llama", "qwen3-next"])
def test_any_model_drafts_for_one_with_states(tiny_model, draft):
    params = SamplingParams(max_tokens=100, seed=1, temperature=5, logit_bias={5: 100, 6: 100}, n=2)
    answers = []
    for speculate in (None, tiny_model(draft)):
        with LLM(tiny_model("qwen3.5"), speculate=speculate) as llm:
            answers.append([x.logprobs for _ in range(2) for x in llm.generate(IDS, params)])
    assert answers[0] == answers[1]
