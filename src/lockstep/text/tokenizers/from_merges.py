"""Reads a byte-level tokenizer from `vocab.json` and `merges.txt`, as GPT-2 first saved one."""

import hashlib
import json

from tokenizers import AddedToken

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.contents import read_text
from lockstep.checkpoint.files import ModelFiles
from lockstep.text.tokenizers.base import Tokenizer
from lockstep.text.tokenizers.byte_level import add_ends, build_byte_level
from lockstep.text.tokenizers.from_json import JsonTokenizer
from lockstep.text.tokenizers.settings import TokenizerSettings
from lockstep.text.tokenizers.splits import SPLITS

# The files do not say how words are split, or which tokens are named. In transformers a class does.
_END = "<|endoftext|>"
_CLASSES = {
    "GPT2Tokenizer": ("gpt-2", {"bos_token": _END}),
    "GPTNeoXTokenizer": ("olmo", {"bos_token": _END, "pad_token": "<|padding|>"}),
    "Qwen2Tokenizer": ("qwen2", {"pad_token": _END}),
}
_CLASS_OF_FAMILY = {
    "gpt2": "GPT2Tokenizer",
    "gpt_neox": "GPTNeoXTokenizer",
    **dict.fromkeys(["qwen2", "qwen3", "qwen3_moe"], "Qwen2Tokenizer"),
}


def read_vocab_and_merges(files: ModelFiles, given: TokenizerSettings) -> Tokenizer:
    vocabulary = files.config("vocab.json")
    ids = {text: vocabulary.count(text, 0) for text in vocabulary.values}
    if len(set(ids.values())) < len(ids):
        raise ModelError(f"vocab.json of {files.name} gives one id to two tokens")
    merges = _read_merges(files)
    # A file cut at a line's end still parses. Only special tokens and padding may lack a merge.
    unmade = ids.keys() - map("".join, merges) - {t.text for t in given.added_tokens.values()}
    if (count := sum(1 for text in unmade if len(text) > 1)) > 16 + len(ids) // 100:
        raise ModelError(f"merges.txt of {files.name} is truncated: it lacks {count} tokens")

    kind = _class_of(files, given)
    split, named = _CLASSES[kind]
    named = {"eos_token": _END, "unk_token": _END, **named}
    known = ids | {token.text: id for id, token in given.added_tokens.items()}
    defaults = {name: text for name, text in named.items() if text in known}
    settings = TokenizerSettings(given.filename, defaults | given.values)
    settings.added_tokens = given.added_tokens

    tokenizer = build_byte_level(ids, merges, SPLITS[split], "merges.txt")
    tokenizer.add_tokens(  # the others get their ids as they do beside a tokenizer.json
        [
            AddedToken(text, special=is_special, lstrip=lstrip, rstrip=rstrip, normalized=False)
            for text, is_special, lstrip, rstrip in settings.added_tokens.values()
            if text in ids
        ]
    )
    named_ids = {name: known[text] for name, text in settings.named_tokens.items() if text in known}
    add_ends(tokenizer, named_ids, settings)
    contents = json.dumps([kind, ids, merges], sort_keys=True)
    return JsonTokenizer(tokenizer, hashlib.sha256(contents.encode()).hexdigest(), settings)


def _read_merges(files: ModelFiles) -> list[tuple[str, str]]:
    merges = []
    for number, line in enumerate(read_text(path := files.require("merges.txt")).split("\n"), 1):
        # No token has white space in it, and others than the heading may start with #.
        if (pair := line.split()) and not line.startswith("#version"):
            if len(pair) != 2:
                raise ModelError(f"line {number} of {path} is not two tokens: {shown(line)}")
            merges.append((pair[0], pair[1]))
    return merges


def _class_of(files: ModelFiles, settings: TokenizerSettings) -> str:
    config = files.config("config.json")
    usual = _CLASS_OF_FAMILY.get(config.text("model_type", ""), "")
    name = settings.text("tokenizer_class", config.text("tokenizer_class", usual))
    if (kind := name.removesuffix("Fast")) not in _CLASSES:
        raise ModelError(
            f"vocab.json needs a tokenizer_class in {settings.filename}: "
            f"one of {', '.join(_CLASSES)}, not {shown(name)}"
        )
    return kind
