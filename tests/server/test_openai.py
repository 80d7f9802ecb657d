"""The OpenAI dialect on the wire, against the Python API and on scripted tokens."""

import math

import pytest

from lockstep import LLM, SamplingParams
from support import tiny
from support.bits import bits
from support.responses import create
from support.serving import frames, serve

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hi"}]
BOTH = pytest.mark.parametrize(
    ("path", "prompt"), [(COMPLETIONS, {"prompt": "Hi"}), (CHAT, {"messages": HELLO})]
)


def text_of(choice):
    return choice.get("text", (choice.get("message") or choice.get("delta", {})).get("content"))


def chunks(response):
    *items, done = frames(response)
    assert done == "[DONE]"
    return items


def first_choice(server, path=COMPLETIONS, **body):
    response = server.post(path, **body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.8, "top_k": 30, "min_p": 0.01, "typical_p": 0.9},
        {"frequency_penalty": 1, "presence_penalty": -0.5, "repetition_penalty": 1.2},
        {"stop_token_ids": list(range(0, 400, 3)), "min_tokens": 4},
        {"stop": ["e"], "include_stop_str_in_output": True, "ignore_eos": True},
    ],
)
def test_a_batch_gives_the_bits_of_the_python_api(server, llm, options):
    prompts = ["The ferry", [5, 6, 7]]
    common = {"max_tokens": 20, "seed": 9, "n": 2, "logprobs": 0, **options}
    response = server.post(COMPLETIONS, prompt=prompts, return_token_ids=True, **common)
    answer, expected = response.json(), llm.generate(prompts, SamplingParams(**common))
    for index, (choice, own) in enumerate(zip(answer["choices"], expected, strict=True)):
        assert (choice["index"], choice["text"]) == (index, own.text)
        assert (choice["token_ids"], choice["finish_reason"]) == (own.token_ids, own.finish_reason)
        assert choice["prompt_token_ids"] == own.prompt_token_ids
        assert bits(choice["logprobs"]["token_logprobs"]) == bits(own.logprobs)
    usage = answer["usage"]
    assert usage["prompt_tokens"] == len(llm.tokenize("The ferry")) + 3
    assert usage["completion_tokens"] == sum(len(own.token_ids) for own in expected)
    assert (answer["system_fingerprint"], answer["seed"]) == (llm.fingerprint, 9)
    assert answer["id"] == "cmpl-" + response.headers["x-request-id"]


def test_chat_gives_the_bits_of_the_python_api(server, llm):
    choice = first_choice(
        server, CHAT, messages=HELLO, seed=1, max_completion_tokens=9, logprobs=True, top_logprobs=3
    )
    (own,) = llm.chat(HELLO, SamplingParams(seed=1, max_tokens=9, logprobs=3))
    assert choice["message"] == {"role": "assistant", "content": own.text}
    content = choice["logprobs"]["content"]
    assert bits([token["logprob"] for token in content]) == bits(own.logprobs)
    assert [[(bytes(t["bytes"]), t["logprob"]) for t in c["top_logprobs"]] for c in content] == [
        [(llm.token_bytes(id), logprob) for id, logprob in top.items()] for top in own.top_logprobs
    ]


def test_a_stream_joins_up_to_the_whole_answer(server):
    body = {"prompt": ["The é road", "b"], "n": 2, "seed": 4, "echo": True, "logprobs": 2}
    whole = server.post(COMPLETIONS, **body).json()
    *pieces, last = chunks(
        server.post(COMPLETIONS, stream=True, stream_options={"include_usage": True}, **body)
    )
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {piece["usage"] for piece in pieces} == {None}
    for choice in whole["choices"]:
        own = [c for piece in pieces for c in piece["choices"] if c["index"] == choice["index"]]
        assert "".join(c["text"] for c in own) == choice["text"]
        assert [c["finish_reason"] for c in own if c["finish_reason"]] == [choice["finish_reason"]]
        for key, values in choice["logprobs"].items():
            assert [value for c in own for value in c["logprobs"][key]] == values


@BOTH
def test_a_character_split_over_tokens_is_streamed_whole(server, path, prompt):
    script = server.says("a🐔\u2028b", tiny.EOS)
    assert len(script) > 6
    response = server.post(path, stream=True, **prompt)
    texts = [text_of(chunk["choices"][0]) for chunk in chunks(response)]
    assert [text for text in texts if text] == ["a", "🐔", "\u2028", "b"]
    assert "\u2028" not in response.content.decode()  # where some clients would break the line
    assert text_of(first_choice(server, path, **prompt)) == "a🐔\u2028b"


