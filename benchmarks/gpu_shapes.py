"""Writes checkpoints of real models' shapes, with random weights and with no network."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from gpu_timing import DEVICE
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def _llama(width: int, inner: int, num_layers: int, rope_factor: float, is_tied: bool) -> dict:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128_256,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": num_layers,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": is_tied,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": rope_factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    }


SHAPES = {
    "1b": _llama(2048, 8192, 16, rope_factor=32.0, is_tied=True),  # Llama-3.2-1B
    "8b": _llama(4096, 14336, 32, rope_factor=8.0, is_tied=False),  # Llama-3.1-8B
    "oss": {  # gpt-oss-20b
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "tiny": _llama(64, 1024, 2, rope_factor=8.0, is_tied=True)  # for Triton's interpreter
    | {"vocab_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1},
}


def config_of(shape: str) -> transformers.PretrainedConfig:
    return transformers.AutoConfig.for_model(
        **SHAPES[shape], dtype="bfloat16", bos_token_id=None, eos_token_id=None
    )


def checkpoint(shape: str) -> Path:
    """Returns its folder, which is temporary and is written once. The 8B takes 16 GB."""
    folder = Path(tempfile.gettempdir()) / f"lockstep-random-{shape}"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
        try:
            _write(config_of(shape), draft)
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # or another process was first
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def _random_tensors(
    name: str, shape: torch.Size, has_experts: bool, generator: torch.Generator
) -> dict[str, torch.Tensor]:
    if name.endswith("_proj"):  # gpt-oss's experts, in MXFP4
        num_experts, depth, num_outputs = shape
        blocks = num_experts, num_outputs, depth // 32
        codes = torch.empty(*blocks, 16, dtype=torch.uint8, device=DEVICE)
        return {
            f"{name}_blocks": codes.random_(generator=generator).cpu(),
            f"{name}_scales": torch.full(blocks, 119, dtype=torch.uint8),
        }
    if "norm" in name:
        mean, spread = 1, 0.1
    elif len(shape) == 1:
        mean, spread = 0, 0.05
    elif has_experts and "embed" in name:  # or all tokens would pick the same experts
        mean, spread = 0, 1
    else:  # a product keeps the size of its input, and logits spread by about 1
        mean, spread = 0, shape[1] ** -0.5
    values = torch.empty(shape, device=DEVICE).normal_(mean, spread, generator=generator)
    return {name: values.bfloat16().cpu()}


def _write(config: transformers.PretrainedConfig, folder: Path) -> None:
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    generator = torch.Generator(DEVICE).manual_seed(0)
    places = {}
    for name, parameter in model.named_parameters():
        tensors = _random_tensors(name, parameter.shape, config.model_type == "gpt_oss", generator)
        save_file(tensors, folder / f"{name}.safetensors", {"format": "pt"})
        places |= dict.fromkeys(tensors, f"{name}.safetensors")
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config.save_pretrained(folder)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    print(*map(checkpoint, sys.argv[1:]), sep="\n")
