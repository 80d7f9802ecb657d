"""Bad input gets one line that names the cause, and the engine goes on."""

import math

import pytest

from lockstep import LLM, GenerationError, ModelError, OptionError, RequestError, SamplingParams
from support import tiny
from support.bits import ARITHMETIC, bits

SHORT = SamplingParams(max_tokens=3, seed=0)


def refusal(error_type, call):
    with pytest.raises(error_type) as caught:
        call()
    message = str(caught.value)
    assert "\n" not in message
    assert len(message) < 400
    return message


def config(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def weights(change):
    return lambda folder: tiny.edit_weights(folder, change)


def rewrite(filename, change):
    return lambda folder: (folder / filename).write_bytes(change((folder / filename).read_bytes()))


def remove(filename):
    return lambda folder: (folder / filename).unlink()


def shard_named(name):
    def change(folder):
        (folder / "model.safetensors").unlink()
        tiny.edit_json(folder / "model.safetensors.index.json", weight_map={"x": name})

    return change


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (config(model_type="mamba"), "does not run model_type 'mamba'"),
        (config(rope_scaling={"type": "dynamic", "factor": 2}), "yarn, longrope, not 'dynamic'"),
        (config(rope_parameters={"rope_type": "mrope"}), "rope_type in config.json must be"),
        (config(rope_parameters={"rope_type": "linear"}), "config.json lacks factor"),
        (config(rope_parameters={"full_attention": {"rope_theta": 5}}), "full_attention"),
        (config(rope_parameters={"partial_rotary_factor": 0.5}), "turns whole heads"),
        (config(hidden_act="mish"), "not 'mish'"),
        (config(hidden_size=None), "config.json lacks hidden_size"),
        (config(hidden_size="168"), "hidden_size in config.json must be an integer"),
        (config(num_key_value_heads=4), "not a multiple of num_key_value_heads (4)"),
        (config(intermediate_size=204), "has shape (203, 168), but config.json implies (204, 168)"),
        (config(num_hidden_layers=3), "lack model.layers.2."),
        (config(num_hidden_layers=10**9), "from 1 to 4096"),
        (config(head_dim=578), "head size is 578; the limit is 576"),
        (config(head_dim=2**20), "RoPE cannot turn 1048576"),
        (config(hidden_size=60000, intermediate_size=2**24), "TiB of memory, and"),
        (config(quantization_config={"quant_method": "hqq"}), "mxfp4, not 'hqq'"),
        (config(eos_token_id="2"), "eos_token_id in config.json must be an integer"),
        (rewrite("config.json", lambda data: data[:-9]), "config.json is not valid JSON"),
        (rewrite("config.json", lambda data: b"[]"), "must hold a JSON object"),
        (rewrite("generation_config.json", lambda data: b'{"top_p": 7}'), "top_p must be"),
        (rewrite("model.safetensors", lambda data: data[:-1]), "model.safetensors is truncated"),
        (rewrite("model.safetensors", lambda data: data[:100]), "model.safetensors is truncated"),
        (rewrite("model.safetensors", lambda data: b""), "model.safetensors is empty"),
        (rewrite("tokenizer.json", lambda data: data[:500]), "tokenizer.json is damaged"),
        (
            weights(lambda t: t.update({"lm_head.weight": t["lm_head.weight"].short()})),
            "stored as I16",
        ),
        (remove("config.json"), "has no config.json"),
        (remove("model.safetensors"), "pickle files are never loaded"),
        (remove("tokenizer.json"), "neither tokenizer.json nor tokenizer.model"),
        (shard_named("gone.safetensors"), "has no gone.safetensors"),
        (shard_named("../other.safetensors"), "not a file beside it"),
    ],
)
def test_a_bad_model(model_copy, damage, cause):
    damage(model_copy)
    assert cause in refusal(ModelError, lambda: LLM(model_copy))


