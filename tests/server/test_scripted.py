"""A script in place of a model."""

import functools
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from lockstep import LockstepError
from lockstep.backends.scripted.script import Script
from lockstep.base.options import EngineOptions
from lockstep.loading.scripted import load_script
from support import tiny
from support.command import COMMAND, started
from support.serving import PATIENCE, eventually, frames, serve_script

SAID = ["The first answer.", "Then the second, 🐔 and all.", "Last."]


def conversation(num_turns, text="Go on."):
    turn = [{"role": "user", "content": text}, {"role": "assistant", "content": "Said."}]
    return turn * num_turns + turn[:1]


def chat(server, num_turns, **more):
    return server.post("/v1/chat/completions", messages=conversation(num_turns), **more)


def content(response):
    return response.json()["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    """Nothing but a tokenizer."""
    made = tmp_path_factory.mktemp("scripted") / "tokenizer"
    made.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (made / name).write_bytes((tiny_model("llama") / name).read_bytes())
    return made


@pytest.fixture(scope="module")
def turns(llm):
    return [llm.tokenize(text) for text in SAID]


@pytest.fixture(scope="module")
def _scripted(folder, turns):
    with serve_script(folder, turns, max_batch_tokens=40) as opened:
        yield opened


@pytest.fixture
def scripted(_scripted):
    yield _scripted
    _scripted.reset()


def test_clients_in_one_batch_each_get_their_own_turn_and_one_past_the_end_fails_alone(scripted):
    counts = [1, 0, 3, 2, 1, 0]
    scripted.puppet.allow(1)
    with ThreadPoolExecutor(len(counts)) as pool:
        pending = [pool.submit(chat, scripted, count, max_tokens=99) for count in counts]
        eventually(lambda: scripted.service.num_queued == len(counts))
        scripted.puppet.allow(None)
    responses = [future.result() for future in pending]
    late = responses.pop(2)
    assert [content(response) for response in responses] == [SAID[n] for n in counts if n < 3]
    assert late.status_code == 500
    assert "asks for assistant turn 4, and the script has 3" in late.text


def test_a_stream_is_the_same_turn(scripted):
    *chunks, _ = frames(chat(scripted, 1, stream=True))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["delta"].get("content") or "" for choice in choices) == SAID[1]
    assert choices[-1]["finish_reason"] == "stop"


def test_it_stands_in_for_whichever_model_a_client_names(scripted):
    assert content(chat(scripted, 0, model="gpt-oss-120b")) == SAID[0]


def test_every_dialect_runs_on_it(scripted, turns):
    choices = scripted.post("/v1/completions", prompt="a", n=2, max_tokens=99).json()["choices"]
    assert [choice["text"] for choice in choices] == [SAID[0]] * 2
    assert scripted.post("/generate", inputs="a").json()["generated_text"] == SAID[0]
    answer = scripted.put("/api", prompts=["a"], tokens_to_generate=99).json()
    assert answer["tokens"] == [[*scripted.ids("a"), *turns[0], tiny.EOS]]


def test_limits_and_stops_apply_and_the_end_id_repeats_past_the_turn(scripted, turns):
    def ask(**more):
        body = {"prompt": "a", "max_tokens": 99, "return_token_ids": True} | more
        (choice,) = scripted.post("/v1/completions", **body).json()["choices"]
        return choice

    assert ask(max_tokens=2)["token_ids"] == turns[0][:2]
    assert ask(stop=" answer")["text"] == "The first"
    assert ask(ignore_eos=True)["token_ids"] == (turns[0] + [tiny.EOS] * 99)[:99]


def test_each_token_is_certain(scripted):
    answer = chat(scripted, 2, logprobs=True, top_logprobs=3).json()
    entries = answer["choices"][0]["logprobs"]["content"]
    assert "".join(entry["token"] for entry in entries).startswith(SAID[2])
    for entry in entries:
        top = [(other["token"], other["logprob"]) for other in entry["top_logprobs"]]
        assert (entry["logprob"], top) == (0, [(entry["token"], 0)])


def test_a_token_that_a_grammar_forbids_fails_its_request_alone(scripted, turns):
    patterns = [r"The [a-z ]+\.", r"The [0-9]+", r"The [a-z ]+\. More"]
    ask = functools.partial(scripted.post, "/v1/completions", prompt="a", max_tokens=99)
    scripted.puppet.allow(1)
    with ThreadPoolExecutor(len(patterns)) as pool:
        pending = [pool.submit(ask, guided_regex=regex) for regex in patterns]
        eventually(lambda: scripted.service.num_queued == len(patterns))
        scripted.puppet.allow(None)
    fits, differs, ends_early = (future.result() for future in pending)
    assert fits.json()["choices"][0]["text"] == SAID[0]
    assert (differs.status_code, ends_early.status_code) == (500, 500)
    assert "does not allow after 'The" in differs.text
    assert f"token {len(turns[0])} of the scripted answer is 0 ('<|eos|>')" in ends_early.text


def test_what_needs_logits_is_refused(scripted):
    for response in [
        scripted.post("/v1/completions", prompt="a b", echo=True, logprobs=1),
        scripted.post("/generate", inputs="a b", parameters={"decoder_input_details": True}),
        scripted.put("/api", prompts=["a b"], tokens_to_generate=0, logprobs=True),
        scripted.put("/api", prompts=["a b"], tokens_to_generate=5, beam_width=2),
    ]:
        assert response.status_code in (400, 422)
        assert "needs a model's logits" in response.text


def load(path, values, **options):
    path.write_bytes(values if isinstance(values, bytes) else json.dumps(values).encode())
    return load_script(Script.read(path), EngineOptions.parse(options)).model


def test_the_fingerprint_covers_the_turns_and_not_the_file(folder, tmp_path):
    def fingerprint(name, turns):
        return load(tmp_path / name, {"tokenizer": str(folder), "turns": turns}).fingerprint

    assert fingerprint("a", [[5, 6]]) == fingerprint("b", [[5, 6]])
    assert len({fingerprint("a", turns) for turns in ([[5, 6]], [[5], [6]], [[5, 7]])}) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (b"{", "is not valid JSON"),
        (b"[" * 100_000, "is not valid JSON"),
        (b"{\xff}", "is not valid UTF-8"),
        (b"[[1]]", "must be an object with tokenizer and turns"),
        (b'{"turns": [[1]]}', "lacks tokenizer"),
        ({"turn": []}, "must be one of tokenizer, turns, not 'turn'"),
        ({"tokenizer": 5}, "must be a hub id or a folder, not 5"),
        ({"tokenizer": "a\0"}, "must be a hub id or a folder"),
        ({"tokenizer": "a" * 5000}, "File name too long"),
        ({"tokenizer": "./gone"}, "gone, which does not exist"),
        ({"tokenizer": "."}, "has neither tokenizer.json nor tokenizer.model"),
        ({"turns": []}, "at least one list of ids"),
        ({"turns": [1, 2]}, r"turns\[0\] in .* must be a list of token ids, not 1"),
        ({"turns": [[1], [2, True]]}, r"turns\[1\]\[1\] in .* not True"),
        ({"turns": [[-1]]}, "not -1"),
        ({"turns": [[399], [1, 400]]}, r"turns\[1\]\[1\] in .* is 400, .* ids end at 399"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_by_its_cause(folder, tmp_path, change, cause):
    good = {"tokenizer": str(folder), "turns": [[5]]}
    with pytest.raises(LockstepError, match=cause):
        load(tmp_path / "script.json", change if isinstance(change, bytes) else good | change)


@pytest.mark.parametrize(
    "option", [{"speculate": "ngram"}, {"quantize": "q8"}, {"threads": 1}, {"kv_cache_size": 0}]
)
def test_an_option_for_weights_is_refused(folder, tmp_path, option):
    with pytest.raises(LockstepError, match=f"runs no model, so leave out {next(iter(option))}"):
        load(tmp_path / "script.json", {"tokenizer": str(folder), "turns": [[5]]}, **option)


def test_a_tokenizer_with_no_end_token_is_refused(folder, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    with pytest.raises(LockstepError, match="names no eos_token"):
        load(tmp_path / "script.json", {"tokenizer": ".", "turns": [[5]]})


def test_of_a_hub_model_no_weights_are_downloaded(hub, tmp_path):
    model = load(tmp_path / "script.json", {"tokenizer": "org/tiny", "turns": [[5]]})
    assert (model.vocab_size, "tokenizer.json" in hub.calls) == (tiny.VOCAB_SIZE, True)
    assert [name for name in hub.calls if "safetensors" in name] == []


def test_the_command_finds_the_tokenizer_beside_a_file_with_a_bom(folder, turns):
    path = folder.parent / "script.json"
    path.write_text(json.dumps({"tokenizer": folder.name, "turns": turns}), encoding="utf-8-sig")
    with started("--script", path, "--port", 0, "--default-seed", 7) as (_, url, banner):
        body = {"messages": conversation(1)}
        response = requests.post(url + "/v1/chat/completions", json=body, timeout=PATIENCE)
    assert (content(response), response.headers["x-lockstep-seed"]) == (SAID[1], "7")
    assert "3 turns" in banner

    command = [*COMMAND, "a/model", "--script", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "leave out 'a/model'" in done.stderr
