"""Tokenizers rebuilt from GGUF's metadata, against the originals."""

import json

import pytest
import sentencepiece
import transformers
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st

from lockstep import ModelError
from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import open_model
from lockstep.checkpoint.gguf_header import read_header
from lockstep.text.prompts.chat import ChatTemplate
from lockstep.text.tokenizers.base import load_tokenizer
from lockstep.text.tokenizers.from_gguf import build_tokenizer
from lockstep.text.tokenizers.gguf_vocabulary import Vocabulary
from support import o200k, oracle, tiny, tiny_gguf

AWKWARD = [
    " ",
    "     ",
    "\n",
    "\r\n",
    "\t",
    "\xa0",
    "\x85",
    "\0",
    "e\u0301",
    "\u212b",
    "Ⅻ",
    "½",
    "٣",
]
AWKWARD += ["1", "2345", "'s", "'LL", "the", "ferry", "你好", "👩‍👧", "<|", "|>", "...", "ﬁ", "Ġ"]


def texts(*more):
    return st.lists(st.sampled_from([*AWKWARD, *more]), max_size=12).map("".join)


def vocabulary(metadata, **changes):
    changes = {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Vocabulary(Config("x.gguf", {"general.architecture": "llama"} | metadata | changes))


def build(metadata, **changes):
    return build_tokenizer(vocabulary(metadata, **changes), "")


def with_tokens(metadata, kinds):
    """In place of the padding, from id 400."""
    added = {"tokens": list(kinds), "token_type": [*map(int, kinds.values())]}
    added["scores"] = [0.0] * len(kinds)
    keys = {f"tokenizer.ggml.{key}": more for key, more in added.items()}
    return metadata | {k: metadata[k][:400] + more for k, more in keys.items() if k in metadata}


@pytest.fixture(scope="module")
def byte_level(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "x.gguf"
    return read_header(tiny_gguf.save(tiny_model("llama"), path))[0]


@pytest.fixture(scope="module")
def pieces(sentencepiece_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "x.gguf"
    return read_header(tiny_gguf.save(sentencepiece_folder, path))[0]


@pytest.fixture(params=["byte_level", "pieces"])
def metadata(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("model", "pre"),
    [(oracle.SMOLLM, "smollm"), (oracle.GPT2, "gpt-2"), (oracle.PYTHIA, "olmo"), (None, "gpt-4o")],
)
def test_real_vocabularies_give_their_own_ids(model, pre):
    files = open_model(model or o200k.tokenizer_folder(), None, DiskCache())
    source, original = (
        json.loads(files.require("tokenizer.json").read_text()),
        load_tokenizer(files),
    )
    ids = range(len(original.pieces()))
    kinds = {id: 3 if token.is_special else 4 for id, token in original.added_tokens.items()}
    ours = build(
        {},
        model="gpt2",
        pre=pre,
        tokens=[original.piece(id) for id in ids],
        token_type=[kinds.get(id, 1) for id in ids],
        merges=[m if isinstance(m, str) else " ".join(m) for m in source["model"]["merges"]],
    )

    @given(texts("<|endoftext|>", "<|im_end|>", tiny.PROSE[:200]))
    def check(text):
        assert ours.encode(text) == original.encode(text)

    check()


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["I", "'", "LL", " goOn", " 1234", ".(", "x", "\n", "\n", "y"]),
        ("smollm", ["I", "'", "LL", " goOn", " ", *"1234", ".(", "x", "\n", "\n", "y"]),
        ("llama-bpe", ["I", "'LL", " goOn", " ", "123", "4", ".(", "x", "\n\n", "y"]),
        ("qwen2", ["I", "'LL", " goOn", " ", *"1234", ".(", "x", "\n\n", "y"]),
        ("gpt-4o", ["I'LL", " go", "On", " ", "123", "4", ".(", "x", "\n\n", "y"]),
        ("tekken", ["I", "'LL", " go", "On", " ", *"1234", ".(", "x", "\n\n", "y"]),
        ("tekken-num3", ["go", "On", " ", "1", "234", "567", ".", "12", "345"]),
        ("qwen2", ["ไม", "่", " ", "1", "2"]),
        ("qwen35", ["ไม่", " ", "1", "2", ".\n", "I", "'LL"]),
        ("minicpm5", ["a", "  ", "123", "4"]),
        ("seed-coder", ["a", ".", "\n", "1", "2"]),
        ("ufakzeka", ["Ali", "'den", " ", "1", "2"]),
        ("deepseek-llm", ["I", "'", "LL", " мир", " ", "1234", "你好", "。", "\n", "\n"]),
        ("deepseek-v3", ["a", ".b", " ", "123", "4", "你好かな", "é", ".\n"]),
        ("poro-chat", ["I'LL", " go12", ".(", "x"]),
        ("viking", ["I'LL", " go", "1", "2", ".(", "x"]),
        ("superbpe", ["go on, ", "1", "234", "567", " x"]),
    ],
)
def test_the_named_split_cuts_the_words(byte_level, pre, words):
    cut = build(byte_level, pre=pre)._tokenizer.pre_tokenizer.pre_tokenize_str("".join(words))
    assert ["".join(words)[start:stop] for _, (start, stop) in cut] == words


