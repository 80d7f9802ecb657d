"""Lockstep against itself, bit for bit, along every axis of the promise."""

import ctypes
import ctypes.util
import functools
import platform
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st

from lockstep import LLM, SamplingParams, _native
from lockstep.api.requests import Conventions, RequestBuilder
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.speculation.draft_model import DraftModel
from lockstep.engine.speculation.lookup import PromptLookup
from lockstep.engine.speculation.own_copy import OwnCopy
from lockstep.loading.drafters import own_copy
from lockstep.loading.model import load
from support import effort, tiny
from support.bits import ARITHMETIC, bits
from support.drive import drive, outcome

ISAS = _native.available_isas()
FAST_ISAS = ISAS[1:] or ISAS
PAGE = _native.PAGE_SIZE
# Between them: every family, weight format, KV type and activation.
MODELS = [
    ("llama", "stored"),
    ("llama", "q8"),
    ("llama", "q4"),
    ("llama", "bf16x2"),
    ("llama", "q8 cache"),
    ("gemma4", "q8 cache"),
    (tiny.MXFP4, "q8 cache"),
    ("mixed.gguf", "stored"),
    ("small-types.gguf", "stored"),
    ("gpt2", "stored"),
    ("gpt2-rescaled", "q8"),
    ("imagegpt", "stored"),
    ("neox", "stored"),
    ("neox-sequential", "stored"),
    ("llama-wide-heads", "stored"),
    ("llama-tied-biased", "q8"),
    ("mistral", "stored"),
    ("qwen2-windowed", "stored"),
    ("qwen3", "q8"),
    ("qwen3-moe", "q4"),
    ("gemma3", "stored"),
    ("phi3-longrope", "stored"),
    (tiny.MXFP4, "stored"),
    ("granite-moe", "q8"),
    ("granite", "stored"),
    ("gemma4", "stored"),
    ("gemma4-unified", "q8"),
    ("lfm2", "q4"),
    ("qwen3.5-moe", "q8"),
    ("gemma4-moe", "q4"),
    ("lfm2-moe", "q8"),
    ("lfm3", "stored"),
    ("qwen3.5", "stored"),
    ("qwen3-next", "q4"),
    ("smollm3-windowed", "stored"),
    ("granite-hybrid", "stored"),
    ("nemotron-moe", "q4"),
    ("glm4-moe-lite", "stored"),
    ("qwen4", "q8"),
    ("qwen4-exp", "stored"),
    ("ministral3", "q8"),
    ("olmo3", "stored"),
    ("muse-glimmer", "q4"),
]
STEM = tiny.token_ids(0, 530)


@st.composite
def prompts(draw):
    """Most share a stem, and many part from it at or beside the edge of a page or a split."""
    edges = [0, 1, 15, 16, 17, 31, 32, 33, 48, 90, 250, 255, 256, 257, 511]
    stem = STEM[: draw(st.sampled_from(edges) | st.integers(0, 80))]
    return stem + tiny.token_ids(draw(st.integers(1, 3)), draw(st.integers(0 if stem else 1, 20)))


@st.composite
def sampling_params(draw):
    def maybe(*values):
        return draw(st.sampled_from(values))

    max_tokens = draw(st.integers(0, 40))
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=min(max_tokens, maybe(0, 5)),
        seed=draw(st.integers(0, 2**64 - 1)),
        n=maybe(1, 1, 3),
        temperature=maybe(1.0, 0, 0.6, 1.7),
        top_k=maybe(0, 0, 7, 100),
        top_p=maybe(1, 1, 0.9, 0.3),
        min_p=maybe(0, 0, 0.05),
        typical_p=maybe(1, 1, 0.8),
        repetition_penalty=maybe(1, 1.3),
        frequency_penalty=maybe(0, 0.5),
        presence_penalty=maybe(0, -0.5),
        logit_bias=maybe({}, {5: 4.0, 404: 2.0}),
        stop_token_ids=maybe([], [5, 6, 7]),
        logprobs=maybe(None, 1, 5),
        logprobs_mode=maybe("raw", "processed"),
        prompt_logprobs=maybe(None, None, 0, 1, 4, 25),
    )


beam_searches = st.tuples(st.integers(1, 4), st.sampled_from([0.0, 1.0]), st.integers(1, 24))
# None, TGI's and Megatron's.
CONVENTIONS = [
    Conventions(),
    Conventions(share_penalty=1.5),
    Conventions(
        top_p_decay=0.9,
        top_p_floor=0.2,
        top_p_exceeds=True,
        barred_pairs=tuple((id, 5) for id in range(200)),
        stop_pairs=tuple((id, 404) for id in range(200)),
        rival_may_be_finished=True,
    ),
]
calls = st.tuples(
    prompts(), sampling_params() | sampling_params() | beam_searches, st.sampled_from(CONVENTIONS)
)


