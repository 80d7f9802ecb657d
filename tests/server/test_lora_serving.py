"""LoRA adapters in the server's dialects, in its admin routes, and in batches and audits."""

import gc
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from lockstep import LLM, LockstepError, OptionError, SamplingParams
from lockstep.engine.adapter import Adapter
from lockstep.engine.request import Request, Sampling
from lockstep.runtime.workers.ledger import Ledger, Record
from lockstep.runtime.workers.messages import ChangeAdapters
from lockstep.stream import Client
from support import batches, tiny
from support.auditing import audit, batch, verdicts
from support.batches import CHAT, COMPLETIONS, RESPONSES
from support.bits import bits
from support.serving import eventually, serve

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
OPTIONS = {"max_tokens": 7, "seed": 2, "ignore_eos": True, "logprobs": 0}
PROMPT = tiny.token_ids(4, 40)
MESSAGES = [{"role": "user", "content": "The tide"}]


@pytest.fixture(scope="module")
def expected(tiny_model, tiny_adapters):
    """The fingerprint and the logprobs for each adapter's name."""
    with LLM(tiny_model("llama"), lora=tiny_adapters) as llm:
        names = [None, *tiny_adapters]
        params = [SamplingParams(**OPTIONS, lora=name) for name in names]
        answers = llm.generate([PROMPT] * len(names), params)
    return {name: (x.fingerprint, bits(x.logprobs)) for name, x in zip(names, answers, strict=True)}


def ask(server, name):
    response = server.post(COMPLETIONS, model=name, prompt=PROMPT, **OPTIONS)
    answer = response.json()
    assert answer["model"] == (name or "served/name")
    assert response.headers["x-lockstep-fingerprint"] == answer["system_fingerprint"]
    return answer["system_fingerprint"], bits(answer["choices"][0]["logprobs"]["token_logprobs"])


def test_each_dialect_picks_one_and_its_recording_is_audited(
    tiny_model, tiny_adapters, expected, tmp_path
):
    model, log = tiny_model("llama"), tmp_path / "log"
    with serve(model, lora=tiny_adapters, record=log) as server:
        cards = {x["id"]: x.get("parent") for x in server.get("/v1/models").json()["data"]}
        assert cards == {"served/name": None} | dict.fromkeys(tiny_adapters, "served/name")
        assert server.get("/v1/models/odd").json()["id"] == "odd"
        assert {name: ask(server, name) for name in expected} == expected
        for path, body in [
            (CHAT, {"messages": MESSAGES, "max_tokens": 5}),
            (RESPONSES, {"input": "The tide", "max_output_tokens": 5}),
            ("/v1/messages", {"messages": MESSAGES, "max_tokens": 5}),
        ]:
            answer = server.post(path, model="odd", **body).json()
            assert (answer["model"], answer["system_fingerprint"]) == ("odd", expected["odd"][0])
        parameters = {"adapter_id": "odd", "max_new_tokens": 5}
        response = server.post("/generate", inputs="The tide", parameters=parameters)
        assert response.headers["x-lockstep-fingerprint"] == expected["odd"][0]
        refused = server.post(COMPLETIONS, model="od", prompt="a")
        assert (refused.status_code, "adapters ['whole', " in refused.text) == (404, True)
        assert server.post(LOAD, lora_name="a", lora_path=str(tmp_path)).status_code == 404
    for kept, name in zip(sorted(log.iterdir()), ["in.jsonl", "out.jsonl"], strict=True):
        kept.rename(log / name)
    assert batches.read(log / "in.jsonl")[-1]["body"]["model"] == "odd"
    renamed = {"x": tiny_adapters["odd"], "odd": tiny_adapters["whole"]}
    findings = audit(model, log, lora=renamed)
    assert verdicts(findings) == ["confirmed"] * 3 + ["other_fingerprint"] + ["confirmed"] * 4
    assert "give it as --lora" in findings[3].message
    findings = audit(model, log, lora=renamed, expect_fingerprint=expected["whole"][0])
    assert [x == "confirmed" for x in verdicts(findings)] == [False, True] + [False] * 6


