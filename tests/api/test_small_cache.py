"""The size of the KV cache, which follows the free memory, gives the same result or an error."""

import pytest

from lockstep import LLM, GenerationError, RequestError, SamplingParams
from support import tiny
from support.batches import CHAT, COMPLETIONS, RESPONSES
from support.serving import frames, serve

SMALL = {"kv_cache_size": "40KiB"}
HELD = 64
NAMED = f"--max-context {HELD}"
ENDLESS = SamplingParams(ignore_eos=True, seed=1)


@pytest.fixture(scope="module")
def small(tiny_model):
    with LLM(tiny_model("llama"), **SMALL) as opened:
        assert opened.max_context == HELD
        yield opened


def test_an_answer_that_outgrows_the_cache_fails_alone(small, llm):
    short = SamplingParams(max_tokens=HELD - 3, ignore_eos=True, seed=1)
    with pytest.raises(GenerationError, match=NAMED) as failure:
        small.generate([[5, 6, 7]] * 2, [ENDLESS, short])
    assert failure.value.results == [None, *llm.generate([5, 6, 7], short)]
    for prompt, params in [([5] * HELD, ENDLESS), ([5] * 4, short)]:
        with pytest.raises(RequestError, match=NAMED):
            small.generate(prompt, params)


def test_an_answer_that_ends_in_time_is_the_same(small, llm):
    (whole,) = llm.generate([5, 6, 7], SamplingParams(max_tokens=HELD - 3, seed=1, ignore_eos=True))
    params = SamplingParams(stop=whole.text[-8:], seed=1, ignore_eos=True)
    (answer,) = small.generate([5, 6, 7], params)
    assert ([answer], len(answer.token_ids)) == (llm.generate([5, 6, 7], params), HELD - 3)


def test_a_context_that_was_asked_for_ends_an_answer(tiny_model):
    with LLM(tiny_model("llama"), max_context=HELD, **SMALL) as llm:
        assert llm.generate([5, 6, 7], ENDLESS)[0].finish_reason == "length"


def test_no_route_cuts_or_drops_anything_to_fit_the_cache(tiny_model):
    hello, endless = [{"role": "user", "content": "Hi"}], {"ignore_eos": True}
    history = [*hello, {"role": "assistant", "content": "x y " * HELD}, *hello]
    with serve(tiny_model("llama"), **SMALL) as server:
        server.says(*[9] * HELD)
        for reply in [
            server.post(CHAT, messages=hello, **endless),
            server.post(COMPLETIONS, prompt=[5] * (HELD - 4), **endless),
            server.post(RESPONSES, input="Hi", **endless),
            server.post(RESPONSES, input=history, truncation="auto", max_output_tokens=2),
            server.post("/generate", inputs="Hi"),
            server.put("/api", prompts=["Hi"], tokens_to_generate=HELD, beam_width=1),
        ]:
            assert (reply.status_code in (400, 422), NAMED in reply.text) == (True, True), (
                reply.text
            )
        assert server.put("/metadata").json()["max_length"] == tiny.CONTEXT
        *_, error, _ = frames(server.post(CHAT, messages=hello, stream=True, **endless))
        assert NAMED in error["error"]["message"]
