"""Small checkpoints that transformers writes, with weights large enough that a wrong detail shows.

Sizes are awkward on purpose: none is a multiple of a vector, a panel or a quantisation block. The
weights come from integers, so they are the same on every platform.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

PROSE = (Path(__file__).parents[1] / "data" / "prose.txt").read_text()
VOCAB_SIZE = 405  # the tokenizer has 400
CONTEXT = 700
EOS, START, END = range(3)
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_LLAMA = {
    "model_type": "llama",
    "hidden_size": 168,
    "intermediate_size": 203,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-3,
    "dtype": "bfloat16",
}
_GPT2 = {"model_type": "gpt2", "n_embd": 75, "n_head": 3, "n_layer": 2, "n_positions": CONTEXT}
_NEOX = {
    "model_type": "gpt_neox",
    "hidden_size": 160,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": CONTEXT,
    "dtype": "float16",
}
_QWEN3_MOE = _LLAMA | {
    "model_type": "qwen3_moe",
    "head_dim": 32,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 45,
}
_GEMMA3 = _LLAMA | {
    "model_type": "gemma3_text",
    "hidden_size": 72,
    "num_hidden_layers": 7,
    "head_dim": 24,
    "query_pre_attn_scalar": 24,
    "sliding_window": 70,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_PHI3 = _LLAMA | {"model_type": "phi3", "pad_token_id": None}
_GPT_OSS = _LLAMA | {
    "model_type": "gpt_oss",
    "hidden_size": 160,
    "intermediate_size": 96,
    "num_attention_heads": 16,
    "head_dim": 20,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
}
_GRANITE = _LLAMA | {
    "model_type": "granite",
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.75,
    "logits_scaling": 1.5,
}
_SMOLLM3 = _LLAMA | {"model_type": "smollm3", "num_hidden_layers": 5, "pad_token_id": None}
_QWEN35 = _LLAMA | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 40,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 20,
}
_SHARED_EXPERT = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 45}
_SHARED_EXPERT |= {"shared_expert_intermediate_size": 50}
_GEMMA4 = _LLAMA | {
    "model_type": "gemma4_text",
    "hidden_size": 72,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 16,
    "global_head_dim": 48,
    "sliding_window": 70,
    "final_logit_softcapping": 4.0,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
_KEYS_ARE_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_LFM = {key: value for key, value in _LLAMA.items() if key != "rms_norm_eps"} | {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "full_attention", "conv", "conv"],
    "norm_eps": 1e-3,
}
_NEMOTRON = {key: value for key, value in _LLAMA.items() if key != "rms_norm_eps"} | {
    "model_type": "nemotron_h",
    "num_hidden_layers": 4,
    "layers_block_type": ["linear_attention", "full_attention", "linear_attention", "mlp"],
    "layer_norm_epsilon": 1e-3,
    "head_dim": 20,
    "mamba_num_heads": 6,
    "mamba_head_dim": 20,
    "n_groups": 2,
    "ssm_state_size": 24,
    "chunk_size": 32,
}
_SIGMOID_EXPERTS = {"n_routed_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 45}
_SIGMOID_EXPERTS |= {"routed_scaling_factor": 1.5}
_QWEN4 = _QWEN35 | {
    "hidden_size": 72,
    "hc_count": 3,
    "hc_lowrank": 21,
    "indexer_n_heads": 3,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_compress_ratio": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0, "partial_rotary_factor": 0.5},
}
_NGRAMS = {"ple_layer_ids": [3], "heads_per_ngram": 2, "ngram_vocab_size_base": 90}
_NGRAMS |= {"split_ngram_parts": 4}


def _with_rope(**parameters):
    return _LLAMA | {"rope_parameters": {"rope_theta": 5000.0, **parameters}}


YARN = {"rope_type": "yarn", "factor": 7.0, "original_max_position_embeddings": 100}
VARIANTS = {
    "llama": _with_rope(rope_type="default"),
    "llama-tied-biased": _LLAMA
    | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "dtype": "float32"},
    "llama-wide-heads": _LLAMA | {"head_dim": 128, "num_key_value_heads": 1, "dtype": "float16"},
    "llama-linear": _with_rope(rope_type="linear", factor=3.0),
    "llama-llama3": _with_rope(
        rope_type="llama3",
        factor=8.0,
        low_freq_factor=1.0,
        high_freq_factor=4.0,
        original_max_position_embeddings=100,
    ),
    "llama-yarn": _with_rope(**YARN),
    "llama-yarn-untruncated": _with_rope(**YARN, truncate=False, beta_fast=8.0, beta_slow=2.0),
    "llama-yarn-mscale": _with_rope(**YARN, mscale=1.0, mscale_all_dim=0.5),
    # Rows are whole blocks of every GGUF type.
    "llama-blocks": _LLAMA
    | {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4},
    "gpt2": _GPT2 | {"dtype": "float32"},
    "gpt2-rescaled": _GPT2
    | {
        "scale_attn_by_inverse_layer_idx": True,
        "activation_function": "relu",
        "n_inner": 50,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    },
    "imagegpt": _GPT2 | {"model_type": "imagegpt", "dtype": "float32"},
    "neox": _NEOX | {"rotary_pct": 0.3, "rotary_emb_base": 3000},
    "neox-sequential": _NEOX
    | {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 300},
    "mistral-unwindowed": _LLAMA | {"model_type": "mistral", "sliding_window": None},
    "qwen2": _LLAMA | {"model_type": "qwen2", "tie_word_embeddings": True},
    "qwen2-windowed": _LLAMA
    | {"model_type": "qwen2", "use_sliding_window": True}
    | {"sliding_window": 3, "max_window_layers": 1},
    "qwen3": _with_rope(**YARN) | {"model_type": "qwen3", "head_dim": 40},
    "qwen3-moe": _QWEN3_MOE | {"norm_topk_prob": True},
    "qwen3-moe-sparser": _QWEN3_MOE
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "gemma3": _GEMMA3,
    "gemma3-rescaled": _GEMMA3 | {"query_pre_attn_scalar": 100, "sliding_window_pattern": 2},
    "gemma4": _GEMMA4
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 21},
    "gemma4-moe": _GEMMA4
    | _KEYS_ARE_VALUES
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 45},
    "gemma4-unified": _GEMMA4 | _KEYS_ARE_VALUES | {"model_type": "gemma4_unified_text"},
    "phi3": _PHI3 | {"sliding_window": 47},
    "phi3-longrope": _PHI3
    | {
        "original_max_position_embeddings": 100,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.5,
            "short_factor": [1 + i / 16 for i in range(7)],
            "long_factor": [1.0 + i for i in range(7)],
        },
    },
    "gpt-oss": _GPT_OSS,
    "qwen3.5": _QWEN35 | {"tie_word_embeddings": True},
    "qwen3.5-moe": _QWEN35 | _SHARED_EXPERT | {"model_type": "qwen3_5_moe_text"},
    "qwen3-next": _QWEN35 | _SHARED_EXPERT | {"model_type": "qwen3_next", "attention_bias": True},
    "lfm2": _LFM | {"model_type": "lfm2", "block_multiple_of": 7},
    "lfm2-moe": _LFM
    | {"model_type": "lfm2_moe", "num_dense_layers": 1, "moe_intermediate_size": 45}
    | {"num_experts": 7, "num_experts_per_tok": 3},
    "lfm3": _LFM
    | {"model_type": "lfm3", "head_dim": 24, "sliding_window": 70, "pad_token_id": None}
    | {"layer_types": ["conv", "sliding_attention", "full_attention", "conv"]},
    "granite": _GRANITE,
    "granite-moe": _GRANITE
    | {"model_type": "granitemoe", "intermediate_size": 45, "tie_word_embeddings": True}
    | {"num_local_experts": 7, "num_experts_per_tok": 3},
    "granite-hybrid": _GRANITE
    | {"model_type": "granitemoehybrid", "intermediate_size": 45, "shared_intermediate_size": 50}
    | {"num_local_experts": 7, "num_experts_per_tok": 3, "num_hidden_layers": 3}
    | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    | {"mamba_n_heads": 8, "mamba_d_state": 24, "mamba_chunk_size": 32},
    "nemotron-h": _NEMOTRON,
    "nemotron-moe": _NEMOTRON
    | _SIGMOID_EXPERTS
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]}
    | {"moe_shared_expert_intermediate_size": 50, "moe_latent_size": 37},
    "glm4-moe-lite": _LLAMA
    | _SIGMOID_EXPERTS
    | {"model_type": "glm4_moe_lite", "num_key_value_heads": 6, "q_lora_rank": 50}
    | {"kv_lora_rank": 45, "qk_nope_head_dim": 21, "qk_rope_head_dim": 12, "v_head_dim": 27},
    "qwen4": _QWEN4 | {"model_type": "qwen4_text", "indexer_budget": 300},
    "qwen4-exp": _QWEN4
    | _SHARED_EXPERT
    | _NGRAMS
    | {"model_type": "qwen4_exp_text", "indexer_budget": 12, "output_gate_type": "sigmoid"},
    "ministral3": _with_rope(**YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5)
    | {"model_type": "ministral3", "head_dim": 24},
    "olmo3": _LLAMA
    | {"model_type": "olmo3", "sliding_window": 70, "num_hidden_layers": 4}
    | {"rope_theta": 5e5, "rope_scaling": YARN},
    "muse-glimmer": _LLAMA
    | {"model_type": "muse_glimmer_text", "head_dim": 24, "sliding_window": 70}
    | {"qk_scale_factor": 1.5, "output_multiplier": 0.75, "final_logit_softcapping": 4.0},
    "smollm3": _SMOLLM3,
    "smollm3-sparser": _SMOLLM3 | {"no_rope_layer_interval": 2},
    "smollm3-windowed": _SMOLLM3
    | {"use_sliding_window": True, "sliding_window": 40, "no_rope_layers": [0, 1, 1, 0, 1]},
}
_MUSE_VISION = {"out_hidden_size": 32, "projector_hidden_size": 8}
_MUSE_VISION["vision_config"] = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
_MUSE_VISION["vision_config"]["num_attention_heads"] = 1
# Its experts' rows are an odd number of blocks.
MXFP4 = "gpt-oss-mxfp4"


def save(variant, folder, changes=None, **save_options):
    """`changes` are to the variant's config."""
    if variant == MXFP4:
        return pack_experts(save("gpt-oss", folder))
    settings = {"vocab_size": VOCAB_SIZE} | VARIANTS[variant] | (changes or {})
    dtype = getattr(torch, settings.pop("dtype"))
    config = transformers.AutoConfig.for_model(
        **json.loads(json.dumps(settings)),
        bos_token_id=EOS,
        eos_token_id=EOS,
    )
    if config.model_type == "imagegpt":
        model = transformers.ImageGPTForCausalImageModeling(config)
    elif config.model_type == "muse_glimmer_text":  # only the whole has a head
        whole = transformers.MuseGlimmerConfig(text_config=config, **_MUSE_VISION)
        model = transformers.MuseGlimmerForConditionalGeneration(whole)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model, config, dtype)
    model.save_pretrained(folder, **save_options)
    save_tokenizer(folder)
    return folder


