"""The Megatron dialect on the wire, and the OpenGPTX harness's use of it."""

import pytest

from lockstep import LLM, SamplingParams
from support import oracle, tiny
from support.bits import bits
from support.serving import serve


def api(server, **body):
    response = server.put("/api", **body)
    assert isinstance(response.json(), dict), response.text
    return response.json()


@pytest.fixture(scope="module")
def _gpt2():
    with serve(oracle.GPT2) as opened:
        yield opened


@pytest.fixture
def gpt2(_gpt2):
    yield _gpt2
    _gpt2.reset()


def test_each_prompt_gets_its_own_tokens_with_the_bits_of_the_python_api(server, llm):
    prompts = ["a", "The ferry left the quay"]
    options = {"temperature": 0.8, "top_k": 40}
    seed = 2**24 + 1  # the first that a 32-bit float loses
    answer = api(
        server, prompts=prompts, tokens_to_generate=7, logprobs=True, random_seed=seed, **options
    )
    params = SamplingParams(max_tokens=7, seed=seed, prompt_logprobs=0, **options)
    for index, own in enumerate(llm.generate(prompts, params)):
        assert answer["tokens"][index] == own.prompt_token_ids + own.token_ids
        assert answer["text"][index] == llm.detokenize(answer["tokens"][index])
        assert len(answer["segments"][index]) == len(own.prompt_token_ids) + 7
        assert bits(answer["logprobs"][index]) == bits(
            own.prompt_scores.logprobs[1:] + own.logprobs
        )
    assert (answer["is_max_logprobs"], answer["seeds"]) == (None, [seed, seed])
    assert api(server, prompts=prompts, tokens_to_generate=1)["logprobs"] is None


def test_scoring_gives_every_prompt_score_and_generates_nothing(server, llm):
    (greedy,) = llm.generate([5, 6], SamplingParams(max_tokens=3, temperature=0))
    prompts = [[5, 6, *greedy.token_ids], [9]]
    answer = api(server, prompts=prompts, tokens_to_generate=0, logprobs=True)
    assert answer["tokens"] == prompts
    assert bits(answer["logprobs"]) == bits([s.logprobs[1:] for s in llm.score(prompts)])
    assert answer["is_max_logprobs"] == [[False, True, True, True], []]


def test_the_opengptx_harness_gets_the_scores_of_the_python_api(sentencepiece_folder):
    """Its client's calls, in its order, on a SentencePiece model."""
    requests = [
        ("The ferry left the", " quay"),
        ("", "the road"),
        ("on the ro", "ad"),
        ("a 🐔", "!"),
    ]
    with serve(sentencepiece_folder) as server, LLM(sentencepiece_folder) as llm:

        def tokenize(texts, **more):
            return server.put("/tokenize", prompts=texts, **more).json()["tokens"]

        json_type = {"Content-Type": "application/json"}
        metadata = server.request("PUT", "/metadata", headers=json_type).json()
        assert metadata == {"vocab_size": 405, "eod_token_id": 2, "max_length": tiny.CONTEXT}
        contexts = [ids or [2] for ids in tokenize([context for context, _ in requests])]
        spaced = tokenize([ending for _, ending in requests])
        unspaced = tokenize([ending for _, ending in requests], is_continuation=True)
        wholes = tokenize([context + ending for context, ending in requests])
        assert wholes == [llm.tokenize(a + b, add_special_tokens=False) for a, b in requests]
        assert contexts[3] + unspaced[3] == wholes[3] != contexts[3] + spaced[3]
        endings = [
            plain if context + plain == whole else usual
            for context, plain, usual, whole in zip(contexts, unspaced, spaced, wholes, strict=True)
        ]

        common = {"model_name": "any", "stop_token": 2, "top_k": 1}
        prompts = [context + ending for context, ending in zip(contexts, endings, strict=True)]
        scored = api(server, prompts=prompts, tokens_to_generate=0, logprobs=True, **common)
        for index, own in enumerate(llm.score(prompts, logprobs=1)):
            start = len(contexts[index])
            assert bits(scored["logprobs"][index][start - 1 :]) == bits(own.logprobs[start:])
            assert scored["is_max_logprobs"][index][start - 1 :] == [
                id in top
                for id, top in zip(own.token_ids[start:], own.top_logprobs[start:], strict=True)
            ]
        assert scored["segments"][1][:2] == ["</s>", "▁the"]

        generated = api(server, prompts=contexts, tokens_to_generate=256, logprobs=False, **common)
        rows = [row[len(ids) :] for row, ids in zip(generated["tokens"], contexts, strict=True)]
        own = llm.generate(contexts, SamplingParams(max_tokens=256, temperature=0))
        assert rows == [answer.token_ids for answer in own]
        assert server.put("/detokenize", seqs=rows).json() == {"text": [*map(llm.detokenize, rows)]}


