"""`logprobs_mode`, `prompt_logprobs` and `return_tokens_as_token_ids`."""

import numpy as np
import pytest
from scipy.special import log_softmax

from lockstep import RequestError, SamplingParams
from support import tiny
from support.auditing import audit, batch, verdicts
from support.batches import CHAT, COMPLETIONS, RESPONSES, read
from support.bits import bits
from support.formats import HELLO
from support.serving import frames, serve

PROMPT = tiny.token_ids(8, 40)
SAMPLING = {"max_tokens": 5, "seed": 3, "temperature": 0.7, "top_k": 3, "ignore_eos": True}
SAMPLING |= {"logprobs_mode": "processed"}
AS_IDS = SAMPLING | {"return_tokens_as_token_ids": True}


def named(top):
    return {f"token_id:{id}": logprob for id, logprob in top.items()}


def test_processed_logprobs_are_those_of_the_distribution_drawn_from(llm):
    options = SAMPLING | {"logit_bias": {7: 20}, "presence_penalty": 1.5, "logprobs": 405}
    (processed,) = llm.generate(PROMPT, SamplingParams(**options))
    (raw,) = llm.generate(PROMPT, SamplingParams(**options | {"logprobs_mode": "raw"}))
    assert processed.token_ids == raw.token_ids
    for index, (own, top) in enumerate(zip(raw.top_logprobs, processed.top_logprobs, strict=True)):
        logits = np.array([own[id] for id in range(tiny.VOCAB_SIZE)])
        logits[7] += 20
        logits[list(set(raw.token_ids[:index]))] -= 1.5
        kept = np.argsort(-logits)[:3]
        assert list(top) == kept.tolist()
        # A few roundings to fp32 of values below 32, each of up to 2^-20, over the temperature.
        assert list(top.values()) == pytest.approx(log_softmax(logits[kept] / 0.7), abs=1e-5)
        assert processed.logprobs[index] == top[raw.token_ids[index]]


def test_both_routes_give_pythons_bits_by_id(server, llm):
    params = SamplingParams(**SAMPLING, logprobs=5)
    (choice,) = server.post(COMPLETIONS, prompt=PROMPT, logprobs=5, **AS_IDS).json()["choices"]
    (own,) = llm.generate(PROMPT, params)
    assert choice["logprobs"]["tokens"] == [f"token_id:{id}" for id in own.token_ids]
    assert bits(choice["logprobs"]["top_logprobs"]) == bits([*map(named, own.top_logprobs)])

    chat = server.post(CHAT, messages=HELLO, logprobs=True, top_logprobs=5, **AS_IDS).json()
    (own,) = llm.chat(HELLO, params)
    content = chat["choices"][0]["logprobs"]["content"]
    tops = [{x["token"]: x["logprob"] for x in token["top_logprobs"]} for token in content]
    assert [token["token"] for token in content] == [f"token_id:{id}" for id in own.token_ids]
    assert bits(tops) == bits([*map(named, own.top_logprobs)])


@pytest.mark.parametrize("count", [20, 0, 2])  # the first leaves the most in the cache
def test_prompt_logprobs_have_vllms_shape(server, llm, count):
    ids, options = llm.tokenize_chat(HELLO), SAMPLING | {"prompt_logprobs": count, "n": 2}
    (scores,) = llm.score(ids, logprobs=count)
    rows = server.post(CHAT, messages=HELLO, **options).json()["prompt_logprobs"]
    assert rows[0] is None
    for row, id, logprob, top in [
        *zip(rows, ids, scores.logprobs, scores.top_logprobs, strict=True)
    ][1:]:
        assert bits({int(k): x["logprob"] for k, x in row.items()}) == bits({id: logprob} | top)
        ranks = {str(other): rank for rank, other in enumerate(top, 1)}
        assert {k: x["rank"] for k, x in row.items()} == {str(id): None} | ranks
        assert row[str(id)]["decoded_token"] == llm.token_bytes(id).decode()

    echoed = server.post(COMPLETIONS, prompt=ids, echo=True, logprobs=1, **options).json()
    assert [choice["prompt_logprobs"] for choice in echoed["choices"]] == [rows] * 2
    assert {len(top) for top in echoed["choices"][0]["logprobs"]["top_logprobs"][1:]} <= {1, 2}
    *chunks, _ = frames(server.post(CHAT, messages=HELLO, stream=True, **options))
    assert [x["prompt_logprobs"] for x in chunks if "prompt_logprobs" in x] == [rows]


def test_they_are_recorded_audited_and_repeated_by_a_batch(tiny_model, tmp_path):
    model, options = tiny_model("llama"), AS_IDS | {"prompt_logprobs": 2}
    with serve(model, record=tmp_path, threads=1) as server:
        server.post(COMPLETIONS, prompt=PROMPT, logprobs=2, **options)
        server.post(CHAT, messages=HELLO, logprobs=True, top_logprobs=2, stream=True, **options)
    assert verdicts(audit(model, tmp_path)) == ["confirmed"] * 2
    batch(model, tmp_path / "in.jsonl", tmp_path / "again.jsonl")

    def said(name):
        bodies = (record["response"]["body"] for record in read(tmp_path / name))
        return [(body["choices"], body.get("prompt_logprobs")) for body in bodies]

    assert said("again.jsonl") == said("out.jsonl")
    log = tmp_path / "out.jsonl"
    log.write_text(log.read_text().replace('"rank":2', '"rank":3'))
    assert verdicts(audit(model, tmp_path)) == ["differs"] * 2


def test_bad_values_are_refused(server):
    for path, body, field, value in [
        (COMPLETIONS, {"prompt": "a"}, "prompt_logprobs", -1),
        (CHAT, {"messages": HELLO}, "prompt_logprobs", 21),
        (CHAT, {"messages": HELLO}, "logprobs_mode", "raw_logits"),
        (RESPONSES, {"input": "a"}, "prompt_logprobs", 1),
    ]:
        refused = server.post(path, **body, **{field: value})
        assert (refused.status_code, field in refused.text) == (400, True)
    with pytest.raises(RequestError, match="one of raw, processed"):
        SamplingParams(logprobs_mode="scaled")
