"""Small models that read images, drawn images, and transformers' answers about them."""

import base64
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

from support import tiny, tiny_mtp

_SIGLIP = {"hidden_size": 40, "intermediate_size": 53, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 2, "patch_size": 5, "layer_norm_eps": 1e-3}
_QWEN = {"hidden_size": 40, "intermediate_size": 53, "depth": 3, "num_heads": 2}
_QWEN |= {"num_position_embeddings": 49}
_GEMMA4 = {"hidden_size": 40, "intermediate_size": 53, "num_hidden_layers": 2, "head_dim": 24}
_GEMMA4 |= {"num_attention_heads": 2, "num_key_value_heads": 1, "patch_size": 4}
_GEMMA4 |= {"pooling_kernel_size": 2, "position_embedding_size": 1200}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN_IDS = {"image_token_id": 400, "vision_start_token_id": 401, "vision_end_token_id": 402}
_QWEN_IDS |= {"video_token_id": 403}
_GEMMA_TOKENS = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA4_IDS = {"image_token_id": 400, "boi_token_id": 401, "eoi_token_id": 402}
_SQUARES = [f"<row_{y}_col_{x}>" for y in (1, 2, 3) for x in (1, 2, 3)]
_M_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [5, 4, 3]}

# Of each: the text model in `tiny`, the whole's config, and the image processor with its settings.
VARIANTS = {
    "smolvlm": (
        "llama",
        {"model_type": "idefics3", "image_token_id": 400, "scale_factor": 2}
        | {"vision_config": _SIGLIP | {"image_size": 40}},
        "Idefics3",
        {"size": {"longest_edge": 110}, "max_image_size": {"longest_edge": 40}},
    ),
    "qwen3-vl": (
        tiny.VARIANTS["llama"]
        | {"model_type": "qwen3_vl_text", "head_dim": 24, "num_hidden_layers": 3}
        | {"rope_parameters": _M_ROPE},
        {"model_type": "qwen3_vl", **_QWEN_IDS}
        | {"vision_config": _QWEN | {"patch_size": 4, "deepstack_visual_indexes": [0, 1]}},
        "Qwen2VL",
        {"patch_size": 4, "size": {"shortest_edge": 900, "longest_edge": 6000}}
        | {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]},
    ),
    "qwen3.5": (
        "qwen3.5",
        {"model_type": "qwen3_5", "vision_config": _QWEN, **_QWEN_IDS},
        "Qwen2VL",
        {"patch_size": 16, "size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}} | _HALVES,
    ),
    "gemma3": (
        "gemma3",
        {"model_type": "gemma3", "vision_config": _SIGLIP | {"image_size": 90}}
        | {"mm_tokens_per_image": 81, "image_token_index": 400}
        | {"boi_token_index": 401, "eoi_token_index": 402},
        "Gemma3",
        {"size": {"height": 90, "width": 90}},
    ),
    "gemma4": (
        "gemma4",
        {"model_type": "gemma4", **_GEMMA4_IDS}
        | {"vision_config": _GEMMA4 | {"use_clipped_linears": True, "standardize": True}},
        "Gemma4",
        {"patch_size": 4, "pooling_kernel_size": 2},
    ),
}
VARIANTS["gemma4-both-ways"] = (
    tiny.VARIANTS["gemma4"] | {"use_bidirectional_attention": "vision", "pad_token_id": 7},
    {"model_type": "gemma4", "vision_config": _GEMMA4, **_GEMMA4_IDS},
    *VARIANTS["gemma4"][2:],
)
VARIANTS["qwen3.5-moe"] = (
    "qwen3.5-moe",
    VARIANTS["qwen3.5"][1] | {"model_type": "qwen3_5_moe"},
    *VARIANTS["qwen3.5"][2:],
)
# The special tokens from id 400 on, and what the chat template writes for an image.
_TOKENS = {
    "Idefics3": (["<image>", "<fake_token_around_image>", "<global-img>", *_SQUARES], "<image>"),
    "Qwen2VL": (
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
    "Gemma3": (list(_GEMMA_TOKENS.values()), "<|image>"),
    "Gemma4": (list(_GEMMA_TOKENS.values()), "<|image|>"),
}
_CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for x in m.content %}"
    "{{ 'IMAGE' if x.type == 'image' else x.text }}{% endfor %}{% endif %}"
)


