"""Writes a checkpoint of `tiny` as GGUF, with the gguf package and llama.cpp's conventions."""

import json
import math
import re

import gguf
import numpy as np
import sentencepiece
import transformers
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from support import tiny_delta, tiny_gemma4, tiny_glm, tiny_lfm, tiny_mamba, tiny_qwen4

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "gpt2": gguf.MODEL_ARCH.GPT2,
    "gpt_neox": gguf.MODEL_ARCH.GPTNEOX,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "gemma4_text": gguf.MODEL_ARCH.GEMMA4,
    "gemma4_unified_text": gguf.MODEL_ARCH.GEMMA4,
    "lfm2": gguf.MODEL_ARCH.LFM2,
    "lfm2_moe": gguf.MODEL_ARCH.LFM2MOE,
    "lfm3": gguf.MODEL_ARCH.LFM2,
    "phi3": gguf.MODEL_ARCH.PHI3,
    "gpt_oss": gguf.MODEL_ARCH.GPT_OSS,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE,
    "smollm3": gguf.MODEL_ARCH.SMOLLM3,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
    "qwen3_5_moe_text": gguf.MODEL_ARCH.QWEN35MOE,
    "qwen3_next": gguf.MODEL_ARCH.QWEN3NEXT,
    "qwen4_exp_text": gguf.MODEL_ARCH.QWEN35MOE,
    "granitemoehybrid": gguf.MODEL_ARCH.GRANITE_HYBRID,
    "nemotron_h": gguf.MODEL_ARCH.NEMOTRON_H,
    "glm4_moe_lite": gguf.MODEL_ARCH.DEEPSEEK2,
    "ministral3": gguf.MODEL_ARCH.MISTRAL3,
    "olmo3": gguf.MODEL_ARCH.OLMO2,
    "muse_glimmer_text": gguf.MODEL_ARCH.GEMMA3,
}
# The package lacks these, so above they have an architecture with the same names of tensors.
_NEWER = {"lfm3": "lfm3", "qwen4_exp_text": "qwen4exp", "muse_glimmer_text": "muse-glimmer"}
_PERMUTED = ("llama", "mistral", "granite", "granitemoe", "smollm3", "granitemoehybrid")
_PERMUTED += ("nemotron_h", "ministral3", "muse_glimmer_text")
_TYPES = {"torch.float32": Type.F32, "torch.float16": Type.F16, "torch.bfloat16": Type.BF16}
_VECTORS = "ssm_a", "ssm_d", "ssm_norm.weight"  # even where they have two axes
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
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    stored = load_file(folder / "model.safetensors")
    (stored_type,) = {_TYPES[str(x.dtype)] for x in stored.values() if x.is_floating_point()}
    arrays = {k: (x.float() if x.is_floating_point() else x).numpy() for k, x in stored.items()}
    architecture, prefix = architecture_of(config)
    values = {f"{prefix}.{key}": value for key, value in settings_of(config, arrays).items()}
    values |= _vocabulary(folder, config) | dict(metadata)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture", prefix), **writer_options)
    if alignment := values.pop("general.alignment", None):
        writer.add_custom_alignment(alignment)
    for key, value in values.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif isinstance(value, np.ndarray):
            kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
            writer.add_key_value(key, value.tolist(), *kinds)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    tensors = _rope_divisors(config)
    if hasattr(config, "linear_num_key_heads"):
        tensors |= tiny_delta.take_tensors(arrays, config)
    if config.model_type.startswith("gemma4"):
        tensors |= tiny_gemma4.take_tensors(arrays, config)
    if config.model_type.startswith("lfm"):
        tensors |= tiny_lfm.take_tensors(arrays, config)
    if config.model_type.startswith("qwen4"):
        tensors |= tiny_qwen4.take_tensors(arrays, config)
    if config.model_type in ("nemotron_h", "granitemoehybrid"):
        tensors |= tiny_mamba.take_tensors(arrays, config)
    if config.model_type == "glm4_moe_lite":
        tensors |= tiny_glm.take_tensors(arrays, config)
    if config.model_type == "muse_glimmer_text":
        tensors |= _take_muse_tensors(arrays, config)
    for name, array in _stack_experts(_split_experts(arrays)).items():
        name = name.replace("correction_bias", "correction.bias")
        name = names.get_name(name.replace("sinks", "sinks.weight"), (".weight", ".bias"))
        tensors[name] = np.ascontiguousarray(_reorder(name, array, config))
    if edit:
        edit(tensors)
    for name, floats in tensors.items():
        if floats.dtype == np.uint8:
            writer.add_tensor(name, floats, raw_dtype=Type.MXFP4)
        elif floats.ndim == 1 or name.endswith(
            (".bias", "conv1d.weight", "conv.conv.weight", *_VECTORS)
        ):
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


