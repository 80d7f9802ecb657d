"""Finds which tools' schemas keep an answer's grammar from compiling."""

import logging
import time
from collections.abc import Iterator

from lockstep.errors import RequestError
from lockstep.text.answers.parsing import AnswerFormat
from lockstep.text.answers.rules import arguments_grammar
from lockstep.text.conversation import Conversation, Tool
from lockstep.text.grammars.compiler import GrammarCompiler
from lockstep.text.grammars.grammar import Grammar, GrammarLimitError

# For trying the tools one by one, each of which has a limit of its own too.
MAX_SEARCH_CPU_SECONDS = 5.0

_log = logging.getLogger("lockstep")


def enforceable_grammar(
    answers: AnswerFormat, conversation: Conversation, compiler: GrammarCompiler
) -> Grammar | None:
    """A tool that is not strict never asked for its schema to be enforced, so it fails nothing."""
    grammar = answers.grammar()
    if grammar is None or not conversation.callable_tools:
        return grammar
    try:
        compiler.compile(grammar)
    except GrammarLimitError:
        raise
    except RequestError:
        faults = dict(_faults(conversation, compiler))
        if not faults:
            raise
        name, cause = next(iter(faults.items()))
        message = "%d non-strict tools may get any arguments, such as %r: %s"
        _log.warning(message, len(faults), name, cause)
        return answers.grammar(faults)
    return grammar


def _faults(conversation: Conversation, compiler: GrammarCompiler) -> Iterator[tuple[str, str]]:
    """The name and the cause for each that is not strict. Any other is refused."""
    deadline = time.thread_time() + MAX_SEARCH_CPU_SECONDS
    for tool in conversation.callable_tools:
        if time.thread_time() > deadline:
            raise GrammarLimitError("the tools' schemas are too complex to be tried one by one")
        try:
            if (own := _own_grammar(tool, conversation)) is not None:
                compiler.check(own)
        except RequestError as error:
            if tool.is_strict or tool.is_custom or isinstance(error, GrammarLimitError):
                raise RequestError(f"the tool {tool.name!r}: {error}") from None
            yield tool.name, str(error)


def _own_grammar(tool: Tool, conversation: Conversation) -> Grammar | None:
    if tool.is_custom:
        return tool.grammar
    is_enforced = tool.is_strict or conversation.tool_choice == "required"
    return arguments_grammar(tool, conversation) if is_enforced else None
