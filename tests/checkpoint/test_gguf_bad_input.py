"""A GGUF file that is damaged, or that asks for what we lack, gets one line with the cause."""

import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from lockstep import LLM, ModelError, OptionError
from support import tiny, tiny_gguf


def refusal(model, error_type=ModelError, **options):
    with pytest.raises(error_type) as caught:
        LLM(model, **options)
    message = str(caught.value)
    assert "\n" not in message
    assert len(message) < 400
    return message


def text(data):
    return struct.pack("<Q", len(data)) + data


def header(keys=(), tensors=()):
    counts = struct.pack("<IQQ", 3, len(tensors), len(keys))
    return b"".join([b"GGUF", counts, *keys, *tensors, bytes(64)])


def array(kind, count, data=b""):
    return text(b"k") + struct.pack("<IIQ", 9, kind, count) + data


def tensor(sizes, kind=0, offset=0):
    return text(b"t") + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


@pytest.fixture
def write(tiny_model, tmp_path):
    return lambda variant="llama", **options: tiny_gguf.save(
        tiny_model(variant), tmp_path / "x.gguf", **options
    )


HEADERS = [
    (b"", "is empty"),
    (b"ggml", "not a GGUF file"),
    (b"version https://git-lfs", "git lfs pull"),
    (b"GGUF\1\0\0\0", "GGUF version 1"),
    (b"GGUF\0\0\0\3", "big-endian"),
    (b"GGUF\3\0\0\0\0", "header reaches past byte 9"),
    (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), f"claims {2**60} tensors"),
    (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), f"claims {2**60} keys"),
    (header([struct.pack("<Q", 2**63)]), "bytes for a name"),
    (header([text(b"a\nb")]), "is not a name"),
    (header([text(b"k") + struct.pack("<IQ", 8, 2**63)]), "header reaches past"),
    (header([text(b"k") + struct.pack("<I", 13)]), "k holds values of type 13"),
    (header([array(0, 0)] * 2), "has 'k' twice"),
    (header([array(8, 2**40)]), "items for k"),
    (header([array(8, 10**6)]), "header reaches past"),
    (header([array(8, 1, struct.pack("<Q", 2**64 - 1))]), "header reaches past"),
    (header([array(8, 1, text(b"\xff"))]), "item 0 of k is not UTF-8"),
    (header([array(6, 10**6)]), "header reaches past"),
    (header([array(9, 1)]), "k holds values of type 9"),
    (header([text(b"general.alignment") + struct.pack("<II", 4, 0)]), "not a power of two"),
    (header(tensors=[tensor([1] * 5)]), "5 axes for t"),
    (header(tensors=[tensor([2**63] * 4)]), "t reaches past the end"),
    (header(tensors=[tensor([1], offset=4)]), "t is not aligned"),
    (header(tensors=[tensor([16, 2], Type.Q4_0)]), "not whole blocks of Q4_0"),
    (header(tensors=[tensor([1], 999)]), "stored as type 999"),
    (header(), "lacks general.architecture"),
]


@pytest.mark.parametrize(("data", "cause"), HEADERS, ids=[cause for _, cause in HEADERS])
def test_a_bad_header(tmp_path, data, cause):
    (path := tmp_path / "x.gguf").write_bytes(data)
    assert cause in refusal(path)


