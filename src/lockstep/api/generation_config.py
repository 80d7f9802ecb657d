"""What a model's own files say about generating: where an answer ends, and sampling defaults."""

import logging
from typing import Any

from lockstep.api.params import SamplingParams
from lockstep.checkpoint.config import Config
from lockstep.errors import ModelError, RequestError
from lockstep.text.prompts.harmony import CALL, END, RETURN, is_harmony
from lockstep.text.tokenizers.base import Tokenizer

# What a request gets where neither it nor the model says otherwise.
_NEUTRAL = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
}
# transformers would act on these.
_NOT_APPLIED = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "epsilon_cutoff",
    "eta_cutoff",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
)

_log = logging.getLogger("lockstep")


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


def read_sampling_defaults(config: Config) -> dict[str, Any]:
    if unused := [key for key in _NOT_APPLIED if config.values.get(key)]:
        _log.warning(
            "%s sets %s, which Lockstep does not apply", config.filename, ", ".join(unused)
        )
    values: dict[str, Any] = {key: config.values.get(key, x) for key, x in _NEUTRAL.items()}
    if not config.flag("do_sample", True):
        values["temperature"] = 0.0
    try:
        checked = SamplingParams(**values)
    except RequestError as error:
        raise ModelError(f"in {config.filename}, {error}") from None
    return {key: getattr(checked, key) for key in values}
