"""Finds the settings that give a fingerprint, or says what differs. No weights are loaded."""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lockstep.base.disk_cache import DiskCache
from lockstep.base.errors import FingerprintError
from lockstep.base.options import EngineOptions
from lockstep.loading.text_source import TextSource
from lockstep.media.finding import identity_of_modalities
from lockstep.text.prompts.harmony import is_harmony

# All that the bits depend on, by its parts.
Identity = Mapping[str, Any]

# The arithmetic options of every release. None of them may ever go.
_WEIGHTS = [{"activations": "f32"}, {"activations": "bf16"}, {"quantize": "q8"}, {"quantize": "q4"}]
_CACHES = [{"kv_dtype": "f16"}, {"kv_dtype": "f32"}, {"kv_dtype": "q8"}]
_NAMES = ("quantize", "activations", "kv_dtype")
_PARTS_IN_WORDS = {
    "arithmetic": "the device or the version of its arithmetic",
    "chat_template": "the chat template",
    "config": "the config",
    "generation": "the generation defaults",
    "images": "the image processor",
    "tokenizer": "the tokenizer",
    "tool_template": "the template for tools",
    "weights": "the weights",
}

_log = logging.getLogger("lockstep")


def identity_of_text(source: TextSource, options: EngineOptions) -> dict[str, Any]:
    """Returns all of an identity but the weights and the arithmetic."""
    tokenizer = source.tokenizer
    identity = {
        "tokenizer": [tokenizer.digest, tokenizer.settings.values, tokenizer.added_tokens],
        "chat_template": source.chat_template,
        "generation": [source.eos_token_ids, source.sampling_defaults],
        **identity_of_modalities(source.modalities),
    }
    if source.tool_template:
        identity["tool_template"] = source.tool_template
    if options.chat_template is not None and is_harmony(tokenizer):
        identity["harmony"] = "by the template"
    return identity


def fingerprint_of(identity: Identity) -> str:
    return f"fp_{_digest(identity)[:32]}"


def with_adapter(fingerprint: str, digest: str) -> str:
    """Both parts stay legible, so that it selects the model's settings and the adapter."""
    return f"{fingerprint}+{digest}"


def split_fingerprint(fingerprint: str) -> tuple[str, str]:
    """Returns the model's own, and the adapter's digest, which is empty if there is none."""
    return fingerprint.partition("+")[::2]


def settle_fingerprint(identity: Identity, options: EngineOptions) -> str:
    """Returns a loaded model's fingerprint, which must be the expected one."""
    fingerprint = fingerprint_of(identity)
    if options.expect_fingerprint not in (None, fingerprint):
        raise _mismatch(str(options.expect_fingerprint), identity)
    # A hash cannot be taken apart, so the parts are kept for when another model is given it.
    if (cache := DiskCache()).read(key := f"parts of {fingerprint}") is None:
        cache.write(key, json.dumps(_digests(identity)).encode())
    return fingerprint


def select_options(
    options: EngineOptions, identity_with: Callable[[EngineOptions], Identity]
) -> EngineOptions:
    """Fills in the arithmetic options that give the expected fingerprint."""
    wanted, identity = str(options.expect_fingerprint), identity_with(options)
    if wanted == fingerprint_of(identity):
        return options
    for weights, cache in itertools.product(_WEIGHTS, _CACHES):
        found = weights | cache
        changes: dict[str, Any] = dict.fromkeys(_NAMES) | found
        selected = replace(options, **changes)
        if fingerprint_of(identity_with(selected)) != wanted:
            continue
        given = {name: value for name in _NAMES if (value := getattr(options, name))}
        if others := {name: x for name, x in given.items() if x != found.get(name)}:
            raise FingerprintError(
                f"the fingerprint {wanted} is this model's with {_as_flags(found)}, "
                f"so leave out {_as_flags(others)}"
            )
        _log.warning("taking %s, which gives the fingerprint %s", _as_flags(found), wanted)
        return selected
    raise _mismatch(wanted, identity)


def _mismatch(wanted: str, identity: Identity) -> FingerprintError:
    start = f"no settings give the fingerprint {wanted!r:.60}, and this model's is "
    start += fingerprint_of(identity)
    if (stored := DiskCache().read(f"parts of {wanted}")) is not None:
        theirs, ours = json.loads(stored), _digests(identity)
        parts = [name for name in sorted(theirs | ours) if theirs.get(name) != ours.get(name)]
        parts = [name for name in parts if name != "arithmetic"] or parts
        words = (_PARTS_IN_WORDS.get(name, name) for name in parts)
        return FingerprintError(f"{start}; they differ in {' and '.join(words)}")
    return FingerprintError(
        f"{start}; the model's files or --revision differ, or --chat-template, --modalities or "
        "--device, or else the changelog says that this model's results were corrected"
    )


def _digests(identity: Identity) -> dict[str, str]:
    return {name: _digest(part) for name, part in identity.items()}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _as_flags(options: Mapping[str, str]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())
