"""Ids that are not text: how a model gets them, and that no text is ever made of them."""

import json
import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep import LLM, ModelError, OptionError, RequestError, SamplingParams
from lockstep.base.options import EngineOptions
from lockstep.engine.request import TokenScore
from lockstep.loading.blueprint import follow_recipe, read_blueprint
from lockstep.media.modalities import IdRange, Modalities
from lockstep.media.modalities_file import MAX_FILE_BYTES, MAX_RANGES, read_modalities
from lockstep.runtime.stream.grouping import Grouper
from support import tiny
from support.bits import bits

RANGES = [
    {"first": 300, "last": 399, "kind": "video"},
    {"first": 200, "last": 249, "kind": "audio"},
    {"first": 250, "last": 299, "kind": "vision"},
]
FILE = {"ranges": RANGES, "frame_tokens": 3}
PARAMS = SamplingParams(seed=1, max_tokens=60, ignore_eos=True, logprobs=2)


def write(path, values):
    path.write_bytes(values if isinstance(values, bytes) else json.dumps(values).encode())
    return path


@pytest.fixture(scope="module")
def mixed(tiny_model, tmp_path_factory):
    path = write(tmp_path_factory.mktemp("media") / "kinds.json", FILE)
    with LLM(tiny_model("llama"), modalities=path) as opened:
        yield opened


def test_an_answer_switches_kinds_and_only_its_text_is_spelled(llm, mixed):
    (plain,), (answer,) = llm.generate("Hi", PARAMS), mixed.generate("Hi", PARAMS)
    assert bits([answer.token_ids, answer.logprobs]) == bits([plain.token_ids, plain.logprobs])
    assert {kind for kind, _ in mixed.runs(answer.token_ids)} == {
        *("text", "audio", "vision", "video")
    }
    text = llm.detokenize([id for id in answer.token_ids if 3 <= id < 200])
    assert answer.text == text != plain.text
    assert "".join(piece.text for piece in mixed.stream("Hi", PARAMS)) == text
    assert mixed.fingerprint != llm.fingerprint


def test_chat_beams_and_detokenize_spell_only_text(llm, mixed):
    (reply,) = mixed.chat([{"role": "user", "content": "Hi"}], PARAMS)
    for answer in [reply, *mixed.beam_search("Hi", 2, max_tokens=20)]:
        assert any(200 <= id < 400 for id in answer.token_ids)
        assert answer.text == llm.detokenize([id for id in answer.token_ids if 3 <= id < 200])
    assert mixed.detokenize([199, 200, 399]) == llm.detokenize([199])
    assert mixed.token_bytes(300) == b"" != llm.token_bytes(300)


def test_a_stop_string_does_not_match_what_is_not_text(llm, mixed):
    word = llm.token_bytes(300).decode()
    params = SamplingParams(max_tokens=3, logit_bias={300: 100}, stop=[word])
    assert llm.generate("Hi", params)[0].token_ids == [300]
    assert mixed.generate("Hi", params)[0].token_ids == [300] * 3


def test_a_grammar_is_not_met_with_ids_that_spell_nothing(llm, mixed):
    video_id = next(id for id in range(300, 400) if llm.token_bytes(id).isalpha())
    word = llm.token_bytes(video_id).decode()
    params = SamplingParams(seed=1, max_tokens=20, regex=word, logit_bias={video_id: 100})
    assert llm.generate("Hi", params)[0].token_ids[0] == video_id
    (answer,) = mixed.generate("Hi", params)
    assert (answer.text, max(answer.token_ids) < 200) == (word, True)


def test_a_draft_model_gets_the_same_kinds(tiny_model, mixed, tmp_path):
    draft = tiny.copy(tiny_model("gpt2"), tmp_path / "draft")
    tiny.edit_json(draft / "tokenizer.json")  # the same vocabulary in other bytes
    path = write(tmp_path / "kinds.json", FILE)
    with LLM(tiny_model("llama"), modalities=path, speculate=draft) as drafted:
        assert bits(drafted.generate("Hi", PARAMS)) == bits(mixed.generate("Hi", PARAMS))


def test_runs_end_with_a_kind_and_with_a_frame(mixed):
    assert mixed.runs([5, 6, 200, 250, 300, 301, 302, 303, 7]) == [
        ("text", [5, 6]),
        ("audio", [200]),
        ("vision", [250]),
        ("video", [300, 301, 302]),
        ("video", [303]),
        ("text", [7]),
    ]
    assert mixed.runs([300, 301], after=[399, 5, 310, 311]) == [("video", [300]), ("video", [301])]
    with pytest.raises(RequestError, match="a token id must be"):
        mixed.runs([405])


