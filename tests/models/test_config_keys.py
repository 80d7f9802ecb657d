"""Each key of each family's config, changed in turn: transformers' result, or a refusal by name."""

import copy
import json
import random
import re
import warnings

import pytest
import torch

from lockstep import LLM, ModelError
from support import effort, oracle, tiny
from support.oracle import ROUNDING

IDS = tiny.token_ids(0, 24)
# The last two are of tensors that have neither of the usual endings.
TENSOR_ENDINGS = ".weight", ".bias", ".experts.down_proj", ".expert_bias"
ABSENT = "(absent)"
# These are changed too, but not also left out or set to null.
INERT = re.compile("drop|token_id|summary|initializer|cache|router|architectures|version|dtype")
_SMALL = {"hidden_size": 48, "intermediate_size": 32, "dtype": "float32"}
_WINDOW = _SMALL | {"sliding_window": 5}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [3.0] * 4}
_GROWING = _YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}
# Each has all of its family's parts in use, and every window and switch within IDS.
BASES = {
    "llama-yarn": _SMALL,
    "llama-llama3": _SMALL,
    "mistral": _WINDOW,
    "qwen2-windowed": _WINDOW,
    "qwen3": _WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen3-moe": _WINDOW | {"use_sliding_window": True},
    "gemma3": _WINDOW | {"num_hidden_layers": 2, "sliding_window_pattern": 2, "rope_theta": 300},
    "gemma4": _WINDOW,
    "gemma4-moe": _WINDOW,
    "gemma4-unified": _WINDOW,
    "phi3-longrope": _WINDOW
    | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 10},
    "gpt-oss": _WINDOW,
    "qwen3.5": _SMALL | {"num_hidden_layers": 2},
    "qwen3.5-moe": _SMALL | {"num_hidden_layers": 2},
    "qwen3-next": _SMALL | {"num_hidden_layers": 2},
    "lfm2": _SMALL,
    "lfm2-moe": _SMALL,
    "lfm3": _WINDOW,
    "granite": _SMALL,
    "granite-moe": _SMALL,
    "smollm3-windowed": _WINDOW | {"num_hidden_layers": 2, "no_rope_layers": [0, 1]},
    "granite-hybrid": _SMALL | {"position_embedding_type": "rope"},
    "nemotron-h": _SMALL,
    "nemotron-moe": _SMALL,
    "glm4-moe-lite": _SMALL,
    "qwen4": _SMALL | {"num_hidden_layers": 2, "indexer_budget": 8},
    "qwen4-exp": _SMALL | {"num_hidden_layers": 2, "ple_layer_ids": [1]},
    "ministral3": _WINDOW | {"rope_parameters": _GROWING},
    "olmo3": _WINDOW,
    "muse-glimmer": _WINDOW,
    "gpt2": {"n_embd": 24},
    "imagegpt": {"n_embd": 24},
    "neox": _SMALL | {"rotary_pct": 0.5},
}
# Tried on every family: older spellings, other families' keys, and those that no config declares.
OTHERS = {
    "is_causal": [False, None],
    "per_layer_config": [{"1": {"sliding_window": 3, "rms_norm_eps": 0.5}}],
    "transformers_weights": ["other.safetensors"],
    "layer_types": [["sliding_attention", "full_attention"], ["full_attention"] * 2],
    "head_dim": [4],
    "num_attention_heads": [1],
    "num_hidden_layers": [1],
    "original_max_position_embeddings": [16],
    "partial_rotary_factor": [0.25],
    "rope_theta": [50.0],
    "rope_local_base_freq": [50.0],
    "rotary_emb_base": [50],
    "rotary_pct": [0.25],
    "sliding_window_pattern": [1],
    "rope_scaling": [{"type": "linear", "factor": 2.0}, _YARN, _YARN | {"truncate": False}],
}
# The same, among RoPE's parameters.
ROPE_OTHERS = {
    "rope_type": ["linear", "yarn", "su"],
    "type": ["yarn"],
    "rope_theta": [50.0],
    "factor": [2.0],
    "attention_factor": [0.5],
    "attn_factor": [0.5],
    "beta_fast": [2.0],
    "beta_slow": [0.01],
    "truncate": [False, None],
    "partial_rotary_factor": [0.25],
}


def other_values(key, value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [value // 2 or 1 - value]
    if isinstance(value, float):
        return [0.5 if "eps" in key else value * 2]
    if isinstance(value, str):
        return ["relu"] if "act" in key else []
    if isinstance(value, list) and value and key != "architectures":
        return [[1.0 + index for index in range(len(value))] if "factor" in key else value[::-1]]
    return {"mlp_only_layers": [[0]]}.get(key, [0.5] if "softcapping" in key else [])


def changes_of(section, others, path=()):
    """Pairs of a key's path and a new value."""
    for key, value in section.items():
        gaps = [] if INERT.search(key) else [ABSENT] if value is None else [ABSENT, None]
        for new in [*other_values(key, value), *gaps]:
            yield (*path, key), new
        if isinstance(value, dict) and "rope_parameters" in (*path, key):
            yield from changes_of(value, ROPE_OTHERS, (*path, key))
    yield from (((*path, key), new) for key, values in others.items() for new in values)


def changed(config, path, value):
    section = config = copy.deepcopy(config)
    for key in path[:-1]:
        section = section[key]
    section.pop(path[-1], None)
    if value is not ABSENT:
        section[path[-1]] = value
    return config


def ours(folder):
    with LLM(folder, activations="f32", kv_dtype="f32", kv_cache_size="1MiB") as llm:
        return llm.score(IDS)[0].logprobs[1:]


def theirs(folder):
    """None if transformers cannot run it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return oracle.scores(oracle.load(folder), IDS).tolist()
    except Exception:
        return None


@pytest.fixture
def one_thread():
    """On models this small, torch's threads only wait for each other."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("variant", BASES)
def test_a_changed_key_is_applied_or_refused_by_name(tmp_path, variant):
    folder = tiny.save(variant, tmp_path, BASES[variant])
    base = json.loads((folder / "config.json").read_text())  # it has every key that is declared
    usual, faults, num_applied = ours(folder), [], 0
    top = ("text_config",) * ("text_config" in base)
    changes = [*changes_of(base.get("text_config", base), OTHERS, top)]
    random.Random(variant).shuffle(changes)
    for index, (path, value) in enumerate(changes):
        if index >= len(changes) // 6 and num_applied >= 3 and not effort.is_thorough:
            break
        (folder / "config.json").write_text(json.dumps(changed(base, path, value)))
        change = f"{'.'.join(path)} = {value}"
        try:
            actual = ours(folder)
        except ModelError as error:
            # If the config no longer fits the weights, the tensor's name will do.
            is_named = any(name in str(error) for name in (*path, *TENSOR_ENDINGS))
            if not is_named and theirs(folder):
                faults.append(f"{change} is refused by another name: {error}")
            continue
        if (expected := theirs(folder)) and actual != pytest.approx(expected, abs=ROUNDING):
            faults.append(f"{change} gives another result")
        if expected and actual != usual:
            num_applied += 1
    assert not faults, "\n".join(faults)
    assert num_applied >= 3
