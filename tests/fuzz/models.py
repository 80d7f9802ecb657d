"""A model's files, and the other files that are read at a start."""

import functools
import json
import struct

from gguf import GGUFReader, GGUFValueType

from fuzz.outcomes import outcome_of
from lockstep import LLM, SamplingParams
from lockstep.backends.scripted.script import Script
from lockstep.base.disk_cache import DiskCache
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import open_model
from lockstep.checkpoint.gguf_header import read_header
from lockstep.checkpoint.safetensors_files import read_safetensors
from lockstep.loading.scripted import load_script
from lockstep.loading.text_source import read_text_source
from lockstep.media.modalities import Modalities
from lockstep.media.modalities_file import read_modalities
from lockstep.models.family import build_graph
from lockstep.text.tokenizers.base import load_tokenizer
from support import tiny, tiny_gguf
from support.formats import HELLO

FAMILIES = ["llama-llama3", "gpt2", "imagegpt", "neox", "mistral", "qwen2-windowed", "qwen3"]
FAMILIES += ["qwen3-moe", "gemma3", "phi3-longrope", tiny.MXFP4, "granite-moe", "smollm3"]

_CONFIG_WORDS = """rope_scaling rope_parameters rope_type rope_theta type factor yarn linear llama3
    longrope beta_fast beta_slow mscale mscale_all_dim attention_factor partial_rotary_factor
    original_max_position_embeddings layer_types sliding_attention sliding_window head_dim
    quantization_config quant_method mxfp4 text_config gemma3 model_type eos_token_id
    tie_word_embeddings""".split()  # noqa: SIM905
_TOKENIZER_WORDS = """bos_token eos_token unk_token content special lstrip added_tokens_decoder
    400 3 additional_special_tokens extra_special_tokens chat_template name template default
    tool_use add_bos_token add_prefix_space legacy tokenizer_class eos_token_id top_k
    do_sample""".split()  # noqa: SIM905
_TEXT = "The end of the story, é 🐔<|end|><new>"
_BESIDE = {
    "added_tokens.json": {"<new>": 400},
    "chat_template.json": {"chat_template": [{"name": "default", "template": tiny.TEMPLATE}]},
    "generation_config.json": {"eos_token_id": [0, 2], "top_k": 5, "temperature": 0.5},
    "special_tokens_map.json": {"bos_token": {"content": "<|start|>"}, "unk_token": "<|eos|>"},
    "tokenizer_config.json": {
        "tokenizer_class": "GPT2Tokenizer",
        "add_bos_token": True,
        "additional_special_tokens": ["<|end|>"],
        "added_tokens_decoder": {"400": {"content": "<new>", "special": True}},
    },
}


def family(choose, place):
    """Only as far as the spec, which is many times quicker."""
    values = json.loads((place.model(choose.of(FAMILIES)) / "config.json").read_text())
    if not isinstance(values := choose.changed(values, _CONFIG_WORDS), dict):
        return "refused"
    return outcome_of(lambda: build_graph(Config("config.json", values)))


def config(choose, place):
    folder = _linked(place.model(choose.of(FAMILIES)), place)
    _change_json(choose, folder / "config.json", _CONFIG_WORDS)
    return _use(folder)


def tokenizer(choose, place):
    folder = _linked(place.model("llama"), place)
    for name, values in _BESIDE.items():
        _write(folder / name, json.dumps(values).encode())
    if choose.below(2):
        tiny.split_tokenizer(folder)
    path = choose.of(
        sorted({*folder.glob("*.json"), *folder.glob("*.txt")} - {folder / "config.json"})
    )
    if path.suffix == ".json" and choose.below(8):
        _change_json(choose, path, _TOKENIZER_WORDS)
    else:
        _write(path, choose.damaged(path.read_bytes()))

    def read():
        found = load_tokenizer(files := open_model(folder, None, DiskCache()))
        read_text_source(files, EngineOptions(), found, Modalities(), tiny.VOCAB_SIZE)
        assert found.encode(_TEXT) == found.encode(_TEXT)

    return outcome_of(read) if choose.below(4) else _use(folder)  # which is far slower


