"""The real clients, unchanged, against real models on a socket."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import openai
import pytest
import text_generation
from huggingface_hub import errors as hub_errors
from text_generation import errors as tgi_errors

from support import oracle, tiny
from support.serving import eventually, serve

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PROMPT = "The capital of France is"

# The SDK calls /v1/completions deprecated, and text-generation uses old parts of pydantic.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def sdk(smollm_server):
    with openai.OpenAI(base_url=smollm_server.url + "/v1", api_key="-", max_retries=0) as client:
        yield client


def test_openai_chats_whole_and_streamed(sdk, smollm_server):
    (model,) = sdk.models.list()
    assert sdk.models.retrieve(model.id) == model
    options = {"model": model.id, "messages": QUESTION, "temperature": 0, "n": 2}
    options |= {"logprobs": True, "top_logprobs": 2}
    whole = sdk.chat.completions.create(**options)
    with sdk.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        joined = stream.get_final_completion()
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())  # the SDK itself is lenient
    for answer in (whole, joined):
        assert answer.system_fingerprint == smollm_server.model.fingerprint
        assert [(c.message.role, c.finish_reason) for c in answer.choices] == [
            ("assistant", "stop")
        ] * 2
    assert "Paris" in whole.choices[0].message.content == joined.choices[1].message.content
    assert whole.choices[0].logprobs.content == joined.choices[0].logprobs.content
    assert whole.usage.total_tokens == joined.usage.total_tokens
    assert joined.usage.prompt_tokens_details.cached_tokens == 32
    assert whole.id.endswith(whole._request_id)


def test_openai_completes_and_scores(sdk):
    options = {"model": "served/name", "prompt": PROMPT, "max_tokens": 5, "seed": 1}
    options["extra_body"] = {"top_k": 1, "return_token_ids": True}
    answer = sdk.completions.create(**options, logprobs=2)
    openai.types.Completion.model_validate(answer.to_dict())
    (choice,) = answer.choices
    chunks = sdk.completions.create(**options, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
    assert choice.text.startswith(" Paris")
    ids = choice.prompt_token_ids + choice.token_ids
    scored = sdk.completions.create(model="", prompt=ids, max_tokens=0, echo=True, logprobs=0)
    assert scored.choices[0].logprobs.token_logprobs[-5:] == choice.logprobs.token_logprobs


def test_openai_raises_its_own_errors(tiny_model):
    with serve(tiny_model("llama"), api_key="k", max_queue=1) as server:

        def complete(key="k", **options):
            options = {"model": "", "prompt": "a", "temperature": 0} | options
            with openai.OpenAI(base_url=server.url + "/v1", api_key=key, max_retries=0) as client:
                return list(client.completions.create(**options))

        for error, cause, options in [
            (openai.AuthenticationError, "API key", {"key": "x"}),
            (openai.NotFoundError, "served/name", {"model": "x"}),
            (openai.BadRequestError, "context of 700", {"max_tokens": 700}),
            (openai.APIError, "not a distribution", {"stream": True}),
        ]:
            server.puppet.failing_prompt = server.ids("a")
            with pytest.raises(error, match=cause):
                complete(**options)
        server.puppet.allow(0)
        with ThreadPoolExecutor() as pool:
            pool.submit(complete, prompt="b")
            eventually(lambda: server.service.num_queued == 1)
            with pytest.raises(openai.RateLimitError):
                complete()
            server.puppet.allow(None)


def test_inference_client(smollm_server):
    client = huggingface_hub.InferenceClient(smollm_server.url, provider="hf-inference")
    assert client.health_check()
    info = client.get_endpoint_info()
    assert (info["max_total_tokens"], len(info["model_sha"])) == (8192, 40)

    options = {"max_new_tokens": 6, "return_full_text": False}
    text = client.text_generation(PROMPT, **options)
    assert text.startswith(" Paris")
    assert "".join(client.text_generation(PROMPT, stream=True, **options)) == text
    options["details"] = True
    answer = client.text_generation(PROMPT, decoder_input_details=True, top_n_tokens=2, **options)
    assert "".join(token.text for token in answer.details.prefill) == PROMPT
    assert [top[0] for top in answer.details.top_tokens] == answer.details.tokens
    *_, last = client.text_generation(PROMPT, stream=True, **options)
    assert (last.generated_text, last.details.finish_reason) == (text, "length")

    reply = client.chat_completion(QUESTION, temperature=0).choices[0].message.content
    chunks = client.chat_completion(QUESTION, temperature=0, stream=True)
    assert "Paris" in reply == "".join(chunk.choices[0].delta.content for chunk in chunks)

    for stream in (False, True):
        with pytest.raises(hub_errors.ValidationError, match="must be <= 8192"):
            list(client.text_generation(PROMPT, max_new_tokens=9000, stream=stream))


def test_text_generation(smollm_server):
    client = text_generation.Client(smollm_server.url, timeout=60)
    answer = client.generate(PROMPT, stop_sequences=["Paris"], decoder_input_details=True)
    assert (answer.generated_text, answer.details.finish_reason) == (" Paris", "stop_sequence")
    assert answer.details.prefill[0].logprob is None

    sampled = client.generate(PROMPT, do_sample=True, best_of=2, top_n_tokens=2, max_new_tokens=8)
    assert len(sampled.details.best_of_sequences) == 1
    options = {"do_sample": True, "seed": sampled.details.seed, "max_new_tokens": 8}
    frames = list(client.generate_stream(PROMPT, **options))
    assert [frame.token for frame in frames] == sampled.details.tokens
    assert frames[-1].generated_text == sampled.generated_text

    reply = client.chat(QUESTION, temperature=0).choices[0].message.content
    chunks = client.chat(QUESTION, temperature=0, stream=True)
    assert "Paris" in reply == "".join(chunk.choices[0].delta.content for chunk in chunks)

    with pytest.raises(tgi_errors.ValidationError, match="`watermark` is not supported"):
        client.generate(PROMPT, watermark=True)
    with pytest.raises(tgi_errors.ValidationError, match="must be <= 8192"):
        list(client.generate_stream(PROMPT, max_new_tokens=9000))
    # Its chat stream never looks at the status, and trips over any error frame.
    with pytest.raises(AttributeError) as caught:
        list(client.chat(QUESTION, max_tokens=9000, stream=True))
    assert "max_tokens of 9000" in caught.value.__context__.errors()[0]["input"]["error"]


def test_four_identical_requests_at_once_to_gpt_neox_get_identical_bodies():
    prompt = tiny.PROSE[:200]
    parameters = {"max_new_tokens": 10, "details": True, "decoder_input_details": True}
    with serve(oracle.PYTHIA) as server:
        barrier = threading.Barrier(4)

        def raw_body(_):
            barrier.wait()
            return server.post("/generate", inputs=prompt, parameters=parameters).content

        async def as_tgis_load_test():
            client = text_generation.AsyncClient(server.url, timeout=60)
            calls = [
                client.generate(prompt[1:], max_new_tokens=10, decoder_input_details=True)
                for _ in range(4)
            ]
            return await asyncio.gather(*calls)

        with ThreadPoolExecutor(4) as pool:
            bodies = list(pool.map(raw_body, range(4)))
        answers = asyncio.run(as_tgis_load_test())
    assert bodies == [bodies[0]] * 4
    assert b'"generated_tokens":10' in bodies[0]
    assert answers == [answers[0]] * 4
    assert len(answers[0].details.prefill) > 32