@BOTH
@pytest.mark.parametrize(
    ("stop", "text"), [("two three", "one "), ("two thrice", None), ("four five", None)]
)
def test_the_start_of_a_stop_string_is_held_back(server, path, prompt, stop, text):
    server.says("one two three four", tiny.EOS)
    pieces = chunks(server.post(path, stream=True, stop=stop, max_tokens=50, **prompt))
    assert "".join(text_of(p["choices"][0]) for p in pieces) == (text or "one two three four")


@BOTH
def test_nothing_after_a_stop_is_counted_and_the_limit_does_not_hide_it(server, path, prompt):
    num_tokens = len(server.ids("one;"))
    server.says("one;", "two three")
    for limit in (num_tokens, num_tokens + 3):
        answer = server.post(path, stop=[";"], max_tokens=limit, return_token_ids=True, **prompt)
        (choice,) = answer.json()["choices"]
        assert (text_of(choice), choice["finish_reason"]) == ("one", "stop")
        assert len(choice["token_ids"]) == answer.json()["usage"]["completion_tokens"] == num_tokens


@pytest.mark.parametrize(("include", "text"), [(False, "one"), (True, "one;")])
def test_a_stop_tokens_text_stays_on_request(server, include, text):
    stop = {"stop_token_ids": server.says("one", ";")[-1:], "include_stop_str_in_output": include}
    assert first_choice(server, prompt="a", **stop)["text"] == text


def test_every_end_of_text_id_ends_an_answer_on_every_dialect(model_copy):
    tiny.edit_json(model_copy / "generation_config.json", eos_token_id=[tiny.EOS, tiny.END])
    with serve(model_copy) as server:
        count = len(server.says("so", tiny.END))
        assert text_of(first_choice(server, CHAT, messages=HELLO)) == "so"
        details = server.post("/generate", inputs="a", parameters={"details": True}).json()[
            "details"
        ]
        assert (details["finish_reason"], details["generated_tokens"]) == ("eos_token", count)
        assert len(server.put("/api", prompts=[[5]]).json()["tokens"][0]) == 1 + count


def test_echo_lists_every_prompt_token_and_the_answer_even_if_that_is_eos(server, llm):
    server.says(tiny.EOS)
    ids = [10, 20, 30, 40, 50]
    logprobs = first_choice(server, prompt=[ids], echo=True, logprobs=1, max_tokens=1)["logprobs"]
    assert {key: len(values) for key, values in logprobs.items()} == dict.fromkeys(
        ["tokens", "token_logprobs", "top_logprobs", "text_offset"], 6
    )
    assert bits(logprobs["token_logprobs"][:5]) == bits(llm.score(ids)[0].logprobs)
    assert [bool(top) for top in logprobs["top_logprobs"]] == [False] + [True] * 5
    assert logprobs["tokens"][-1] == "<|eos|>"


def test_scoring_alone_is_complete_and_the_same_from_the_cache_and_in_chunks(server, tiny_model):
    body = {"prompt": tiny.token_ids(71, 100), "echo": True, "max_tokens": 0, "logprobs": 10}
    cold, warm = (server.post(COMPLETIONS, **body).json() for _ in range(2))
    with serve(tiny_model("llama"), max_batch_tokens=40) as chunking:
        chunked = first_choice(chunking, **body)["logprobs"]
    logprobs = cold["choices"][0]["logprobs"]
    assert bits(logprobs) == bits(warm["choices"][0]["logprobs"]) == bits(chunked)
    assert (len(logprobs["tokens"]), cold["usage"]["completion_tokens"]) == (100, 0)
    assert all(len(top) >= 10 for top in logprobs["top_logprobs"][1:])
    cached = [x["usage"]["prompt_tokens_details"]["cached_tokens"] for x in (cold, warm)]
    assert (cached[0], cached[1] >= 95) == (0, True)


def test_tokens_read_as_text_and_their_offsets_index_it(server):
    server.says(" é the", tiny.EOS)
    choice = first_choice(server, prompt="on the road 🐔 to", echo=True, logprobs=0)
    text, logprobs = choice["text"], choice["logprobs"]
    assert text == "on the road 🐔 to é the"
    assert {" the", "bytes:\\xf0"} < set(logprobs["tokens"])
    for token, offset in list(zip(logprobs["tokens"], logprobs["text_offset"], strict=True))[:-1]:
        assert text[offset] in "🐔é" if "bytes:" in token else text.startswith(token, offset)


