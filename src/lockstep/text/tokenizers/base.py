"""Defines what Lockstep needs from a tokenizer, whichever file it comes from."""

import codecs
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property

from lockstep.base.errors import ModelError
from lockstep.checkpoint.files import TOKENIZER_FILES, ModelFiles
from lockstep.text.tokenizers.settings import AddedToken, TokenizerSettings

# Added tokens that are not special, but give a conversation its structure, such as <think>.
Tags = frozenset[str]
NO_TAGS: Tags = frozenset()

NO_TOKENIZER = "neither " + " nor ".join(TOKENIZER_FILES)

_TOKENS_PER_PIECE = 4096
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer(ABC):
    digest: str  # of the vocabulary's file
    added_tokens: dict[int, AddedToken]  # matched whole; they include the special tokens
    adds_leading_space: bool  # to the start of a text, which decoding takes off again
    is_byte_level = False  # its pieces spell bytes, not characters

    def __init__(self, settings: TokenizerSettings) -> None:
        self.settings = settings
        self.named_tokens = dict(settings.named_tokens)

    @abstractmethod
    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Encodes a text with any special tokens in it. `add_special_tokens` adds BOS if wanted."""

    @abstractmethod
    def encode_plain(self, text: str, *, at_start: bool, tags: Tags = NO_TAGS) -> list[int]:
        """Encodes special tokens and `tags` as text. `at_start` says that no token comes first."""

    @abstractmethod
    def encode_continuation(self, text: str) -> list[int]:
        """Encodes text that follows other text: like `encode`, but with no BOS or added space."""

    @abstractmethod
    def piece(self, token_id: int) -> str:
        """Returns the token as the vocabulary spells it."""

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that the token adds to a text: none for an id that is only padding."""

    @abstractmethod
    def pieces(self) -> Iterable[str]:
        """Returns every token, as the vocabulary spells it."""

    @abstractmethod
    def piece_id(self, piece: str) -> int | None: ...

    def first_difference(self, other: "Tokenizer", vocab_size: int) -> int | None:
        """Returns the first id for which the two have different tokens."""
        ids = () if self.digest == other.digest else range(vocab_size)
        return next((id for id in ids if self.piece(id) != other.piece(id)), None)

    @cached_property
    def cached_token_bytes(self) -> Callable[[int], bytes]:
        return cache(self.token_bytes)

    @cached_property
    def max_token_chars(self) -> int:
        return max(map(len, self.pieces()))

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """Returns the ids of the special tokens, by their text."""
        return {token.text: id for id, token in self.added_tokens.items() if token.is_special}

    @cached_property
    def added_ids(self) -> dict[str, int]:
        return {token.text: id for id, token in self.added_tokens.items()}

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return any_of(self.special_ids)

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        return frozenset(self.special_ids.values())

    def holds_special_token(self, text: str) -> bool:
        """Returns whether `encode` would find a special token in the text."""
        return self.special_pattern.search(text) is not None

    def encode_around_special_tokens(
        self, text: str, restore: Callable[[str], str] = str, tags: Tags = NO_TAGS
    ) -> list[int]:
        """Encodes special tokens and tags as ids, and the rest, after `restore`, as plain text."""
        parts = (any_of([*self.special_ids, *tags]) if tags else self.special_pattern).split(text)
        for index in range(1, len(parts), 2):
            token = self.added_tokens[self.added_ids[parts[index]]]
            if token.lstrip:
                parts[index - 1] = parts[index - 1].rstrip()
            if token.rstrip:
                parts[index + 1] = parts[index + 1].lstrip()
        ids: list[int] = []
        for index, part in enumerate(parts):
            if index % 2:
                ids.append(self.added_ids[part])
            elif part:
                ids += self.encode_plain(restore(part), at_start=index == 0, tags=tags)
        return ids

    def decode(self, token_ids: Iterable[int]) -> str:
        return "".join(self.decode_in_pieces(token_ids))

    def decode_in_pieces(self, token_ids: Iterable[int]) -> Iterator[str]:
        """Yields the text in pieces, since one join would take over 100 bytes for each token."""
        decoder, ids = codecs.getincrementaldecoder("utf-8")(errors="replace"), iter(token_ids)
        prefix = " " if self.adds_leading_space else ""
        while some := list(itertools.islice(ids, _TOKENS_PER_PIECE)):
            if text := decoder.decode(b"".join(map(self.token_bytes, some))):
                yield text.removeprefix(prefix)
                prefix = ""
        yield decoder.decode(b"", final=True)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern whose one group matches the longest of the texts at each place."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def sentencepiece_bytes(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def has_tokenizer(files: ModelFiles) -> bool:
    return any(map(files.has, TOKENIZER_FILES))


def load_tokenizer(files: ModelFiles) -> Tokenizer:
    settings = TokenizerSettings.read(files)
    tokenizer: Tokenizer
    if path := files.find("tokenizer.json"):
        from lockstep.text.tokenizers.from_json import JsonTokenizer

        tokenizer = JsonTokenizer.read(path, settings)
    elif path := files.find("tokenizer.model"):
        from lockstep.text.tokenizers.from_sentencepiece import SentencePieceTokenizer

        tokenizer = SentencePieceTokenizer.read(path, settings)
    elif files.has("vocab.json"):
        from lockstep.text.tokenizers.from_merges import read_vocab_and_merges

        tokenizer = read_vocab_and_merges(files, settings)
    else:
        raise ModelError(f"{files.name} has {NO_TOKENIZER}")
    # GPT-2's files name no tokens; only its config has their ids.
    for name in () if tokenizer.named_tokens else ("bos_token", "eos_token"):
        for token_id in files.config("config.json").token_ids(f"{name}_id"):
            if token_id in tokenizer.special_token_ids:
                tokenizer.named_tokens.setdefault(name, tokenizer.added_tokens[token_id].text)
    return tokenizer