def safetensors(choose, place):
    folder = _linked(place.model("llama"), place)
    data = (path := folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    match choose.below(3):
        case 0:
            _write(path, choose.damaged(data, end))
        case 1:
            text = json.dumps(choose.changed(header, ["F16", "F32", "U8", "I16"])).encode()
            _write(path, len(text).to_bytes(8, "little") + text + data[end:])
        case 2:
            index = {"weight_map": dict.fromkeys(header, path.rename(folder / "a").name)}
            text = json.dumps(choose.changed(index, ["a", "config.json"]))
            (folder / "model.safetensors.index.json").write_text(text)
    outcome = outcome_of(lambda: read_safetensors(open_model(folder, None, DiskCache()), ()))
    return _use(folder) if outcome == "read" else outcome


def gguf(choose, place):
    variant = choose.of(["llama", "gemma3", "qwen3-moe"])
    data, size, metadata, spans = _gguf_of(place, variant)
    path = place.empty_folder() / "x.gguf"
    if choose.below(2):
        path.write_bytes(choose.damaged(data, size))
    else:
        key = choose.of(key for key in metadata if key != "general.architecture")
        value = choose.of([None, True, 0, 1, 3, 64, 404, 2**24, 2**31 - 1, 0.5, 1e30, "", "llama"])
        if isinstance(items := metadata[key], list) and choose.below(4):
            value = items.copy()
            value[choose.below(len(items))] = choose.of([*items[:5], items[-1], type(items[0])()])
        start, stop = spans[key]
        entry = b"" if value is None else _gguf_value(key)[4:] + _gguf_value(value)
        count = struct.pack("<Q", len(metadata) - (value is None))
        header = data[:16] + count + data[24:start] + entry + data[stop:size]
        path.write_bytes(header + bytes(-len(header) % 32) + data[size + -size % 32 :])
    return _use(path)


def modalities(choose, place):
    ranges = [{"first": 9, "last": 20, "kind": "video"}, {"first": 30, "last": 30, "kind": "audio"}]
    values = choose.changed({"ranges": ranges, "frame_tokens": 4}, ["layout", "commavq", "text"])
    (path := place.empty_folder() / "m.json").write_bytes(_maybe_damaged(choose, values))

    def read():
        found = read_modalities(str(path), 2000).ranges
        ids = [id for each in found for id in range(each.first, each.last + 1)]
        assert ids == sorted(set(ids) & set(range(2000)))

    return outcome_of(read)


def script(choose, place):
    """The tokenizer is always a path, so that nothing is asked of the hub."""
    path, folder = place.empty_folder() / "s.json", place.model("llama")
    values = choose.changed({"tokenizer": str(folder), "turns": [[5, 6], []]}, ["turns"])
    path.write_bytes(_maybe_damaged(choose, values))

    def read():
        if (found := Script.read(path)).tokenizer == folder:
            load_script(found, EngineOptions())
            assert all(type(id) is int and 0 <= id < 405 for turn in found.turns for id in turn)

    return outcome_of(read)


def _use(model):
    def use():
        with LLM(model, threads=1, kv_cache_size="1MiB", max_batch_tokens=64) as llm:
            llm.score([5, 6, 7])
            llm.chat(HELLO, SamplingParams(max_tokens=2, seed=0))
            assert llm.tokenize(_TEXT) == llm.tokenize(_TEXT)

    return outcome_of(use)


@functools.cache
def _gguf_of(place, variant):
    """Its bytes, its header's size, its metadata, and where each key is. Writing one is slow."""
    path = tiny_gguf.save(place.model(variant), place.empty_folder() / "x.gguf")
    reader = GGUFReader(path)
    spans = {
        field.name: (int(field.offset), int(field.offset) + sum(x.nbytes for x in field.parts))
        for field in [*reader.fields.values(), reader.tensors[-1].field]
    }
    return path.read_bytes(), spans[reader.tensors[-1].name][1], read_header(path)[0], spans


def _gguf_value(value):
    """After its type."""
    match value:
        case str():
            return struct.pack("<IQ", GGUFValueType.STRING, len(value.encode())) + value.encode()
        case list():
            items = list(map(_gguf_value, value))
            head = struct.pack("<I4sQ", GGUFValueType.ARRAY, items[0][:4], len(items))
            return head + b"".join(item[4:] for item in items)
    code = {bool: "?", int: "i", float: "f"}[type(value)]
    return struct.pack(f"<I{code}", GGUFValueType.get_type(value), value)


def _linked(source, place):
    folder = place.empty_folder()
    for path in source.iterdir():
        (folder / path.name).symlink_to(path)
    return folder


def _write(path, data):
    path.unlink(missing_ok=True)  # or it would be written through its link
    path.write_bytes(data)


def _change_json(choose, path, words):
    _write(path, json.dumps(choose.changed(json.loads(path.read_text()), words)).encode())


def _maybe_damaged(choose, values):
    data = json.dumps(values).encode()
    return choose.damaged(data) if choose.below(4) == 3 else data