def test_a_path_that_is_no_model(model_copy):
    assert "there is no folder" in refusal(ModelError, lambda: LLM("./no/such/model"))
    assert "is a file" in refusal(ModelError, lambda: LLM(model_copy / "config.json"))
    assert "a hub id or a folder" in refusal(ModelError, lambda: LLM(""))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"threads": 0}, "threads must be an integer from 1 to 1024, not 0"),
        ({"quantize": "q3"}, "quantize must be one of q8, q4, not 'q3'"),
        ({"kv_dtype": "bf16"}, "one of f16, f32"),
        ({"activations": "f16"}, "activations must be one of f32, bf16, not 'f16'"),
        ({"activations": "bf16", "quantize": "q8"}, "leave out activations"),
        ({"isa": "sse9"}, "on this CPU, not 'sse9'"),
        ({"kv_cache_size": "lots"}, "a size such as 2GiB"),
        ({"kv_cache_size": "1KiB"}, "at least one page"),
        ({"kv_cache_size": "900TiB"}, "a KV cache of 900 TiB does not fit"),
        ({"max_context": 701}, "max_context is 701, but the model's limit is 700"),
        ({"max_context": 600, "kv_cache_size": "20KiB"}, "holds 32 tokens"),
        ({"max_batch_tokens": -1}, "max_batch_tokens must be"),
        ({"date": "26/07/2024"}, "YYYY-MM-DD"),
        ({"revision": "main"}, "is a folder"),
        ({"treads": 2}, "not 'treads'"),
    ],
)
def test_a_bad_engine_option(tiny_model, options, cause):
    assert cause in refusal(OptionError, lambda: LLM(tiny_model("llama"), **options))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_tokens": -1}, "max_tokens must be an integer from 0"),
        ({"max_tokens": 2.5}, "not 2.5"),
        ({"max_tokens": True}, "not True"),
        ({"max_tokens": 10**5000}, "a huge integer"),
        ({"max_tokens": 700}, "1 tokens and max_tokens of 700 do not fit the context of 700"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens (5) is more than max_tokens (4)"),
        ({"min_tokens": 700}, "the context has room for 699"),
        ({"temperature": -0.1}, "temperature must be a number from 0 to 1000, not -0.1"),
        ({"temperature": math.nan}, "not nan"),
        ({"top_k": -2}, "top_k must be"),
        ({"top_p": 0}, "top_p must be a number above 0 and at most 1"),
        ({"min_p": 1.1}, "min_p must be"),
        ({"typical_p": "high"}, "typical_p must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"frequency_penalty": math.inf}, "frequency_penalty must be"),
        ({"presence_penalty": None}, "presence_penalty must be"),
        ({"logit_bias": {405: 1}}, "a token id in logit_bias must be an integer from 0 to 404"),
        ({"logit_bias": {4: 101}}, "logit_bias[4] must be"),
        ({"logprobs": 400, "n": 100}, "27960000 alternatives in all, and the limit is 10000000"),
        ({"seed": 2**64}, "seed must be"),
        ({"n": 0}, "n must be"),
        ({"stop": ""}, "the length of a stop string"),
        ({"stop": ["x"] * 257}, "the number of stop strings"),
        ({"stop_token_ids": [405]}, "a stop token id"),
        ({"stop_token_ids": 4}, "stop_token_ids must be a list"),
        ({"logprobs": 406}, "logprobs must be an integer from 0 to 405"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_sampling_option(llm, options, cause):
    assert cause in refusal(RequestError, lambda: llm.generate([5], SamplingParams(**options)))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(""), "the prompt is empty"),
        (lambda llm: llm.score(llm.tokenize("")), "the prompt is empty"),
        (lambda llm: llm.stream([]), "the prompt is empty"),
        (lambda llm: llm.generate(["fine", []]), "prompt 1: the prompt is empty"),
        (lambda llm: llm.score([5] * 701), "the prompt has 701 tokens, and the context is 700"),
        (lambda llm: llm.generate([5] * 700), "fills the context of 700"),
        (lambda llm: llm.generate("word " * 10**7), "50000000 characters, too many"),
        (lambda llm: llm.generate([5, 405]), "from 0 to 404, not 405"),
        (lambda llm: llm.generate([5, -1]), "not -1"),
        (lambda llm: llm.generate([1.5]), "not 1.5"),
        (lambda llm: llm.generate(b"bytes"), "not b'bytes'"),
        (lambda llm: llm.generate(None), "not None"),
        (lambda llm: llm.generate({"a", "b"}), "must be a list"),
        (lambda llm: llm.generate("a\ud800"), "character 1 is a lone surrogate"),
        (lambda llm: llm.generate(["a", "b"], [SHORT]), "2 prompts and 1 SamplingParams"),
        (lambda llm: llm.generate("a", {"n": 2}), "params must be a SamplingParams"),
        (lambda llm: llm.chat([]), "at least one message"),
        (lambda llm: llm.chat("Hi"), "messages must be a list"),
        (lambda llm: llm.chat([{"content": "Hi"}]), "messages[0].role must be a string"),
        (lambda llm: llm.chat([{"role": "user", "content": [{"type": "audio"}]}]), "of type text"),
        (lambda llm: llm.beam_search("a", 0), "width must be"),
        (lambda llm: llm.beam_search("a", 2, max_tokens=0), "max_tokens must be"),
        (lambda llm: llm.beam_search("a", 2, length_penalty=math.inf), "length_penalty must be"),
        (lambda llm: llm.detokenize([999]), "not 999"),
        (lambda llm: llm.tokenize("a", add_special_tokens="no"), "must be true or false"),
    ],
)
def test_a_bad_call(llm, call, cause):
    before = llm.generate("next", SHORT)
    assert cause in refusal(RequestError, lambda: call(llm))
    assert llm.generate("next", SHORT) == before


