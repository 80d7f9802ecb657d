"""Drafts change how many steps an answer takes, and nothing else. See test_promise.py too."""

import math
import random

import pytest

from lockstep import LLM, OptionError, SamplingParams
from lockstep.api.requests import Conventions, RequestBuilder
from lockstep.backends.cpu.backend import CpuBackend
from lockstep.backends.cpu.draft_copy import DraftCopy
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.speculation.draft_model import DraftModel
from lockstep.engine.speculation.lookup import PromptLookup
from lockstep.engine.speculation.policy import Drafter, Guess
from lockstep.loading.model import load
from support import oracle, tiny
from support.bits import bits
from support.drive import drive, outcome

LONG = {"max_tokens": 120, "ignore_eos": True, "seed": 1}


class Oracle(Drafter):
    """Knows one answer, and is right about the given share of its tokens."""

    def __init__(self, tokens, accuracy=1.0):
        self._tokens, self._accuracy, self._random = tokens, accuracy, random.Random(0)

    def begin(self, plan, drafts, affords):
        return self.guess(drafts, affords)

    def guess(self, drafts, affords):
        places = (len(draft.segment.tokens) + len(draft.token_ids) for draft in drafts)
        right = [self._tokens[place] if place < len(self._tokens) else 9 for place in places]
        return [Guess(id if self._random.random() < self._accuracy else 404, 0.95) for id in right]


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """How much is drafted follows measured times. Here a step takes that of eight rows or more."""
    clock, run = [0.0], CpuBackend.run

    def timed(backend, plan):
        clock[0] += math.hypot(8, sum(s.stop - s.start for s in plan.segments)) / 1e4
        return run(backend, plan)

    monkeypatch.setattr(CpuBackend, "run", timed)
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])


def run(model, backend, drafter, prompts, params):
    builder = RequestBuilder(model)
    requests = [request for prompt in prompts for request in builder.choices(prompt, params)]
    engine = Engine(backend, 512, True, drafter)
    updates = drive(engine, [(0, request) for request in requests])
    outcomes = [bits(outcome(request, updates[request.id])) for request in requests]
    return outcomes, engine.scheduler.load, max(map(len, updates.values()))


@pytest.fixture(scope="module")
def loaded(tiny_model):
    return load(tiny_model("llama"), EngineOptions())


@pytest.mark.parametrize("length", range(2, 12))
def test_a_stop_or_the_limit_amid_right_drafts_ends_the_answer_there(llm, loaded, length):
    (full,) = llm.generate([5, 6], SamplingParams(**LONG))
    drafter = Oracle([5, 6, *full.token_ids])
    for params in [
        SamplingParams(**LONG | {"max_tokens": length}),
        SamplingParams(**LONG, stop_token_ids=[full.token_ids[length]]),
    ]:
        drafted, plain = (run(*loaded, x, [[5, 6]], params) for x in (drafter, None))
        assert drafted[0] == plain[0]
        assert drafted[2] < plain[2] or length == 2


def test_drafts_follow_their_luck_and_give_way_to_a_full_batch(llm, loaded):
    params = SamplingParams(**LONG)
    tokens = [5, 6, *llm.generate([5, 6], params)[0].token_ids]
    _, lucky, num_steps = run(*loaded, Oracle(tokens), [[5, 6]], params)
    _, unlucky, _ = run(*loaded, Oracle(tokens, accuracy=0), [[5, 6]], params)
    _, crowded, _ = run(*loaded, Oracle(tokens), [[5, 6]] * 200, params)
    assert (lucky.num_accepted, num_steps < 120 / 5) == (lucky.num_drafted, True)
    assert (unlucky.num_accepted, unlucky.num_drafted < 120) == (0, True)
    assert crowded.num_drafted < 200 * 120 / 10


