"""Each key of a generation config is applied as a default, or refused by name."""

import pytest
import transformers

from lockstep import LLM, ModelError, RequestError, SamplingParams
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.config import Config
from lockstep.loading.generation_config import read_sampling_defaults
from support import oracle, tiny, tiny_gguf
from support.batches import CHAT, COMPLETIONS, RESPONSES
from support.bits import bits
from support.formats import HELLO
from support.serving import serve

PROMPT = tiny.token_ids(1, 8)
GREEDY = SamplingParams(temperature=0)
# They change how transformers computes or what it returns, or count only beside a refused key.
WITHOUT_EFFECT = """
    _from_model_config transformers_version use_cache cache_implementation cache_config
    max_cache_len compile_config disable_compile continuous_batching_config low_memory
    prefill_chunk_size output_attentions output_hidden_states output_scores output_logits
    return_dict_in_generate pad_token_id bos_token_id decoder_start_token_id renormalize_logits
    remove_invalid_values early_stopping length_penalty diversity_penalty use_mtp is_assistant
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind
    target_lookbehind assistant_ensemble_weight speculation_type
"""


def with_config(folder, **values):
    tiny.edit_json(folder / "generation_config.json", **values)
    return folder


def test_no_key_of_transformers_is_passed_over():
    def outcome(values):
        try:
            return read_sampling_defaults(Config("the file", values), EngineOptions(), 700)
        except ModelError as error:
            return str(error)

    keys = transformers.GenerationConfig().to_dict().keys() - {"eos_token_id"}
    passed_over = {key for key in keys if outcome({key: 7}) == outcome({})}
    assert passed_over <= set(WITHOUT_EFFECT.split())


@pytest.fixture(scope="module")
def usual(llm):
    (answer,) = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=12))
    return answer.token_ids


CHANGES = {
    "max_new_tokens": lambda ids: {"max_new_tokens": 5},
    "max_length": lambda ids: {"max_length": 11, "max_new_tokens": None},
    "min_new_tokens": lambda ids: {"eos_token_id": ids[1], "min_new_tokens": 4},
    "min_length": lambda ids: {"eos_token_id": ids[1], "min_length": 12},
    "suppress_tokens": lambda ids: {"suppress_tokens": ids[2:4]},
    "bad_words_ids": lambda ids: {"bad_words_ids": [ids[1:3], ids[:1]]},
    "bad pair": lambda ids: {"bad_words_ids": [ids[1:3]]},
    "sequence_bias": lambda ids: {"sequence_bias": [[ids[1:2], -9.0]]},
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_default_gives_the_tokens_of_transformers(model_copy, llm, usual, name):
    with_config(model_copy, **{"max_new_tokens": 12} | CHANGES[name](usual))
    with LLM(model_copy, activations="f32", kv_dtype="f32") as changed:
        (answer,) = changed.generate(PROMPT, GREEDY)
    theirs = oracle.load(model_copy).generate(oracle.torch.tensor([PROMPT]), do_sample=False)
    assert usual != answer.token_ids == theirs[0, len(PROMPT) :].tolist()


def test_defaults_give_the_same_bits_alone_and_in_a_batch_with_drafts(model_copy, usual):
    prompts = [PROMPT, PROMPT * 5, tiny.token_ids(2, 30)] * 2
    params = [SamplingParams(temperature=x, seed=1, logprobs=2) for x in [0] * 3 + [1] * 3]
    bans = {"suppress_tokens": usual[3:5], "bad_words_ids": [usual[1:3]]}
    with_config(model_copy, max_new_tokens=12, min_new_tokens=4, **bans)
    with LLM(model_copy, prefix_cache=False) as plain:
        alone = [plain.generate(*each)[0] for each in zip(prompts, params, strict=True)]
    with LLM(model_copy, max_batch_tokens=17, speculate=model_copy) as busy:
        together = busy.generate(prompts, params)
    assert alone[0].token_ids != usual
    assert bits(together) == bits(alone)


def test_defaults_hold_on_each_route_and_yield_to_the_request(model_copy):
    with serve(with_config(model_copy, max_new_tokens=20, stop_strings="STOP")) as server:
        for said, text in [("a STOP b", "a "), ("a" * 40, "a" * 20)]:
            server.says(said)
            assert server.post(COMPLETIONS, prompt="x").json()["choices"][0]["text"] == text
            chat = server.post(CHAT, messages=HELLO).json()
            assert chat["choices"][0]["message"]["content"] == text
            assert (
                server.post(RESPONSES, input="x").json()["output"][0]["content"][0]["text"] == text
            )
        server.says("a STOP b" + "a" * 30 + "!")
        own = server.post(COMPLETIONS, prompt="x", max_tokens=60, stop="!").json()
        assert own["choices"][0]["text"] == "a STOP b" + "a" * 30


def test_a_prompt_beyond_max_length_needs_max_tokens(model_copy):
    with LLM(with_config(model_copy, max_length=8)) as short:
        with pytest.raises(RequestError, match="max_length of 8; give max_tokens"):
            short.generate(PROMPT)
        assert short.generate(PROMPT, SamplingParams(max_tokens=1))[0].token_ids


@pytest.mark.parametrize(
    "values",
    [{"num_beams": 4}, {"guidance_scale": 1.5}, {"bad_words_ids": [[5, 6, 7]]}, {"top_p": 7}],
    ids=str,
)
def test_what_cannot_be_applied_is_refused_unless_it_is_set_aside(model_copy, llm, values):
    with pytest.raises(ModelError, match=f"{next(iter(values))}.*--no-generation-config"):
        LLM(with_config(model_copy, temperature=0.1, **values))
    for options in ({"generation_config": False}, {"expect_fingerprint": llm.fingerprint}):
        with LLM(model_copy, **options) as plain:
            assert plain.fingerprint == llm.fingerprint


def test_a_draft_models_generation_config_does_not_count(tiny_model, model_copy):
    LLM(tiny_model("llama"), speculate=with_config(model_copy, num_beams=4)).close()


def test_a_gguf_sampler_that_is_not_built_is_refused(model_copy, tmp_path):
    metadata = {"general.sampling.mirostat": 2}
    with pytest.raises(ModelError, match=r"general\.sampling\.mirostat"):
        LLM(tiny_gguf.save(model_copy, tmp_path / "model.gguf", metadata=metadata))


def test_values_that_change_nothing_keep_the_fingerprint(model_copy, llm):
    neutral = {"num_beams": 1, "min_length": 0, "suppress_tokens": [], "guidance_scale": 1.0}
    for limits in ({"max_length": 20}, {"max_length": 700}, {"max_new_tokens": 4096}):
        with LLM(with_config(model_copy, **neutral, **limits)) as same:
            assert same.fingerprint == llm.fingerprint