def test_other_tensor_types_are_refused_by_their_names(tmp_path):
    ours = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
    ours += ["MXFP4", "NVFP4", "IQ4_NL", "IQ4_XS", "Q3_K", "Q2_K"]
    ours += ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"]
    for kind in set(gguf.GGML_QUANT_SIZES) - {Type[name] for name in ours}:
        (path := tmp_path / "x.gguf").write_bytes(header(tensors=[tensor([256], kind)]))
        assert f"is stored as {kind.name};" in refusal(path)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("general.architecture", "mamba", "smollm3, not 'mamba'"),
        ("general.type", "adapter", "not 'adapter'"),
        ("general.sampling.top_p", 7.0, "top_p must be"),
        ("llama.expert_count", 8, "sets expert_count to 8"),
        ("llama.attention.sliding_window", 64, "sets attention.sliding_window to 64"),
        ("llama.attention.causal", False, "sets attention.causal to False"),
        ("llama.something_new", 1.5, "sets something_new to 1.5"),
        ("prism.hadamard.version", 1, "sets prism.hadamard.version"),
        ("llama.block_count", None, "x.gguf lacks llama.block_count"),
        ("llama.block_count", 3, "lack blk.2.attn_q.weight"),
        ("llama.block_count", 1, "has blk.1.attn_k.weight, which Lockstep does not support"),
        ("llama.feed_forward_length", 204, "(203, 168), but its metadata implies (204, 168)"),
        ("llama.attention.head_count", [6, 3], "llama.attention.head_count in x.gguf must be"),
        ("llama.attention.head_count_kv", 4, "is not a multiple"),
        ("llama.attention.value_length", 32, "value_length in x.gguf must be 28, not 32"),
        ("llama.rope.dimension_count", 14, "dimension_count in x.gguf must be 28, not 14"),
        ("llama.rope.scaling.type", "dynamic", "not 'dynamic'"),
        ("llama.rope.freq_base", float("nan"), "llama.rope.freq_base in x.gguf must be"),
        ("tokenizer.chat_template", 1, "chat_template in x.gguf must be a string"),
        ("tokenizer.ggml.model", "t5", "not 't5'"),
        ("tokenizer.ggml.pre", "falcon", "sets tokenizer.ggml.pre to 'falcon'"),
        ("tokenizer.ggml.pre", None, "lacks tokenizer.ggml.pre"),
        ("tokenizer.ggml.normalizer.lowercase", True, "sets tokenizer.ggml.normalizer.lowercase"),
        ("tokenizer.ggml.metaspace.prepend_scheme", "first", "prepend_scheme in x.gguf must be"),
        ("tokenizer.ggml.tokens", [1, 2], "must be a list of str"),
        ("tokenizer.ggml.tokens", ["a"] * tiny.VOCAB_SIZE, "has the token 'a' twice"),
        ("tokenizer.ggml.token_type", [1], "has 1 items for 405 tokens"),
        ("tokenizer.ggml.merges", ["a " + "b" * 999], "into no token"),
        ("tokenizer.ggml.merges", ["<|eo s|>"], "merges in x.gguf are damaged"),
    ],
)
def test_bad_metadata(write, key, value, cause):
    assert cause in refusal(write(metadata={key: value}))


@pytest.mark.parametrize(
    ("name", "floats", "cause"),
    [
        ("blk.0.attn_q_norm.weight", np.ones(28), "has blk.0.attn_q_norm.weight, which"),
        ("blk.0.attn_k.bias", np.ones(56), "lack blk.0.attn_q.bias"),
        ("rope_freqs.weight", np.zeros(14), "rope_freqs.weight in x.gguf cannot hold 0"),
        ("rope_freqs.weight", np.ones(13), "rope_freqs.weight has shape (13,)"),
    ],
)
def test_a_bad_tensor(write, name, floats, cause):
    added = {name: floats.astype(np.float32)}
    assert cause in refusal(write(edit=lambda tensors: tensors.update(added)))


@pytest.mark.parametrize("key", ["attention.head_count_kv", "attention.key_length"])
@pytest.mark.parametrize(("variant", "prefix"), [("gpt2", "gpt2"), ("neox", "gptneox")])
def test_heads_that_a_family_cannot_have(write, variant, prefix, key):
    assert f"{key} in x.gguf must be" in refusal(write(variant, metadata={f"{prefix}.{key}": 1}))


def test_a_quantised_vector(write):
    path, name = write("llama-blocks"), text(b"output_norm.weight") + struct.pack("<IQ", 1, 256)
    path.write_bytes(path.read_bytes().replace(name + b"\0", name + bytes([Type.Q8_0])))
    assert "output_norm.weight is stored as Q8_0, and must be floats" in refusal(path)


def test_a_download_that_stopped(write):
    path = write()
    path.write_bytes(path.read_bytes()[:-100])
    assert "is truncated or damaged" in refusal(path)


def test_a_split_model_with_files_missing_or_renamed(write):
    first = write(split_max_tensors=12)
    second = first.with_name("x-00002-of-00002.gguf")
    second.unlink()
    assert "has no x-00002-of-00002.gguf" in refusal(first)
    second.write_bytes(first.read_bytes())
    assert "has split.no 0 and split.count 2" in refusal(first)
    assert "which its name does not match" in refusal(first.rename(first.with_name("x.gguf")))


def test_bad_ways_to_name_a_file(write, tiny_model):
    path = write()
    assert "there is no file 'models/x.gguf'" in refusal("models/x.gguf")
    assert "is one file" in refusal(f"{path}:Q4_0")
    assert "has no GGUF files" in refusal(f"{tiny_model('llama')}:Q4_0")
    assert "revision applies to hub models" in refusal(path, OptionError, revision="main")


def test_a_missing_file_is_named_as_such(tmp_path):
    (tmp_path / "link.gguf").symlink_to(tmp_path / "gone.gguf")
    assert "a link to nothing" in refusal(tmp_path / "link.gguf")
    assert "there is no file" in refusal(f"{tmp_path}/gone.gguf:Q4_0")