def test_qwen_3_5_is_cut_as_transformers_cuts_it(byte_level):
    ours = build(byte_level, pre="qwen35")._tokenizer
    theirs = transformers.Qwen3_5Tokenizer().backend_tokenizer

    def words_of(tokenizer, text):
        return tokenizer.pre_tokenizer.pre_tokenize_str(tokenizer.normalizer.normalize_str(text))

    @given(texts("ไม่", "नमस्ते", "\u0301"))
    def check(text):
        assert words_of(ours, text) == words_of(theirs, text)

    check()


@pytest.fixture(scope="module")
def gemma4(pieces):
    """SentencePiece's vocabulary with merges, some of which join words or lines."""
    more = dict.fromkeys(["\n", "\n\n", "▁▁", "e▁", "▁the▁"], TokenType.NORMAL)
    metadata = with_tokens(pieces, more | {"<|turn>": TokenType.CONTROL})
    tokens = metadata["tokenizer.ggml.tokens"]
    pairs = [(token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token))]
    merges = [" ".join(pair) for pair in pairs if set(pair) <= set(tokens)]
    own = {"model": "gemma4", "merges": merges, "add_space_prefix": False}
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in own.items()}


def test_gemma_4_gives_the_ids_that_transformers_gives(gemma4):
    ours = build(gemma4, add_bos_token=False)  # as early conversions have it
    theirs = transformers.GemmaTokenizer(
        {text: id for id, text in enumerate(gemma4["tokenizer.ggml.tokens"])},
        [tuple(merge.split(" ")) for merge in gemma4["tokenizer.ggml.merges"]],
        extra_special_tokens=["<|turn>"],
    )
    assert ours.encode(" the \n\n<|turn>") == [1, 404, 401, 405]

    @given(texts("<|turn>", tiny.PROSE[:200]))
    def check(text):
        assert ours.encode(text) == [1, *theirs.encode(text, add_special_tokens=False)]
        assert ours.decode(ours.encode(text)[1:]) == text

    check()


def test_gemma_4_without_a_byte_token_is_refused(gemma4):
    tokens = ["<other>" if x == "<0xE4>" else x for x in gemma4["tokenizer.ggml.tokens"]]
    with pytest.raises(ModelError, match="lacks the byte token <0xE4>"):
        build(gemma4, tokens=tokens)


def test_llama_3_takes_a_whole_word_that_no_merge_makes(byte_level):
    metadata = with_tokens(byte_level, {"zzq": TokenType.NORMAL})
    assert build(metadata, pre="llama-bpe").encode("zzq") == [0, 400]
    assert 400 not in build(metadata, pre="smaug-bpe").encode("zzq")


@pytest.mark.parametrize("changes", [{}, {"scores": [-1000.0] * tiny.VOCAB_SIZE}])
def test_sentencepiece_gives_its_own_ids_even_with_the_scores_lost(
    pieces, sentencepiece_folder, changes
):
    ours = build(pieces, **changes)
    original = sentencepiece.SentencePieceProcessor(str(sentencepiece_folder / "tokenizer.model"))
    assert ours.encode(tiny.PROSE) == [1, *original.Encode(tiny.PROSE)]

    @given(texts())
    def check(text):
        assert ours.encode(text) == [1, *original.Encode(text)]
        assert ours.decode(ours.encode(text)[1:]) == text

    check()


def test_where_sentencepiece_puts_spaces(pieces, sentencepiece_folder):
    the = build(pieces).piece_id("▁the")
    assert build(pieces).encode("the</s>the") == [1, the, 2, the]
    assert build(pieces, add_space_prefix=False).encode(" the</s> the") == [1, the, 2, the]
    first = build(pieces, **{"metaspace.prepend_scheme": "first"})
    theirs = transformers.LlamaTokenizer.from_pretrained(sentencepiece_folder, add_bos_token=True)
    for text in ("the</s>the", " the</s> the"):
        assert first.encode(text) == theirs.encode(text)


