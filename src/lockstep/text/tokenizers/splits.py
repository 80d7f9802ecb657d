"""Lists how byte-level vocabularies pre-tokenise, for files that give at most a name for it."""

from typing import NamedTuple


class Split(NamedTuple):
    patterns: tuple[str, ...] = ()  # each cuts what the one before it left
    then_as_gpt2: bool = False
    composes: bool = False  # the text is normalised to NFC first
    prefers_whole_words: bool = False  # a word that is a token is not built from merges
    adds_bos: bool = False


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _like_gpt4(digits: str) -> tuple[str]:
    return ("|".join([_CONTRACTION, _LEAD + r"\p{L}+", digits, _SYMBOLS + r"[\r\n]*", _SPACES]),)


def _by_case(digits: str, word_end: str = "") -> tuple[str]:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{word_end}", f"{_LEAD}{_UPPER}+{_LOWER}*{word_end}"]
    return ("|".join([*words, digits, _SYMBOLS + r"[\r\n/]*", _SPACES]),)


_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_NAMES = {
    ("gpt-2", "phi-2"): Split(then_as_gpt2=True),
    ("olmo", "mpt"): Split(then_as_gpt2=True, composes=True),
    ("smollm", "starcoder", "refact"): Split((r"\p{N}",), then_as_gpt2=True),
    ("command-r",): Split((r"\p{N}",), then_as_gpt2=True, composes=True),
    ("llama-bpe", "llama3", "llama-v3"): Split(
        _like_gpt4(r"\p{N}{1,3}"), prefers_whole_words=True, adds_bos=True
    ),
    ("smaug-bpe", "dbrx"): Split(_like_gpt4(r"\p{N}{1,3}")),
    ("qwen2", "deepseek-r1-qwen"): Split(_like_gpt4(r"\p{N}"), composes=True),
    ("tekken", "pixtral"): Split(_by_case(r"\p{N}"), prefers_whole_words=True, adds_bos=True),
    ("gpt-4o",): Split(_by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?"), prefers_whole_words=True),
    ("deepseek-coder",): Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, r"\p{N}")),
}
SPLITS = {name: split for names, split in _NAMES.items() for name in names}
# For files from before the name was stored.
SPLIT_OF_ARCHITECTURE = {"gpt2": "gpt-2", "gptneox": "olmo"}