def architecture_of(config):
    """Returns the one that names the tensors, and the file's own name for it."""
    architecture = _ARCHITECTURES[config.model_type]
    if "moe" in getattr(config, "layers_block_type", ()):
        architecture = gguf.MODEL_ARCH.NEMOTRON_H_MOE
    return architecture, _NEWER.get(config.model_type, gguf.MODEL_ARCH_NAMES[architecture])


def settings_of(config, arrays=()):
    """Takes out of `arrays` what GGUF has as settings."""
    settings = _settings(config)
    if config.model_type.startswith("qwen4"):
        settings |= tiny_qwen4.settings(config, arrays)
    if config.model_type in ("nemotron_h", "granitemoehybrid"):
        settings |= tiny_mamba.settings(config)
    if config.model_type == "glm4_moe_lite":
        settings |= tiny_glm.settings(config)
    if config.model_type == "ministral3":
        settings["rope.scaling.yarn_log_multiplier"] = config.rope_parameters["mscale_all_dim"]
        settings["attention.temperature_scale"] = config.rope_parameters["llama_4_scaling_beta"]
    if config.model_type in ("olmo3", "muse_glimmer_text"):
        settings["attention.sliding_window"] = config.sliding_window
        settings["attention.sliding_window_pattern"] = ["sliding" in x for x in config.layer_types]
    if config.model_type == "muse_glimmer_text":
        settings["logit_scale"] = config.output_multiplier
        settings["final_logit_softcapping"] = config.final_logit_softcapping
    return settings


def _take_muse_tensors(arrays, config):
    whole, tensors, ones = arrays.copy(), {}, np.ones(config.head_dim, np.float32)
    arrays.clear()
    for name, array in whole.items():
        if found := re.search(r"(\d+)\.self_attn\.gate_proj", name):
            tensors[f"blk.{found[1]}.attn_gate.weight"] = array
            tensors[f"blk.{found[1]}.attn_q_norm.weight"] = ones * config.qk_scale_factor
            tensors[f"blk.{found[1]}.attn_k_norm.weight"] = ones
        elif "vision" not in name:
            arrays[name.replace("language_model.", "")] = array + ("layernorm" in name)
    return tensors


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
    if config.model_type == "nemotron_h":
        return settings
    if config.model_type.startswith("gemma4"):
        return settings | tiny_gemma4.settings(config)
    if config.model_type.startswith("lfm"):
        return settings | tiny_lfm.settings(config)
    rope, head_size = config.rope_parameters, _head_size(config)
    rope = rope.get("full_attention", rope)
    settings |= {
        "feed_forward_length": getattr(config, "intermediate_size", None),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_size * rope.get("partial_rotary_factor", 1)),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings["rope.scaling.type"] = rope["rope_type"]
        settings |= {f"rope.scaling.{new}": rope.get(old) for old, new in _YARN_KEYS.items()}
    if rope["rope_type"] == "longrope":
        trained = rope["original_max_position_embeddings"]
        gain = math.log(config.max_position_embeddings / trained) / math.log(trained)
        settings["rope.scaling.original_context_length"] = trained
        settings["rope.scaling.attn_factor"] = math.sqrt(1 + gain)
    if config.model_type in ("gemma3_text", "gpt_oss", "phi3"):
        settings["attention.sliding_window"] = config.sliding_window or 0
    if config.model_type in ("qwen3_moe", "gpt_oss"):
        size = getattr(config, "moe_intermediate_size", config.intermediate_size)
        settings["expert_feed_forward_length"] = size
        settings["expert_count"] = config.num_experts
        settings["expert_used_count"] = config.num_experts_per_tok
    if hasattr(config, "linear_num_key_heads"):
        settings |= tiny_delta.settings(config)
    if config.model_type == "smollm3":
        settings["attention.rope_pattern"] = [bool(flag) for flag in config.no_rope_layers]
    if config.model_type == "granitemoe":
        settings["expert_count"] = config.num_local_experts
        settings["expert_used_count"] = config.num_experts_per_tok
    if config.model_type.startswith("granite"):
        settings["attention.scale"] = config.attention_multiplier
        settings["embedding_scale"] = config.embedding_multiplier
        settings["residual_scale"] = config.residual_multiplier
        settings["logit_scale"] = config.logits_scaling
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
    if rope.get("rope_type") == "longrope":
        return {
            f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"])
            for kind in ("long", "short")
        }
    if rope.get("rope_type") != "llama3":
        return {}
    scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config)
    plain = rope["rope_theta"] ** -np.linspace(0, 1, len(scaled), endpoint=False)
    return {"rope_freqs.weight": (plain / scaled.numpy()).astype(np.float32)}