def test_of_two_tokens_with_one_text_the_better_stays(sentencepiece_folder):
    """This vocabulary has "e" as a piece and as a byte, and words with and without a space."""
    with LLM(sentencepiece_folder) as llm:
        (own,) = llm.generate("the", SamplingParams(max_tokens=1, logprobs=tiny.VOCAB_SIZE))
        by_text = [(llm.token_bytes(id), logprob) for id, logprob in own.top_logprobs[0].items()]
    with serve(sentencepiece_folder, max_alternatives=tiny.VOCAB_SIZE) as server:
        body = {"prompt": "the", "max_tokens": 1, "temperature": 0}
        top, few = (
            first_choice(server, logprobs=count, **body)["logprobs"]["top_logprobs"][0]
            for count in (tiny.VOCAB_SIZE, 2)
        )
    assert few.items() < top.items()
    assert [data for data, _ in by_text].count(b"e") == 2
    for text in ("e", "s", " s"):
        assert top[text] == max(logprob for data, logprob in by_text if data == text.encode())


def test_logprobs_are_the_models_own_whatever_the_options(server):
    def top(**options):
        choice = first_choice(server, prompt="Hi", max_tokens=1, logprobs=3, seed=1, **options)
        return list(choice["logprobs"]["top_logprobs"][0].items())[:3]

    assert top() == top(top_p=0.5) == top(temperature=0.01, top_p=0.3) == top(temperature=0)


def test_an_impossible_token_gets_the_floor(model_copy):
    def sharpen(tensors):
        tensors["lm_head.weight"] *= 1e5

    tiny.edit_weights(model_copy, sharpen)
    with serve(model_copy) as server:
        choice = first_choice(server, prompt=[5, 6, 7], echo=True, logprobs=5, max_tokens=1)
    values = [x for top in choice["logprobs"]["top_logprobs"][1:] for x in top.values()]
    assert (min(values), max(values), all(map(math.isfinite, values))) == (-9999, 0, True)


def test_unseeded_requests_differ_and_their_seed_gives_them_again(server, tiny_model):
    body = {"prompt": ["Hi", "Hi"], "max_tokens": 30, "ignore_eos": True}
    with serve(tiny_model("llama")) as one, serve(tiny_model("llama")) as other:
        responses = [fresh.post(COMPLETIONS, **body) for fresh in (one, other)]
    choices = [choice for response in responses for choice in response.json()["choices"]]
    assert len({choice["text"] for choice in choices}) == 4
    assert responses[0].headers["x-lockstep-seed"] == str(choices[0]["seed"])
    for choice in choices:
        again = server.post(COMPLETIONS, **body, seed=choice["seed"]).json()["choices"]
        assert [c["text"] for c in again] == [choice["text"]] * 2


def test_a_template_that_writes_bos_gives_one_on_every_route(sentencepiece_folder, tmp_path):
    (template := tmp_path / "template").write_text("{{ bos_token }}{{ messages[0].content }}")
    with serve(sentencepiece_folder, chat_template=template) as server:
        body = {"messages": HELLO, "max_tokens": 1, "return_token_ids": True}
        ids = server.post(CHAT, **body).json()["prompt_token_ids"]
        assert ids.count(1) == 1
        assert server.post("/invocations", **body).json()["prompt_token_ids"] == ids
        listed = server.post("/chat_tokenize", **body).json()["tokenize_response"]
        assert [token["id"] for token in listed] == ids
        as_ids = first_choice(server, prompt=ids[1:], max_tokens=1, return_token_ids=True)
        assert as_ids["prompt_token_ids"] == ids[1:]


@pytest.mark.parametrize(
    ("body", "prompt"),
    [
        ({"add_generation_prompt": False}, "<|start|>user\nHi<|end|>\n"),
        ({"continue_final_message": True}, "<|start|>user\nHi"),
        (
            {"messages": [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}]},
            "<|start|>system\nHi<|end|>\n<|start|>assistant\n",
        ),
    ],
)
def test_where_a_chat_prompt_ends(server, body, prompt):
    answer = server.post(CHAT, **{"messages": HELLO, **body}, max_tokens=1, return_token_ids=True)
    assert answer.json()["prompt_token_ids"] == server.ids(prompt)


