"""Writes a checkpoint of gpt-oss-20b's shape and types, with random weights: 13.8 GB."""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from lockstep.base.disk_cache import DiskCache
from lockstep.checkpoint.files import open_model

# Any will do, since benchmarks use random ids. llama.cpp's converter knows this one.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_checkpoint(folder: Path) -> None:
    config = transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32)
    config.architectures = ["GptOssForCausalLM"]
    with torch.device("meta"):
        parameters = dict(transformers.GptOssForCausalLM(config).named_parameters())
    torch.manual_seed(0)
    shards: dict[str, list[str]] = {}
    for name in parameters:
        shards.setdefault("-".join(name.split(".")[:3]), []).append(name)
    folder.mkdir(parents=True, exist_ok=True)
    places = {}
    for number, names in enumerate(shards.values(), 1):
        tensors = {k: x for name in names for k, x in random_like(name, parameters[name]).items()}
        save_file(tensors, path := folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        places |= dict.fromkeys(tensors, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    files = open_model(TOKENIZER, None, DiskCache())
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(files.require(name), folder / name)
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)


def random_like(name: str, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
    if name.endswith("_proj"):
        count, depth, num_rows = parameter.shape
        words = torch.empty(count, num_rows, depth // 32, 2, dtype=torch.int64)
        return {
            f"{name}_blocks": words.random_(-(2**63), None).view(torch.uint8),
            f"{name}_scales": torch.full(words.shape[:-1], 119, dtype=torch.uint8),
        }
    # Large embeddings keep tokens apart, so that they pick different experts.
    bound = 2 if "embed_tokens" in name else 0.02
    values = torch.empty(parameter.shape, dtype=torch.bfloat16).uniform_(-bound, bound)
    return {name: values + name.endswith("norm.weight")}


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]))