def test_answers_finish_on_an_adapter_that_is_replaced_or_unloaded(
    tiny_model, tiny_adapters, expected, tmp_path
):
    def load(name, **more):
        folder = tiny.copy(tiny_adapters[name], tmp_path / "step")
        response = server.post(LOAD, lora_name="a", lora_path=str(folder), **more)
        shutil.rmtree(folder)
        return response

    options = {"admin": tmp_path, "stream_bind": "tcp://127.0.0.1:0"}
    with serve(tiny_model("llama"), **options) as server, ThreadPoolExecutor() as pool:
        assert load("odd").text == "Success: LoRA adapter 'a' added successfully."
        first = weakref.ref(server.service.versions.adapters["a"])
        server.puppet.allow(3)
        answers = [pool.submit(ask, server, "a")]
        eventually(lambda: server.puppet.num_steps == 3)
        assert "set load_inplace" in load("whole").json()["error"]["message"]
        replaced = load("whole", load_inplace=True)
        assert replaced.headers["x-lockstep-fingerprint"] == expected["whole"][0]
        answers.append(pool.submit(ask, server, "a"))
        eventually(lambda: server.service.engine._inbox.qsize())
        assert [server.post(UNLOAD, lora_name="a").status_code for _ in "ab"] == [200, 404]
        assert server.post(COMPLETIONS, model="a", prompt="a").status_code == 404
        server.puppet.allow(None)
        assert [x.result() for x in answers] == [expected["odd"], expected["whole"]]

        assert load("sparse").ok
        with Client(server.listener.stream.endpoint) as client:
            client.submit(PROMPT, SamplingParams(**OPTIONS, lora="a"))
            chunks = [chunk for frame in client.frames() for chunk in frame]
        logprobs = bits([x for chunk in chunks for x in chunk.logprobs.tolist()])
        assert (chunks[0].fingerprint, logprobs) == expected["sparse"]
        eventually(lambda: gc.collect() >= 0 and first() is None)

        (links := tmp_path / "links").mkdir()
        for file in tiny_adapters["odd"].iterdir():
            (links / file.name).symlink_to(file)
        for name, path, status in [
            ("a", tiny_adapters["odd"], 403),
            ("a", links, 403),
            ("a", tmp_path, 400),
            ("a", tmp_path / "none", 400),
            ("served/name", tiny.copy(tiny_adapters["odd"], tmp_path / "good"), 400),
        ]:
            refused = server.post(LOAD, lora_name=name, lora_path=str(path), load_inplace=True)
            assert refused.status_code == status
        # It stays, and its name, also with new weights in a new worker.
        weights = tiny.copy(tiny_model("llama"), tmp_path / "weights")
        assert server.post("/update_weights_from_disk", model_path=str(weights)).ok
        assert (ask(server, "a"), ask(server, None)) == (expected["sparse"], expected[None])


def test_an_adapter_cannot_take_the_models_name(tiny_model, tiny_adapters):
    lora = {"served/name": tiny_adapters["sparse"]}
    with pytest.raises(OptionError, match="names the base"), serve(tiny_model("llama"), lora=lora):
        pass


def test_a_worker_is_sent_an_adapter_once_and_told_of_its_end():
    ledger, adapter = Ledger(), Adapter("digest", {})

    def changes(adapter):
        ledger.add(record := Record(Request(0, [1], 1, Sampling(), adapter=adapter), 0))
        commands = ledger.take_commands()
        ledger.remove(record, is_finished=True)
        return [(x.dropped, len(x.added)) for x in commands if isinstance(x, ChangeAdapters)]

    assert [changes(adapter), changes(adapter), changes(None)] == [[([], 1)], [], []]
    del adapter
    assert changes(None) == [(["digest"], 0)]


def test_a_batch_goes_on_only_with_the_same_adapters(tiny_model, tiny_adapters, expected, tmp_path):
    model, source, target = tiny_model("llama"), tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [batches.line(str(x), model=x, prompt=PROMPT, **OPTIONS) for x in expected]
    batch(model, batches.write(source, lines[:2]), target, lora=tiny_adapters)
    batches.write(source, lines)
    with pytest.raises(LockstepError, match="give the same --lora"):
        batch(model, source, target, lora=tiny_adapters | {"odd": tiny_adapters["whole"]})
    batch(model, source, target, lora=tiny_adapters)
    answers = [record["response"]["body"] for record in batches.read(target)]
    assert [
        (x["system_fingerprint"], bits(x["choices"][0]["logprobs"]["token_logprobs"]))
        for x in answers
    ] == list(expected.values())
    assert verdicts(audit(model, tmp_path, lora=tiny_adapters)) == ["confirmed"] * len(lines)
