"""`setup_model`, called as gpt-oss's server calls its back ends."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep import LLM, GenerationError, OptionError, RequestError, SamplingParams
from lockstep.backends.cpu.backend import CpuBackend
from lockstep.integrations.gpt_oss import setup_model
from support import tiny


@pytest.fixture
def computed(monkeypatch):
    """For each step, the tokens up to each of its rows."""
    steps, run = [], CpuBackend.run

    def counting(backend, plan):
        steps.append([(*s.tokens[: p + 1],) for s in plan.segments for p in range(s.start, s.stop)])
        return run(backend, plan)

    monkeypatch.setattr(CpuBackend, "run", counting)
    return steps


def expected(llm, prompts, count, **options):
    params = SamplingParams(max_tokens=count, ignore_eos=True, **{"temperature": 0} | options)
    return [result.token_ids for result in llm.generate(prompts, params)]


def interleave(infer_next_token, prompts, count, temperature=0.0):
    """Asks by turns, in a random order. As that server does, it appends to each request's list."""
    sequences = [list(prompt) for prompt in prompts]
    draw, indices = random.Random(0), range(len(prompts))
    for index in [index for _ in range(count) for index in draw.sample(indices, len(prompts))]:
        tokens, is_new = sequences[index], len(sequences[index]) == len(prompts[index])
        tokens.append(infer_next_token(tokens, temperature=temperature, new_request=is_new))
    return [tokens[-count:] for tokens in sequences]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_interleaved_requests_compute_each_token_once(tiny_model, llm, computed, prefix_cache):
    prompts = [tiny.token_ids(seed, length) for seed, length in enumerate([1, 16, 16, 45])]
    wanted = expected(llm, prompts, 40)
    infer = setup_model(tiny_model("llama"), max_batch_tokens=20, prefix_cache=prefix_cache)
    computed.clear()
    assert interleave(infer, prompts, 40) == wanted
    rows = [row for step in computed for row in step]
    assert len(set(rows)) == len(rows)
    assert max(map(len, computed)) == 20
    assert len(computed) < 2 * 40  # they share steps


def test_gpt_oss_itself_gives_the_tokens_of_generate(tiny_model):
    folder, prompts = tiny_model(tiny.MXFP4), [tiny.token_ids(n, n) for n in (5, 120, 300)]
    with LLM(folder) as llm:
        assert interleave(setup_model(folder), prompts, 20) == expected(llm, prompts, 20)


def test_a_twin_and_a_next_turn_start_from_the_cache(tiny_model, llm, computed):
    prompt, infer = tiny.token_ids(0, 70), setup_model(tiny_model("llama"))
    (answer,) = expected(llm, [prompt], 30)
    longer = prompt + answer + tiny.token_ids(1, 9)
    wanted = expected(llm, [longer], 1)
    computed.clear()
    assert interleave(infer, [prompt, prompt], 30) == [answer, answer]
    assert sum(len(row) <= 70 for step in computed for row in step) == 70 + 70 % 16
    computed.clear()
    assert [[infer(longer)]] == wanted
    (step,) = computed  # the twins go on in it too
    assert [len(row) for row in step[2:]] == [*range(97, 110)]


def test_an_answer_that_gets_no_more_calls_is_dropped(tiny_model, llm, computed):
    prompts, infer = [[5], [6]], setup_model(tiny_model("llama"))
    wanted = expected(llm, prompts, 100)
    computed.clear()
    first = infer(prompts[0])
    assert interleave(infer, prompts[1:], 100) == wanted[1:]
    assert sum(len(step) == 2 for step in computed) <= 4
    assert [first, infer([5, first])] == wanted[0][:2]


def test_a_cache_too_small_for_all_changes_no_token(tiny_model, llm):
    prompts = [tiny.token_ids(seed, 30) for seed in range(4)]
    infer = setup_model(tiny_model("llama"), kv_cache_size="48KiB")
    with pytest.raises(RequestError, match=r"the KV cache holds only (64|80|96) tokens"):
        infer([5] * 100)
    assert interleave(infer, prompts, 30) == expected(llm, prompts, 30)


def test_threads_may_share_it_and_a_seed_gives_the_samples_of_generate(tiny_model, llm):
    prompts = [tiny.token_ids(seed, 20) for seed in range(3)]
    infer = setup_model(tiny_model("llama"), seed=7)
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda x: interleave(infer, [x], 30, 0.9)[0], prompts))
    assert answers == expected(llm, prompts, 30, temperature=0.9, seed=7)


def test_with_no_seed_samples_differ(tiny_model):
    first, second = interleave(setup_model(tiny_model("llama")), [[5], [5]], 30, 2.0)
    assert first != second


def test_bad_calls_are_refused_and_disturb_nothing(tiny_model, llm):
    infer = setup_model(tiny_model("llama"), max_context=8)
    first = infer([5, 6])
    for tokens, temperature, cause in [
        ([], 0, "the prompt is empty"),
        ([5, 6, tiny.VOCAB_SIZE], 0, "not 405"),
        ([5, 6, 2**40], 0, "from 0 to 404"),
        ([5, None], 0, "not None"),
        (None, 0, "must be a list"),
        (b"abc", 0, "must be a list"),
        ([5] * 8, 0, "do not fit the context of 8"),
        ([5, 6, first], -1, "temperature must be"),
    ]:
        with pytest.raises(RequestError, match=cause):
            infer(tokens, temperature)
    assert [[first, infer([5, 6, first])]] == expected(llm, [[5, 6]], 2)
    with pytest.raises(OptionError, match="leave out speculate"):
        setup_model(tiny_model("llama"), speculate="ngram")


def test_a_nan_is_an_error_and_no_token(model_copy):
    tiny.edit_weights(model_copy, lambda x: x["model.embed_tokens.weight"][6].fill_(float("nan")))
    with pytest.raises(GenerationError, match="NaN"):
        setup_model(model_copy)([5, 6])
