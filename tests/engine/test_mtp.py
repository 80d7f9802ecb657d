"""MTP layers and assistants: their guesses are transformers', and they change no bit."""

import functools
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from lockstep import LLM, ModelError, OptionError, SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.backends.cpu.predictor import CpuPredictor
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.speculation.policy import Round
from lockstep.loading.starting import load_weights
from support import oracle, tiny, tiny_mtp
from support.bits import bits
from support.drive import drive, outcome

# So hot that the noise decides, which a drafter shares. So many of its guesses are right.
HOT = SamplingParams(max_tokens=24, temperature=4, seed=1, ignore_eos=True)
PROMPT = tiny.token_ids(0, 37)


@pytest.fixture(autouse=True)
def every_guess_pays(monkeypatch):
    monkeypatch.setattr("lockstep.engine.speculation.policy._LEAST_FREE_ROWS", 1000)
    monkeypatch.setattr("lockstep.engine.speculation.mtp.Round", lambda *_: Round(0.01, 0.01))


@pytest.fixture(scope="module")
def drafting(tiny_model, tmp_path_factory):
    """Gives a model, and its `speculate`."""

    @functools.cache
    def files_of(variant):
        folder = tmp_path_factory.mktemp("mtp")
        if variant in tiny_mtp.ASSISTED:
            return tiny_model(variant), str(tiny_mtp.save_assistant(variant, folder))
        return tiny_mtp.save(variant, folder), None

    return files_of


@pytest.fixture
def guesses(monkeypatch):
    """Each is the tokens so far, how many of them are guesses, and the pick after them."""
    seen, run = [], CpuPredictor.run

    def spy(predictor, plan, hidden):
        picks, own = run(predictor, plan, hidden)
        for x, pick in zip((x for x in plan.segments if x.sampling), picks, strict=True):
            seen.append((x.tokens.tolist(), x.start - x.num_stored, pick))
        return picks, own

    monkeypatch.setattr(CpuPredictor, "run", spy)
    return seen


def check_guesses(guesses, model, speculate, logits_of):
    guesses.clear()
    options = {"kv_dtype": "f32", "activations": "f32", "max_batch_tokens": 16}
    with LLM(model, speculate=speculate, **options) as llm:
        llm.generate(PROMPT, HOT)
    assert {depth for _, depth, _ in guesses} >= {0, 1, 2}
    for ids, depth, pick in guesses[:: len(guesses) // 8]:
        with torch.no_grad():
            theirs = logits_of(torch.tensor([ids]), depth).log_softmax(-1)[pick.token_id]
        assert abs(theirs - pick.logprob) < oracle.ROUNDING


def their_mtp_layer(folder, main):
    """Returns a function from tokens and hidden states to the head's inputs and the next states."""
    config, count = main.config, main.config.num_hidden_layers
    if config.model_type == "nemotron_h":
        return nemotron_mtp_layer(folder, main)
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    config.mtp_layer_types = getattr(config, "layer_types", [None] * 2)[1:2]
    main._keys_to_ignore_on_load_unexpected = [r"^mtp\.", rf"layers\.{count}\."]
    layers = main.model.layers
    main.model.layers = layers[:2]  # it takes its classes from the last, which must have attention
    mtp, streams = MtpModel.from_pretrained(main).eval(), []
    main.model.layers = layers
    if mixer := getattr(mtp.layers[0], "hyper_connection_mixer", None):
        mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))

    def run(ids, hidden):
        x = mtp.forward_layer(0, hidden, torch.arange(ids.shape[1])[None], None, input_ids=ids)
        return x, streams.pop() if mixer else x

    return run


def nemotron_mtp_layer(folder, main):
    """transformers lacks it, but has its blocks."""
    stored, blocks = load_file(folder / "model.safetensors"), oracle.load(folder).model.layers[2:]
    blocks[0].mixer.o_proj.weight.data *= -1

    def weight(name):
        return stored[f"mtp.layers.{name}.weight"].float()

    def norm(x, name):
        return torch.rms_norm(x, x.shape[-1:], weight(name), main.config.layer_norm_epsilon)

    def run(ids, hidden):
        both = norm(main.get_input_embeddings()(ids), "0.enorm"), norm(hidden, "0.hnorm")
        x = blocks[1](blocks[0](torch.cat(both, -1) @ weight("0.eh_proj").T))
        return [norm(x, "1.final_layernorm")] * 2

    return run