def test_a_whole_task_is_tokenised_in_one_call_beyond_the_usual_body_size(tiny_model):
    texts = [f"{index} {tiny.PROSE[:300]}" for index in range(3000)]
    with serve(tiny_model("llama"), max_body_size="10KB", max_tokenize_size="2MB") as server:
        assert server.put("/tokenize", prompts=texts).json()["tokens"] == [*map(server.ids, texts)]
        response = server.put("/tokenize", prompts=texts * 3)
        assert (response.status_code, "--max-tokenize-size" in response.json()) == (413, True)


def test_add_bos_puts_the_end_of_document_first(server):
    answer = api(server, prompts=["", "a"], add_BOS=True, tokens_to_generate=0, logprobs=True)
    assert answer["tokens"] == [[tiny.EOS], [tiny.EOS, *server.ids("a")]]


@pytest.mark.parametrize(
    ("flags", "script", "text"),
    [
        (["stop_on_eol"], ["a", "\n", "b"], "a\n"),
        (["stop_on_eol"], ["a", "\n\n", "b"], "a\n\n"),
        (["stop_on_eol"], ["a", "<|endoftext|>", "b"], "a<|endoftext|>"),
        (["stop_on_double_eol", "stop_on_eol"], ["a", "\n", "b", "\n", "\n", "c"], "a\nb\n\n"),
        (["stop_on_double_eol"], ["a", "\n\n", "b"], "a\n\n"),
    ],
)
def test_newline_stops_with_two_tokenizers(gpt2, smollm_server, flags, script, text):
    for server in (gpt2, smollm_server):
        server.says(
            *(
                part.replace("<|endoftext|>", "<|im_end|>") if server is smollm_server else part
                for part in script
            )
        )
        answer = api(server, prompts=["x"], tokens_to_generate=9, **dict.fromkeys(flags, True))
        server.reset()
        assert answer["text"][0].replace("<|im_end|>", "<|endoftext|>") == "x" + text


def test_a_newline_that_ends_the_prompt_counts_towards_a_double_one(sentencepiece_folder):
    with serve(sentencepiece_folder) as server:
        server.says(server.model.tokenizer.piece_id("<0x0A>"))
        assert api(server, prompts=["a\n"], stop_on_double_eol=True)["text"] == ["a\n\n"]


@pytest.mark.parametrize("mode", [{"top_k": 1, "logprobs": True}, {"beam_width": 1}])
def test_no_newline_after_a_colon(gpt2, mode):
    body = {"prompts": ["The list is as follows:"], "tokens_to_generate": 1, **mode}
    free, barred = (api(gpt2, prevent_newline_after_colon=on, **body) for on in (False, True))
    assert free["segments"][0][-1] == "\n" != barred["segments"][0][-1]
    # The other tokens share the newline's probability.
    (raw,) = api(gpt2, prompts=barred["tokens"], tokens_to_generate=0, logprobs=True)["logprobs"]
    assert (barred.get("scores") or barred["logprobs"][0])[-1] > raw[-1] + 0.1


def test_top_p_keeps_more_than_its_mass_where_tgi_keeps_just_that(model_copy):
    tiny.edit_weights(model_copy, lambda tensors: tensors["lm_head.weight"].zero_())
    top_p = 2 / tiny.VOCAB_SIZE  # all tokens are equally likely
    with serve(model_copy) as server:
        rows = api(server, prompts=[[5]] * 128, tokens_to_generate=1, top_p=top_p)["tokens"]
        parameters = {"top_p": top_p, "top_n_tokens": 5, "details": True, "max_new_tokens": 1}
        details = server.post("/generate", inputs="a", parameters=parameters).json()["details"]
    assert ({row[1] for row in rows}, len(details["top_tokens"][0])) == ({0, 1, 2}, 2)


def test_top_p_decays_from_each_prompts_own_end_down_to_its_bound(server):
    def step_by_step(ids):
        for top_p in (0.8, 0.4, 0.2, 0.15, 0.15, 0.15):
            (ids,) = api(server, prompts=[ids], tokens_to_generate=1, top_p=top_p, random_seed=3)[
                "tokens"
            ]
        return ids

    prompts = [[5], tiny.token_ids(1, 9)]
    decay = {"top_p": 0.8, "top_p_decay": 0.5, "top_p_bound": 0.15}
    answer = api(server, prompts=prompts, tokens_to_generate=6, random_seed=3, **decay)
    assert answer["tokens"] == [*map(step_by_step, prompts)]