def requests_for(builder, prompt, what, conventions):
    if isinstance(what, SamplingParams):
        return builder.choices(prompt, what, conventions)
    width, length_penalty, max_tokens = what
    params = SamplingParams(max_tokens=max_tokens, stop_token_ids=range(0, 400, 40))
    return [builder.beam_search(prompt, width, length_penalty, params, conventions)]


class SmallCache:
    """A back end with fewer pages."""

    def __init__(self, backend, num_pages):
        # A row's experts cost nothing, so that an unsure draft is tried too.
        self.run, self.costs = backend.run, replace(backend.costs, experts_share=0)
        self.cache = backend.cache._replace(num_pages=num_pages)


def pages_needed(request, layout):
    if request.beams:
        return layout.count_beam_pages(len(request.prompt), request.max_tokens, request.beams.width)
    return layout.count_pages(len(request.prompt) + request.max_tokens)


def alone(backend, request):
    """The plainest run: one request, one chunk, no cache."""
    updates = drive(Engine(backend, 1024, prefix_cache=False), [(0, request)])
    return bits(outcome(request, updates[request.id]))


@pytest.fixture(scope="module")
def loaded(tiny_model):
    @functools.cache
    def load_once(variant, arithmetic, isa=FAST_ISAS[0], threads=1):
        options = EngineOptions(
            **ARITHMETIC[arithmetic], isa=isa, threads=threads, kv_cache_size=1 << 25
        )
        return load(tiny_model(variant), options)

    return load_once


@functools.cache
def copy_of(backend):
    if copy := own_copy(backend):
        return copy._replace(build=functools.cache(copy.build), reads=0.05, patience=0)
    return None


# It can only pick among two tokens, so that any model gives prompt lookup its chance.
REFRAIN = SamplingParams(max_tokens=30, seed=1, temperature=5, logit_bias={5: 100, 6: 100})
DRAFTED = {
    "arrivals": [(0, (STEM[:78] + [5, 6, 6, 5, 5, 6] * 2, REFRAIN, Conventions()))],
    "isa": FAST_ISAS[0],
    "threads": 2,
    "chunk": 17,
    "prefix_cache": True,
    "spare_pages": 2,
}


@pytest.mark.parametrize(("variant", "arithmetic"), MODELS)
def test_a_request_gives_the_bits_that_it_gives_alone(loaded, monkeypatch, variant, arithmetic):
    # Every draft is worth its row, however long the steps took.
    monkeypatch.setattr("lockstep.engine.speculation.policy._LEAST_FREE_ROWS", 1000)
    model, plain = loaded(variant, arithmetic)
    builder = RequestBuilder(model)
    # The same weights in other arithmetic, so that its drafts are mostly right.
    other = "stored" if arithmetic == "q8" or variant.endswith(".gguf") else "q8"
    num_drafted, num_accepted = Counter(), Counter()

    @seed(MODELS.index((variant, arithmetic)))
    @settings(max_examples=effort.count(7, 40))
    @example(**DRAFTED, drafts="lookup")
    @example(**DRAFTED, drafts="itself")
    @example(**DRAFTED, drafts="copy")
    @given(
        arrivals=st.lists(st.tuples(st.integers(0, 30), calls), min_size=2, max_size=8),
        isa=st.sampled_from(FAST_ISAS),
        threads=st.sampled_from([1, 2, 3, 7]),
        chunk=st.sampled_from([512, 1, 3, 16, 17, 50]),
        prefix_cache=st.sampled_from([True, True, False]),
        spare_pages=st.sampled_from([0, 2, 6, 200]),
        drafts=st.sampled_from([None, None, "lookup", "itself", "copy"]),
    )
    def check(arrivals, isa, threads, chunk, prefix_cache, spare_pages, drafts):
        _, backend = loaded(variant, arithmetic, isa, threads)
        timed = [(step, r) for step, call in arrivals for r in requests_for(builder, *call)]
        layout = backend.cache._replace(step_tokens=chunk)
        num_pages = max(pages_needed(request, layout) for _, request in timed) + spare_pages
        drafter = drafts and PromptLookup()
        if drafts == "itself":
            drafter = DraftModel(loaded(variant, other)[1], tiny.CONTEXT, 0.05)
        elif drafts == "copy" and (copy := copy_of(backend)):
            drafter = OwnCopy(copy)
        engine = Engine(SmallCache(backend, num_pages), chunk, prefix_cache, drafter)
        updates = drive(engine, timed)
        for _, request in timed:
            assert bits(outcome(request, updates[request.id])) == alone(plain, request)
        num_drafted[drafts] += engine.scheduler.num_drafted
        num_accepted[drafts] += engine.scheduler.num_accepted

    check()
    assert num_drafted["lookup"] > num_accepted["lookup"] > 0
    assert num_accepted["itself"] > 0 < num_accepted["copy"]


