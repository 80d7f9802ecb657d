"""Images in chat completions, Responses and Messages, and in batches and recordings."""

import base64

import anthropic
import openai
import pytest
from PIL import Image

from lockstep import LLM, SamplingParams
from lockstep.tools.batch import answering
from support import auditing, batches
from support.batches import CHAT, RESPONSES
from support.serving import serve
from support.streams import ANY_PORT, ask, joined
from support.tiny_vision import asking, data_url, draw, saved

DATA, QUESTION = saved(draw()), "What is it?"
URL, OTHER = data_url(DATA), data_url(saved(draw(seed=1)))
SOURCE = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(DATA).decode()}
BLOCK = {"type": "image", "source": SOURCE}
OPTIONS = {"seed": 1, "return_token_ids": True, "ignore_eos": True}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def in_chat(url=URL):
    return [
        user({"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION})
    ]


def in_responses(url=URL):
    return [
        user({"type": "input_image", "image_url": url}, {"type": "input_text", "text": QUESTION})
    ]


@pytest.fixture(scope="module")
def _server(tiny_vlm):
    with serve(tiny_vlm("qwen3-vl"), request_memory="64MiB", stream_bind=ANY_PORT) as opened:
        yield opened


def test_each_dialect_gives_pythons_answer_and_counts_its_tokens(server, tiny_vlm):
    with LLM(tiny_vlm("qwen3-vl")) as llm:
        params = SamplingParams(max_tokens=16, seed=1, ignore_eos=True)
        (expected,) = llm.chat(asking(DATA, QUESTION), params)
    count, usual = len(expected.prompt_token_ids), {"model": "served/name", "extra_body": OPTIONS}
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none") as client:
        chat = client.chat.completions.create(messages=in_chat(), max_tokens=16, **usual)
        assert (chat.choices[0].token_ids, chat.usage.prompt_tokens) == (expected.token_ids, count)
        response = client.responses.create(input=in_responses(), max_output_tokens=16, **usual)
        assert response.token_ids == expected.token_ids
        assert client.responses.input_tokens.count(input=in_responses()).input_tokens == count
        (item,) = client.responses.input_items.list(response.id)
        assert item.content[0].image_url == URL
        after = client.responses.create(
            input="More", previous_response_id=response.id, max_output_tokens=16, **usual
        )
        assert after.usage.input_tokens_details.cached_tokens >= count // 16 * 16
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:
        messages = [user(BLOCK, {"type": "text", "text": QUESTION})]
        message = client.messages.create(messages=messages, max_tokens=16, **usual)
        assert message.token_ids == expected.token_ids
        assert (
            client.messages.count_tokens(model="served/name", messages=messages).input_tokens
            == count
        )
    assert (
        len(server.post("/chat_tokenize", messages=in_chat()).json()["tokenize_response"]) == count
    )
    assert joined(ask(server, in_chat(), params), "tokens") == expected.token_ids


def test_beam_search_is_refused(server):
    (refusal,) = ask(server, in_chat(), SamplingParams(max_tokens=4), beam_width=2)
    assert "beam search takes no images" in refusal.error


def test_a_tool_may_return_an_image(server):
    call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [BLOCK]}
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": [call]},
        user(result),
    ]
    message = server.post("/v1/messages", messages=messages, max_tokens=1, **OPTIONS).json()
    ids = message["prompt_token_ids"]
    items = [
        messages[0],
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "c",
            "output": in_responses()[0]["content"][:1],
        },
    ]
    response = server.post(RESPONSES, input=items, max_output_tokens=16, **OPTIONS).json()
    assert response["prompt_token_ids"] == ids
    assert ids.count(400) == 70


def test_no_address_is_fetched(server):
    address = server.url + "/health"
    by_address = {"type": "image", "source": {"type": "url", "url": address}}
    for refusal in [
        server.post(CHAT, messages=in_chat(address)),
        server.post(RESPONSES, input=in_responses(address)),
        server.post("/v1/messages", messages=[user(by_address)], max_tokens=1),
    ]:
        assert (refusal.status_code, "fetches nothing" in refusal.text) == (400, True)


def test_decoded_pixels_count_in_the_memory_budget(server):
    large = data_url(saved(Image.new("1", (3000, 3000))))
    refusal = server.post(CHAT, messages=in_chat(large))
    assert len(large) < 10_000
    assert (refusal.status_code, "--request-memory" in refusal.text) == (413, True)


def test_a_batch_is_audited_and_another_image_is_noticed(tiny_vlm, tmp_path):
    def write(url):
        lines = [
            batches.line("chat", CHAT, messages=in_chat(url), max_tokens=16, logprobs=True, seed=1),
            batches.line("response", RESPONSES, input=in_responses(), max_output_tokens=16),
        ]
        return batches.write(tmp_path / "in.jsonl", lines)

    auditing.batch(model := tiny_vlm("smolvlm"), write(URL), tmp_path / "out.jsonl")
    assert auditing.verdicts(auditing.audit(model, tmp_path)) == ["confirmed"] * 2
    write(OTHER)
    assert auditing.verdicts(auditing.audit(model, tmp_path)) == ["differs", "confirmed"]


def test_a_recording_holds_its_images(tiny_vlm, tmp_path):
    with serve(model := tiny_vlm("smolvlm"), record=str(tmp_path)) as server:
        assert server.post(CHAT, messages=in_chat(), max_tokens=8).ok
        assert server.post("/v1/messages", messages=[user(BLOCK)], max_tokens=8).ok
    assert auditing.verdicts(auditing.audit(model, tmp_path)) == ["confirmed"] * 2


def test_a_batch_holds_only_so_many_bytes_of_tiles(tiny_vlm, tmp_path, monkeypatch):
    limit, tile_bytes, counts = 150_000, 10 * 40 * 40 * 3, []
    monkeypatch.setattr(answering, "MAX_QUEUED_BYTES", limit)
    monkeypatch.setattr(
        answering.Service, "check_input_length", lambda x, _: counts.append(x.num_queued)
    )
    lines = [batches.line(str(id), CHAT, messages=in_chat(), max_tokens=30) for id in range(12)]
    source = batches.write(tmp_path / "in.jsonl", lines)
    assert auditing.batch(tiny_vlm("smolvlm"), source, tmp_path / "out.jsonl").num_errors == 0
    assert max(counts) <= limit // tile_bytes + 1


@pytest.mark.parametrize(
    ("limit", "value"),
    [("text.prompts.images.MAX_IMAGES", 1), ("api.images.MAX_PIXELS_IN_ALL", 83 * 59)],
)
def test_a_conversation_past_the_limits_can_be_shortened(server, monkeypatch, limit, value):
    monkeypatch.setattr(f"lockstep.{limit}", value)
    said, options = {"role": "assistant", "content": "A mill"}, OPTIONS | {"max_output_tokens": 1}
    items = [*in_responses(OTHER), said, *in_responses()]
    response = server.post(RESPONSES, input=items, truncation="auto", **options).json()
    last = server.post(RESPONSES, input=in_responses(), **options).json()
    assert response["prompt_token_ids"] == last["prompt_token_ids"]
    refusal = server.post("/v1/messages", messages=[user(BLOCK), said, user(BLOCK)])
    assert refusal.json()["error"]["message"].startswith("prompt is too long")