def reference_beams(llm, prompt, width, length, stop, penalty):
    """Megatron's rule, from whole rows of logprobs: (score, new ids without the stop)."""
    live, finished = [(0.0, [])], []
    for step in range(1, length + 1):
        params = SamplingParams(max_tokens=1, logprobs=2 * width)
        rows = llm.generate([prompt + ids for _, ids in live], params)
        pairs = [
            (total + logprob, ids, id)
            for (total, ids), row in zip(live, rows, strict=True)
            for id, logprob in row.top_logprobs[0].items()
        ]
        pairs = sorted(pairs, key=lambda pair: -pair[0])[: 2 * width]
        finished += [(total / step**penalty, ids) for total, ids, id in pairs[:width] if id == stop]
        finished = sorted(finished, reverse=True)[:width]
        live = [(total, [*ids, id]) for total, ids, id in pairs if id != stop][:width]
        if len(finished) == width and finished[-1][0] >= pairs[0][0] / step**penalty:
            return finished
    finished += [(total / length**penalty, ids) for total, ids in live]
    return sorted(finished, reverse=True)[:width]


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_beams_follow_megatrons_rule_for_several_prompts(model_copy, penalty):
    stop, width, length = 7, 2, 12

    def make_stop_likely(tensors):
        tensors["lm_head.weight"][stop] *= 4

    tiny.edit_weights(model_copy, make_stop_likely)
    prompts = [tiny.token_ids(seed, 3 + seed) for seed in range(24)]
    with serve(model_copy) as server, LLM(model_copy) as llm:
        options = {"beam_width": width, "stop_token": stop, "length_penalty": penalty}
        answer = api(server, prompts=prompts, tokens_to_generate=length, **options)
        expected = [
            (score, prompt + ids, length - len(ids))
            for prompt in prompts
            for score, ids in reference_beams(llm, prompt, width, length, stop, penalty)
        ]
        assert answer["text"] == [llm.detokenize(ids) for _, ids, _ in expected]
    assert answer["tokens"] == [ids + [tiny.EOS] * num_left for _, ids, num_left in expected]
    assert answer["scores"] == [score for score, _, _ in expected]
    assert len({num_left for _, _, num_left in expected}) > 2
    assert [*map(len, answer["segments"])] == [*map(len, answer["tokens"])]
    assert answer.keys() == {"text", "tokens", "segments", "scores"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompts": "a"}, "prompts is not a list of strings"),
        ({"prompts": ["a", [1]]}, "prompts is not a list of strings"),
        ({"prompts": []}, "prompts is empty"),
        ({"prompts": ["a"] * 129}, "Maximum number of prompts is 128"),
        (
            {"prompts": 1, "max_len": 1},
            "max_len is no longer used.  Replace with tokens_to_generate",
        ),
        ({"sentences": 1}, "sentences is no longer used.  Replace with prompts"),
        ({"tokens_to_generate": None}, "tokens_to_generate must be an integer greater than 0"),
        (
            {"tokens_to_generate": -1},
            "tokens_to_generate must be an integer greater than or equal to 0",
        ),
        ({"tokens_to_generate": 0}, "tokens_to_generate=0 implies logprobs should be True"),
        ({"logprobs": 1}, "logprobs must be a boolean value"),
        ({"temperature": 0}, "temperature must be a positive number less than or equal to 100.0"),
        (
            {"top_k": 1001},
            "top_k must be equal to or greater than 0 and less than or equal to 1000",
        ),
        ({"top_p": 1}, "top_p must be a positive float less than or equal to 1.0"),
        ({"top_p": 0.5, "top_k": 2}, "cannot set both top-k and top-p samplings."),
        ({"top_p": 1.5}, "top_p must be less than or equal to 1.0"),
        ({"top_p_decay": 0.5}, "top_p_decay cannot be set without top_p"),
        (
            {"top_p": 0.5, "top_p_bound": 0.6},
            "top_p_bound must be greater than 0 and less than top_p",
        ),
        ({"stop_on_eol": "yes"}, "stop_on_eol must be a boolean value"),
        ({"random_seed": -1}, "random_seed must be a positive integer"),
        ({"beam_width": 0}, "beam_width must be an integer > 1"),
        ({"stop_token": "a"}, "stop_token must be an integer"),
        ({"length_penalty": 1}, "length_penalty must be a float"),
        ({"prompts": [[405]]}, "a prompt's token id must be an integer from 0 to 404, not 405"),
    ],
)
def test_a_refusal_is_a_bare_string_in_megatrons_words(server, body, message):
    response = server.put("/api", **{"prompts": ["a"]} | body)
    assert (response.status_code, response.json()) == (400, message)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"prompts": ["a", ""]}, "Empty prompts require add_BOS=true"),
        (
            {"prompts": [[5] * 699], "tokens_to_generate": 2},
            "Length of prompt + tokens_to_generate longer than allowed",
        ),
        ({"prompts": ["a" * 10**5]}, "Length of prompt + tokens_to_generate longer than allowed"),
        (
            {"prompts": [[5] * 700], "beam_width": 2},
            "context length + tokens_to_generate too large",
        ),
    ],
    ids=range(4),
)
def test_the_refusals_that_megatron_sends_with_200(server, body, message):
    response = server.put("/api", **body)
    assert (response.status_code, response.json()) == (200, message)


@pytest.mark.parametrize(
    ("path", "key"), [("/tokenize", "prompts"), ("/detokenize", "seqs"), ("/api", "prompts")]
)
def test_a_list_is_needed(server, path, key):
    responses = [server.put(path, **body) for body in ({}, {key: "a"}, {key: []})]
    assert [(response.status_code, response.json()) for response in responses] == [
        (400, f"{key} {cause}")
        for cause in ("argument required", "is not a list of strings", "is empty")
    ]
