"""Reads the tokens that a GGUF file lists, and the part that each of them plays."""

import re
from collections import Counter
from enum import IntEnum

from lockstep.base.checks import shown
from lockstep.base.errors import ModelError
from lockstep.checkpoint.config import Config, Item
from lockstep.text.tokenizers.settings import AddedToken

# GGUF's names for the named tokens, and transformers'.
_NAMED = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_PADDING = re.compile(r"\[PAD\d+\]")  # older converters called these user-defined
# A file keeps just one of a model's end-of-text ids, so the others are known by their text,
# whatever their type, as in llama.cpp.
_END_TEXTS = {
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end|>",  # Phi-3's; find_eos_ids takes it out again for harmony
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
}
_END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_HARMONY_TEXTS = {"<|channel|>", "<|constrain|>", "<|message|>", "<|start|>"}  # always special


class Kind(IntEnum):
    """A token's type, which GGUF numbers as SentencePiece does."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    def __init__(self, metadata: Config) -> None:
        self.metadata = metadata
        texts = metadata.array("tokenizer.ggml.tokens", str)
        self.num_listed = len(texts)
        kinds = list(self.column("token_type", int, int(Kind.NORMAL)))
        if not set(kinds) <= {0, *Kind}:
            raise ModelError(f"{metadata.filename} has a token type that is not from 0 to 6")
        self.end_ids = self._find_ends(texts, kinds)
        # Those at the end only pad the model's table. They have no text, as in the original.
        while len(kinds) - 1 > max(self.end_ids, default=-1) and (
            kinds[-1] == Kind.UNUSED or _PADDING.fullmatch(texts[len(kinds) - 1])
        ):
            kinds.pop()
        self.kinds = [kind or Kind.UNUSED for kind in kinds]
        self.texts = [text or f"[EMPTY{id}]" for id, text in enumerate(texts[: len(kinds)])]
        if not self.texts:
            raise ModelError(f"{metadata.filename} has no tokens")
        if len(set(self.texts)) < len(self.texts):
            repeated = Counter(self.texts).most_common(1)[0][0]
            raise ModelError(f"{metadata.filename} has the token {shown(repeated)} twice")

        whole = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
        added = {id for id, kind in enumerate(kinds) if kind in whole}
        added |= {id for id, text in enumerate(self.texts) if text in _HARMONY_TEXTS}
        # Some files pad with an ordinary token, which has to stay one.
        self.named_ids = {
            name: id
            for key, name in _NAMED.items()
            for id in self._ids(key, len(kinds))
            if id in added or key in ("bos", "eos")
        }
        special = {*self.end_ids, *self.named_ids.values()}
        self.added_tokens = {
            id: AddedToken(
                self.texts[id], id in special or self._is_special(id), rstrip=self._strips(id)
            )
            for id in sorted(added | special)
        }

    def column(self, key: str, item_type: type[Item], default: Item) -> list[Item]:
        """Returns an array of the metadata that has a value for each token."""
        key = f"tokenizer.ggml.{key}"
        values = self.metadata.array(key, item_type, [default] * self.num_listed)
        if len(values) != self.num_listed:
            raise ModelError(
                f"{key} in {self.metadata.filename} has {len(values)} items "
                f"for {self.num_listed} tokens"
            )
        return values

    def _find_ends(self, texts: list[str], kinds: list[int]) -> set[int]:
        ends = {text: id for id, text in enumerate(texts) if text in _END_TEXTS}
        if "</s>" in ends:  # in Gemma's vocabulary and in Qwen's, it is only HTML's tag
            is_word = (
                kinds[ends["</s>"]] == Kind.NORMAL
                and self.metadata.values.get("tokenizer.ggml.model") == "gpt2"
                and "</s>" not in self.metadata.text("tokenizer.chat_template", "")
            )
            if is_word or "<eos>" in ends:
                del ends["</s>"]
        if "<|calls|>" in ends and "<|flush|>" in ends:  # an answer is then several messages
            ends.pop("<|end|>", None)
        return {*ends.values(), *(id for role in _END_ROLES for id in self._ids(role, len(texts)))}

    def _is_special(self, token_id: int) -> bool:
        """Returns whether a token is special. Older converters called `<|...|>` user-defined."""
        text = self.texts[token_id]
        return self.kinds[token_id] != Kind.USER_DEFINED or (text[:2], text[-2:]) == ("<|", "|>")

    def _strips(self, token_id: int) -> bool:
        """Returns whether a token swallows the white space after it, as most of Phi-3's do."""
        values = self.metadata.values
        kind = values.get("general.architecture"), values.get("tokenizer.ggml.model")
        keeps = self.texts[token_id] in ("<unk>", "<s>", "<|endoftext|>")
        return kind == ("phi3", "llama") and not keeps

    def _ids(self, role: str, num_tokens: int) -> list[int]:
        key = f"tokenizer.ggml.{role}_token_id"
        if self.metadata.values.get(key) == 2**32 - 1:  # -1, stored without its sign
            return []
        return [id for id in self.metadata.token_ids(key) if id < num_tokens]
