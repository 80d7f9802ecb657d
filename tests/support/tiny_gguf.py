"""Writes a checkpoint of `tiny` as GGUF, with the gguf package and llama.cpp's conventions."""

import json

import gguf
import numpy as np
import sentencepiece
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "gpt_neox": gguf.MODEL_ARCH.GPTNEOX,
}
_TYPES = {"torch.float32": Type.F32, "torch.float16": Type.F16, "torch.bfloat16": Type.BF16}
_YARN_KEYS = {
    "original_max_position_embeddings": "original_context_length",
    "factor": "factor",
    "truncate": "yarn_truncate",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
}


def save(folder, path, encode=None, *, metadata=(), edit=None, **writer_options):
    """Returns the file's path, or the first one's with `split_max_tensors`.

    `encode(name, floats)` gets each matrix as GGUF names and orders it, fp32 [rows, columns]. It
    returns a type and the bytes, uint8 [rows, bytes per row], or None to keep the stored type.
    `metadata` replaces keys, or drops them with None. `edit` changes the dict of fp32 tensors.
    """
    config = transformers.AutoConfig.from_pretrained(folder)
    architecture = _ARCHITECTURES[config.model_type]
    prefix = gguf.MODEL_ARCH_NAMES[architecture]
    values = {f"{prefix}.{key}": value for key, value in _settings(config).items()}
    values |= _vocabulary(folder, config) | dict(metadata)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture", prefix), **writer_options)
    if alignment := values.pop("general.alignment", None):
        writer.add_custom_alignment(alignment)
    for key, value in values.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    stored = load_file(folder / "model.safetensors")
    (stored_type,) = {_TYPES[str(tensor.dtype)] for tensor in stored.values()}
    tensors = _rope_divisors(config)
    for name, tensor in stored.items():
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        tensors[name] = np.ascontiguousarray(_reorder(name, tensor.float().numpy(), config))
    if edit:
        edit(tensors)
    for name, floats in tensors.items():
        if floats.ndim == 1:
            writer.add_tensor(name, floats)
        else:
            kind, data = (encode and encode(name, floats)) or as_type(stored_type)(name, floats)
            writer.add_tensor(name, np.ascontiguousarray(data).view(np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def as_type(kind):
    """An `encode` for a type that the package can make, which leaves out the K-quants."""
    return lambda name, floats: (kind, gguf.quantize(floats, kind))


def _head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _settings(config):
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
    }
    if config.model_type == "gpt2":
        return settings | {
            "feed_forward_length": config.n_inner or 4 * config.n_embd,
            "attention.layer_norm_epsilon": config.layer_norm_epsilon,
        }
    rope, head_size = config.rope_parameters, _head_size(config)
    settings |= {
        "feed_forward_length": config.intermediate_size,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings["rope.scaling.type"] = rope["rope_type"]
        settings |= {f"rope.scaling.{new}": rope.get(old) for old, new in _YARN_KEYS.items()}
    if config.model_type == "gpt_neox":
        return settings | {
            "use_parallel_residual": config.use_parallel_residual,
            "attention.layer_norm_epsilon": config.layer_norm_eps,
        }
    return settings | {
        "vocab_size": config.vocab_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
    }


def _rope_divisors(config):
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "llama3":
        return {}
    scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config)
    plain = rope["rope_theta"] ** -np.linspace(0, 1, len(scaled), endpoint=False)
    return {"rope_freqs.weight": (plain / scaled.numpy()).astype(np.float32)}


def _reorder(name, floats, config):
    size, rows = _head_size(config), np.arange(len(floats))
    if config.model_type == "gpt2":
        return floats.T if name.startswith("blk.") else floats
    if ".attn_q." in name or ".attn_k." in name:
        head, within = np.divmod(rows, size)
        return floats[head * size + within // 2 + within % 2 * (size // 2)]
    if ".attn_qkv." in name:
        return floats[np.argsort(rows // size % 3, kind="stable")]
    return floats


def _vocabulary(folder, config):
    if (folder / "tokenizer.json").exists():
        source = json.loads((folder / "tokenizer.json").read_text())
        tokens = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get)
        markers = {token["content"] for token in source["added_tokens"]}
        types = [gguf.TokenType["CONTROL" if t in markers else "NORMAL"] for t in tokens]
        values = {"model": "gpt2", "pre": "gpt-2", "bos_token_id": 0, "eos_token_id": 0}
        values["merges"] = [" ".join(pair) for pair in source["model"]["merges"]]
        template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    else:
        model = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
        ids = range(len(model))
        tokens = [model.IdToPiece(id) for id in ids]
        tests = {"UNKNOWN": model.IsUnknown, "CONTROL": model.IsControl, "BYTE": model.IsByte}
        types = [gguf.TokenType[next((k for k in tests if tests[k](id)), "NORMAL")] for id in ids]
        values = {"model": "llama", "pre": "default", "bos_token_id": 1, "eos_token_id": 2}
        values["scores"] = [*map(model.GetScore, ids), *[-1e3] * (config.vocab_size - len(ids))]
        template = None
    padding = range(len(tokens), config.vocab_size)
    values["tokens"] = tokens + [f"[PAD{id}]" for id in padding]
    values["token_type"] = [*map(int, types + [gguf.TokenType.UNUSED] * len(padding))]
    named = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return named | {"tokenizer.chat_template": template}
