"""Model folders as people really save them, and as failed downloads leave them."""

import itertools
import json
import math
import subprocess
import sys

import numpy as np
import pytest
import transformers

from lockstep import LLM, ModelError
from lockstep.checkpoint.gguf_header import read_header
from support import blocks, tiny, tiny_gguf
from support.formats import HELLO

TEXT = "It's 2024, cafe\u0301 # # 🐔\r\n\n  <|endoftext|><|end|> a<new>b"
PLACEHOLDERS = {
    b"": "is empty",
    bytes(4096): "starts with zeros",
    b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n": "git lfs pull",
    b"\n<!DOCTYPE html>\n<html><title>404</title></html>": "is a web page",
    b"Entry not found": "an error message from the hub",
}


def seen_by(folder):
    with LLM(folder) as llm:
        return llm.fingerprint, llm.tokenize(TEXT), llm.tokenize_chat(HELLO)


@pytest.fixture
def older_copy(model_copy):
    tiny.split_tokenizer(model_copy)
    tiny.edit_json(
        model_copy / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", chat_template=None
    )
    tiny.edit_json(model_copy / "added_tokens.json", **{"<new>": 400, "<|endoftext|>": 401})
    tiny.edit_json(
        model_copy / "special_tokens_map.json", additional_special_tokens=["<|start|>", "<|end|>"]
    )
    (model_copy / "chat_template.jinja").write_text(tiny.TEMPLATE + "\n")
    return model_copy


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "GPT2Tokenizer"},
        {"tokenizer_class": "GPT2TokenizerFast", "add_prefix_space": True, "add_bos_token": True},
        {"tokenizer_class": "GPTNeoXTokenizer"},
        {"tokenizer_class": "Qwen2Tokenizer"},
    ],
)
def test_vocab_and_merges_give_transformers_ids(older_copy, settings):
    tiny.edit_json(older_copy / "tokenizer_config.json", **settings)
    theirs = getattr(transformers, settings["tokenizer_class"].removesuffix("Fast"))
    assert seen_by(older_copy)[1] == theirs.from_pretrained(older_copy).encode(TEXT)


def test_an_added_token_that_is_in_vocab_json_is_matched_whole(older_copy):
    (older_copy / "special_tokens_map.json").unlink()
    added = {str(tiny.END): {"content": "<|end|>", "special": True}}
    tiny.edit_json(older_copy / "tokenizer_config.json", added_tokens_decoder=added)
    assert seen_by(older_copy)[1].count(tiny.END) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("copy", ["model_copy", "older_copy"])
def test_a_folder_saved_on_windows_is_the_same_model(request, copy, encoding):
    before = seen_by(folder := request.getfixturevalue(copy))
    for path in set(folder.iterdir()) - {folder / "model.safetensors"}:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert seen_by(folder) == before


def test_links_odd_names_and_the_files_that_macos_adds_change_nothing(older_copy, tmp_path):
    (folder := tmp_path / "mes modèles: 模型 [1]").mkdir()
    for path in older_copy.iterdir():
        (folder / path.name).symlink_to(path)
        (folder / f"._{path.name}").write_bytes(b"\0\5\x16\7Mac OS X")
    (tmp_path / "link").symlink_to(folder)
    assert seen_by(f"{folder}/") == seen_by(tmp_path / "link") == seen_by(older_copy)


def test_what_a_failed_download_leaves_is_named_in_any_file(older_copy):
    paths = [*older_copy.iterdir(), older_copy / "tokenizer.model", older_copy / "tokenizer.json"]
    for path in paths:
        original = path.read_bytes() if path.exists() else b""
        for data, cause in PLACEHOLDERS.items():
            path.write_bytes(data)
            with pytest.raises(ModelError, match=f"{path.name} .*{cause}"):
                LLM(older_copy)
        path.write_bytes(original)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("merges.txt", lambda text: text[: text.index("\n", 200)], "merges.txt of .* is truncated"),
        ("merges.txt", lambda text: text + "a b c", r"line \d+ of .* is not two tokens"),
        ("vocab.json", lambda text: text.replace(":5,", ":6,"), "one id to two tokens"),
        ("tokenizer_config.json", lambda _: "{}", "needs a tokenizer_class"),
        ("tokenizer_config.json", lambda _: r'{"eos_token": "\ud800"}', "lone surrogate"),
        ("config.json", lambda _: "[" * 100 + "]" * 100, "more than 64 levels"),
        ("added_tokens.json", lambda _: json.dumps({"<new>": 2**40}), "must be an integer"),
    ],
)
def test_a_damaged_small_file(older_copy, name, change, cause):
    (older_copy / name).write_text(change((older_copy / name).read_text()))
    with pytest.raises(ModelError, match=cause):
        LLM(older_copy)


