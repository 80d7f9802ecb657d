"""Compiles grammars for one vocabulary, on the caller's thread, and keeps the latest."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from lockstep.text.grammars.grammar import MAX_GIVEN_CHARS, Grammar, check_size
from lockstep.text.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from lockstep.text.grammars.matcher import CompiledGrammar
    from lockstep.text.grammars.vocabulary import Vocabulary

MAX_CACHED_GRAMMARS = 32


class GrammarCompiler:
    """A thread-safe cache of compiled grammars. It imports llguidance with the first one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._vocabulary: Vocabulary | None = None
        self._building = threading.Lock()
        self._cache: OrderedDict[str, CompiledGrammar] = OrderedDict()  # least recently used first
        self._caching = threading.Lock()

    def vocabulary(self) -> "Vocabulary":
        """Returns the token index, built once. That holds the GIL, so a server asks early."""
        from lockstep.text.grammars.vocabulary import Vocabulary

        with self._building:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self._tokenizer, self._vocab_size)
            return self._vocabulary

    def compile(self, grammar: Grammar) -> "CompiledGrammar":
        """Returns the compiled grammar, or raises RequestError if it cannot be enforced."""
        return self._cached(grammar.key, lambda: self._tried_source(grammar))

    def check(self, grammar: Grammar) -> None:
        """Raises as `compile` does, but evicts no grammar from the cache."""
        from lockstep.text.grammars.matcher import CompiledGrammar

        source = self._tried_source(grammar)
        CompiledGrammar(self.vocabulary(), source)

    def restore(self, source: str) -> "CompiledGrammar":
        """Compiles the `source` of a grammar that another process has already checked."""
        return self._cached(source, lambda: source)

    def _tried_source(self, grammar: Grammar) -> str:
        from lockstep.text.grammars.source import serialize
        from lockstep.text.grammars.trial import start_helper, try_compiling

        check_size("the schema or grammar", grammar.key, MAX_GIVEN_CHARS)
        if self._vocabulary is None:
            start_helper()
        vocabulary = self.vocabulary()
        source = serialize(grammar, vocabulary)
        try_compiling(source, vocabulary.size, vocabulary.special_tokens)
        return source

    def _cached(self, key: str, source: Callable[[], str]) -> "CompiledGrammar":
        from lockstep.text.grammars.matcher import CompiledGrammar

        compiled = self._cache.get(key)
        if compiled is None or compiled.is_spent:
            text = source()
            compiled = CompiledGrammar(self.vocabulary(), text)  # without a lock or the GIL
        with self._caching:
            self._cache[key] = compiled
            self._cache.move_to_end(key)
            if len(self._cache) > MAX_CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return compiled
