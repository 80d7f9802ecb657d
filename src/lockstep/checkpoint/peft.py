"""Reads a LoRA adapter as peft saves it, and refuses whatever else that may hold."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.base.sizes import format_size
from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import ADAPTER_CONFIG, ModelFiles
from lockstep.checkpoint.safetensors_files import read_header
from lockstep.checkpoint.tensors import FLOATS, Entry

MAX_BYTES = 1 << 30  # as f32

_WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_APPLIED = "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern init_lora_weights bias"
# These describe the adapter or its training, or say which modules the tensors are for.
_HARMLESS = """
    auto_mapping base_model_name_or_path revision peft_version task_type inference_mode lora_dropout
    target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out eva_config
    megatron_core qalora_group_size runtime_config
"""
# With any other, peft changes the base model's weights as it loads the adapter.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Module(NamedTuple):
    name: str  # in the model that was trained
    a: NDArray[np.float32]  # [rank, inputs]
    b: NDArray[np.float32]  # [outputs, rank], times the scale


def read_modules(files: ModelFiles) -> Iterator[Module]:
    files.require(ADAPTER_CONFIG)
    _check_settings(config := files.config(ADAPTER_CONFIG))
    if (path := files.find(_WEIGHTS)) is None:
        raise ModelError(f"there is no {_WEIGHTS}; pickle files are never loaded")
    file, entries = read_header(path)
    if (size := 4 * sum(math.prod(entry.shape) for entry in entries.values())) > MAX_BYTES:
        raise ModelError(f"it takes {format_size(size)}, and the limit is {format_size(MAX_BYTES)}")
    pairs: dict[str, dict[str, NDArray[np.float32]]] = {}
    for key, entry in entries.items():
        if not (match := _FACTOR.fullmatch(key)):
            raise ModelError(f"it has {key!r:.200}, which is not a linear layer's lora_A or lora_B")
        pairs.setdefault(match[1], {})[match[2]] = _floats(key, entry)
    file.check_unchanged()
    if not pairs:
        raise ModelError(f"{_WEIGHTS} has no tensors")
    for name, pair in pairs.items():
        yield _scaled(name, pair, config)


def _check_settings(config: Config) -> None:
    config.choice("peft_type", ["LORA"])
    config.require("bias", "none")
    known = f"{_APPLIED} {_HARMLESS}".split()
    for key, value in config.values.items():
        if key not in known and value:
            raise ModelError(f"{ADAPTER_CONFIG} sets {shown(key)}, which Lockstep does not compute")
    if (start := config.values.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise ModelError(
            f"init_lora_weights is {shown(start)}, which changes the base model's weights; "
            "have peft convert it to a plain LoRA"
        )


def _floats(key: str, entry: Entry) -> NDArray[np.float32]:
    if entry.dtype not in FLOATS or len(entry.shape) != 2:
        raise ModelError(f"{key!r:.200} is not a matrix of BF16, F16 or F32")
    return entry.view(key, entry.shape).to_floats()


def _scaled(name: str, pair: dict[str, NDArray[np.float32]], config: Config) -> Module:
    if lacked := {"A", "B"} - pair.keys():
        raise ModelError(f"{name!r:.200} has no lora_{min(lacked)}")
    rank = Config.size(*_setting(config, "rank_pattern", "r", name), 8)
    alpha = Config.positive(*_setting(config, "alpha_pattern", "lora_alpha", name), 8)
    a, b = pair["A"], pair["B"]
    if len(a) != rank or b.shape[1] != rank:
        raise ModelError(
            f"{name!r:.200} has shapes {a.shape} and {b.shape}, "
            f"but {ADAPTER_CONFIG} gives it a rank of {rank}"
        )
    with np.errstate(over="ignore", invalid="ignore"):
        b *= np.float32(alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank))
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise ModelError(f"{name!r:.200} holds NaN or infinity")
    return Module(name, a, b)


def _setting(config: Config, patterns_key: str, usual_key: str, module: str) -> tuple[Config, str]:
    """Returns where a module's value is: under the first pattern that its name ends in, if any."""
    patterns = config.section(patterns_key)
    for pattern in patterns.values:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return patterns, pattern
        except re.error:
            raise ModelError(f"{patterns_key} has {shown(pattern)}, which is no regex") from None
    return config, usual_key