@pytest.mark.parametrize("variant", tiny_mtp.LAYERS)
def test_an_mtp_layer_guesses_as_in_transformers(drafting, tiny_model, tmp_path, guesses, variant):
    folder, _ = drafting(variant)
    main, streams = oracle.load(folder), []
    layer = their_mtp_layer(folder, main)
    if mixer := getattr(main.model, "hyper_connection_mixer", None):
        mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))

    def logits_of(ids, depth):
        hidden = main.model(ids[:, : -1 - depth], use_cache=False).last_hidden_state
        hidden = torch.nn.functional.pad(streams.pop() if mixer else hidden, (0, 0, 1, 0))
        for _ in range(depth + 1):
            x, own = layer(ids[:, : hidden.shape[1]], hidden)
            hidden = torch.cat([hidden, own[:, -1:]], 1)
        return main.lm_head(x[0, -1])

    check_guesses(guesses, folder, None, logits_of)
    gguf = tiny_mtp.save_gguf(variant, tiny_model(variant), tmp_path / "model.gguf")
    check_guesses(guesses, gguf, "mtp", logits_of)


@pytest.mark.parametrize("variant", tiny_mtp.ASSISTED)
def test_an_assistant_guesses_as_in_transformers(drafting, guesses, variant):
    main, assistant = map(oracle.load, drafting(variant))

    def logits_of(ids, depth):
        count = ids.shape[1] - 1 - depth
        output = main.model(ids[:, :count], return_shared_kv_states=True)
        given = {
            "shared_kv_states": output.shared_kv_states,
            "position_ids": torch.tensor([[count]]),
        }
        for id in ids[0, count:]:
            both = main.get_input_embeddings()(id), output.last_hidden_state[0, -1]
            output = assistant(inputs_embeds=torch.cat(both)[None, None], **given)
        return output.logits[0, -1]

    check_guesses(guesses, *drafting(variant), logits_of)


@pytest.mark.parametrize(
    ("variant", "quantize"),
    [("qwen3.5", "q4"), ("qwen4-exp", None), ("glm4-moe-lite", "q8"), ("gemma4", None)],
)
def test_they_change_no_bit_under_caching_preemption_and_beams(drafting, variant, quantize):
    folder, speculate = drafting(variant)
    model, backend, drafter, _ = load_weights(
        folder, EngineOptions(quantize=quantize, speculate=speculate)
    )
    _, plain, *_ = load_weights(folder, EngineOptions(quantize=quantize, speculate="off"))
    builder, long = RequestBuilder(model), {"max_tokens": 90, "temperature": 4, "ignore_eos": True}
    requests = builder.choices(PROMPT, SamplingParams(n=3, seed=5, **long))
    requests += builder.choices(PROMPT * 3, SamplingParams(seed=2, prompt_logprobs=1, **long))
    requests += [builder.beam_search(PROMPT[:35], 3, 1.0, HOT), *builder.choices([7], HOT)]

    def run(backend, drafter):
        engine = Engine(backend, 17, True, drafter)
        updates = drive(engine, [(2 * index, x) for index, x in enumerate(requests)])
        return [bits(outcome(x, updates[x.id])) for x in requests], engine.scheduler

    backend.cache = backend.cache._replace(num_pages=18 * len(backend.cache.windows))
    outcomes, scheduler = run(backend, drafter)
    assert outcomes == run(plain, None)[0]
    assert scheduler.num_drafted > scheduler.num_accepted > 20
    assert scheduler.num_preemptions > 0


def test_a_cached_prompt_gets_the_guesses_of_a_fresh_one(drafting, guesses):
    """Its last page is computed again. The first row of that has no hidden state before it."""
    folder, _ = drafting("glm4-moe-lite")
    prompt, firsts = tiny.token_ids(1, 200), []
    with LLM(folder) as llm:
        for _ in range(2):
            guesses.clear()
            (answer,) = llm.generate(prompt, HOT)
            firsts.append(guesses[0][2].logprob)
    assert answer.num_cached_tokens == 192
    assert abs(firsts[0] - firsts[1]) < 0.1  # one key of 200 differs


def test_a_damaged_mtp_layer_stops_a_load_only_if_it_was_asked_for(drafting, tmp_path, caplog):
    folder = tiny.copy(drafting("qwen3.5")[0], tmp_path / "model")
    tiny.edit_weights(folder, lambda tensors: tensors.pop("mtp.norm.weight"))
    with LLM(folder) as llm:
        assert len(llm.generate(PROMPT, HOT)[0].token_ids) == HOT.max_tokens
    assert re.search("the MTP layer is not used: .* lack .*norm", caplog.text)
    with pytest.raises(ModelError, match=r"lack .*norm"):
        LLM(folder, speculate="mtp")


def test_what_cannot_draft_is_refused_by_name(drafting, tiny_model):
    folder, assistant = drafting("qwen3.5")[0], drafting("gemma4")[1]
    for model, options, cause in [
        (tiny_model("qwen3.5"), {"speculate": "mtp"}, "files have none"),
        (folder, {"speculate": "mtp", "tp": 2}, "with no tp"),
        (folder, {"speculate": assistant}, "another model"),
        (tiny_model("gemma3"), {"speculate": assistant}, "another model"),
        (tiny_model("qwen4"), {"speculate": assistant}, "another model"),
    ]:
        with pytest.raises(OptionError, match=cause):
            LLM(model, **options)
