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


def _like_gpt4(
    digits: str, letters: str = r"\p{L}+", symbols: str = _SYMBOLS + r"[\r\n]*"
) -> tuple[str]:
    return ("|".join([_CONTRACTION, _LEAD + letters, digits, symbols, _SPACES]),)


def _by_case(digits: str, word_end: str = "") -> tuple[str]:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{word_end}", f"{_LEAD}{_UPPER}+{_LOWER}*{word_end}"]
    return ("|".join([*words, digits, _SYMBOLS + r"[\r\n/]*", _SPACES]),)


_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_THREES_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_LLAMA_3, _QWEN_2 = _like_gpt4(r"\p{N}{1,3}"), _like_gpt4(r"\p{N}")
_QWEN_3_5 = _like_gpt4(r"\p{N}", r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_GPT_4O = _by_case(r"\p{N}{1,3}", f"{_CONTRACTION}?")
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
# Most letters that have a case, as DeepSeek's tokenizer.json lists them.
_CASED = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2"
    "\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3"
    "\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df"
    "\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _HAN_AND_HANGUL,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    _HAN_AND_KANA,
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
_NAMES = {
    ("gpt-2", "phi-2", "a.x-4.0", "gigachat", "granite-docling", "mellum", "trillion"): Split(
        then_as_gpt2=True
    ),
    ("olmo", "mpt"): Split(then_as_gpt2=True, composes=True),
    ("smollm", "starcoder", "refact", "exaone", "minerva-7b"): Split(
        (r"\p{N}",), then_as_gpt2=True
    ),
    ("command-r",): Split((r"\p{N}",), then_as_gpt2=True, composes=True),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "midm-2.0"): Split(
        _LLAMA_3, prefers_whole_words=True, adds_bos=True
    ),
    ("glm4", "glm5"): Split(_LLAMA_3, prefers_whole_words=True),
    ("smaug-bpe", "dbrx", "chatglm-bpe"): Split(_LLAMA_3),
    ("minicpm5",): Split((r"\p{N}{1,3}", *_LLAMA_3), prefers_whole_words=True),
    ("qwen2", "deepseek-r1-qwen"): Split(_QWEN_2, composes=True),
    ("domyn-edge", "f2llmv2", "kormo", "megrez", "stablelm2"): Split(_QWEN_2),
    ("qwen35",): Split(_QWEN_3_5, composes=True),
    ("seed-coder",): Split(_like_gpt4(r"\p{N}", symbols=_SYMBOLS)),
    ("ufakzeka",): Split((_QWEN_2[0].removeprefix(f"{_CONTRACTION}|"),)),
    ("tekken", "pixtral"): Split(_by_case(r"\p{N}"), prefers_whole_words=True, adds_bos=True),
    ("tekken-num3",): Split(
        _by_case(_THREES_FROM_THE_RIGHT), prefers_whole_words=True, adds_bos=True
    ),
    ("gpt-4o",): Split(_GPT_4O, prefers_whole_words=True),
    ("llama4", "kanana2"): Split(_GPT_4O),
    ("deepseek-coder",): Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, r"\p{N}")),
    ("deepseek-llm",): Split(_DEEPSEEK_LLM),
    ("deepseek-v3", "joyai-llm"): Split(_DEEPSEEK_V3),
    ("poro-chat", "bloom", "gpt3-finnish"): Split((_BLOOM,)),
    ("viking",): Split((_BLOOM, r"\p{N}")),
    ("superbpe",): Split((r"\p{N}+", r"(?=(?:[0-9]{3})+(?![0-9]))")),
}
SPLITS = {name: split for names, split in _NAMES.items() for name in names}
# For files from before the name was stored.
SPLIT_OF_ARCHITECTURE = {"gpt2": "gpt-2", "gptneox": "olmo"}
