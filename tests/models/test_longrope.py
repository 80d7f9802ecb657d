"""LongRoPE's switch from short factors to long ones, against transformers and under the promise."""

from dataclasses import replace

import pytest
import torch

from lockstep import LLM, SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.speculation.draft_model import DraftModel
from lockstep.integrations.gpt_oss import setup_model
from lockstep.loading.model import load
from support import oracle, tiny, tiny_gguf
from support.bits import ARITHMETIC, bits
from support.drive import drive, outcome
from support.oracle import ROUNDING

SHORT = tiny.VARIANTS["phi3-longrope"]["original_max_position_embeddings"]
IDS = tiny.token_ids(0, SHORT + 30)
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
SAMPLED = SamplingParams(max_tokens=12, seed=1, logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tiny_model):
    return tiny_model("phi3-longrope")


@pytest.mark.parametrize("length", [20, SHORT - 5, SHORT, SHORT + 1])
def test_each_token_is_as_transformers_generates_it(folder, length):
    with LLM(folder, activations="f32", kv_dtype="f32") as llm:
        (answer,) = llm.generate(IDS[:length], GREEDY)
    prompt = torch.tensor([IDS[:length]])
    theirs = oracle.load(folder).generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=GREEDY.max_tokens,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(theirs.logits).log_softmax(-1).max(-1)
    assert answer.token_ids == best.indices.tolist()
    assert answer.logprobs == pytest.approx(best.values.tolist(), abs=ROUNDING)


def test_beams_cross_the_switch_as_in_transformers(folder):
    prompt = IDS[: SHORT - 3]
    with LLM(folder, activations="f32", kv_dtype="f32") as llm:
        beams = llm.beam_search(prompt, 3, max_tokens=8)
    expected = oracle.beams(oracle.load(folder), prompt, 3, 8, 1.0, [tiny.EOS])
    assert [beam.token_ids for beam in beams] == [ids for ids, _ in expected]
    assert [beam.score for beam in beams] == pytest.approx([s for _, s in expected], abs=ROUNDING)


@pytest.mark.parametrize("arithmetic", ARITHMETIC)
def test_a_score_depends_only_on_earlier_tokens_and_has_the_bits_of_generating(folder, arithmetic):
    with LLM(folder, **ARITHMETIC[arithmetic]) as llm:
        (answer,) = llm.generate(prompt := IDS[: SHORT - 5], SAMPLED)
        whole = prompt + answer.token_ids
        # In this order, each finds pages of the other kind in the cache.
        for length in (len(whole), SHORT - 1, SHORT + 1, SHORT, SHORT + 2, len(whole)):
            scored = llm.score(whole[:length])[0].logprobs[len(prompt) :]
            assert bits(scored) == bits(answer.logprobs[: length - len(prompt)])


def test_drafts_and_resumed_answers_cross_the_switch_with_the_same_bits(folder, monkeypatch):
    def tokens(request, drafter=None):
        engine = Engine(backend, 64, True, drafter)
        updates = drive(engine, [(0, request)])[request.id]
        return outcome(request, updates)["tokens"], engine.scheduler

    monkeypatch.setattr(
        "lockstep.engine.speculation.policy._LEAST_FREE_ROWS", 1000
    )  # every draft pays
    (model, backend), (_, twin) = (load(folder, EngineOptions()) for _ in range(2))
    (request,) = RequestBuilder(model).choices(IDS[: SHORT - 5], SAMPLED)
    plain, _ = tokens(request)
    ids = [token.token_id for token in plain]
    for drafted, scheduler in (
        tokens(request, DraftModel(twin, tiny.CONTEXT, 0)),
        tokens(replace(request, expected=ids)),
    ):
        assert bits(drafted) == bits(plain)
        assert scheduler.num_accepted == scheduler.num_drafted > 5  # so on both sides
    for count in (4, 5, 6, 7):
        assert bits(tokens(replace(request, answered=ids[:count]))[0]) == bits(plain[count:])


def test_one_token_at_a_time_crosses_the_switch(folder):
    infer, ids = setup_model(folder), IDS[: SHORT - 5]
    with LLM(folder) as llm:
        expected = ids + llm.generate(ids, GREEDY)[0].token_ids
    while len(ids) < len(expected):
        ids.append(infer(ids))
    assert ids == expected


def test_the_context_changes_neither_bits_nor_fingerprint(folder, tmp_path):
    def result(model, **options):
        with LLM(model, quantize="q4", **options) as llm:  # its calibration runs the model too
            return llm.fingerprint, bits(llm.score(IDS[:SHORT])[0].logprobs)

    for model in (folder, tiny_gguf.save(folder, tmp_path / "model.gguf")):
        assert result(model) == result(model, max_context=SHORT)