def test_a_step_too_large_for_the_memory(tiny_model, monkeypatch):
    monkeypatch.setattr("lockstep.base.machine.available_memory", lambda: 300 << 20)
    message = refusal(OptionError, lambda: LLM(tiny_model("llama"), max_batch_tokens=65536))
    assert "max_batch_tokens of 65536 needs" in message


def test_beams_that_could_outgrow_the_cache(tiny_model):
    with LLM(tiny_model("llama"), kv_cache_size="100KiB") as llm:
        message = refusal(RequestError, lambda: llm.beam_search("a", 8, max_tokens=30))
    assert "may need 256 tokens of KV cache, and it holds 160" in message


def test_bf16_activations_do_not_round_other_weights(tiny_model):
    with pytest.raises(OptionError, match="needs bf16 weights, and this model has f16 ones"):
        LLM(tiny_model("neox"), activations="bf16")


@pytest.mark.parametrize("arithmetic", ARITHMETIC)
def test_a_nan_fails_its_request_alone_and_poisons_no_page(model_copy, arithmetic):
    tiny.edit_weights(model_copy, lambda t: t["model.embed_tokens.weight"][404].fill_(math.nan))
    good, params = tiny.token_ids(0, 19), SamplingParams(max_tokens=20, temperature=0, seed=0)
    with LLM(model_copy, **ARITHMETIC[arithmetic], kv_cache_size="80KiB") as llm:
        expected = bits(llm.generate(good, params)[0])
        with pytest.raises(
            GenerationError, match=r"1 of 2 requests failed.*index 0.*NaN"
        ) as caught:
            llm.generate([[*good, *[404] * 40], good], params)
        assert bits(caught.value.results) == [None, expected]
        for call in (lambda: llm.score([404, 5]), lambda: llm.beam_search([404], 2, max_tokens=4)):
            assert "NaN" in refusal(GenerationError, call)
        assert bits(llm.generate(good, params)[0]) == expected


def test_options_that_rule_out_every_token(llm):
    params = SamplingParams(min_tokens=1, stop_token_ids=range(tiny.VOCAB_SIZE))
    assert "rule out every token" in refusal(GenerationError, lambda: llm.generate("a", params))
