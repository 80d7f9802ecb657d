"""A GGUF file's sampling defaults, as a generation config."""

from collections.abc import Iterable

from lockstep.checkpoint.config import Config
from lockstep.loading.generation_config import GGUF_PREFIX

# With transformers' names for them.
_NAMES = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# llama.cpp also acts on these, unless they have these values. Other keys only tune them.
_NEUTRAL = {
    "mirostat": 0,
    "penalty_last_n": -1,
    "sequence": "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature",
    "xtc_probability": 0,
}


def read_gguf_generation(metadata: Config, end_ids: Iterable[int]) -> Config:
    """A key for which transformers has no name keeps its own."""
    values = {name: metadata.values.get(GGUF_PREFIX + key) for key, name in _NAMES.items()}
    for key, neutral in _NEUTRAL.items():
        if (value := metadata.values.get(GGUF_PREFIX + key, neutral)) != neutral:
            values[GGUF_PREFIX + key] = value
    if values["repetition_penalty"] in (None, 1):
        values.pop(GGUF_PREFIX + "penalty_last_n", None)
    values["eos_token_id"] = sorted(end_ids)
    values["suppress_tokens"] = metadata.values.get("tokenizer.ggml.suppress_tokens")
    return Config(metadata.filename, values)
