"""Rebuilds a GGUF file's tokenizer in the library that it came from."""

import struct
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config
from lockstep.text.tokenizers.base import Tokenizer
from lockstep.text.tokenizers.byte_level import add_ends, build_bpe, build_byte_level
from lockstep.text.tokenizers.from_json import JsonTokenizer
from lockstep.text.tokenizers.gguf_vocabulary import Kind, Vocabulary
from lockstep.text.tokenizers.settings import TokenizerSettings
from lockstep.text.tokenizers.splits import SPLIT_OF_ARCHITECTURE, SPLITS, Split


def build_tokenizer(vocabulary: Vocabulary, digest: str) -> Tokenizer:
    builders = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}
    return builders[vocabulary.metadata.choice("tokenizer.ggml.model", builders)](
        vocabulary, digest
    )


def _settings(
    vocabulary: Vocabulary, *, adds_bos: bool, adds_space: bool, **more: Any
) -> TokenizerSettings:
    metadata = vocabulary.metadata
    values: dict[str, Any] = {
        name: vocabulary.texts[id] for name, id in vocabulary.named_ids.items()
    }
    values["add_bos_token"] = metadata.flag("tokenizer.ggml.add_bos_token", adds_bos)
    values["add_eos_token"] = metadata.flag("tokenizer.ggml.add_eos_token", False)
    values["add_prefix_space"] = metadata.flag("tokenizer.ggml.add_space_prefix", adds_space)
    settings = TokenizerSettings(metadata.filename, values | more)
    settings.added_tokens = vocabulary.added_tokens
    return settings


def _byte_level(vocabulary: Vocabulary, digest: str) -> Tokenizer:
    metadata = vocabulary.metadata
    usual = SPLIT_OF_ARCHITECTURE.get(metadata.text("general.architecture"))
    name = metadata.text("tokenizer.ggml.pre", usual)
    if name not in SPLITS:  # they are too many to list
        raise ModelError(
            f"{metadata.filename} sets tokenizer.ggml.pre to {shown(name)}, "
            "a pre-tokenizer that Lockstep does not support"
        )
    metadata.require("tokenizer.ggml.metaspace.prepend_scheme", "never")
    split = SPLITS[name]._replace(composes=_composes(metadata, SPLITS[name]))
    tokenizer = build_byte_level(*_ids_and_merges(vocabulary), split, metadata.filename)
    settings = _settings(vocabulary, adds_bos=split.adds_bos, adds_space=False)
    return _with_added_tokens(tokenizer, vocabulary, digest, settings)


def _gemma4(vocabulary: Vocabulary, digest: str) -> Tokenizer:
    """Builds BPE with SentencePiece's spelling of spaces and bytes, and no split into words."""
    metadata = vocabulary.metadata
    metadata.require("tokenizer.ggml.add_space_prefix", False)
    ids, merges = _ids_and_merges(vocabulary)
    if lost := [piece for byte in range(256) if (piece := f"<0x{byte:02X}>") not in ids]:
        raise ModelError(f"{metadata.filename} lacks the byte token {lost[0]}")
    tokenizer = build_bpe(ids, merges, metadata.filename, byte_fallback=True)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    # Early conversions say that there is no BOS. llama.cpp overrules them too.
    settings = _settings(vocabulary, adds_bos=True, adds_space=False, add_bos_token=True)
    return _with_added_tokens(tokenizer, vocabulary, digest, settings)


def _ids_and_merges(vocabulary: Vocabulary) -> tuple[dict[str, int], list[tuple[str, str]]]:
    merges = vocabulary.metadata.array("tokenizer.ggml.merges", str)
    ids = {text: id for id, text in enumerate(vocabulary.texts)}
    return ids, [merge.partition(" ")[::2] for merge in merges]


def _with_added_tokens(
    tokenizer: tokenizers.Tokenizer,
    vocabulary: Vocabulary,
    digest: str,
    settings: TokenizerSettings,
) -> Tokenizer:
    tokenizer.add_tokens(
        [
            tokenizers.AddedToken(token.text, special=token.is_special, normalized=False)
            for token in vocabulary.added_tokens.values()
        ]
    )
    add_ends(tokenizer, vocabulary.named_ids, settings)
    return JsonTokenizer(tokenizer, digest, settings)


def _composes(metadata: Config, split: Split) -> bool:
    for name in ("lowercase", "strip_accents"):
        if metadata.flag(key := f"tokenizer.ggml.normalizer.{name}", False):
            raise ModelError(f"{metadata.filename} sets {key}, which Lockstep does not support")
    return metadata.flag("tokenizer.ggml.normalizer.nfc", split.composes)


def _sentencepiece(vocabulary: Vocabulary, digest: str) -> Tokenizer:
    from lockstep.text.tokenizers.from_sentencepiece import SentencePieceTokenizer

    metadata = vocabulary.metadata
    # A file with a scheme was made from a tokenizer.json, and any other from SentencePiece's own.
    key = "tokenizer.ggml.metaspace.prepend_scheme"
    scheme = metadata.choice(key, ["always", "first", "never"], "always")
    settings = _settings(
        vocabulary, adds_bos=True, adds_space=scheme != "never", legacy=scheme == "always"
    )
    source = _serialize(vocabulary)
    return SentencePieceTokenizer(
        source,
        digest,
        f"the vocabulary in {metadata.filename}",
        settings,
        spaces_before_spaces=key not in metadata,
    )


def _serialize(vocabulary: Vocabulary) -> bytes:
    """Returns the vocabulary as a ModelProto, which is the only form that SentencePiece loads."""
    kinds = list(vocabulary.kinds)
    unknown = kinds.index(Kind.UNKNOWN) if Kind.UNKNOWN in kinds else None
    for token_id, token in vocabulary.added_tokens.items():
        # No text can spell a control token.
        kinds[token_id] = Kind.CONTROL if token.is_special else Kind.USER_DEFINED
    # SentencePiece needs exactly one unknown token. With byte fallback it is never produced.
    kinds[vocabulary.named_ids.get("unk_token", 0) if unknown is None else unknown] = Kind.UNKNOWN
    pieces = (
        _field(1, _field(1, text.encode()) + struct.pack("<BfBB", 2 << 3 | 5, score, 3 << 3, kind))
        for text, score, kind in zip(vocabulary.texts, _scores(vocabulary), kinds, strict=True)
    )
    trims = vocabulary.metadata.flag("tokenizer.ggml.remove_extra_whitespaces", False)
    model_type, bpe, byte_fallback, remove_extra_whitespaces = 3, 2, 35, 4
    trainer = _field(model_type, bpe) + _field(byte_fallback, Kind.BYTE in kinds)
    return b"".join(
        [*pieces, _field(2, trainer), _field(3, _field(remove_extra_whitespaces, trims))]
    )


def _scores(vocabulary: Vocabulary) -> list[float]:
    """Returns each token's score. The pair that makes the highest one is merged first."""
    scores = vocabulary.column("scores", float, 0.0)[: len(vocabulary.texts)]
    if not all(abs(score) < 1e38 for score in scores):
        raise ModelError(f"a token's score in {vocabulary.metadata.filename} is not finite")
    pairs = zip(scores, vocabulary.kinds, strict=True)
    if len({score for score, kind in pairs if kind == Kind.NORMAL}) > 1:
        return scores
    # The converter lost the scores. Tokens are listed best first, and Llama merges spaces last.
    return [-float(id) if text.strip("▁") else -1e9 for id, text in enumerate(vocabulary.texts)]


def _field(number: int, value: int | bytes) -> bytes:
    """Returns one field in protobuf's wire format."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
