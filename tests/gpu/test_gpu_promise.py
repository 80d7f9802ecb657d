"""The GPU back end against itself, bit for bit, on small models. See test_real_shapes.py too."""

import gc
import os
import signal
import tempfile
import weakref
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
import torch

from lockstep import LLM, GenerationError, ModelError, SamplingParams
from lockstep.api.requests import RequestBuilder
from lockstep.backends.cuda import buffers
from lockstep.backends.cuda.runner import Compute, Runner
from lockstep.base.options import EngineOptions
from lockstep.engine.engine import Engine
from lockstep.engine.limits import EXTRA_PLACES, MAX_RUNNING
from lockstep.engine.plan import Plan, Segment
from lockstep.engine.speculation.draft_model import DraftModel
from lockstep.loading.model import load
from support import command, effort, gpu, gpu_models, tiny
from support.bits import bits
from support.drive import drive, outcome
from support.gpu_models import load_on_gpu, on_gpu
from support.serving import PATIENCE

STEM = tiny.token_ids(0, 20)
needs_two = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs two GPUs")


def sampled(max_tokens, **more):
    goes_on = "regex" not in more
    return SamplingParams(max_tokens=max_tokens, seed=1, logprobs=2, ignore_eos=goes_on, **more)


def run(engine, arrivals):
    updates = drive(engine, arrivals)
    assert not [own[-1].error for own in updates.values() if own[-1].error]
    return [outcome(request, updates[request.id]) for _, request in arrivals]


@pytest.fixture
def computed(monkeypatch):
    """Returns a list that fills with each forward pass's order."""
    orders, obey = [], Runner.obey

    def spy(runner, order, *picks):
        if isinstance(order, Compute):
            orders.append(order)
        obey(runner, order, *picks)

    monkeypatch.setattr(Runner, "obey", spy)
    return orders


@pytest.mark.parametrize(
    "model",
    [
        ("llama",),
        ("gpt-oss", "mxfp4"),
        ("qwen3.5",),
        ("gemma4-moe",),
        ("nemotron-moe",),
        ("qwen4-exp",),
        *effort.count([], [("gemma4",), ("lfm2-moe",), ("lfm3",), ("glm4-moe-lite",)]),
    ],
)
def test_batches_chunks_and_cache_hits_change_nothing(small_model, model):
    loaded, backend = load_on_gpu(small_model(*model), max_batch_tokens=32)
    choices = RequestBuilder(loaded).choices
    asked = [
        *choices(STEM[:18], sampled(2, prompt_logprobs=1)),
        *choices(STEM[:16], sampled(1, top_p=0.8)),
        *choices([5, 6], sampled(2, temperature=0)),
    ]
    alone = [run(Engine(backend, 32, prefix_cache=False), [(0, x)])[0] for x in asked]
    arrivals = list(zip([0, 2, 0], asked, strict=True))
    assert bits(run(Engine(backend, 11, prefix_cache=True), arrivals)) == bits(alone)


def test_floats_may_have_the_q8_cache(small_model):
    def scores(**options):
        with LLM(small_model("llama"), **on_gpu(**options)) as llm:
            return llm.score(STEM[:9])[0].logprobs[1:]

    rounded = scores(kv_dtype="q8")
    assert bits(rounded) == bits(scores(kv_dtype="q8", max_batch_tokens=4))
    # Eight bits err by about 1 in 200, on logprobs near 6.
    assert 0 < max(abs(x - y) for x, y in zip(rounded, scores(), strict=True)) < 0.03


def test_decoding_ahead_of_the_scheduler_equals_scoring(small_model, computed, monkeypatch):
    monkeypatch.setattr(buffers, "MAX_RUNNING", 8)  # so that the scores are read in slices
    with LLM(small_model("llama"), **on_gpu()) as llm:
        # The second ends first, and the first goes on into a page that it does not have yet.
        answers = llm.generate([STEM[:13], STEM[5:8]], [sampled(6), sampled(3)])
        assert [order.takes_picks for order in computed] == [False] * 2 + [True] * 5
        (scores,) = llm.score(STEM[:13] + answers[0].token_ids)
    assert bits(scores.logprobs[13:]) == bits(answers[0].logprobs)