def test_bos_and_eos_are_added_as_the_file_says(metadata):
    plain = build(metadata).encode("the", add_special_tokens=False)
    for bos, eos in [([], []), ([1], []), ([], [2]), ([1], [2])]:
        flags = {"add_bos_token": bool(bos), "add_eos_token": bool(eos)}
        tokenizer = build(metadata, bos_token_id=1, eos_token_id=2, **flags)
        assert tokenizer.encode("the") == bos + plain + eos


def test_a_markers_text_in_a_message_stays_text_and_a_words_does_not(metadata):
    kinds = {
        "[TURN]": TokenType.CONTROL,
        "<|old|>": TokenType.USER_DEFINED,
        "<stop>": TokenType.NORMAL,
        "<word>": TokenType.USER_DEFINED,
    }
    tokenizer, text = build(with_tokens(metadata, kinds), eos_token_id=402), "".join(kinds)
    assert tokenizer.encode(text, add_special_tokens=False) == [400, 401, 402, 403]
    template = ChatTemplate("[TURN]{{ messages[0].content }}{{ eos_token }}", tokenizer, None)
    ids = template.encode([{"role": "user", "content": text}], len)
    assert [id for id in ids if id >= 400] == [400, 403, 402]
    assert tokenizer.decode(ids[1:-1]) == text


def test_the_ends_of_a_turn_are_known_by_their_text(byte_level):
    kinds = {"<|eot_id|>": TokenType.CONTROL, "</s>": TokenType.NORMAL, "<m>": TokenType.CONTROL}
    assert vocabulary(with_tokens(byte_level, kinds), eom_token_id=402).end_ids == {
        0,
        tiny.END,
        400,
        402,
    }


@pytest.mark.parametrize("kind", [TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.UNUSED])
@pytest.mark.parametrize("text", ["<|im_end|>", "<end_of_turn>", "<|return|>", "[EOT]"])
def test_an_end_of_turn_of_any_type_is_a_marker(metadata, text, kind):
    metadata = with_tokens(metadata, {text: kind})
    assert 400 in vocabulary(metadata).end_ids
    assert 400 in build(metadata).special_token_ids
    assert build(metadata).encode(text, add_special_tokens=False) == [400]


def test_an_end_may_be_known_from_a_key_or_the_template(byte_level):
    metadata = with_tokens(byte_level, {"</s>": TokenType.NORMAL, "<m>": TokenType.UNUSED})
    assert 400 in vocabulary(metadata | {"tokenizer.chat_template": "{{ x }}</s>"}).end_ids
    for role in ("eos", "fim_sep"):
        assert 401 in vocabulary(metadata, **{f"{role}_token_id": 401}).end_ids


def test_beside_gemmas_end_the_html_tag_is_an_ordinary_word(pieces):
    kinds = {"<eos>": TokenType.CONTROL, "</s>": TokenType.USER_DEFINED}
    tokens = ["<other>" if x == "</s>" else x for x in pieces["tokenizer.ggml.tokens"]]
    gemma = with_tokens(pieces | {"tokenizer.ggml.tokens": tokens}, kinds)
    assert vocabulary(gemma, eos_token_id=400).end_ids == {400}
    assert 401 not in build(gemma, eos_token_id=400).special_token_ids


@pytest.mark.parametrize("architecture", ["phi3", "llama"])
def test_only_phi_3s_markers_swallow_the_space_after_them(pieces, architecture):
    metadata = with_tokens(pieces, {"<|user|>": TokenType.CONTROL})
    tokenizer = build(metadata | {"general.architecture": architecture})
    is_same = tokenizer.encode("<|user|>\nthe") == tokenizer.encode("<|user|>the")
    assert is_same == (architecture == "phi3")
    assert tokenizer.encode("<s>\nthe") != tokenizer.encode("<s>the")


def test_padding_has_no_text_and_an_ordinary_pad_token_stays_ordinary(metadata):
    old = with_tokens(metadata, {"[PAD400]": TokenType.USER_DEFINED})
    for tokenizer in (build(each, padding_token_id=300) for each in (metadata, old)):
        assert tokenizer.token_bytes(400) == b""
        assert 400 not in tokenizer.encode("[PAD400]")
        assert 300 not in tokenizer.special_token_ids