def randomize(model, config, dtype):
    saved = [x for x in model.named_buffers() if x[0].endswith(("layer_scalar", "_bias"))]
    for name, weight in [*model.named_parameters(), *saved]:
        integers = np.random.RandomState(zlib.crc32(name.encode())).randint(
            -3000, 3001, weight.shape
        )
        is_gain = weight.ndim == 1 and name.endswith(("weight", "scale", "scalar"))
        if name.endswith(("sinks", "experts.gate_up_proj")) and config.model_type == "gpt_oss":
            integers *= 4  # so that some pass the cap of 7
        adds_one = config.model_type.startswith(("gemma3", "qwen3_5", "qwen3_next", "qwen4"))
        adds_one |= config.model_type == "muse_glimmer_text" and "layernorm" in name
        values = integers / 2**14 + (is_gain and (not adds_one or "linear_attn" in name))
        if name.endswith("q_norm.weight") and config.model_type.startswith("gemma4"):
            values /= 4  # since nothing else scales its scores
        if name.endswith("A_log"):  # so that some heads forget within tokens, and others slowly
            values = integers / 2**10 - 3
        weight.data = torch.from_numpy(values).float().to(dtype)


def pack_experts(folder):
    """Puts random codes in the place of the experts' weights."""

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, depth, num_rows = tensors.pop(name).shape
            random = np.random.RandomState(zlib.crc32(name.encode()))
            shape, least = (count, num_rows, depth // 32), 122 if "gate" in name else 120
            codes = random.randint(0, 256, (*shape, 16), np.uint8)
            exponents = random.randint(least, least + 3, shape, np.uint8)
            tensors[f"{name}_blocks"] = torch.from_numpy(codes)
            tensors[f"{name}_scales"] = torch.from_numpy(exponents)

    edit_weights(folder, pack)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder


def save_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|eos|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([PROSE], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|eos|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def split_tokenizer(folder):
    """Puts vocab.json and merges.txt in the place of tokenizer.json."""
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()


def copy(source, target):
    return shutil.copytree(source, target)


def edit_json(path, **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def token_ids(seed, count):
    """Ordinary tokens, with no marker among them."""
    return np.random.RandomState(seed).randint(3, 400, count).tolist()