@pytest.mark.parametrize(("variant", "arithmetic"), MODELS)
@settings(max_examples=effort.count(2, 6))
@given(call=calls)
def test_every_instruction_set_gives_the_bits_of_the_scalar_reference(
    loaded, variant, arithmetic, call
):
    model, reference = loaded(variant, arithmetic, "scalar", 2)
    request = requests_for(RequestBuilder(model), *call)[0]
    expected = alone(reference, request)
    for isa in FAST_ISAS:
        assert alone(loaded(variant, arithmetic, isa, 3)[1], request) == expected


@pytest.mark.parametrize("arithmetic", ARITHMETIC)
def test_extreme_weights_give_the_same_bits_everywhere(model_copy, monkeypatch, arithmetic):
    """Blocks at the ends of q8's range, keys past fp16's, and denormals: random data has none."""

    def change(tensors):
        # A lone spike rotates into 64 values of the largest magnitude.
        for name in ["model.embed_tokens.weight", "model.layers.0.self_attn.v_proj.weight"]:
            tensors[name][:40] = 0
            tensors[name][:20, ::64], tensors[name][20:30, ::64] = 1, -1
        tensors["model.layers.0.self_attn.k_proj.weight"][:8] *= 1e6
        tensors["model.layers.1.self_attn.v_proj.weight"][:8] *= 1e-6
        tensors["model.layers.1.mlp.up_proj.weight"][:70] *= 1e-38
        tensors["model.layers.1.mlp.gate_proj.weight"][70:80] *= 200

    tiny.edit_weights(model_copy, change)
    monkeypatch.setenv("LOCKSTEP_CACHE_SIZE", "0")  # so that each one quantises for itself
    results = []
    for isa in ISAS:
        with LLM(model_copy, isa=isa, **ARITHMETIC[arithmetic]) as llm:
            results.append(bits(llm.score([*range(60)], logprobs=2)))
    assert results == [results[0]] * len(ISAS)


@pytest.mark.parametrize("arithmetic", ARITHMETIC)
def test_one_huge_step_on_many_threads_gives_the_same_bits(tiny_model, arithmetic):
    """Enough for several bands of rows and slices of logits, and for workers to skip shares."""
    prompts = [tiny.token_ids(seed, 690) for seed in range(15)]
    results = []
    for options in ({"threads": 1}, {"threads": 12, "max_batch_tokens": 65536}):
        with LLM(tiny_model("llama"), **ARITHMETIC[arithmetic], **options) as llm:
            results.append(bits(llm.score(prompts)))
    assert results[0] == results[1]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preempted_choices_and_beams_go_on_with_the_same_bits(loaded, prefix_cache):
    model, backend = loaded("llama", "stored")
    builder = RequestBuilder(model)
    params = SamplingParams(n=3, seed=5, max_tokens=90, ignore_eos=True, frequency_penalty=1)
    requests = builder.choices(STEM[:20], params)
    requests.append(builder.beam_search(STEM[:37], 3, 1.0, params))
    engine = Engine(SmallCache(backend, 18), 7, prefix_cache)
    updates = drive(engine, [(0, request) for request in requests])
    assert engine.scheduler.num_preemptions >= 2
    for request in requests:
        assert bits(outcome(request, updates[request.id])) == alone(backend, request)


@pytest.mark.parametrize("arithmetic", ARITHMETIC)
@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("prompt_length", [1, 15, 16, 17, 32, 250])
def test_scoring_an_answer_gives_the_bits_of_generating_it(
    tiny_model, prompt_length, prefix_cache, arithmetic
):
    prompt = STEM[:prompt_length]
    params = SamplingParams(max_tokens=33, seed=3, n=2, logprobs=3, ignore_eos=True)
    with LLM(tiny_model("llama"), prefix_cache=prefix_cache, **ARITHMETIC[arithmetic]) as llm:
        # The two answers part right after the prompt, and each is scored twice.
        for answer in llm.generate(prompt, params) * 2:
            (scores,) = llm.score(prompt + answer.token_ids, logprobs=3)
            assert bits(scores.logprobs[prompt_length:]) == bits(answer.logprobs)
            assert bits(scores.top_logprobs[prompt_length:]) == bits(answer.top_logprobs)
        assert scores.num_cached_tokens == (prompt_length + 32 if prefix_cache else 0)


def test_another_librarys_floating_point_mode_changes_nothing(model_copy, monkeypatch):
    def scores():
        with LLM(model_copy, quantize="q8") as llm:
            return llm.score(STEM[:40])

    monkeypatch.setenv("LOCKSTEP_CACHE_SIZE", "0")
    expected = bits(scores())
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    round_upward = 0x800 if platform.machine() == "x86_64" else 0x400000
    try:
        # New threads inherit the mode.
        assert libm.fesetround(round_upward) == 0
        torch.set_flush_denormal(True)
        actual = scores()
    finally:
        libm.fesetround(0)
        torch.set_flush_denormal(False)
    assert bits(actual) == expected
