"""LoRA adapters with random weights, which peft makes and runs."""

import warnings

import peft
import torch

from support import oracle


def save(model, folder, seed=0, **settings):
    """`settings` are those of `LoraConfig`."""
    usual = {"r": 8, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False}
    base = oracle.load(model)
    torch.manual_seed(seed)
    with warnings.catch_warnings(action="ignore"):  # of Conv1D's transposed weights
        peft.get_peft_model(base, peft.LoraConfig(**usual | settings)).save_pretrained(folder)
    return folder


def save_several(model, folder):
    """They differ in rank, modules and layers. Returns the engine option."""
    some = {"target_modules": ["k_proj", "up_proj", "down_proj"], "layers_to_transform": [1]}
    return {
        "whole": save(model, folder / "whole", r=16),
        "odd": save(model, folder / "odd", 1, r=5, rank_pattern={"v_proj": 35}),
        "sparse": save(model, folder / "sparse", 2, **some),
    }


def load(model, folder):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(oracle.load(model), folder).eval()
