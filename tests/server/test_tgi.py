"""The TGI dialect on the wire."""

import math

import pytest
import torch
from transformers import generation

from lockstep import LLM, SamplingParams
from support import oracle, tiny
from support.bits import bits
from support.oracle import ROUNDING
from support.serving import frames, serve


def generate(server, inputs="The ferry", **parameters):
    response = server.post("/generate", inputs=inputs, parameters={"details": True, **parameters})
    assert response.status_code == 200, response.text
    return response.json()


def stream(server, inputs="The ferry", **parameters):
    return frames(server.post("/generate_stream", inputs=inputs, parameters=parameters))


def test_a_greedy_answer_with_all_its_details(server, llm):
    answer = generate(server, max_new_tokens=8, decoder_input_details=True, top_n_tokens=2)
    params = SamplingParams(temperature=0, max_tokens=8, logprobs=2, prompt_logprobs=0)
    (own,) = llm.generate("The ferry", params)
    details = answer["details"]
    assert answer["generated_text"] == own.text
    assert [details[k] for k in ("finish_reason", "generated_tokens", "seed")] == [
        "length",
        8,
        None,
    ]
    assert "best_of_sequences" not in details
    assert bits([t["logprob"] for t in details["tokens"]]) == bits(own.logprobs)
    assert [
        {t["id"]: t["logprob"] for t in top} for top in details["top_tokens"]
    ] == own.top_logprobs
    assert bits([t["logprob"] for t in details["prefill"]]) == bits(own.prompt_scores.logprobs)
    assert "".join(token["text"] for token in details["prefill"]) == "The ferry"
    assert details["prefill"][0].keys() == {"id", "text", "logprob"}


def test_what_is_not_asked_for_is_left_out(server):
    assert generate(server, max_new_tokens=1, details=False).keys() == {"generated_text"}
    details = generate(server, max_new_tokens=1)["details"]
    assert (details["prefill"], "top_tokens" in details) == ([], False)


