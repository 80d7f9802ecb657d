"""Gives a checkpoint of `tiny` an MTP layer, under its published names, or an assistant.

The layer is one of the model's own, with attention's output negated.
"""

import re

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from support import tiny, tiny_gguf

# By variant: the layers to copy.
LAYERS = {"qwen3.5": [1], "qwen3.5-moe": [1], "qwen3-next": [1], "qwen4-exp": [1]}
LAYERS |= {"nemotron-moe": [2, 3], "glm4-moe-lite": [1]}
ASSISTED = "gemma4", "gemma4-unified"
# Each is a name in Qwen's, Nemotron's, GLM's and llama.cpp's files.
_EXTRAS = [
    ("pre_fc_norm_embedding", "layers.0.enorm", "enorm", "enorm"),
    ("pre_fc_norm_hidden", "layers.0.hnorm", "hnorm", "hnorm"),
    ("fc", "layers.0.eh_proj", "eh_proj", "eh_proj"),
    ("norm", "layers.1.final_layernorm", "shared_head.norm", "shared_head_norm"),
]


def _extras(variant):
    """Returns their values as the model uses them."""
    settings, random = tiny.VARIANTS[variant], np.random.RandomState(0)
    width = settings["hidden_size"]
    shapes = width, width * settings.get("hc_count", 1), (width, 2 * width), width
    values = [np.float32(random.randint(-24, 25, shape) / 128) for shape in shapes]
    return [x + (x.ndim == 1) for x in values]


def save(variant, folder):
    return add_layer(variant, tiny.save(variant, folder))


def add_layer(variant, folder):
    is_qwen, is_glm = variant.startswith("qwen"), variant.startswith("glm")
    start = "model.layers.2." if is_glm else "mtp."

    def add(tensors):
        new = {}
        for name, x in tensors.items():
            if (found := re.search(r"layers\.(\d+)\.(.*)", name)) and int(found[1]) in LAYERS[
                variant
            ]:
                layer = "" if is_glm else f"layers.{LAYERS[variant].index(int(found[1]))}."
                new[layer + found[2]] = -x if "o_proj" in name else x
            elif "mixer" in name and is_qwen:
                new[name.removeprefix("model.")] = x
        for names, x in zip(_EXTRAS, _extras(variant), strict=True):
            x = torch.from_numpy(x - (is_qwen and x.ndim == 1)).bfloat16()
            new[f"{names[0 if is_qwen else 1 + is_glm]}.weight"] = x
        if variant == "qwen4-exp":
            del new["norm.weight"]
            new["fc_embedding.weight"], new["fc_hidden.weight"] = new.pop("fc.weight").chunk(2, 1)
        tensors |= {start + name: x.clone().contiguous() for name, x in new.items()}

    tiny.edit_weights(folder, add)
    tiny.edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return folder


def save_gguf(variant, plain_folder, path):
    """`plain_folder` has the same model without the layer."""
    config = transformers.AutoConfig.from_pretrained(plain_folder)
    count, (_, prefix) = config.num_hidden_layers, tiny_gguf.architecture_of(config)

    def add(tensors):
        new = {}
        for layer in LAYERS[variant]:
            for name in [x for x in tensors if x.startswith(f"blk.{layer}.")]:
                role = name.split(".", 2)[2]
                role = "post_attention_norm.weight" if role in new else role
                new[role] = -tensors[name] if "attn_output" in name else tensors[name]
        pairs = zip(_EXTRAS, _extras(variant), strict=True)
        new |= {f"nextn.{names[3]}.weight": x for names, x in pairs}
        mixer = {name: x for name, x in tensors.items() if name.startswith("output_hc")}
        new |= {name.replace("output_hc", "nextn.hc_head"): x for name, x in mixer.items()}
        tensors |= {f"blk.{count}.{name}": x for name, x in new.items()}

    settings = tiny_gguf.settings_of(config, load_file(plain_folder / "model.safetensors"))
    by_layer = {k: [*x, x[-1]] for k, x in settings.items() if type(x) is list and len(x) == count}
    metadata = by_layer | {"block_count": count + 1, "nextn_predict_layers": 1}
    metadata = {f"{prefix}.{key}": x for key, x in metadata.items()}
    return tiny_gguf.save(plain_folder, path, edit=add, metadata=metadata)


def save_assistant(variant, folder):
    target = tiny.VARIANTS[variant]
    text = {key: x for key, x in target.items() if key not in ("dtype", "final_logit_softcapping")}
    text |= {"vocab_size": tiny.VOCAB_SIZE, "hidden_size": 40, "use_double_wide_mlp": False}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"num_kv_shared_layers": 4, "enable_moe_block": False}
    config = transformers.AutoConfig.for_model(
        target["model_type"].replace("text", "assistant"),
        text_config=text,
        backbone_hidden_size=target["hidden_size"],
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    tiny.randomize(model, config, torch.bfloat16)
    model.save_pretrained(folder)
    return folder