@pytest.mark.parametrize("more", [{"regex": "[a-z ]{99}"}, {"logit_bias": {5: 100}}], ids=str)
def test_steps_are_computed_ahead_under_a_grammar_and_beside_drafts(small_model, computed, more):
    answers = []
    for speculate in ("off", "ngram"):
        computed.clear()
        with LLM(small_model("llama"), **on_gpu(speculate=speculate)) as llm:
            (answer,) = llm.generate([STEM[:3]], sampled(8, **more))
        assert any(order.takes_picks for order in computed)
        answers.append(bits(answer.top_logprobs))
    assert answers[0] == answers[1]
    assert (max(len(x.runs[0].token_ids) for x in computed[1:]) > 1) == ("logit_bias" in more)


def test_a_sliding_window_reuses_its_pages_while_steps_are_computed_ahead(small_model):
    model, prompts = small_model("gemma3"), [tiny.token_ids(1, 90), tiny.token_ids(2, 12)]
    size = 12 * load_on_gpu(model)[1].page_bytes  # the first alone would take 14
    with LLM(model, **on_gpu(kv_cache_size=size)) as tight:
        answers = tight.generate(prompts, sampled(8))
    with LLM(model, **on_gpu(max_batch_tokens=128, prefix_cache=False)) as plain:
        for prompt, answer in zip(prompts, answers, strict=True):
            (scores,) = plain.score(prompt + answer.token_ids)
            assert bits(scores.logprobs[len(prompt) :]) == bits(answer.logprobs)


def test_recurrent_states_go_through_snapshots_drafts_and_beams(small_model, monkeypatch):
    monkeypatch.setattr("lockstep.engine.speculation.policy._LEAST_FREE_ROWS", 1000)
    (loaded, backend), (_, twin) = (load_on_gpu(small_model("qwen3.5")) for _ in range(2))
    builder, prompt = RequestBuilder(loaded), tiny.token_ids(1, 28)
    (first,) = builder.choices(prompt, sampled(14))
    (plain,) = run(Engine(backend, 16, False), [(0, first)])
    tokens = [token.token_id for token in plain["tokens"]]
    (second,) = builder.choices(prompt + tokens, sampled(2))
    beams = builder.beam_search(prompt[:18], 2, 1.0, SamplingParams(max_tokens=3))
    alone = [run(Engine(backend, 16, False), [(0, x)])[0] for x in (second, beams)]

    engine = Engine(backend, 16, True, DraftModel(twin, tiny.CONTEXT, round_cost=0))
    assert bits(run(engine, [(0, first)])) == bits([plain])
    assert engine.scheduler.num_accepted > 0
    updates = drive(engine, [(0, second), (0, beams)])
    assert [updates[x.id][0].num_cached_tokens for x in (second, beams)] == [32, 16]
    assert bits([outcome(x, updates[x.id]) for x in (second, beams)]) == bits(alone)
    wrong = replace(first, expected=[*tokens[:3], tokens[3] ^ 1, *tokens[4:]])
    assert bits(run(Engine(backend, 16, False), [(0, wrong)])) == bits([plain])


def test_short_and_long_sequences_share_steps_and_one_crosses_longropes_switch(tmp_path):
    folder = gpu_models.save("phi3-longrope", "float16", tmp_path)
    tiny.edit_json(folder / "config.json", original_max_position_embeddings=16)
    with LLM(folder, **on_gpu()) as llm:
        prompts = [STEM[:13], STEM[5:8], STEM[2:20]]
        for prompt, answer in zip(prompts, llm.generate(prompts, sampled(6)), strict=True):
            (scores,) = llm.score(prompt + answer.token_ids)
            assert bits(scores.logprobs[len(prompt) :]) == bits(answer.logprobs)