@pytest.mark.parametrize(
    ("parameters", "processors"),
    [
        ({"repetition_penalty": 1.5}, [generation.RepetitionPenaltyLogitsProcessor(1.5)]),
        ({"temperature": 0.5}, [generation.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [generation.TopKLogitsWarper(3)]),
        ({"typical_p": 0.2}, [generation.TypicalLogitsWarper(0.2)]),
        (
            {"temperature": 0.3, "top_k": 50, "top_p": 0.7},
            [
                generation.TemperatureLogitsWarper(0.3),
                generation.TopKLogitsWarper(50),
                generation.TopPLogitsWarper(0.7),
            ],
        ),
        (
            {"frequency_penalty": 2.0, "do_sample": True},
            [lambda ids, x: x - 2.0 * ids[0].bincount(minlength=tiny.VOCAB_SIZE) / ids.numel()],
        ),
    ],
)
def test_logprobs_come_after_the_warpers(tiny_model, parameters, processors):
    with serve(
        tiny_model("llama"), activations="f32", kv_dtype="f32", max_alternatives=tiny.VOCAB_SIZE
    ) as server:
        ids = server.ids(prompt := "the the ferry the")
        details = generate(
            server, prompt, max_new_tokens=6, top_n_tokens=tiny.VOCAB_SIZE, seed=2, **parameters
        )["details"]
    model = oracle.load(tiny_model("llama"))
    for token, top in zip(details["tokens"], details["top_tokens"], strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[:, -1]
        for processor in processors:
            logits = processor(torch.tensor([ids]), logits)
        expected = {i: x for i, x in enumerate(logits[0].log_softmax(-1).tolist()) if x > -math.inf}
        tolerance = ROUNDING / parameters.get("temperature", 1)
        assert {t["id"]: t["logprob"] for t in top} == pytest.approx(expected, abs=tolerance)
        assert token["logprob"] in [t["logprob"] for t in top if t["id"] == token["id"]]
        ids.append(token["id"])


@pytest.mark.parametrize(
    ("parameters", "is_sampled"),
    [
        ({}, False),
        ({"temperature": 1.0, "seed": 5, "repetition_penalty": 1.1}, False),
        *(({key: 0.5}, True) for key in ("temperature", "top_p", "typical_p")),
        ({"top_k": 5}, True),
        ({"do_sample": True}, True),
    ],
)
def test_what_turns_sampling_on_and_that_its_seed_is_reported(server, parameters, is_sampled):
    answer = generate(server, max_new_tokens=20, **parameters)
    seed = answer["details"]["seed"]
    assert (seed is not None) == is_sampled
    assert generate(server, max_new_tokens=20, **parameters | {"seed": seed}) == answer


def test_no_parameters_at_all_means_sampling(server):
    assert len({server.post("/generate", inputs="a").text for _ in range(3)}) > 1


def test_a_models_own_sampling_defaults_count_for_openai_alone(model_copy, server):
    tiny.edit_json(model_copy / "generation_config.json", top_k=1, repetition_penalty=2, min_p=1)

    def answers(of):
        return [
            generate(of, do_sample=True, seed=1, max_new_tokens=9),
            of.put("/api", prompts=["a"], random_seed=1, tokens_to_generate=9).json(),
            of.post("/v1/completions", prompt="a", seed=1).json()["choices"],
        ]

    with serve(model_copy) as other:
        same = [a == b for a, b in zip(answers(server), answers(other), strict=True)]
    assert same == [True, True, False]


def test_best_of_takes_a_temperature_of_1_and_is_then_greedy(server):
    greedy = generate(server, max_new_tokens=5)
    answer = generate(server, best_of=2, temperature=1.0, max_new_tokens=5)
    (other,) = answer["details"].pop("best_of_sequences")
    assert (answer, other["generated_text"]) == (greedy, greedy["generated_text"])


def test_best_of_returns_the_winner_and_lists_the_losers_with_their_seeds(server):
    answer = generate(server, best_of=3, do_sample=True, max_new_tokens=9)
    others = answer["details"].pop("best_of_sequences")
    sequences = [answer["details"] | {"generated_text": answer["generated_text"]}, *others]
    means = [sum(t["logprob"] for t in s["tokens"]) / len(s["tokens"]) for s in sequences]
    assert (len(set(means)), max(means)) == (3, means[0])
    for sequence in sequences:
        alone = generate(server, do_sample=True, max_new_tokens=9, seed=sequence["seed"])
        assert alone["details"] | {"generated_text": alone["generated_text"]} == sequence


@pytest.mark.parametrize(
    ("parameters", "text", "reason"),
    [
        ({}, "on the road", "eos_token"),
        ({"max_new_tokens": "all"}, "on the road", "length"),  # EOS as the last token allowed
        ({"stop": [" the"]}, "on the", "stop_sequence"),
        ({"stop": ["n t"]}, "on t", "stop_sequence"),
        ({"stop": ["<|end|>"]}, "on the", "stop_sequence"),
    ],
)
def test_how_an_answer_ends(server, parameters, text, reason):
    count = len(server.says("on the", tiny.END, " road", tiny.EOS))
    parameters = {key: count if value == "all" else value for key, value in parameters.items()}
    answer = generate(server, **parameters)
    tokens = answer["details"]["tokens"]
    assert (answer["generated_text"], answer["details"]["finish_reason"]) == (text, reason)
    assert "".join(token["text"] for token in tokens if not token["special"]) == text
    assert [frame["token"] for frame in stream(server, **parameters)] == tokens


def test_a_stream_has_a_frame_for_each_token_and_the_summary_in_the_last(server):
    count = len(server.says("a🐔", tiny.EOS))
    *early, last = stream(server, details=True, return_full_text=True, top_n_tokens=1)
    assert [frame["index"] for frame in [*early, last]] == list(range(1, count + 1))
    assert [frame["token"]["text"] for frame in early] == ["a", "", "", "", "🐔"]
    assert {(frame["generated_text"], frame["details"]) for frame in early} == {(None, None)}
    assert (last["token"]["text"], last["token"]["special"]) == ("<|eos|>", True)
    assert (last["generated_text"], len(last["top_tokens"])) == ("The ferrya🐔", 1)
    assert last["details"] == {
        "finish_reason": "eos_token",
        "generated_tokens": count,
        "seed": None,
        "input_length": len(server.ids("The ferry")),
    }


@pytest.mark.parametrize("path", ["/", "/invocations"])
def test_the_root_answers_with_a_list_and_the_prompt(server, path):
    server.says("b", tiny.EOS)
    assert server.post(path, inputs="a").json() == [{"generated_text": "ab"}]
    bare = {"return_full_text": False}
    assert server.post(path, inputs="a", parameters=bare).json() == [{"generated_text": "b"}]
    assert frames(server.post(path, inputs="a", stream=True))[-1]["generated_text"] == "ab"


def test_invocations_also_takes_both_kinds_of_completion(server):
    messages = [{"role": "user", "content": "a"}]
    bodies = [{"prompt": "a"}, {"messages": messages, "max_tokens": 1}]
    kinds = [server.post("/invocations", **body).json()["object"] for body in bodies]
    assert kinds == ["text_completion", "chat.completion"]
    assert server.post("/invocations").json()["error_type"] == "validation"


def test_truncate_keeps_the_last_tokens(server):
    details = generate(
        server, tiny.PROSE * 9, truncate=7, max_new_tokens=1, decoder_input_details=True
    )
    assert [token["id"] for token in details["details"]["prefill"]] == server.ids(tiny.PROSE)[-7:]


def test_truncate_keeps_bos(sentencepiece_folder):
    with serve(sentencepiece_folder) as server:
        ids = server.ids(text := "the ferry and the road")
        for count, expected in [(1, ids[-1:]), (3, [1, *ids[-2:]]), (99, [1, *ids])]:
            answer = generate(
                server, text, truncate=count, max_new_tokens=1, decoder_input_details=True
            )
            assert [token["id"] for token in answer["details"]["prefill"]] == expected


def test_headers(server):
    headers = server.post("/generate", inputs="été", parameters={"max_new_tokens": 4}).headers
    counts = [
        headers[f"x-{x}"] for x in ("compute-characters", "prompt-tokens", "generated-tokens")
    ]
    assert counts == ["3", str(len(server.ids("été"))), "4"]
    parts = [int(headers[f"x-{x}-time"]) for x in ("validation", "queue", "inference")]
    assert min(parts) >= 0
    assert int(headers["x-time-per-token"]) <= sum(parts) <= int(headers["x-total-time"])
    assert float(headers["x-compute-time"]) > 0
    headers = server.post("/generate_stream", inputs="a", parameters={"max_new_tokens": 1}).headers
    assert (headers["x-compute-type"], headers["x-accel-buffering"]) == ("cpu", "no")


@pytest.mark.parametrize(
    ("inputs", "parameters", "message"),
    [
        ("", {}, "`inputs` cannot be empty"),
        ("\0" * 700, {}, "`inputs` must have less than 699 tokens. Given: 700"),
        (
            "\0" * 699,
            {"max_new_tokens": 2},
            "`inputs` tokens + `max_new_tokens` must be <= 700. "
            "Given: 699 `inputs` tokens and 2 `max_new_tokens`",
        ),
        ("a", {"temperature": 0}, "`temperature` must be strictly positive"),
        ("a", {"top_k": 0}, "`top_k` must be strictly positive"),
        ("a", {"top_p": 1.0}, "`top_p` must be > 0.0 and < 1.0"),
        ("a", {"typical_p": 0}, "`typical_p` must be > 0.0 and < 1.0"),
        ("a", {"repetition_penalty": 0}, "`repetition_penalty` must be strictly positive"),
        ("a", {"frequency_penalty": 3}, "`frequency_penalty` must be >= -2.0 and <= 2.0"),
        ("a", {"max_new_tokens": 0}, "`max_new_tokens` must be strictly positive"),
        ("a", {"stop": ["a"] * 65}, "`stop` supports up to 64 stop sequences. Given: 65"),
        ("a", {"truncate": 0}, "`truncate` must be strictly positive and less than 699. Given: 0"),
        ("a", {"top_n_tokens": 21}, "`top_n_tokens` must be >= 0 and <= 20. Given: 21"),
        ("a", {"watermark": True}, "`watermark` is not supported by Lockstep; leave it out"),
        ("a", {"adapter_id": "x"}, "there is no adapter 'x'; the engine has none"),
        (
            "a",
            {"grammar": {"type": "regex"}},
            "grammar.value must be a string, not None",
        ),
    ],
    ids=lambda value: str(value)[:20].encode("unicode_escape").decode(),
)
def test_refusals_have_tgis_words_and_a_stream_gives_them_as_a_frame(
    server, inputs, parameters, message
):
    expected = {"error": f"Input validation error: {message}", "error_type": "validation"}
    response = server.post("/generate", inputs=inputs, parameters=parameters)
    assert (response.status_code, response.json()) == (422, expected)
    response = server.post("/generate_stream", inputs=inputs, parameters=parameters)
    assert (response.status_code, frames(response)) == (200, [expected])


@pytest.mark.parametrize(
    ("path", "parameters", "message"),
    [
        ("/generate", {"best_of": 129}, "`best_of` must be > 0 and <= 128. Given: 129"),
        ("/generate", {"best_of": 2}, "you must use sampling when `best_of` is > 1"),
        ("/generate", {"best_of": 2, "top_k": 2, "seed": 1}, "`seed` must not be set when"),
        ("/generate", {"stop": "a"}, "`stop` must be a list"),
        ("/generate", {"top_k": 1.5}, "parameters.top_k must be a valid integer"),
        ("/generate_stream", {"best_of": 2}, "`best_of` != 1 is not supported when streaming"),
        ("/generate_stream", {"decoder_input_details": True}, "`decoder_input_details` == true"),
    ],
)
def test_refusals_of_one_route(server, path, parameters, message):
    assert message in server.post(path, inputs="a", parameters=parameters).text


def test_the_longest_input_passes_and_fills_the_context(server):
    assert generate(server, "\0" * 699)["details"]["generated_tokens"] == 1


def test_tokenize_gives_the_bytes_that_each_token_came_from(sentencepiece_folder):
    text = "the 🐔 ferry"
    with serve(sentencepiece_folder) as server, LLM(sentencepiece_folder) as llm:
        tokens = server.post("/tokenize", inputs=text).json()
        assert [token["id"] for token in tokens] == llm.tokenize(text)
    assert tokens[:2] == [
        {"id": 1, "text": "", "start": 0, "stop": 0},
        {"id": tokens[1]["id"], "text": "the", "start": 0, "stop": 3},
    ]
    assert all(text.encode()[t["start"] : t["stop"]].decode() == t["text"] for t in tokens)
    assert "".join(token["text"] for token in tokens) == "the 🐔🐔🐔🐔 ferry"


def test_chat_tokenize(server, sentencepiece_folder):
    messages = [{"role": "user", "content": "a <|end|>"}]
    answer = server.post("/chat_tokenize", messages=messages).json()
    text = "<|start|>user\na <|end|><|end|>\n<|start|>assistant\n"
    assert (
        "".join(t["text"] for t in answer["tokenize_response"]) == answer["templated_text"] == text
    )
    with serve(sentencepiece_folder) as without_template:
        response = without_template.post("/chat_tokenize", messages=messages)
    assert (response.status_code, response.json()["error_type"]) == (422, "template_error")