def save(variant, folder):
    text, whole, kind, settings = json.loads(json.dumps(VARIANTS[variant]))
    text = tiny.VARIANTS[text] if isinstance(text, str) else text
    text = json.loads(json.dumps(text)) | {"vocab_size": 420, "max_position_embeddings": 1500}
    text |= {"bos_token_id": tiny.EOS, "eos_token_id": tiny.EOS}
    if kind == "Gemma4":
        text["vocab_size_per_layer_input"] = 420
    if kind == "Qwen2VL":
        whole["vision_config"]["out_hidden_size"] = text["hidden_size"]
    config = transformers.AutoConfig.for_model(**whole, text_config=text)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    tiny.randomize(model, config.text_config, torch.bfloat16)
    for index, (name, weight) in enumerate([*model.named_parameters(), *model.named_buffers()]):
        if name.endswith(("put_min", "put_max")):
            weight.data = torch.tensor((1 + index % 5 / 4) * (-1 if "min" in name else 1))
        elif name.endswith("std_scale"):
            weight.data = torch.linspace(0.5, 1.5, len(weight))
        elif "vis" in name and "norm" in name and name.endswith("weight") and weight.mean() < 0.1:
            weight.data += 1  # the text model's norms add that themselves
    model.save_pretrained(folder)
    if variant == "qwen3.5":  # as the published ones have
        tiny_mtp.add_layer(variant, folder)
    _image_processor(kind)(**settings).save_pretrained(folder)

    tiny.save_tokenizer(folder)
    tokens, written = _TOKENS[kind]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    template = tiny.TEMPLATE.replace("{{ m.content }}", _CONTENT.replace("IMAGE", written))
    tiny.edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def _image_processor(kind):
    return getattr(transformers, f"{kind}ImageProcessorPil")


def reference_inputs(variant, folder, messages):
    """The ids and pixels of transformers' image processor, and of its processor's replacements.

    Most whole processors cannot be made without torchvision, so only that method is called.
    """
    kind = VARIANTS[variant][2]
    pictures = [x["image"] for m in messages for x in m["content"] if x["type"] == "image"]
    images = _image_processor(kind).from_pretrained(folder)
    extra = {"return_row_col_info": True} if kind == "Idefics3" else {}
    inputs = dict(images([pictures], return_tensors="pt", **extra))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if kind == "Idefics3":
        processor = transformers.Idefics3Processor(images, tokenizer, image_seq_len=16)
    elif kind == "Gemma3":
        named = transformers.PreTrainedTokenizerFast.from_pretrained(folder, **_GEMMA_TOKENS)
        processor = transformers.Gemma3Processor(images, named, image_seq_length=81)
    else:
        name = "Qwen3VLProcessor" if kind == "Qwen2VL" else "Gemma4Processor"
        processor = object.__new__(getattr(transformers, name))
        vars(processor).update(_GEMMA_TOKENS, image_token=_TOKENS[kind][0][0])
        processor.image_processor = images
    text, *rest = tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    ).split(processor.image_token)
    for index, after in enumerate(rest):
        text += processor.replace_image_token(inputs, index) + after
    for key in ("rows", "cols", "num_crops", "num_soft_tokens_per_image"):
        inputs.pop(key, None)
    return tokenizer.encode(text, add_special_tokens=False), inputs


def reference_logprobs(folder, ids, inputs):
    """In fp32, for each token after those."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    ids = torch.tensor([ids])
    key = {"gemma3": "token_type_ids"}.get(model.config.model_type, "mm_token_type_ids")
    if model.config.model_type != "idefics3":
        inputs = inputs | {key: (ids == model.config.image_token_id).int()}
    with torch.no_grad():
        return model(input_ids=ids, **inputs).logits[0].log_softmax(-1).numpy()


def draw(width=83, height=59, seed=0):
    """Noise with shapes on it, so that no two patches are alike."""
    random = np.random.RandomState(seed)
    image = Image.fromarray(random.randint(0, 256, (height, width, 3), np.uint8))
    pen = ImageDraw.Draw(image)
    for shape in (pen.rectangle, pen.ellipse) * 3:
        xs, ys = (sorted(random.randint(0, size, 2).tolist()) for size in image.size)
        shape((xs[0], ys[0], xs[1], ys[1]), fill=tuple(random.randint(0, 256, 3).tolist()))
    return image


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def asking(*parts):
    """A user's message of texts and images."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
        for x in parts
    ]
    return [{"role": "user", "content": content}]
