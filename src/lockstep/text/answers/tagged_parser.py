"""Parses an answer that sets reasoning and calls apart by tags.

What may be a call is held back until it names a tool and its arguments begin. If it never gets so
far, it is text, unless the answer was cut short there.
"""

from lockstep.text.answers.call_parser import Call, CallParser, EndOfAnswerError
from lockstep.text.answers.parsing import Parser
from lockstep.text.answers.symbols import MismatchError, Step
from lockstep.text.answers.tagged import RESULT, Expected, Shape
from lockstep.text.answers.tagged_grammar import notation_of, tagged_grammar
from lockstep.text.grammars.grammar import Grammar
from lockstep.text.tokenizers.base import Tokenizer


class TaggedFormat:
    def __init__(self, tokenizer: Tokenizer, expected: Expected) -> None:
        self._tokenizer = tokenizer
        self._expected = expected
        self.notation = notation_of(tokenizer, expected.calls)

    def grammar(self) -> Grammar | None:
        return tagged_grammar(self._tokenizer, self._expected)

    def parser(self) -> Parser:
        return _TaggedParser(self._tokenizer, self._expected)


class _TaggedParser(CallParser):
    def __init__(self, tokenizer: Tokenizer, expected: Expected) -> None:
        conversation = expected.conversation
        self.is_reasoning = expected.is_thinking
        # Text that has a grammar is never broken up.
        has_results = conversation.uses_tools and conversation.grammar is None
        self._result_tags = expected.calls.result_tags if has_results else ()
        self._thought: list[str] = []  # reasoning that was read and is not yet shown
        self._drafts: dict[tuple[str, str], Call] = {}  # the calls in the reasoning, by key
        self._ends_in_draft = False  # such a call is the last thing in the reasoning
        self._is_in_result_tags = False  # the answer began with <tool_response>
        self._line = ""  # the end of the text's last line
        thinking_tags = expected.thinking[:2] if expected.thinking else ()
        super().__init__(tokenizer, expected, [*thinking_tags, *self._result_tags])

    def _answer(self) -> Step[None]:
        try:
            if (thinking := self._expected.thinking) is not None:
                yield from self._reasoning(*thinking)
            yield from self._calls_and_text()
        except EndOfAnswerError:
            self.has_ended = True
        self.is_reasoning = False
        self._make_drafted_calls()

    def _next(self) -> str:
        symbol = super()._next()
        if self.is_reasoning:
            self._thought.append(symbol)
        return symbol

    def _inside(self) -> Step[str]:
        """Lets the reasoning's closer end a string that an unconstrained call left open."""
        thinking, symbol = self._expected.thinking, (yield from self._peek())
        is_closer = self.is_reasoning and thinking is not None and symbol == thinking.closer
        if is_closer and not self._is_constrained:
            raise MismatchError
        return (yield from super()._inside())

    def _reasoning(self, opener: str, closer: str, gap: str, label: str) -> Step[None]:
        if not self.is_reasoning and not (yield from self._accept(opener)):
            return
        self.is_reasoning = True
        if not self._expected.is_thinking:
            yield from self._mark(label)
        yield from self._ahead()
        self._thought.clear()
        while (symbol := (yield from self._ahead())) not in (closer, ""):
            if self._ends_in_draft and symbol in self._result_tags:
                raise EndOfAnswerError
            if not (yield from self._draft()):
                self._next()
                self._ends_in_draft, self._made = False, {}
                self._show_thought()
            self._release()
        self.is_reasoning, self._made = False, {}
        yield from self._accept(closer)
        self._release()
        if self._expected.conversation.grammar is not None:  # any more space is the text's own
            for character in gap:
                if (yield from self._peek()) == character:
                    self._next()
        else:
            yield from self._ahead()
        if self._ends_in_draft and (yield from self._peek()):
            self._show_thought()
        self._release()

    def _show_thought(self) -> None:
        self._emit("reasoning", "".join(self._thought).rstrip())
        self._thought.clear()

    def _draft(self) -> Step[bool]:
        """Reads calls in the reasoning. If none is valid, it consumes nothing and returns False."""
        # A grammar cannot tell Llama's calls from other JSON, so it would not have checked them.
        is_unchecked = self._is_constrained and self._expected.calls.stands_alone
        # With no opener to end it, each broken draft would be read to the end of the reasoning.
        if is_unchecked or not self._expected.calls.openers or not self._is_at_opener():
            return False
        start, num_earlier = len(self._thought), len(self._made)
        try:
            yield from self._calls()
        finally:  # a repetition ends the answer with the calls before it
            calls = [call for call in list(self._made.values())[num_earlier:] if call.is_valid]
            self._drafts |= {call.key: call for call in calls}
            if calls:
                self._ends_in_draft = True
        if not calls:
            self._symbols.extendleft(reversed(self._thought[start:]))
            del self._thought[start:]
        return bool(calls)

    def _make_drafted_calls(self) -> None:
        """Emits the calls in the reasoning, unless the model went on to another answer."""
        conversation = self._expected.conversation
        if self._item is not None and self._item.kind == "text":
            is_meant = self._ends_in_draft and not self._is_cut and conversation.grammar is None
        else:
            is_meant = self._ends_in_draft or not self._is_cut
        if is_meant and not self._called_names:
            for call in list(self._drafts.values())[: None if conversation.parallel_calls else 1]:
                self._show(call)

    def _calls_and_text(self) -> Step[None]:
        conversation = self._expected.conversation
        # Text that has a grammar is never broken up, and Llama's calls stand alone.
        calls_come_first = conversation.grammar is not None or self._expected.calls.stands_alone
        yield from self._misplaced_result_tag()
        while self._tools and (yield from self._ahead()):
            self._is_announced = False
            if not self._is_at_opener():
                yield from self._text_symbol()
            elif (yield from self._calls()):
                continue
            is_due = self._follows_call() or conversation.tool_choice == "required"
            if self._is_cut and (self._is_announced or is_due):
                return  # all that is left is the start of a call
            if self._follows_call():
                self._held = [self._release().lstrip()]
            self._show_text()
            if calls_come_first:
                break
        while (yield from self._peek()):
            yield from self._text_symbol()
            self._show_text()
        if not self._follows_call():
            self._show_text()

    def _misplaced_result_tag(self) -> Step[None]:
        """Skips a <tool_response> with which a small model has wrongly opened its answer."""
        is_hermes = self._expected.calls.shape is Shape.ENCLOSED
        if not is_hermes or RESULT not in self._result_tags or RESULT in self.tags:
            return
        self._is_in_result_tags = yield from self._accept(RESULT)
        if not self._is_in_result_tags:
            return
        symbol = yield from self._ahead()
        self._release()
        if self._expected.conversation.follows_result or self._is_at_opener():
            return
        if symbol != "{" or not (yield from self._calls()):
            raise EndOfAnswerError

    def _text_symbol(self) -> Step[None]:
        """Consumes a symbol of text, or ends the answer if the model is making up a result."""
        if (symbol := self._next()) not in self._result_tags:
            return
        if symbol in self.tags or self._is_in_result_tags or self._follows_call():
            raise EndOfAnswerError
        # A tag that is spelt out in the middle of a sentence is only mentioned.
        starts_line = not _last_line(self._line + "".join(self._held[:-1]))
        is_opener = symbol == self._result_tags[0]
        if starts_line or (is_opener and (yield from self._peek()) in ("\n", "{")):
            raise EndOfAnswerError

    def _show_text(self) -> None:
        self._emit("text", text := self._release())
        self._line = _last_line(self._line + text)[-1:]

    def _is_at_opener(self) -> bool:
        calls, symbol = self._expected.calls, self._symbols[0]
        bracket = "{" if calls.shape is Shape.BARE else "["
        is_opener = symbol in self._call_openers or (calls.stands_alone and symbol == bracket)
        return is_opener and bool(self._tools)

    def _follows_call(self) -> bool:
        return self._item is not None and self._item.kind == "call"


def _last_line(text: str) -> str:
    return text.rpartition("\n")[2].strip()