def edit_bpe(folder, **changes):
    path = folder / "tokenizer.json"
    tiny.edit_json(path, model=json.loads(path.read_text())["model"] | changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"merges": [["Ġthe", "Ġthe"]]}, "tokenizer.json is damaged"),  # the library panics
        ({"vocab": {"a": 3}, "merges": [], "unk_token": "?"}, "is damaged: Unk token"),
        ({"vocab": {"a": 2**31}, "merges": []}, "ids below 16777216"),
    ],
)
def test_a_vocabulary_that_the_library_cannot_use(model_copy, changes, cause):
    edit_bpe(model_copy, **changes)
    with pytest.raises(ModelError, match=cause):
        LLM(model_copy)


def test_dropout_saved_in_a_tokenizer_is_not_applied(model_copy):
    before = seen_by(model_copy)
    edit_bpe(model_copy, dropout=1.0)
    assert seen_by(model_copy)[1:] == before[1:]


def test_a_rope_factor_that_is_zero_in_fp32(tiny_model, tmp_path):
    folder = tiny.copy(tiny_model("phi3-longrope"), tmp_path / "model")
    rope = tiny.VARIANTS["phi3-longrope"]["rope_parameters"] | {"long_factor": [1e-46] * 7}
    tiny.edit_json(folder / "config.json", rope_parameters=rope)
    with pytest.raises(ModelError, match="each of long_factor"):
        LLM(folder)


@pytest.mark.parametrize(
    ("variant", "name", "value", "quantize"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight", math.nan, None),
        ("llama", "model.layers.0.self_attn.q_proj.weight", -math.inf, "q8"),
        ("llama", "model.norm.weight", -math.nan, "q4"),
        ("neox", "gpt_neox.layers.0.attention.dense.bias", math.inf, None),
        ("gpt2", "transformer.wte.weight", math.nan, None),  # which is its head too
    ],
)
def test_a_weight_that_is_no_number_is_named(tiny_model, tmp_path, variant, name, value, quantize):
    folder = tiny.copy(tiny_model(variant), tmp_path / "model")
    tiny.edit_weights(folder, lambda tensors: tensors[name].view(-1)[-1].fill_(value))
    with pytest.raises(ModelError, match=f"{name} holds NaN or infinity"):
        LLM(folder, quantize=quantize)


@pytest.mark.parametrize("mix", blocks.MIXES)
def test_a_scale_that_is_no_number_is_named_in_each_gguf_type(tiny_model, tmp_path, mix):
    original, path = tiny_model(mix), tmp_path / "x.gguf"
    entries = {e.dtype.lower(): (n, e) for n, e in read_header(original)[1].items()}
    for dtype in sorted(set(blocks.MIXES[mix].values())):
        name, entry = entries[dtype]
        for offset, value in itertools.product(blocks.SCALES[dtype], ["nan", "-inf"]):
            data, at = bytearray(original.read_bytes()), entry.offset + offset
            data[at : at + 2] = np.float16(value).tobytes()
            path.write_bytes(data)
            with pytest.raises(ModelError, match=f"{name} holds NaN"):
                LLM(path)


@pytest.mark.parametrize(
    "respell",
    [
        lambda entry: entry | {"dtype": {entry["dtype"]: None}},
        lambda entry: [entry["dtype"], entry["shape"], entry["data_offsets"]],
    ],
)
def test_an_entry_that_only_the_library_would_take_is_named(model_copy, respell):
    data = (path := model_copy / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    text = json.dumps(header | {"model.norm.weight": respell(header["model.norm.weight"])}).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    with pytest.raises(ModelError, match=r"entry for 'model\.norm\.weight' is malformed"):
        LLM(model_copy)


def test_a_scale_of_mxfp4_that_is_no_number_is_named(tiny_model, tmp_path):
    folder, name = tiny.copy(tiny_model(tiny.MXFP4), tmp_path / "model"), "mlp.experts.down_proj"
    scales = f"model.layers.1.{name}_scales"
    tiny.edit_weights(folder, lambda tensors: tensors[scales].view(-1)[-1].fill_(255))
    with pytest.raises(ModelError, match=f"1.{name} holds NaN"):
        LLM(folder)
    with pytest.raises(ModelError, match=r"1\.ffn_down_exps\.weight holds NaN"):
        LLM(tiny_gguf.save(folder, tmp_path / "x.gguf"))


@pytest.mark.parametrize("command", [["generate", "a"], ["serve", "--port", "0"]])
def test_the_command_and_the_servers_worker_give_one_line(model_copy, command):
    tiny.edit_weights(model_copy, lambda tensors: tensors["model.norm.weight"].fill_(math.nan))
    arguments = [sys.executable, "-m", "lockstep", command[0], model_copy, *command[1:]]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    message = "error: the weights are damaged: model.norm.weight holds NaN or infinity\n"
    assert (done.returncode, done.stderr) == (1, message)
