"""Follows answers through a compiled grammar.

llguidance's copies of a matcher share one lexer, which builds its states as they are needed. That
makes masks cheap, and changes none of them. But a lexer that passes a limit fails for all who share
it, so an answer that meets a failure asks a lexer of its own, and only that one's failure counts.
"""

from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np
from llguidance import LLMatcher

from lockstep.base.errors import GenerationError, RequestError
from lockstep.engine.constraint import Mask, allows
from lockstep.text.grammars.library import compile_source
from lockstep.text.grammars.vocabulary import Vocabulary

_MAX_MESSAGE_CHARS = 400


class CompiledGrammar:
    def __init__(self, vocabulary: Vocabulary, source: str) -> None:
        self.vocabulary = vocabulary
        self.source = source
        self.may_name_tokens = "<" in source
        self.original = self.compile()  # it is only ever copied
        self.is_spent = False  # its lexer has failed
        first = self.original.deep_copy()
        first.compute_bitmask()
        # A warning says that some part would not be enforced.
        if why := first.get_error() or "; ".join(first.get_grammar_warnings()):
            raise RequestError(f"the schema or grammar cannot be enforced: {_brief(why)}")

    def compile(self) -> LLMatcher:
        return compile_source(self.vocabulary.tokenizer, self.source)

    def start(self, stop_token_ids: Sequence[int]) -> "GrammarMatcher":
        return GrammarMatcher(self, stop_token_ids)


class GrammarMatcher:
    def __init__(self, grammar: CompiledGrammar, stop_token_ids: Sequence[int]) -> None:
        self._grammar = grammar
        self._original = grammar.original
        self._matcher = grammar.original.deep_copy()
        self._token_ids: list[int] = []
        vocabulary = grammar.vocabulary
        self._stops = vocabulary.mask_of(stop_token_ids)
        self._others = vocabulary.real_tokens & ~self._stops
        self._stop_tokens = [id for id in stop_token_ids if id in vocabulary.special_tokens]
        # Special tokens and padding match no text, so a grammar gets them only by naming them.
        stops_at_text = len(self._stop_tokens) < len(stop_token_ids)
        self._needs_no_filter = not (grammar.may_name_tokens or stops_at_text)

    def fork(self) -> Self:
        fork = copy(self)
        fork._matcher, fork._token_ids = self._matcher.deep_copy(), self._token_ids.copy()
        return fork

    def advance(self, token_ids: list[int]) -> Mask:
        self._token_ids += token_ids
        self._matcher.consume_tokens(token_ids)
        mask = self._mask()
        return self._recover() if self._matcher.is_error() else mask

    def _mask(self) -> Mask:
        matcher, vocabulary = self._matcher, self._grammar.vocabulary
        given = np.frombuffer(matcher.compute_bitmask(), np.uint32, vocabulary.num_words)
        if matcher.is_accepting():
            return given & self._others | self._stops
        if self._needs_no_filter:
            return given
        mask = given & self._others
        for id in self._stop_tokens:  # the grammar may name one as its last token
            if allows(given, id):
                if matcher.validate_tokens([id, vocabulary.size]) == 2:
                    mask[id // 32] |= 1 << id % 32
                matcher.compute_bitmask()  # only this would tell that the lexer has just failed
        if not (mask.any() or matcher.is_error()):
            raise GenerationError(
                "the answer is not complete, and the grammar allows no token but a stop id"
            )
        return mask

    def _recover(self) -> Mask:
        grammar = self._grammar
        if self._original is not grammar.original:  # another answer has replaced the shared lexer
            mask = self._replay(grammar.original)
            if not self._matcher.is_error():
                return mask
        grammar.is_spent = True
        mask = self._replay(grammar.compile())
        if why := self._matcher.get_error():
            raise GenerationError(f"the grammar cannot be followed further: {_brief(why)}")
        grammar.original, grammar.is_spent = self._original, False
        return mask

    def _replay(self, original: LLMatcher) -> Mask:
        self._original, self._matcher = original, original.deep_copy()
        self._matcher.consume_tokens(self._token_ids)
        return self._mask()


def _brief(message: str) -> str:
    if message.startswith("NoExtensionBias"):
        return "no token can come next"
    if "coerce_one_of" in message:
        return "the branches of a oneOf may overlap; use anyOf"
    line = " ".join(message.replace("<non-verbose/>", "").split())
    return line if len(line) <= _MAX_MESSAGE_CHARS else line[:_MAX_MESSAGE_CHARS] + "..."