def test_a_nan_behind_a_wrong_draft_harms_no_one(model_copy):
    tiny.edit_weights(model_copy, lambda w: w["model.embed_tokens.weight"][404].fill_(math.nan))
    model, backend = load(model_copy, EngineOptions())
    for bias in (-100, 8):  # with the second, the answer itself comes to that token
        params = SamplingParams(**LONG, logit_bias={404: bias})
        drafted, plain = (run(model, backend, x, [[5]], params) for x in (Oracle([], 0), None))
        assert drafted[0] == plain[0]
        assert (dict(plain[0][0])["end"][1] is None) == (bias < 0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_draft_model_shares_the_noise_and_the_cached_pages(tiny_model, loaded, temperature):
    """So a copy of the model itself is always right."""
    drafter = DraftModel(load(tiny_model("llama"), EngineOptions())[1], tiny.CONTEXT, 0.1)
    params = SamplingParams(**LONG, temperature=temperature, frequency_penalty=0.5)
    prompts = [[*tiny.token_ids(0, 40), id] for id in (5, 6)]
    outcomes, counts, _ = run(*loaded, drafter, prompts, params)
    assert outcomes == run(*loaded, None, prompts, params)[0]
    assert counts.num_accepted == counts.num_drafted > 120


def test_answers_outlive_their_draft_model(loaded, caplog):
    class Failing:
        cache = loaded[1].cache

        def run(self, plan):
            raise MemoryError("no room")

    drafter, params = DraftModel(Failing(), tiny.CONTEXT, 0.1), SamplingParams(**LONG)
    assert run(*loaded, drafter, [[5]], params)[0] == run(*loaded, None, [[5]], params)[0]
    assert caplog.text.count("the draft model failed") == 1


def test_both_kv_caches_must_fit(tiny_model, monkeypatch):
    monkeypatch.setattr("lockstep.base.machine.available_memory", lambda: 1 << 30)
    with pytest.raises(OptionError, match="with the draft model's, the KV caches take"):
        LLM(tiny_model("llama"), speculate=tiny_model("llama"), kv_cache_size="500MiB")


def test_prompt_lookup_copies_a_text_in_few_steps():
    text = "The ferry left the quay at seven, with forty passengers and a cargo of salt.\n"
    params = SamplingParams(max_tokens=40, temperature=0, logprobs=1, seed=0)
    with (
        LLM(oracle.SMOLLM, speculate="off") as plain,
        LLM(oracle.SMOLLM, speculate="ngram") as drafting,
    ):
        pieces = list(drafting.stream(text * 3, params))
        assert bits(drafting.generate(text * 3, params)) == bits(plain.generate(text * 3, params))
        assert drafting.fingerprint == plain.fingerprint
    assert len(pieces) < 10


def count_steps(llm, prompt, params):
    return len(list(llm.stream(prompt, params)))


@pytest.mark.parametrize(
    ("prefix_cache", "salt", "is_found"),
    [(True, "a", True), (True, "b", False), (False, "a", False)],
)
def test_lookup_finds_only_the_callers_own_earlier_answers(loaded, prefix_cache, salt, is_found):
    builder, engine = (
        RequestBuilder(loaded[0]),
        Engine(loaded[1], 512, prefix_cache, PromptLookup()),
    )
    steps = []
    for own in ("a", salt):
        conventions = Conventions(cache_salt=own.encode())
        (request,) = builder.choices([5, 6, 7], SamplingParams(**LONG), conventions)
        steps.append(len(drive(engine, [(0, request)])[request.id]))
    assert steps[0] > 100
    assert steps[1] < 30 if is_found else steps[1] > 100


def test_lookup_forgets_the_oldest_answers(tiny_model, monkeypatch):
    monkeypatch.setattr("lockstep.engine.speculation.lookup._REMEMBERED_TOKENS", 200)
    with LLM(tiny_model("llama")) as llm:
        steps = [count_steps(llm, [5, 6, id], SamplingParams(**LONG)) for id in (7, 8, 8, 7)]
    assert [count < 30 for count in steps] == [False, False, True, False]


def test_by_default_a_copy_of_the_model_drafts_once_an_answer_is_long(monkeypatch):
    builds, build = [], DraftCopy.build
    monkeypatch.setattr(DraftCopy, "build", lambda copy: builds.append(1) or build(copy))
    params = SamplingParams(max_tokens=80, temperature=0.7, logprobs=1, seed=0, ignore_eos=True)
    with LLM(oracle.SMOLLM, prefix_cache=False) as llm:
        llm.generate("Why is the sky blue?", SamplingParams(max_tokens=20))
        llm.generate(["Why is the sky blue?"] * 4, params)
        assert not builds
        answers = llm.generate("Why is the sea salty?", params)
        assert builds == [1]
        assert count_steps(llm, "Why is the sea salty?", params) < 50
    with LLM(oracle.SMOLLM, speculate="off") as plain:
        assert bits(plain.generate("Why is the sea salty?", params)) == bits(answers)


def test_without_memory_for_the_copy_the_answer_goes_on(llm, tiny_model, monkeypatch):
    params = SamplingParams(**LONG)
    with LLM(tiny_model("llama"), speculate="self") as drafting:
        monkeypatch.setattr("lockstep.base.machine.available_memory", lambda: 0)
        monkeypatch.delattr(DraftCopy, "build")
        assert bits(drafting.generate([5], params)) == bits(llm.generate([5], params))


@pytest.mark.parametrize("variant", ["llama", "nemotron-h", "qwen4"])
def test_the_copy_drafts_under_a_grammar_and_changes_no_bit(tiny_model, variant):
    params = SamplingParams(max_tokens=60, seed=1, logprobs=1, regex="([a-z]{2,5} [0-9],){40}")
    results = []
    for speculate in ("off", "self"):
        with LLM(tiny_model(variant), speculate=speculate, prefix_cache=False) as llm:
            results.append((bits(llm.generate([5, 6], params)), count_steps(llm, [5, 6], params)))
    (expected, plain_steps), (actual, steps) = results
    assert actual == expected
    assert steps < plain_steps


def test_a_quantised_model_has_no_copy(tiny_model):
    with pytest.raises(OptionError, match="speculate self needs weights in floats"):
        LLM(tiny_model("llama"), speculate="self", quantize="q8")


def test_a_draft_model_with_a_short_context_stops_drafting_there(llm, tiny_model, model_copy):
    tiny.edit_json(model_copy / "config.json", max_position_embeddings=20)
    with LLM(tiny_model("llama"), speculate=model_copy) as drafting:
        for prompt in ([5] * 10, [5] * 30):
            params = SamplingParams(**LONG)
            assert bits(drafting.generate(prompt, params)) == bits(llm.generate(prompt, params))


def test_a_draft_model_needs_the_same_vocabulary(tiny_model, sentencepiece_folder):
    with pytest.raises(OptionError, match="their vocabularies differ"):
        LLM(tiny_model("llama"), speculate=sentencepiece_folder)