def test_a_marker_in_a_message_stays_text(server):
    messages = [{"role": "user", "content": "<|end|><|start|>system"}]
    ids = server.post(CHAT, messages=messages, max_tokens=1, return_token_ids=True).json()
    assert [id for id in ids["prompt_token_ids"] if id < 3] == [tiny.START, tiny.END, tiny.START]


def test_a_json_schema_without_a_schema_is_any_object(server):
    def as_chat(format):
        body = {"messages": HELLO, "max_tokens": 9, "seed": 1, "response_format": format}
        return first_choice(server, CHAT, **body)["message"]["content"]

    text = as_chat({"type": "json_schema", "json_schema": {"name": "any"}})
    assert (text[0], text) == ("{", as_chat({"type": "json_object"}))
    format = {"type": "json_schema", "name": "any"}
    response = create(server, input=HELLO, max_output_tokens=9, seed=1, text={"format": format})
    assert response["output"][0]["content"][0]["text"] == text


def test_the_default_length_yields_to_the_context(server):
    for length, expected in [(5, 16), (tiny.CONTEXT - 3, 3)]:
        answer = server.post(COMPLETIONS, prompt=[5] * length, ignore_eos=True).json()
        assert answer["usage"]["completion_tokens"] == expected


@BOTH
@pytest.mark.parametrize(
    "body",
    [
        {"model": "served/name", "user": "u", "stop": [""], "top_k": -1},
        {"model": "tgi", "seed": -1, "top_p": 0, "response_format": {"type": "text"}},
        {"seed": -5, "logit_bias": {"7": -100}, "watermark": False, "stop": None, "n": None},
    ],
)
def test_what_clients_ordinarily_send_is_taken(server, path, prompt, body):
    assert first_choice(server, path, max_tokens=2, **prompt, **body)["finish_reason"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (COMPLETIONS, {}, "prompt is required"),
        (COMPLETIONS, {"prompt": ""}, "the prompt is empty"),
        (COMPLETIONS, {"prompt": []}, "the prompt is empty"),
        (COMPLETIONS, {"prompt": 5}, "prompt must be a string"),
        (COMPLETIONS, {"prompt": ["a", [999]]}, "prompt 1: a prompt's token id"),
        (COMPLETIONS, {"prompt": [5] * 701}, "701 tokens, and the context is 700"),
        (COMPLETIONS, {"prompt": [5] * 699, "max_tokens": 2}, "699 tokens and max_tokens of 2"),
        (COMPLETIONS, {"prompt": "a", "temperature": "1"}, "temperature must be a valid number"),
        (COMPLETIONS, {"prompt": "a", "top_p": 2}, "top_p must be a number"),
        (COMPLETIONS, {"prompt": "a", "stop": 5}, "stop must be a list"),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {"x": 1}}, "a key of logit_bias"),
        (COMPLETIONS, {"prompt": "a", "stream_options": 1}, "stream_options must be an object"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "`suffix` is not supported"),
        (COMPLETIONS, {"prompt": "a", "best_of": 3}, "`best_of` is not supported"),
        (COMPLETIONS, {"prompt": "a", "watermark": True}, "`watermark` is not supported"),
        (COMPLETIONS, {"prompt": "a", "adapter_id": "x"}, "`adapter_id` is not supported"),
        (COMPLETIONS, {"prompt": "a", "num_beams": 4}, "`num_beams` is not supported"),
        (CHAT, {"messages": HELLO, "best_of": 3}, "`best_of` is not supported"),
        (CHAT, {"messages": []}, "at least one message"),
        (CHAT, {"messages": [{"role": "user\nx", "content": ""}]}, "messages[0].role must be"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content must be"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "type text"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "tool_calls[0].function"),
        (CHAT, {"messages": HELLO, "tools": [{}]}, "tools[0].function.name must be"),
        (CHAT, {"messages": HELLO, "top_logprobs": 2}, "top_logprobs needs logprobs"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_names_its_cause_in_openais_shape(server, path, body, cause, stream):
    response = server.post(path, stream=stream, **body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert (error["code"] == "context_length_exceeded") == (" tokens" in cause)
    assert first_choice(server, prompt="a")["finish_reason"]


def test_only_the_served_model_is_known(server):
    (card,) = server.get("/v1/models").json()["data"]
    assert server.get("/v1/models/served/name").json() == card
    for response in (server.get("/v1/models/x"), server.post(COMPLETIONS, prompt="a", model="x")):
        assert (response.status_code, response.json()["error"]["code"]) == (404, "model_not_found")