@given(*[st.lists(st.sampled_from([0, 1, 2, 2, 2, 2]))] * 2, st.integers(1, 5), st.integers(1, 4))
def test_frames_arrive_whole_however_the_answer_is_cut(prompt, ids, step, frame_tokens):
    modalities = Modalities((IdRange(1, 1, "audio"), IdRange(2, 2, "video")), frame_tokens)
    tokens = [TokenScore(id, -1.0 * i, ()) for i, id in enumerate(ids)]
    grouper = Grouper(modalities, prompt)
    groups = [
        group
        for start in range(0, len(ids), step)
        for group in grouper.add(tokens[start : start + step], is_last=start + step >= len(ids))
    ]
    assert [token for _, group in groups for token in group] == tokens
    frames = [tokens[a:b] for kind, a, b in modalities.runs(ids, prompt) if kind == "video"]
    assert [list(group) for kind, group in groups if kind == "video"] == frames


def test_only_the_first_process_reads_the_file(tiny_model, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")  # as a shell's <(...) gives
    threading.Thread(target=write, args=(pipe, FILE), daemon=True).start()
    first = read_blueprint(tiny_model("llama"), EngineOptions(modalities=str(pipe)))
    pipe.unlink()
    rank = follow_recipe(follow_recipe(first.recipe()).recipe())
    assert rank.source.modalities == first.source.modalities
    assert rank.source.modalities.kind_of(250) == "vision"


def test_a_model_without_a_tokenizer_takes_ids_if_none_is_text(model_copy, tmp_path):
    (model_copy / "tokenizer.json").unlink()
    (model_copy / "tokenizer_config.json").unlink()
    path = write(tmp_path / "kinds.json", FILE)
    with pytest.raises(ModelError, match=r"neither tokenizer.* leaves some of its ids as text"):
        LLM(model_copy, modalities=path)
    write(path, {"ranges": [{"first": 0, "last": 404, "kind": "audio"}]})
    with LLM(model_copy, modalities=path) as llm:
        (answer,) = llm.generate([7], PARAMS)
        assert (answer.text, llm.runs(answer.token_ids)) == ("", [("audio", answer.token_ids)])
        with pytest.raises(RequestError, match="takes token ids and no text"):
            llm.generate("Hi")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_may_come_from_any_editor(tmp_path, encoding):
    text = json.dumps(
        FILE | {"ranges": [*RANGES, {"first": 0, "last": 9, "kind": "text"}]}, indent=1
    )
    path = write(tmp_path / "kinds.json", text.replace("\n", "\r\n").encode(encoding))
    ranges = (200, 249, "audio"), (250, 299, "vision"), (300, 399, "video")
    assert read_modalities(str(path), 405) == Modalities(ranges, 3)


def one_range(**changes):
    return {"ranges": [RANGES[1] | changes]}


BAD_FILES = {
    "is not valid JSON": b"{",
    "repeats the key": b'{"ranges": [], "ranges": []}',
    "is larger than": b" " * (MAX_FILE_BYTES + 1),
    "must be an object": [],
    "must have a layout or ranges": {},
    "a key of .*'range'": {"range": []},
    "lacks last": {"ranges": [{"first": 1, "kind": "audio"}]},
    "kind of .*vision.*'image'": one_range(kind="image"),
    "last of .*404.*405": one_range(last=405),
    "last of .*200.*199": one_range(last=199),
    "first of .*True": one_range(first=True),
    "audio ids 200 to 300 overlap the vision ids": {
        "ranges": [RANGES[2], RANGES[1] | {"last": 300}]
    },
    "the limit is 1024": {"ranges": RANGES[:1] * (MAX_RANGES + 1)},
    "no ids are video": one_range() | {"frame_tokens": 2},
    "frame_tokens .*not 0": FILE | {"frame_tokens": 0},
    "layout .*'outetts'": {"layout": "outetts"},
    "has ids up to 156937, and the model's end at 404": {"layout": "orpheus"},
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_its_fault(tmp_path, message):
    path = write(tmp_path / "kinds.json", BAD_FILES[message])
    with pytest.raises(OptionError, match=message) as refusal:
        read_modalities(str(path), 405)
    assert str(path) in str(refusal.value)


def test_a_missing_file_is_refused(tiny_model, tmp_path):
    with pytest.raises(OptionError, match=r"cannot read .*absent\.json"):
        LLM(tiny_model("llama"), modalities=tmp_path / "absent.json")