def _split_experts(arrays):
    """gpt-oss's and Granite's, into gates and values with a row for each output."""
    split = {}
    for name, array in arrays.items():
        if name.endswith("block_sparse_moe.input_linear.weight"):
            module = name.replace("block_sparse_moe.input_linear.weight", "mlp.experts")
            gate, up = np.split(array, 2, axis=1)
            split |= {f"{module}.gate_proj.weight": gate, f"{module}.up_proj.weight": up}
            continue
        match = re.fullmatch(r"(.*experts\.)(gate_up|down)_proj(|_bias|_blocks|_scales)", name)
        if not match:
            split[name] = array
            continue
        module, kind, form = match.groups()
        if form == "_scales":
            continue
        if form == "_blocks":
            codes = np.stack([array & 15, array >> 4], -1).reshape(*array.shape[:-1], 32)
            exponents = arrays[name.replace("_blocks", "_scales")][..., None]
            blocks = np.concatenate([exponents, codes[..., :16] | codes[..., 16:] << 4], -1)
            array = blocks.reshape(*array.shape[:2], -1)
        elif not form:
            array = array.swapaxes(1, 2)
        parts = {"down": array} if kind == "down" else {"gate": array[:, ::2], "up": array[:, 1::2]}
        suffix = "bias" if form == "_bias" else "weight"
        split |= {f"{module}{part}_proj.{suffix}": rows for part, rows in parts.items()}
    return split


def _stack_experts(arrays):
    """Qwen's, which have a tensor each."""
    stacks = {}
    for name in sorted(arrays, key=lambda name: (len(name), name)):
        stacks.setdefault(re.sub(r"experts\.\d+", "experts", name), []).append(arrays[name])
    return {k: np.stack(x) if len(x) > 1 else x[0] for k, x in sorted(stacks.items())}


def _reorder(name, floats, config):
    if config.model_type.startswith("gemma4"):
        return floats
    size, rows = _head_size(config), np.arange(len(floats))
    if config.model_type == "gpt2":
        return floats.T if name.startswith("blk.") else floats
    adds_one = config.model_type == "gemma3_text" or hasattr(config, "linear_num_key_heads")
    if adds_one and name.endswith("norm.weight"):
        return floats + 1
    if config.model_type in _PERMUTED and re.search(r"\.attn_[qk]\.", name):
        head, within = np.divmod(rows, size)
        return floats[head * size + within // 2 + within % 2 * (size // 2)]
    if config.model_type == "gpt_neox" and ".attn_qkv." in name:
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
