"""Builds the grammar of an answer that is several addressed messages, and parses one."""

from lockstep.text.answers.call_parser import CallParser, EndOfAnswerError
from lockstep.text.answers.parsing import Kind, Parser
from lockstep.text.answers.rules import Rules, either, holding
from lockstep.text.answers.symbols import MismatchError, Step
from lockstep.text.answers.syntax import Addressing, Phrase
from lockstep.text.answers.tagged import Expected
from lockstep.text.answers.tagged_grammar import call_rules, needs_grammar
from lockstep.text.answers.tagged_parser import TaggedFormat
from lockstep.text.grammars.grammar import Grammar


class AddressedFormat(TaggedFormat):
    def parser(self) -> Parser:
        return _AddressedParser(self._tokenizer, self._expected, [])

    def grammar(self) -> Grammar | None:
        if not needs_grammar(self._expected):
            return None
        rules, addressing = Rules(self._tokenizer), _addressing(self._expected)
        conversation, (end, *start) = self._expected.conversation, addressing.separator
        calls = either(filter(None, call_rules(rules, self._expected)))
        to_next = f"{rules.text_until(end)} {rules.phrase(start)}"
        if conversation.grammar is not None:
            text = rules.part(conversation.grammar)
        else:
            text = rules.text_without(holding(end))
            text = either([text, f"{to_next} {calls}"]) if self._expected.tools else text
        if conversation.ending == "open":
            return rules.grammar(text)
        endings = [calls] if self._expected.tools else []
        if conversation.tool_choice != "required":
            endings.append(f"{either(map(rules.phrase, addressing.to_user))} {text}")
        reasoning = f"({rules.phrase(addressing.to_self)} {to_next})*" if addressing.to_self else ""
        author = rules.phrase(start) if conversation.ending == "closed" else ""
        return rules.grammar(f"{author} {reasoning} {either(endings)}")


class _AddressedParser(CallParser):
    def _answer(self) -> Step[None]:
        addressing = _addressing(self._expected)
        end, *start = addressing.separator
        try:
            if self._expected.conversation.ending == "open":
                yield from self._content("text", end)
            while (yield from self._ahead()):
                yield from self._mark(end)
                yield from self._phrase(start)
                yield from self._ahead()
                self._release()
                if (yield from self._header(addressing.to_self)):
                    yield from self._content("reasoning", end)
                    continue
                is_text = yield from self._header(*addressing.to_user)
                if is_text or not (yield from self._is_call()):
                    yield from self._content("text", end)
        except EndOfAnswerError:
            self.has_ended = True

    def _header(self, *headers: Phrase) -> Step[bool]:
        for header in filter(None, headers):
            if (yield from self._mark("".join(header).lstrip())):
                self._release()
                return True
        return False

    def _is_call(self) -> Step[bool]:
        """Reads a message to a tool. If it is none, what has been read is held as text."""
        self._is_called = False
        try:
            yield from self._written_call()
        except MismatchError:
            if not (self._is_called or (self._is_cut and not self._symbols[0])):
                return False
        self._release()
        return True

    def _content(self, kind: Kind, end: str) -> Step[None]:
        """Emits a message's content. Text that has a grammar is never broken up."""
        may_end = kind == "reasoning" or self._expected.conversation.grammar is None
        self.is_reasoning, self._item = kind == "reasoning", None
        self._emit(kind, self._release())
        while (yield from self._peek()) and not (may_end and (yield from self._sees(end))):
            self._next()
            self._emit(kind, self._release())
        self.is_reasoning = False


def _addressing(expected: Expected) -> Addressing:
    assert expected.calls.addressing is not None
    return expected.calls.addressing
