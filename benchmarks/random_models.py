"""Writes a checkpoint of a published model's shape and types, with random weights."""

import argparse
import json
import shutil
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.files import open_model

# Any will do, since benchmarks use random ids. llama.cpp's converter knows this one.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What differs from the defaults of transformers' config.
SHAPES = {
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "Qwen3.5-4B": {"model_type": "qwen3_5_text", "hidden_size": 2560, "intermediate_size": 9216}
    | {"tie_word_embeddings": True},
    # A fifth of its layers.
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe_text", "num_hidden_layers": 8},
    "LFM3-1.7B": {"model_type": "lfm3"},
    "Gemma-4-E2B": {"model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144}
    | {"num_hidden_layers": 35, "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
    | {"num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    | {"final_logit_softcapping": 30.0},
}


def write_checkpoint(shape: str, folder: Path) -> None:
    config = transformers.AutoConfig.for_model(**SHAPES[shape], bos_token_id=1, eos_token_id=2)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    parameters = dict(model.named_parameters())
    parameters |= {name: x for name, x in model.named_buffers() if name.endswith("layer_scalar")}
    torch.manual_seed(0)
    shards: dict[str, list[str]] = {}
    for name in parameters:
        shards.setdefault("-".join(name.split(".")[:3]), []).append(name)
    folder.mkdir(parents=True, exist_ok=True)
    places = {}
    for number, names in enumerate(shards.values(), 1):
        tensors = {}
        for name in names:
            tensors |= random_like(name, parameters[name], config)
        save_file(tensors, path := folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        places |= dict.fromkeys(tensors, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    if config.model_type == "gemma4_text":
        write_gemma_tokenizer(folder, config.vocab_size)
    else:
        files = open_model(TOKENIZER, None, DiskCache())
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(files.require(name), folder / name)
    if config.model_type == "gpt_oss":
        config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)


def write_gemma_tokenizer(folder: Path, size: int) -> None:
    """The converter takes only this kind for Gemma 4."""
    tokens = ["<pad>", "<bos>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), "a", "aa"]
    tokens += [f"b{number}" for number in range(size - len(tokens))]
    ids = {token: id for id, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("a", "a")], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    markers = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    whole = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **markers)
    whole.save_pretrained(folder)


def random_like(
    name: str, parameter: torch.Tensor, config: transformers.PreTrainedConfig
) -> dict[str, torch.Tensor]:
    if config.model_type == "gpt_oss" and name.endswith("_proj"):
        count, depth, num_rows = parameter.shape
        words = torch.empty(count, num_rows, depth // 32, 2, dtype=torch.int64)
        return {
            f"{name}_blocks": words.random_(-(2**63), None).view(torch.uint8),
            f"{name}_scales": torch.full(words.shape[:-1], 119, dtype=torch.uint8),
        }
    # Large embeddings keep tokens apart, so that they pick different experts.
    bound = 2 if "embed_tokens" in name and not config.tie_word_embeddings else 0.02
    values = torch.empty(parameter.shape, dtype=torch.bfloat16).uniform_(-bound, bound)
    return {name: values.add_(name.endswith(("norm.weight", "layer_scalar")))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    write_checkpoint(**vars(parser.parse_args()))
