"""Builds a BPE tokenizer from its parts, for files that do not hold a whole one."""

from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError, one_line
from lockstep.text.tokenizers.settings import TokenizerSettings
from lockstep.text.tokenizers.splits import Split


def build_bpe(
    ids: dict[str, int], merges: list[tuple[str, str]], filename: str, **options: Any
) -> tokenizers.Tokenizer:
    """Returns a tokenizer that only merges. `options` are those of the library's BPE model."""
    # The library panics on some of these.
    if bad := next((pair for pair in merges if pair[0] + pair[1] not in ids), None):
        raise ModelError(f"{filename} merges {shown(bad[0])} and {shown(bad[1])} into no token")
    try:
        return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"the merges in {filename} are damaged: {one_line(error)}") from None


def build_byte_level(
    ids: dict[str, int], merges: list[tuple[str, str]], split: Split, filename: str
) -> tokenizers.Tokenizer:
    tokenizer = build_bpe(ids, merges, filename, ignore_merges=split.prefers_whole_words)
    if split.composes:
        tokenizer.normalizer = normalizers.NFC()
    stages: list[Any] = [
        pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in split.patterns
    ]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split.then_as_gpt2)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*stages, last]) if stages else last
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def add_ends(
    tokenizer: tokenizers.Tokenizer, named_ids: Mapping[str, int], settings: TokenizerSettings
) -> None:
    """Makes the tokenizer put BOS before a text and EOS after it, if the settings say so."""
    wanted = {name: id for name, id in named_ids.items() if settings.flag(f"add_{name}", False)}
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[name for name in ("bos_token", "$A", "eos_token") if name in {*wanted, "$A"}],
        special_tokens=list(wanted.items()),
    )
