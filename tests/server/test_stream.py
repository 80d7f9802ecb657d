"""What `lockstep.stream.Client` gets: the bits of `LLM` and of HTTP, typed and in order."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lockstep import RequestError, SamplingParams
from support import tiny
from support.bits import bits
from support.formats import chat_in, save_tokenizer, says
from support.serving import eventually, serve, serve_script
from support.streams import ANY_PORT, ask, bare, connect, joined, read_all

MANUAL = (Path(__file__).parents[2] / "docs/protocols.md").read_text()
CONVERSATION = [{"role": "user", "content": "Name a river."}]
LONG = SamplingParams(max_tokens=600, ignore_eos=True, seed=1)


@pytest.fixture(scope="module")
def _server(tiny_model):
    with serve(tiny_model("llama"), stream_bind=ANY_PORT, speculate="ngram") as opened:
        yield opened


@pytest.fixture(scope="module")
def _media(tiny_model, tmp_path_factory):
    kinds = [(100, 109, "vision"), (110, 119, "audio"), (120, 139, "video")]
    ranges = [{"first": first, "last": last, "kind": kind} for first, last, kind in kinds]
    path = tmp_path_factory.mktemp("media") / "modalities.json"
    path.write_text(json.dumps({"ranges": ranges, "frame_tokens": 3}))
    with serve(tiny_model("llama"), stream_bind=ANY_PORT, modalities=path) as opened:
        yield opened


@pytest.fixture
def media_server(_media):
    yield _media
    _media.reset()


def text_of(chunks, choice=0):
    return "".join(chunk.text for chunk in chunks if chunk.choice == choice)


def tops(tokens, logprobs):
    return [dict(zip(*row, strict=True)) for row in zip(tokens, logprobs, strict=True)]


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        ("The river", {"temperature": 0}),
        (np.array(tiny.token_ids(1, 40)), {"n": 3, "logprobs": 4, "logit_bias": {7: 2.5}}),
        (CONVERSATION, {"top_p": 0.9, "logprobs": 1}),
        ("A number:", {"regex": "[0-9]{5}", "n": 2}),
        ("Nothing", {"max_tokens": 0}),
    ],
)
def test_an_answer_has_the_bits_that_llm_gives(server, llm, prompt, options):
    params = SamplingParams(**{"max_tokens": 30, "temperature": 1, "seed": 2**64 - 1} | options)
    chunks = ask(server, prompt, params)
    assert [chunk.seq for chunk in chunks] == list(range(len(chunks)))
    assert [chunk.done for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert {(x.kind, x.tokens.dtype.name, x.logprobs.dtype.name, x.error) for x in chunks} == {
        ("text", "int32", "float32", None)
    }
    answers = (llm.chat if prompt is CONVERSATION else llm.generate)(prompt, params)
    for index, answer in enumerate(answers):
        own = [chunk for chunk in chunks if chunk.choice == index]
        assert joined(chunks, "tokens", index) == answer.token_ids
        assert bits(joined(chunks, "logprobs", index)) == bits(answer.logprobs)
        top = tops(joined(chunks, "top_tokens", index), joined(chunks, "top_logprobs", index))
        assert bits(top) == bits(answer.top_logprobs)
        assert text_of(chunks, index) == answer.text
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + [answer.finish_reason]
        assert (own[0].seed, own[0].prompt_length) == (answer.seed, len(answer.prompt_token_ids))


def test_the_drawn_seed_gives_the_same_bits_over_http(server):
    options = {"max_tokens": 20, "temperature": 1}
    chunks = ask(server, "The river", SamplingParams(**options))
    options |= {"seed": chunks[0].seed, "logprobs": 0, "return_token_ids": True}
    (choice,) = server.post("/v1/completions", prompt="The river", **options).json()["choices"]
    assert (joined(chunks, "tokens"), text_of(chunks)) == (choice["token_ids"], choice["text"])
    over_http = np.float32(choice["logprobs"]["token_logprobs"]).tolist()
    assert bits(joined(chunks, "logprobs")) == bits(over_http)


def test_a_prompt_is_scored_with_the_alternatives_asked_for_also_from_the_cache(server, llm):
    prompt = tiny.token_ids(2, 50)
    for count, is_cached in [(5, False), (2, True), (0, True)]:
        (chunk,) = ask(server, prompt, SamplingParams(max_tokens=0, prompt_logprobs=count))
        (wanted,), scores = llm.score(prompt, logprobs=count), chunk.prompt_scores
        assert (scores.tokens.tolist(), chunk.cached > 0) == (prompt[1:], is_cached)
        assert bits(scores.logprobs.tolist()) == bits(wanted.logprobs[1:])
        top = tops(scores.top_tokens.tolist(), scores.top_logprobs.tolist())
        assert bits(top) == bits(wanted.top_logprobs[1:])
    (salted,) = ask(server, prompt, SamplingParams(max_tokens=1), cache_salt="mine")
    assert (salted.cached, salted.prompt_scores) == (0, None)


def test_beams_come_as_choices(server, llm):
    chunks = ask(server, "The", SamplingParams(max_tokens=6), beam_width=3, length_penalty=0.5)
    beams = llm.beam_search("The", 3, max_tokens=6, length_penalty=0.5)
    assert bits(
        [(x.choice, x.tokens.tolist(), x.logprobs.tolist(), x.score, x.text) for x in chunks]
    ) == bits([(x.index, x.token_ids, x.logprobs, x.score, x.text) for x in beams])


def test_drafts_are_counted_and_none_passes_a_stop_string(server):
    prompt = "one two three four five six seven. one two"
    said = server.says(" three four five six seven. one two")
    before = server.metrics()
    chunks = ask(server, prompt, SamplingParams(max_tokens=len(said), temperature=0))
    eventually(lambda: server.service.engine.load.num_running == 0)
    for name in ("drafted", "accepted"):
        metric = f"lockstep_{name}_tokens_total"
        counted = server.metrics()[metric] - before[metric]
        assert sum(getattr(chunk, name) for chunk in chunks) == counted > 0

    for stop in ("four", "five", "six"):
        chunks = ask(server, prompt, SamplingParams(stop=stop, temperature=0))
        text = " three four five six".partition(stop)[0]
        assert (text_of(chunks), chunks[-1].finish_reason) == (text, "stop")
        assert joined(chunks, "tokens") == server.ids(text + stop)
        assert all(chunk.accepted <= len(chunk.tokens) for chunk in chunks)


def test_kinds_switch_within_an_answer_and_video_comes_by_frames(media_server):
    server = media_server
    said = server.says(121, 122, 123, 124, 125, 126, 50, 100, 110, 130, 131, 132, 133)
    chunks = ask(server, [60, 120], SamplingParams(max_tokens=len(said)))
    assert [(chunk.kind, chunk.tokens.tolist()) for chunk in chunks] == [
        ("video", [121, 122]),  # the prompt began this frame
        ("video", [123, 124, 125]),
        ("video", [126]),
        ("text", [50]),
        ("vision", [100]),
        ("audio", [110]),
        ("video", [130, 131, 132]),
        ("video", [133]),
    ]
    assert [chunk.text for chunk in chunks if chunk.text] == [server.model.tokenizer.decode([50])]


def test_a_cancelled_answer_keeps_its_half_frame_and_the_others_go_on(media_server):
    server = media_server
    said = server.says(*range(120, 130))
    server.puppet.allow(0)
    with connect(server) as client:
        doomed = client.submit([60], LONG)
        eventually(lambda: server.service.engine.load.num_waiting == 1)
        before = server.service.metrics.num_generated_tokens
        server.puppet.allow(5)
        eventually(lambda: server.service.metrics.num_generated_tokens == before + 5)
        spared = client.submit([60], SamplingParams(max_tokens=10))
        client.cancel(doomed)
        chunks, frames = [], client.frames()
        while not (chunks and chunks[-1].done):
            chunks += next(frames)
        client.cancel(doomed)
        server.puppet.allow(None)
        assert joined(read_all(client)[spared], "tokens") == said
    assert [(chunk.id, chunk.tokens.tolist(), chunk.code) for chunk in chunks] == [
        (doomed, said[:3], None),
        (doomed, said[3:5], None),
        (doomed, [], "cancelled"),
    ]


def test_many_submissions_on_two_connections_each_get_their_own_answer(server, llm):
    prompts = [tiny.token_ids(i, 3 + i % 9) for i in range(120)]
    params = SamplingParams(max_tokens=8, temperature=1, seed=3)
    with connect(server) as first, connect(server) as second:
        ids = [(first, second)[i % 2].submit(prompt, params) for i, prompt in enumerate(prompts)]
        by_id = read_all(first), read_all(second)
    got = [joined(by_id[i % 2][id], "tokens") for i, id in enumerate(ids)]
    assert got == [answer.token_ids for answer in llm.generate(prompts, params)]


def test_a_failed_answer_ends_alone_with_its_error(server):
    server.puppet.failing_prompt = [5, 6]
    params = SamplingParams(max_tokens=9, ignore_eos=True, seed=1)
    with connect(server) as client:
        ids = client.submit([5, 6], params), client.submit([5, 7], params)
        failed, sound = map(read_all(client).get, ids)
    assert (len(joined(failed, "tokens")), failed[-1].code) == (2, "generation")
    assert (len(joined(sound, "tokens")), sound[-1].code) == (9, None)


@pytest.mark.parametrize(
    "arguments", [["\ud800"], [[2**70]], [object()], ["a", {"max_tokens": 1}], ["a" * (17 << 20)]]
)
def test_what_cannot_be_sent_is_refused_at_once(server, arguments):
    with connect(server) as client:
        with pytest.raises(RequestError):
            client.submit(*arguments)
        assert list(client.frames()) == []


@pytest.mark.parametrize("code", re.findall(r"```py\n(.*?)```", MANUAL, re.DOTALL))
def test_an_example_in_the_manual_runs(server, code, capsys):
    server.says(" the Nile")
    exec(code.replace("tcp://127.0.0.1:5555", server.listener.stream.endpoint), {})
    assert " the\n" in capsys.readouterr().out


def documented_keys(heading):
    section = MANUAL.partition(f"### {heading}\n")[2].partition("\n#")[0]
    rows = re.findall(r"^\| ([^|]+) \| (\w+) \| .+ \|$", section, re.MULTILINE)
    return {key: kind for keys, kind in rows for key in re.findall(r"`(\w+)`", keys)}


def test_a_bare_socket_sees_the_keys_and_types_in_the_manual_and_no_others(server, llm):
    types = {"integer": int, "string": str, "array": list, "float": float, "boolean": bool}
    prompt = tiny.token_ids(3, 20) * 2
    options = {"max_tokens": 9, "temperature": 1, "seed": 4, "n": 2, "logprobs": 2}
    with bare(server) as client:
        client.send("hello")
        assert client.receive() == {
            "version": 1,
            "server": {
                "model": "served/name",
                "fingerprint": llm.fingerprint,
                "max_context": 700,
                "max_message_size": 16 << 20,
            },
        }
        client.send("submit", id=2**63 - 1, prompt=prompt, params=options | {"prompt_logprobs": 1})
        entries = client.entries()
        for index, answer in enumerate(llm.generate(prompt, SamplingParams(**options))):
            own = [entry for entry in entries if entry.get("choice", 0) == index]
            assert [id for entry in own for id in entry["tokens"]] == answer.token_ids
            assert bits([x for entry in own for x in entry["logprobs"]]) == bits(answer.logprobs)
            top = [dict(pairs) for entry in own for pairs in entry["alternatives"]]
            assert bits(top) == bits(answer.top_logprobs)
            assert [id for id, _, ((_, _),) in own[0]["prompt_scores"]] == prompt[1:]

        server.says(*prompt)
        for values in [{}, {"beam_width": 2}, {"prompt": ""}]:  # all under one id
            client.send("submit", id=0, **{"prompt": prompt, "params": {"max_tokens": 9}} | values)
            entries += client.entries()
    seen = {(key, type(value)) for entry in entries for key, value in entry.items()}
    wanted = {(key, types[name]) for key, name in documented_keys("Entries").items()}
    assert seen == wanted - {("reasoning", str), ("date", str)}  # these need other templates


def test_reasoning_comes_apart_from_the_text(tmp_path):
    turn = chat_in("thinking").ids(says("thinking", text="The Nile.", reasoning="It is long."))
    with serve_script(save_tokenizer("thinking", tmp_path), [turn], stream_bind=ANY_PORT) as server:
        chunks = ask(server, CONVERSATION)
    assert ("".join(x.reasoning for x in chunks), text_of(chunks)) == ("It is long.", "The Nile.")


def test_importing_the_package_or_its_client_loads_no_server_and_no_model():
    code = (
        "import sys, lockstep.stream as s; assert not {'zmq', 'numpy'} & set(sys.modules);"
        "s.Client; assert not {'fastapi', 'tokenizers', 'llguidance'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