def test_a_new_prompt_does_not_waste_the_step_that_was_computed_ahead(small_model, computed):
    loaded, backend = load_on_gpu(small_model("llama"))
    choices = RequestBuilder(loaded).choices
    first, second = *choices(STEM[:15], sampled(3)), *choices(STEM[3:5], sampled(1))
    # The third step is foreseen, and needs a new page.
    together = run(Engine(backend, 16, False), [(0, first), (2, second)])
    shapes = [(x.takes_picks, [len(run.token_ids) for run in x.runs]) for x in computed]
    assert shapes == [(False, [15]), (False, [1]), (True, [1]), (False, [2])]
    assert bits(together) == bits(run(Engine(backend, 16, False), [(0, first), (1, second)]))


def test_a_step_lasts_until_its_prompt_is_computed(small_model, computed, monkeypatch):
    loaded, backend = load_on_gpu(small_model("llama"))
    choices, waits = RequestBuilder(loaded).choices, []
    monkeypatch.setattr(backend._device, "wait", lambda: waits.append(len(computed)))
    first, second = *choices(STEM[:1], sampled(3)), *choices(STEM[3:5], sampled(1))
    # The third step's only result was computed ahead, and so comes before the prompt's first row.
    run(Engine(backend, 2, False), [(0, first), (2, second)])
    assert [order.takes_picks for order in computed] == [False, False, True, False, False]
    assert waits == [4]


def test_expected_tokens_are_checked_in_slices_under_their_masks(small_model, monkeypatch):
    monkeypatch.setattr(buffers, "MAX_RUNNING", 2)
    loaded, backend = load_on_gpu(small_model("llama"))
    params = SamplingParams(max_tokens=4, seed=1, repetition_penalty=1.3, regex="[a-z ]{99}")
    (request,) = RequestBuilder(loaded).choices(STEM[:2], params)
    (plain,) = run(Engine(backend, 16, False), [(0, request)])
    known = replace(request, expected=[token.token_id for token in plain["tokens"]])
    assert bits(run(engine := Engine(backend, 16, False), [(0, known)])) == bits([plain])
    assert engine.scheduler.num_accepted == 2


def test_a_draft_model_has_a_row_to_catch_up_on_every_sequence(small_model, monkeypatch):
    def plan_of(num_rows):
        return Plan([Segment(array("i", STEM[:16]), [[0]], 0, 16, 0)] * (num_rows // 16), [])

    _, backend = load_on_gpu(small_model("llama"))
    options = EngineOptions.parse(on_gpu(max_batch_tokens=512))
    _, draft = load(small_model("llama"), options, backend)
    monkeypatch.setattr(draft._runner._body, "run", (sizes := []).append)
    draft.run(plan_of(512 + MAX_RUNNING + EXTRA_PLACES))
    with pytest.raises(ValueError, match="a step of 1024 rows is over 896"):
        draft.run(plan_of(1024))
    assert sizes == [896]


def test_drafts_change_nothing(small_model, monkeypatch):
    # Every draft is worth its row, however long the steps took.
    monkeypatch.setattr("lockstep.engine.speculation.policy._LEAST_FREE_ROWS", 1000)
    (loaded, backend), (_, twin) = (load_on_gpu(small_model("llama")) for _ in range(2))
    arrivals = [(0, *RequestBuilder(loaded).choices(STEM[:14], sampled(5)))]
    engine = Engine(backend, 16, False, DraftModel(twin, tiny.CONTEXT, round_cost=0))
    assert bits(run(engine, arrivals)) == bits(run(Engine(backend, 16, False), arrivals))
    assert engine.scheduler.num_accepted == engine.scheduler.num_drafted > 1


def test_beams_a_grammar_and_a_draft_model_give_the_cpus_tokens(small_model):
    def answers(**options):
        with LLM(model, kv_dtype="f32", speculate=model, **options) as llm:
            beams = llm.beam_search(STEM[:3], 3, max_tokens=3)
            params = SamplingParams(max_tokens=2, temperature=0, regex="[0-9]{9}")
            return [x.token_ids for x in (*beams, *llm.generate([STEM[:3]], params))]

    model = small_model("llama-tied-biased", "float32")
    assert answers(**on_gpu()) == answers()


def test_a_closed_model_gives_its_memory_back_at_once(small_model):
    gc.disable()
    try:
        _, backend = load_on_gpu(small_model("gpt-oss", "mxfp4"))
        held = weakref.ref(backend._runner._buffers)
        del backend
        assert held() is None
    finally:
        gc.enable()


@pytest.fixture
def children_interpret(tmp_path, monkeypatch):
    """Gives workers and ranks the same interpreter as the tests have."""
    if gpu.INTERPRETED:
        code = 'import os\nif "LOCKSTEP_PARENT" in os.environ: import support.tensor_cores'
        (tmp_path / "sitecustomize.py").write_text(code)
        paths = [tmp_path, Path(__file__).parents[1]]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)), prepend=os.pathsep)


