"""What a model's own files say about generating: where an answer ends, and sampling defaults."""

import logging
import sys
from math import inf
from typing import Any

from lockstep.api.params import MAX_BIAS, SamplingParams
from lockstep.base.checks import Checker, shown
from lockstep.base.errors import ModelError, RequestError
from lockstep.base.options import EngineOptions
from lockstep.checkpoint.config import Config
from lockstep.text.prompts.harmony import CALL, END, RETURN, is_harmony
from lockstep.text.tokenizers.base import Tokenizer

# What a request gets where neither it nor the model says otherwise.
SAMPLER_DEFAULTS = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
}
# transformers would act on these, unless they have one of these values.
_UNBUILT: dict[str, tuple[object, ...]] = {
    "begin_suppress_tokens": (),
    "constraints": (),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "max_time": (),
    "no_repeat_ngram_size": (0,),
    "num_beam_groups": (1,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "token_healing": (False,),
    "top_h": (),
    "watermarking_config": (),
}
# A GGUF key keeps this only if it has an effect, and transformers has no name for it.
GGUF_PREFIX = "general.sampling."
# transformers' own default, which older versions of it wrote into every file.
_UNSET_MAX_LENGTH = 20

_check = Checker(ModelError)
_log = logging.getLogger("lockstep")


class GenerationConfigError(ModelError):
    """The model would load without its generation defaults."""


def find_eos_ids(configs: list[Config], tokenizer: Tokenizer, vocab_size: int) -> tuple[int, ...]:
    ids = {id for config in configs for id in config.token_ids("eos_token_id")}
    if text := tokenizer.named_tokens.get("eos_token"):
        if (named := tokenizer.piece_id(text)) is None:
            _log.warning("the eos_token %r is not in the vocabulary, so it ends no answer", text)
        else:
            ids.add(named)
    if is_harmony(tokenizer):
        # Files differ in what they list. An answer is several messages, and a call ends it.
        ids |= {tokenizer.added_ids[RETURN], tokenizer.added_ids[CALL]}
        ids.discard(tokenizer.added_ids[END])
    # An id that the model cannot give ends nothing.
    return tuple(sorted(id for id in ids if id < vocab_size))


def read_sampling_defaults(
    config: Config, options: EngineOptions, context: int | None
) -> dict[str, Any]:
    """Applies or refuses each key. The result is part of the fingerprint.

    Beyond the keys of `SAMPLER_DEFAULTS`, it has only those that change an answer.
    """
    if not options.generation_config:
        return dict(SAMPLER_DEFAULTS)
    try:
        _refuse_unbuilt(config)
        return _read_sampler(config) | _read_ends(config, context) | _read_bans(config)
    except (ModelError, RequestError) as error:
        cause = str(error) if config.filename in str(error) else f"in {config.filename}, {error}"
        raise GenerationConfigError(
            f"{cause}; --no-generation-config sets these defaults aside"
        ) from None


def _refuse_unbuilt(config: Config) -> None:
    for key, value in config.values.items():
        is_unbuilt = key in _UNBUILT or key.startswith(GGUF_PREFIX)
        if is_unbuilt and value not in ([], {}, *_UNBUILT.get(key, ())):
            raise ModelError(
                f"{config.filename} sets {key} to {shown(value)}, which Lockstep lacks"
            )


def _read_sampler(config: Config) -> dict[str, Any]:
    values: dict[str, Any] = {key: config.values.get(key, x) for key, x in SAMPLER_DEFAULTS.items()}
    if not config.flag("do_sample", True):
        values["temperature"] = 0.0
    checked = SamplingParams(**values)
    return {key: getattr(checked, key) for key in values}


def _read_ends(config: Config, context: int | None) -> dict[str, Any]:
    """The lengths count the prompt too, and yield to the counts of new tokens."""
    keys = ("max_new_tokens", "max_length", "min_new_tokens", "min_length")
    ends: dict[str, Any] = {key: config.values.get(key, 0) for key in keys}
    for key, count in ends.items():
        _check.integer(key, count, 0, sys.maxsize)
    is_no_limit = ends["max_length"] == _UNSET_MAX_LENGTH or ends["max_length"] >= (context or inf)
    if ends["max_new_tokens"] or is_no_limit:
        del ends["max_length"]
    if ends["max_new_tokens"] >= (context or inf):
        del ends["max_new_tokens"]
    if ends["min_new_tokens"] or ends["min_length"] == 1:  # any prompt is that long
        del ends["min_length"]
    ends["stop"] = SamplingParams(stop=config.values.get("stop_strings", ())).stop
    return {key: value for key, value in ends.items() if value}


def _read_bans(config: Config) -> dict[str, Any]:
    biases, pairs = {}, []
    for entry in _check.items("sequence_bias", config.values.get("sequence_bias", [])):
        match entry:
            case [[token_id], bias]:
                bias = _check.number("a bias in sequence_bias", bias, -inf, MAX_BIAS)
                biases[_check.integer("an id in sequence_bias", token_id, 0)] = bias
            case _:
                raise _check.refuse("each entry of sequence_bias", "for one token", entry)
    banned, end_ids = config.token_ids("suppress_tokens"), config.token_ids("eos_token_id")
    for word in _check.items("bad_words_ids", config.values.get("bad_words_ids", [])):
        name = "each word of bad_words_ids"
        match [_check.integer(f"an id of {name}", id, 0) for id in _check.items(name, word)]:
            case [token_id]:
                if token_id not in end_ids:  # transformers never bans an end
                    banned.append(token_id)
            case [first, second]:
                pairs.append((first, second))
            case _:
                raise _check.refuse(name, "one or two tokens", word)
    biases |= dict.fromkeys(banned, -inf)
    bans = {"logit_bias": sorted(biases.items()), "barred_pairs": sorted(pairs)}
    return {key: value for key, value in bans.items() if value}
