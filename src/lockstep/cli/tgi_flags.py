"""Accepts the flags and environment variables of TGI's launcher in place of Lockstep's options."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

from lockstep.base.checks import shown
from lockstep.base.errors import OptionError
from lockstep.base.options import MAX_BATCH_TOKENS
from lockstep.cli.options import Flag

# TGI's name, then Lockstep's and the type.
_ALIASES: dict[str, tuple[str, type]] = {
    "model_id": ("model", str),
    "hostname": ("host", str),
    "num_shard": ("tp", int),
    "max_total_tokens": ("max_context", int),
    "max_input_length": ("max_input_tokens", int),
    "max_batch_prefill_tokens": ("max_batch_tokens", int),
    "max_concurrent_requests": ("max_queue", int),
    "max_best_of": ("max_n", int),
    "max_stop_sequences": ("max_stop_strings", int),
    "max_top_n_tokens": ("max_alternatives", int),
    "max_client_batch_size": ("max_prompts", int),
    "payload_limit": ("max_body_size", int),
    "graceful_termination_timeout": ("drain_timeout", int),
}
# Lockstep's flags that TGI has too, so that only their variables are new.
_VARIABLES: dict[str, tuple[str, type]] = {
    "revision": ("revision", str),
    "quantize": ("quantize", str),
    "speculate": ("speculate", str),
    "port": ("port", int),
    "api_key": ("api_key", str),
    "max_input_tokens": ("max_input_tokens", int),
    "cors_allow_origin": ("cors_allow_origin", list),
    "prefix_caching": ("prefix_cache", bool),
}
# TGI's flags for features that Lockstep lacks, each with that feature.
_UNSUPPORTED = {
    "lora_adapters": "adapters but those of --lora NAME=PATH",
    "kv_cache_dtype": "fp8 KV cache; its 8-bit one is --kv-dtype q8",
    "rope_scaling": "RoPE scaling but that in config.json",
    "rope_factor": "RoPE scaling but that in config.json",
    "tokenizer_config_path": "tokenizer settings but the model's; see --chat-template",
    "watermark_gamma": "watermark",
    "watermark_delta": "watermark",
}
# These tune what Lockstep does not have, or turn on what is always on.
_IGNORED_OPTIONS = (
    "sharded",
    "dtype",
    "cuda_memory_fraction",
    "cuda_graphs",
    "master_addr",
    "master_port",
    "max_batch_total_tokens",
    "max_batch_size",
    "waiting_served_ratio",
    "max_waiting_tokens",
    "validation_workers",
    "prometheus_port",
    "otlp_endpoint",
    "otlp_service_name",
    "usage_stats",
    "huggingface_hub_cache",
    "shard_uds_path",
)
_IGNORED_SWITCHES = (
    "trust_remote_code",
    "json_output",
    "enable_prefill_logprobs",
    "disable_grammar_support",
    "disable_custom_kernels",
)

_log = logging.getLogger("lockstep")


def _spelt(name: str) -> str:
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")


TGI_FLAGS = {
    **{
        name: Flag(kind, "N" if kind is int else "TEXT", f"TGI's name for {_spelt(ours)}.")
        for name, (ours, kind) in _ALIASES.items()
    },
    **{name: Flag(str, None, None) for name in [*_UNSUPPORTED, *_IGNORED_OPTIONS]},
    **{name: Flag(bool, None, None) for name in _IGNORED_SWITCHES},
}


def apply_tgi_flags(own: dict[str, Any], tgi: dict[str, Any]) -> dict[str, Any]:
    """Returns Lockstep's options from its own flags, then TGI's flags, then TGI's variables."""
    options = dict(own)
    for name, feature in _UNSUPPORTED.items():
        source = _spelt(name) if name in tgi else name.upper()
        value = tgi.get(name) or os.environ.get(name.upper())
        if value and value != "auto":  # which vLLM's users give to --kv-cache-dtype
            raise OptionError(f"{source} is {shown(value)}, but Lockstep has no {feature}")
    if ignored := [_spelt(name) for name in (*_IGNORED_OPTIONS, *_IGNORED_SWITCHES) if name in tgi]:
        _log.warning("these flags have no effect: %s", ", ".join(ignored))

    for name, (ours, _) in _ALIASES.items():
        if name in tgi:
            if ours in options:
                raise OptionError(f"{_spelt(name)} is the same as {_spelt(ours)}; give only one")
            options[ours] = tgi[name]
    if os.environ.get("API_KEY") == "" and "api_key" not in options:
        raise OptionError("the variable API_KEY is empty; give it a key, or unset it to need none")
    used = []
    for name, (ours, kind) in (_VARIABLES | _ALIASES).items():
        # Containers set HOSTNAME to their own name.
        if name != "hostname" and ours not in options and os.environ.get(name.upper()):
            options[ours] = _read_variable(name.upper(), kind)
            used.append(name.upper())
    if used:
        _log.warning("taking %s from the environment, as TGI does", ", ".join(used))
    if (count := options.get("speculate", "")).isdecimal():  # TGI's is a number of tokens
        options["speculate"] = "ngram" if count.strip("0") else "off"
    if "max_batch_tokens" in options.keys() - own.keys():  # TGI needs it to hold a whole prompt
        options["max_batch_tokens"] = min(options["max_batch_tokens"], MAX_BATCH_TOKENS)
    return options


@contextlib.contextmanager
def naming_tgi_spellings(tgi: dict[str, Any]) -> Iterator[None]:
    """Adds TGI's name for an option to an error that gives only Lockstep's."""
    try:
        yield
    except OptionError as error:
        for name, (ours, _) in _ALIASES.items():
            is_given = name in tgi or (name != "hostname" and os.environ.get(name.upper()))
            if is_given and str(error).startswith(f"{ours} "):
                raise OptionError(f"{error} ({ours} is TGI's {_spelt(name)})") from None
        raise


def _read_variable(name: str, kind: type) -> object:
    text = os.environ[name]
    if kind is int:
        if not (text.isascii() and text.isdecimal() and len(text) < 20):
            raise OptionError(f"the variable {name} must be a whole number, not {shown(text)}")
        return int(text)
    if kind is bool:
        return text.lower() in ("1", "true")
    return [text] if kind is list else text