@pytest.mark.usefixtures("children_interpret")
def test_the_server_answers_from_a_worker_with_the_same_bits(small_model):
    model, flags = small_model("llama"), ["--device=cuda", "--kv-cache-size=1MiB", "--port=0"]
    with LLM(model, **on_gpu()) as llm:
        fingerprint, (expected,) = llm.fingerprint, llm.generate([STEM[:3]], sampled(2))
    with command.started(model, *flags, "--max-batch-tokens=2") as (server, url, banner):
        body = {"prompt": STEM[:3], "max_tokens": 2, "seed": 1, "logprobs": 0, "ignore_eos": True}
        answer = requests.post(f"{url}/v1/completions", json=body, timeout=PATIENCE).json()
        libraries = [part.path for part in psutil.Process(server.pid).memory_maps()]
    assert "Triton" in banner
    assert answer["system_fingerprint"] == fingerprint
    logprobs = np.float32(answer["choices"][0]["logprobs"]["token_logprobs"])
    assert logprobs.tobytes() == np.float32(expected.logprobs).tobytes()
    assert not [path for path in libraries if "libtorch" in path]  # the card is the worker's alone


def ranks():
    children = psutil.Process().children()
    return [child for child in children if "lockstep.loading.cuda_ranks" in child.cmdline()]


@needs_two
@pytest.mark.usefixtures("children_interpret")
def test_ranks_give_the_bits_of_one_listen_only_here_and_are_missed_when_they_die(
    small_model, tmp_path, monkeypatch
):
    def answers(llm):
        return bits([llm.fingerprint, llm.generate([STEM[:14]], sampled(4, prompt_logprobs=1))])

    model = small_model("qwen3-moe-sparser")  # a dense layer and experts, in uneven shares
    with LLM(model, **on_gpu()) as llm:
        expected = answers(llm)
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with LLM(model, **on_gpu(tp=2)) as llm:
        assert answers(llm) == expected
        assert not list(temporary.iterdir())  # which a kill would leave behind
        (rank,) = ranks()
        assert {x.laddr.ip for x in rank.net_connections()} == {"127.0.0.1"}
        rank.send_signal(signal.SIGKILL)
        with pytest.raises(GenerationError, match="rank 1 was ended by signal 9"):
            llm.generate("x")


@needs_two
@pytest.mark.usefixtures("children_interpret")
def test_ranks_give_the_cpus_bits_with_quantised_weights(small_model):
    def answers(**options):
        with LLM(small_model("granite-moe"), quantize="q8", kv_dtype="q8", **options) as llm:
            return bits([llm.fingerprint, llm.generate([STEM[:5]], sampled(2))])

    assert answers(**on_gpu(tp=2)) == answers()


@needs_two
def test_a_rank_that_cannot_load_says_why(small_model, monkeypatch):
    monkeypatch.setattr("lockstep.checkpoint.tensors.Tensors.digest", "another")
    with pytest.raises(ModelError, match=r"rank 1 failed: the files of .* have changed"):
        LLM(small_model("llama"), **on_gpu(tp=2))
    assert not ranks()
