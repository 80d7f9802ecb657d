"""Ids that are not text in each HTTP dialect, and through a worker and its ranks."""

import json

import numpy as np
import pytest
import requests

from lockstep import LLM, SamplingParams
from support import oracle, tiny
from support.command import started
from support.serving import PATIENCE, frames, serve, serve_script

AUDIO = {"ranges": [{"first": 300, "last": 399, "kind": "audio"}]}
MARKER = 1024


@pytest.fixture(scope="module")
def audio_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("media") / "audio.json"
    path.write_text(json.dumps(AUDIO))
    return path


@pytest.fixture(scope="module")
def speaking(tiny_model, audio_file):
    """Each answer is "aéb", with audio around its letters and between the bytes of é."""
    with serve(tiny_model("llama"), modalities=audio_file) as server:
        first, second = server.ids("é")
        server.says(300, "a", first, 399, 350, second, "b", 301, tiny.EOS)
        yield server


def test_completions_spell_no_audio_in_text_echo_or_logprobs(speaking):
    body = {"prompt": [*speaking.ids("x"), 310], "echo": True, "logprobs": 1}
    body["return_token_ids"] = True
    (choice,) = speaking.post("/v1/completions", **body).json()["choices"]
    assert (choice["text"], choice["token_ids"]) == ("xaéb", speaking.puppet.script)
    tokens = choice["logprobs"]["tokens"]
    assert [index for index, token in enumerate(tokens) if token == ""] == [1, 2, 5, 6, 9]
    *chunks, _ = frames(speaking.post("/v1/completions", **body, stream=True))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "xaéb"
    assert speaking.post("/detokenize", tokens=body["prompt"]).json()["prompt"] == "x"


def test_chat_and_responses_spell_no_audio(speaking):
    messages = [{"role": "user", "content": "Hi"}]
    (choice,) = speaking.post("/v1/chat/completions", messages=messages, logprobs=True).json()[
        "choices"
    ]
    assert choice["message"]["content"] == "aéb"
    assert choice["logprobs"]["content"][0]["token"] == ""
    (message,) = speaking.post("/v1/responses", input="Hi").json()["output"]
    assert message["content"][0]["text"] == "aéb"


def test_tgi_spells_no_audio(speaking):
    body = {"inputs": "Hi", "parameters": {"details": True}}
    answer = speaking.post("/generate", **body).json()
    tokens = answer["details"]["tokens"]
    assert (answer["generated_text"], [t["id"] for t in tokens]) == ("aéb", speaking.puppet.script)
    assert {token["text"] for token in tokens if token["id"] >= 300} == {""}


def test_megatron_spells_no_audio(speaking):
    answer = speaking.put("/api", prompts=["x"], tokens_to_generate=8).json()
    assert answer["text"] == ["xaéb"]
    assert [answer["segments"][0][index] for index in (1, 4, 5, 8)] == [""] * 4


def test_a_script_may_say_audio(tiny_model, llm, audio_file):
    turn = [300, *llm.tokenize("a"), 301]
    with serve_script(tiny_model("llama"), [turn], modalities=audio_file) as server:
        (choice,) = server.post("/v1/completions", prompt="x", return_token_ids=True).json()[
            "choices"
        ]
    assert (choice["text"], choice["token_ids"][:3]) == ("a", turn)


def test_a_worker_and_its_ranks_give_commavq_video_by_the_frame(tmp_path):
    folder = tiny.save("gpt2", tmp_path / "video", {"vocab_size": 1025, "n_positions": 4 * 129})
    for path in folder.glob("tokenizer*"):
        path.unlink()
    codes = np.random.RandomState(0).randint(0, MARKER, 128).tolist()
    prompt = [MARKER, *codes, MARKER, 7]
    options = {"max_tokens": 300, "seed": 2, "logit_bias": {tiny.EOS: 4}}
    with LLM(folder, activations="f32", kv_dtype="f32") as llm:
        (answer,) = llm.generate(prompt, SamplingParams(**options))
        runs = llm.runs(answer.token_ids, after=prompt)
    assert [(kind, len(ids)) for kind, ids in runs] == [("video", n) for n in (127, 129, 44)]
    assert tiny.EOS in answer.token_ids  # here it is a code like any other
    errors = oracle.errors(oracle.load(folder), prompt + answer.token_ids, answer.logprobs)
    assert errors.max() < oracle.ROUNDING

    with started(folder, "--port", 0, "--tp", 2, "--kv-dtype", "f32") as (_, url, _):

        def post(path, **body):
            return requests.post(url + path, json=body, timeout=PATIENCE)

        body = options | {"prompt": prompt, "return_token_ids": True, "stream": True}
        *chunks, _ = frames(post("/v1/completions", **body))
        assert [chunk["choices"][0]["token_ids"] for chunk in chunks] == [ids for _, ids in runs]
        assert chunks[0]["system_fingerprint"] == answer.fingerprint
        messages = [{"role": "user", "content": "Hi"}]
        for refusal, status in [
            (post("/v1/completions", prompt="Hi"), 400),
            (post("/tokenize", prompt="Hi"), 400),
            (post("/generate", inputs="Hi"), 422),
        ]:
            assert (refusal.status_code, "no tokenizer" in refusal.text) == (status, True)
        assert post("/v1/chat/completions", messages=messages).status_code == 400
