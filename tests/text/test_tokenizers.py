"""Both kinds of tokenizer file, and detokenising."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lockstep import LLM, SamplingParams
from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.files import open_model
from lockstep.text.detokenizer import Detokenizer
from lockstep.text.prompts.chat import ChatTemplate
from lockstep.text.tokenizers.base import load_tokenizer
from lockstep.text.tokenizers.spans import byte_spans, character_offsets
from support import tiny

TEXTS = [
    "The ferry left",
    "naïve 🐔 你好\n\tx  y",
    "a</s>the road<s> the sea",
    "<s>[INST] Hi",
    " the sea",
    "",
]


def tokenizer_in(folder):
    return load_tokenizer(open_model(folder, None, DiskCache()))


@pytest.fixture(scope="module")
def converted_folder(sentencepiece_folder, tmp_path_factory):
    """The same vocabulary as transformers writes it into tokenizer.json."""
    folder = tmp_path_factory.mktemp("converted")
    converted = transformers.LlamaTokenizer.from_pretrained(
        sentencepiece_folder, add_bos_token=True
    )
    converted.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def byte_level(tiny_model):
    return tokenizer_in(tiny_model("llama"))


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece_folder", "converted_folder"])
def tokenizer(request):
    value = request.getfixturevalue(request.param)
    return value if request.param == "byte_level" else tokenizer_in(value)


@pytest.mark.parametrize("text", TEXTS)
def test_sentencepiece_gives_transformers_ids(sentencepiece_folder, converted_folder, text):
    expected = transformers.AutoTokenizer.from_pretrained(converted_folder).encode(text)
    assert tokenizer_in(sentencepiece_folder).encode(text) == expected
    assert tokenizer_in(converted_folder).encode(text) == expected


@pytest.mark.parametrize("legacy", [False, True])
def test_llama_2s_own_layout_gives_transformers_ids(converted_folder, tmp_path, legacy):
    folder = tiny.copy(converted_folder, tmp_path / "model")
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    normalizer = {"type": "Sequence", "normalizers": steps}
    tiny.edit_json(folder / "tokenizer.json", normalizer=normalizer, pre_tokenizer=None)
    tiny.edit_json(folder / "tokenizer_config.json", legacy=legacy)
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), tokenizer_in(folder)
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]


@pytest.mark.parametrize(
    "settings",
    [
        {"add_prefix_space": True},
        {
            "added_tokens_decoder": {
                id: {"content": text, "special": True, "rstrip": id == "400"}
                for id, text in [("0", "<|eos|>"), ("2", "<|end|>"), ("400", "<new>")]
            }
        },
    ],
)
def test_settings_beside_tokenizer_json_act_as_in_transformers(model_copy, settings):
    tiny.edit_json(
        model_copy / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", **settings
    )
    tiny.edit_json(model_copy / "special_tokens_map.json", eos_token="<|end|>")
    theirs, ours = transformers.AutoTokenizer.from_pretrained(model_copy), tokenizer_in(model_copy)
    text = "the<new>  sea<|end|>"
    assert ours.encode(text) == ours.encode_around_special_tokens(text) == theirs.encode(text)
    assert ours.named_tokens["eos_token"] == theirs.eos_token


def test_sentencepiece_follows_its_settings(sentencepiece_folder, tmp_path):
    folder = tiny.copy(sentencepiece_folder, tmp_path / "model")
    added = {"400": {"content": "<turn>", "special": True}, "401": {"content": "<word>"}}
    settings = {"legacy": True, "add_bos_token": False, "add_eos_token": True}
    tiny.edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, **settings)
    tokenizer = tokenizer_in(folder)
    the = tokenizer.piece_id("▁the")
    assert tokenizer.encode("the<turn>the<word>the") == [the, 400, the, 401, the, 2]
    assert tokenizer.special_token_ids == {0, 1, 2, 400}


def test_an_answer_keeps_its_leading_space_and_ends_at_sentencepieces_eos(sentencepiece_folder):
    with LLM(sentencepiece_folder) as llm:
        bos, the = llm.tokenize("the")
        assert llm.token_bytes(the) == b" the"
        answers = llm.generate(
            ["", "x"], [SamplingParams(max_tokens=2, logit_bias={id: 100}) for id in (the, 2)]
        )
    assert answers[0].prompt_token_ids == [bos]
    assert [(a.text, a.finish_reason) for a in answers] == [(" the the", "length"), ("", "stop")]


def test_a_template_that_writes_bos_gets_no_second_one(sentencepiece_folder, converted_folder):
    for tokenizer in map(tokenizer_in, (sentencepiece_folder, converted_folder)):
        template = ChatTemplate("{{ bos_token }}{{ messages[0].content }}", tokenizer, None)
        plain = template.encode([{"role": "user", "content": "the"}], len)
        assert plain == tokenizer.encode("<s>the", add_special_tokens=False)
        # A look-alike later in the message changes nothing before it.
        guarded = template.encode([{"role": "user", "content": "the </s>"}], len)
        assert guarded[: len(plain)] == plain
        assert [id for id in guarded if id in tokenizer.special_token_ids] == [1]


def test_truncation_and_padding_saved_in_the_file_are_not_applied(model_copy, byte_level):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = json.loads(
        '{"strategy": {"Fixed": 99}, "direction": "Right", "pad_to_multiple_of": null,'
        ' "pad_id": 0, "pad_type_id": 0, "pad_token": "<|eos|>"}'
    )
    tiny.edit_json(model_copy / "tokenizer.json", truncation=truncation, padding=padding)
    assert tokenizer_in(model_copy).encode(tiny.PROSE[:60]) == byte_level.encode(tiny.PROSE[:60])


@given(text=st.text(st.sampled_from("ab é€🐔\n你"), max_size=20).map("x".__add__))
def test_no_piece_splits_a_character(tokenizer, text):
    ids = tokenizer.encode(text)
    detokenizer = Detokenizer(tokenizer)
    pieces = [*map(detokenizer.add, ids), detokenizer.flush()]
    assert "".join(pieces).removeprefix(" ") == text


def test_an_answer_that_ends_within_a_character_shows_a_replacement(byte_level):
    detokenizer = Detokenizer(byte_level)
    assert [detokenizer.add(id) for id in byte_level.encode("🐔")[:3]] == ["", "", ""]
    assert detokenizer.flush() == "\ufffd"


def test_special_tokens_show_only_if_asked_and_padding_ids_never(byte_level):
    ids = [*byte_level.encode("a<|end|>b"), 403]
    assert "".join(map(Detokenizer(byte_level).add, ids)) == "ab"
    assert "".join(map(Detokenizer(byte_level, keep_special_tokens=True).add, ids)) == "a<|end|>b"


def stream(tokenizer, text, stops, **options):
    detokenizer = Detokenizer(tokenizer, stops, **options)
    pieces = [detokenizer.add(id) for id in tokenizer.encode(text) if not detokenizer.has_stopped]
    return pieces, detokenizer.flush()


def test_the_start_of_a_stop_string_is_held_and_released(byte_level):
    def sent(text):
        pieces, rest = stream(byte_level, text, ["two three"])
        return "".join(pieces), rest

    assert sent("one two three four") == ("one ", "")
    assert sent("one two thr") == ("one ", "two thr")
    assert sent("one two thrice") == ("one two thrice", "")


@given(
    text=st.lists(st.sampled_from([" the", "t", "he", " ", "é"]), max_size=12).map("".join),
    stops=st.lists(st.text("the é", min_size=1, max_size=4), max_size=3),
    keep=st.booleans(),
)
def test_stop_strings_act_as_if_the_text_came_letter_by_letter(byte_level, text, stops, keep):
    expected = text
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if keep else end - max(lengths)]
            break
    pieces, rest = stream(byte_level, text, stops, keep_stop_string=keep)
    assert "".join(pieces) + rest == expected


@pytest.mark.parametrize("text", TEXTS)
def test_a_continuation_gets_no_space_of_its_own(tokenizer, text):
    assert (
        b"".join(map(tokenizer.token_bytes, tokenizer.encode_continuation(text))) == text.encode()
    )


@given(text=st.text(st.sampled_from("the rod\né🐔"), max_size=30))
def test_spans_cover_a_text_in_order(tokenizer, text):
    pieces = [tokenizer.token_bytes(id) for id in tokenizer.encode(text)]
    data, position = text.encode(), 0
    for start, stop in byte_spans(data, pieces):
        assert start <= position <= stop
        data[start:stop].decode()
        position = stop
    assert position == len(data)


def test_spans_find_the_text_again_after_a_normalised_letter():
    text, pieces = "cafe\u0301 au lait", [b"<s>", b" caf", "é".encode(), b" au", b" lait"]
    assert list(byte_spans(text.encode(), pieces)) == [(0, 0), (0, 3), (3, 6), (6, 9), (9, 14)]
    assert character_offsets(text, pieces) == [0, 0, 3, 5, 8]
