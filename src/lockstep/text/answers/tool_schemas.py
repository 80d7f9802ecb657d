"""Enforces as much of the tools' schemas as can be, and all of a strict tool's."""

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace

from lockstep.base.errors import RequestError
from lockstep.text.answers.parsing import AnswerFormat
from lockstep.text.answers.rules import arguments_grammar
from lockstep.text.conversation import Conversation, Tool
from lockstep.text.grammars.compiler import GrammarCompiler
from lockstep.text.grammars.grammar import Grammar, GrammarLimitError, Notation, Schema
from lockstep.text.grammars.loosening import loosen

# The limit on compiling the tools one by one, each of which has a limit of its own too.
MAX_SEARCH_CPU_SECONDS = 5.0
# The limit on finding the faulty keywords, in characters compiled: the same on any machine.
_MAX_TRIED_CHARS = 2_000_000
_CHARS_PER_TRY = 2000  # what it costs to compile the least schema

_log = logging.getLogger("lockstep")


def enforceable_grammar(
    answers: AnswerFormat, conversation: Conversation, compiler: GrammarCompiler
) -> Grammar | None:
    """Returns the answer's grammar, less the non-strict tools' keywords that do not compile."""
    grammar = answers.grammar()
    if grammar is None or not conversation.callable_tools:
        return grammar
    try:
        compiler.compile(grammar)
    except GrammarLimitError:
        raise
    except RequestError:
        search = _Search(compiler)
        faults = list(search.faults(conversation, answers.notation))
        if not faults:
            raise
        name, _, cause = faults[0]
        message = "%d non-strict tools have keywords that are not enforced, such as %r: %s"
        _log.warning(message, len(faults), name, cause)
        tries = _MAX_TRIED_CHARS // sum(len(own.key) + _CHARS_PER_TRY for _, own, _ in faults)
        return _with_parts(grammar, {own.key: search.loosened(own, tries) for _, own, _ in faults})
    return grammar


def _with_parts(grammar: Grammar, by_key: Mapping[str, Grammar]) -> Grammar:
    parts = {name: by_key.get(part.key, part) for name, part in grammar.parts.items()}
    return replace(grammar, parts=parts)


class _Search:
    def __init__(self, compiler: GrammarCompiler) -> None:
        self._compiler = compiler
        self._deadline = time.thread_time() + MAX_SEARCH_CPU_SECONDS

    def faults(
        self, conversation: Conversation, notation: Notation | None
    ) -> Iterator[tuple[str, Grammar, RequestError]]:
        """Yields the name, schema and error of each faulty tool. Raises if that tool is strict."""
        for tool in conversation.callable_tools:
            own = _own_grammar(tool, conversation, notation)
            if own is not None and (error := self._fault(own)):
                if tool.is_strict or tool.is_custom or isinstance(error, GrammarLimitError):
                    raise RequestError(f"the tool {tool.name!r}: {error}")
                yield tool.name, own, error

    def loosened(self, grammar: Grammar, max_tries: int) -> Grammar:
        def of_object(schema: Schema) -> Grammar:
            keywords = schema if isinstance(schema, dict) else {}
            return Grammar("json_schema", {"type": "object", **keywords}, notation=grammar.notation)

        def compiles(schema: Schema) -> bool:
            return self._fault(of_object(schema)) is None

        return of_object(loosen(grammar.source, compiles, max_tries))

    def _fault(self, grammar: Grammar) -> RequestError | None:
        if time.thread_time() > self._deadline:
            raise GrammarLimitError("the tools' schemas are too complex to be tried one by one")
        try:
            self._compiler.check(grammar)
        except RequestError as error:
            return error
        return None


def _own_grammar(
    tool: Tool, conversation: Conversation, notation: Notation | None
) -> Grammar | None:
    if tool.is_custom:
        return tool.grammar
    if not tool.is_strict and conversation.tool_choice != "required":
        return None
    return arguments_grammar(tool, conversation, notation)
