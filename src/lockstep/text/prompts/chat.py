"""Turns a conversation into token ids: in harmony, or with a chat template as transformers does.

One thing differs: a special token's text inside a message stays text.
"""

import datetime
import hashlib
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from lockstep.base.errors import ModelError, RequestError, one_line
from lockstep.text.answers.addressed import AddressedFormat
from lockstep.text.answers.harmony import HarmonyFormat
from lockstep.text.answers.parsing import AnswerFormat
from lockstep.text.answers.tagged import (
    CALL,
    CALL_END,
    FUNCTIONARY_3_2,
    HERMES,
    MUSE,
    RESULT,
    SMOLLM3_THINKING,
    THINKINGS,
    CallFormat,
    Expected,
    Thinking,
)
from lockstep.text.answers.tagged_parser import TaggedFormat
from lockstep.text.conversation import Conversation, Ending, Message
from lockstep.text.prompts import clock, fitting, harmony, images
from lockstep.text.prompts.guards import THINKING_TAGS, Guard, find_tags
from lockstep.text.prompts.messages import all_text, checked, map_strings
from lockstep.text.prompts.tool_support import Json, ToolSupport, find_tool_support, has_own_format
from lockstep.text.tokenizers.base import Tokenizer, any_of

if TYPE_CHECKING:
    from lockstep.text.prompts.sandbox import Template

_SAMPLE = "70419285"  # a message that no template holds, and that no change of case alters
_DROPS_QUESTION = "the chat template leaves out the user's message, which it gets in `messages`"
_UNKNOWN_CALLS = (
    "this model cannot be given `tools`, calls or their results: its chat template has a format "
    "for tool calls that Lockstep cannot read (docs/tools.md lists those that it can)"
)


class Prompt(NamedTuple):
    ids: list[int]
    text: str  # here, a special token and a message's look-alike read the same
    answers: AnswerFormat
    images: Sequence[int] = ()  # their numbers, in the order of the prompt


class _Input(NamedTuple):
    messages: list[Json]
    tools: list[Json]
    values: Json


class _RefusalError(RequestError):
    """Raised when a template cannot render these messages."""


class ChatTemplate:
    def __init__(
        self,
        source: str | None,
        tokenizer: Tokenizer,
        date: datetime.date | None,
        *,
        is_given: bool = False,
        tool_source: str | None = None,
        image_token: str = "",
    ) -> None:
        """Takes the template, and for some models a second one for requests with tools.

        A harmony model's own template only imitates the format, so it is used only if `is_given`.
        """
        self._for_tools = (
            ChatTemplate(tool_source, tokenizer, date, image_token=image_token)
            if tool_source
            else None
        )
        self.source, self._image_token = source, image_token
        self._tokenizer = tokenizer
        self._date = date
        self._writes_harmony = harmony.is_harmony(tokenizer) and not is_given

    @property
    def default_date(self) -> datetime.date:
        return self._date or clock.today()

    @cached_property
    def reads_date(self) -> bool:
        """Returns whether its prompts may hold the date."""
        if self._writes_harmony or "strftime_now" in (self.source or ""):
            return True
        return self._for_tools is not None and self._for_tools.reads_date

    def compile(self) -> None:
        """Compiles the templates now, so that a broken one stops a server's start."""
        for each in (self, self._for_tools):
            if each is not None and each.source is not None:
                each._compiled  # noqa: B018 - it is cached

    def check(self) -> None:
        """Raises ModelError for a template that is broken, or that drops a lone message."""
        for each in filter(None, (self, self._for_tools)):
            try:
                if each._prints_question is False:
                    raise ModelError(_DROPS_QUESTION)
            except RequestError as error:  # an overrun
                raise ModelError(str(error)) from None

    def render(self, messages: Sequence[Message], ending: Ending = "new turn") -> str:
        """Returns the text for messages that go to the template unchanged."""
        conversation = checked(Conversation(messages, ending=ending))
        if self._writes_harmony:
            return "".join(harmony.write(conversation, self.default_date))
        return self._render(_Input(list(map(dict, conversation.messages)), [], {}), ending)

    def encode(
        self,
        messages: Sequence[Message],
        check_length: Callable[[str], None],
        ending: Ending = "new turn",
    ) -> list[int]:
        return self.prompt(Conversation(messages, ending=ending), check_length).ids

    def prompt(self, conversation: Conversation, check_length: Callable[[str], None]) -> Prompt:
        """Returns the prompt. `check_length` sees its text before it is tokenised."""
        conversation = checked(conversation)
        if self._writes_harmony:
            pieces = harmony.write(conversation, conversation.date or self.default_date)
            check_length(text := all_text(pieces))
            ids = harmony.encode(pieces, self._tokenizer)
            return Prompt(ids, text, HarmonyFormat(self._tokenizer, conversation, ids))

        if conversation.uses_tools:
            own = self._for_tools if conversation.tools and self._for_tools else self
            if own._tool_support is not None:
                try:
                    return own._write(conversation, own._tool_support, check_length)
                except _RefusalError:  # Hermes 3's, for one, fails on a parameter that may be null
                    if self._imitates_harmony or self._addressed:
                        raise
            elif own._has_own_format or self._addressed:
                raise RequestError(_UNKNOWN_CALLS)
            if self._imitates_harmony:
                raise RequestError("the chat template has no place for tools; harmony needs none")
        return self._write(conversation, None, check_length)

    def _write(
        self,
        conversation: Conversation,
        support: ToolSupport | None,
        check_length: Callable[[str], None],
    ) -> Prompt:
        """Renders and encodes a prompt. With no `support`, tools are described in the messages."""
        uses_tools = conversation.uses_tools
        given = self._input(conversation, support)
        check_length(texts := all_text(given))
        guard = Guard([*self._tokenizer.special_ids, *self._tags], texts + (self.source or ""))
        guarded = self._fit(self._protect(given, guard), conversation.ending, uses_tools, support)
        order, guarded = images.marks_in(guarded), images.write_out(guarded, conversation.images)
        check_length(text := guard.restore(guarded))

        special_tokens = self._special_pattern.findall(guarded)
        is_ordinary = self._special_pattern.findall(text) == special_tokens
        is_ordinary = is_ordinary and not self._tokenizer.holds_special_token(texts)
        if is_ordinary and text != guarded:  # no special token is spelt, so render unguarded
            plain = self._fit(given, conversation.ending, uses_tools, support)
            plain = images.write_out(plain, conversation.images)
            is_ordinary = self._special_pattern.findall(plain) == special_tokens
            text = plain if is_ordinary else text
        if is_ordinary:
            ids = self._tokenizer.encode(text, add_special_tokens=False)
        else:
            ids = self._tokenizer.encode_around_special_tokens(guarded, guard.restore, self._tags)
        return Prompt(ids, text, self._answers(conversation, support, guarded, ids), order)

    def _input(self, conversation: Conversation, support: ToolSupport | None) -> _Input:
        messages = fitting.template_messages(conversation.messages, support)
        for message in messages:
            if message["role"] == "developer" and "developer" not in (self.source or ""):
                message["role"] = "system"
            if self._imitates_harmony and "reasoning_content" in message and not message["content"]:
                message["thinking"] = message["reasoning_content"]
            if self._is_lfm and "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
        values: Json = {}
        if (effort := conversation.reasoning_effort) is not None:
            values = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        tools = [fitting.template_tool(tool, support) for tool in conversation.tools]
        values |= conversation.template_values
        return _Input(messages, tools, values | self._clock(conversation.date))

    def _protect(self, given: _Input, guard: Guard) -> _Input:
        protected = _Input(*map_strings(given, guard.protect))
        for message, original in zip(protected.messages, given.messages, strict=True):
            # The model wrote these, and templates find its earlier reasoning by them.
            if original["role"] == "assistant":
                message["content"] = guard.protect_all_but(original["content"], self._own_tags)
        return protected

    def _fit(
        self, given: _Input, ending: Ending, uses_tools: bool, support: ToolSupport | None
    ) -> str:
        """Renders the first form of the messages that the template takes."""
        messages, tools, values = given
        if uses_tools and support is None:
            knows = RESULT in self._tokenizer.added_ids or RESULT in (self.source or "")
            messages, tools = fitting.write_out_tools(messages, tools, knows_results=knows), []
        elif support is not None:
            messages = fitting.fill_in(messages, tools, support)
        # Some templates print only one system message, and some none after a call.
        is_at_risk = uses_tools or len(fitting.instructions(messages)) > 1
        refusals = []
        for form in fitting.simplifications(messages):
            try:
                text = self._render(_Input(form, tools, values), ending)
            except _RefusalError as error:
                refusals.append(error)
                continue
            if support and not support.prints_calls and fitting.loses_tools(text, tools):
                raise _RefusalError("the chat template leaves out the tools")
            if not (is_at_risk and fitting.loses_instructions(text, messages, self.source or "")):
                return text
        raise next(iter(refusals), _RefusalError("the chat template leaves out the instructions"))

    def _answers(
        self, conversation: Conversation, support: ToolSupport | None, text: str, ids: list[int]
    ) -> AnswerFormat:
        if self._imitates_harmony and ids:
            return HarmonyFormat(self._tokenizer, conversation, ids)
        calls = support.calls if support and support.calls else self._addressed or HERMES
        if calls.addressing is not None:
            return AddressedFormat(self._tokenizer, Expected(conversation, calls, None, False))
        thinking, is_thinking = self._thinking, False
        if thinking is not None and (support or conversation.grammar):  # only then is it used
            known = support or self._tool_support
            if known is not None and known.thinking_gap is not None:
                thinking = thinking._replace(gap=known.thinking_gap)
        if thinking is not None:
            is_open = conversation.ending == "open"
            said = conversation.messages[-1]["content"] if is_open else ""
            is_thinking = text.rstrip().endswith(thinking.opener + thinking.label) or (
                said.lstrip().startswith(thinking.opener) and thinking.closer not in said
            )
            if not is_thinking and (said or text.rstrip().endswith(thinking.closer)):
                thinking = None
        return TaggedFormat(self._tokenizer, Expected(conversation, calls, thinking, is_thinking))

    def _render(self, given: _Input, ending: Ending) -> str:
        text = self._render_ending(given, ending)
        messages = list(given.messages)
        last = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=None)
        if last is None:
            return text
        if messages[last]["content"].strip() in text and self._prints_question is not False:
            return text
        # A template may rewrite a message, so only a sample in its place shows that it is lost.
        messages[last] = messages[last] | {"content": _SAMPLE}
        if _SAMPLE not in self._render_ending(given._replace(messages=messages), ending):
            raise _RefusalError(_DROPS_QUESTION)
        return text

    def _render_ending(self, given: _Input, ending: Ending) -> str:
        if ending != "open":
            return self._run(given, add_generation_prompt=ending == "new turn")
        *earlier, last = given.messages
        # No text holds its own hash. The space shows whether the template trims a message's end.
        end = hashlib.sha256(all_text(given).encode()).hexdigest()[:32]
        marked = {**last, "content": f"{last['content']}{end} "}
        text = self._run(given._replace(messages=[*earlier, marked]), add_generation_prompt=False)
        before, mark, after = text.rpartition(end)
        if not mark:
            raise _RefusalError("the chat template leaves out the message that is to be continued")
        before = re.sub(f"{end} ?", "", before)  # it may print the message twice
        return before if after.startswith(" ") else before.rstrip()

    def _run(self, given: _Input, add_generation_prompt: bool) -> str:
        template = self._compiled
        values = {**self._tokenizer.named_tokens, "documents": None} | self._clock() | given.values
        messages = given.messages
        marks = images.marks_in("".join(message["content"] or "" for message in messages))
        if marks or self._needs_parts:
            messages = [images.as_parts(message, self._needs_parts) for message in messages]
        try:
            text = template.render(
                values,
                messages=messages,
                tools=given.tools or self._no_tools,
                add_generation_prompt=add_generation_prompt,
            )
        except RequestError:  # an overrun, which another form of the messages would have too
            raise
        except Exception as error:  # a template is a program, and may raise anything
            raise _RefusalError(
                f"the chat template refused the messages: {one_line(error)}"
            ) from None
        if (marked := images.with_marks(text, self._image_token, marks) if marks else text) is None:
            raise _RefusalError(
                f"the chat template does not write {self._image_token} for each image"
            )
        return marked

    def _probe(self, messages: list[Json], tools: list[Json]) -> str | None:
        """Renders sample messages, or returns None if the template refuses them.

        An overrun is raised: it depends on the clock, so no lasting choice may follow from it.
        """
        try:
            return self._run(_Input(messages, tools, {}), add_generation_prompt=True)
        except _RefusalError:
            return None

    def _clock(self, date: datetime.date | None = None) -> Json:
        return {"strftime_now": partial(clock.strftime, date or self.default_date)}

    @cached_property
    def _compiled(self) -> "Template":
        """Compiles the template on first use, since Jinja is slow to import."""
        if self.source is None:
            raise RequestError(
                "this model has no chat template; give one with the chat_template option"
            )
        from lockstep.text.prompts.sandbox import Template

        return Template(self.source)

    @cached_property
    def _no_tools(self) -> list[Json] | None:
        """Returns what stands for no tools: None, or [] if the template always loops over them."""
        return [] if self._lone("Hi", None) is None and self._lone("Hi", []) is not None else None

    @cached_property
    def _needs_parts(self) -> bool:
        """Returns whether it prints only lists of parts, as some templates for images do."""
        if "image" not in (self.source or "") or _SAMPLE in (self._lone(_SAMPLE, []) or ""):
            return False
        return _SAMPLE in (self._lone([{"type": "text", "text": _SAMPLE}], []) or "")

    def _lone(self, content: object, tools: list[Json] | None) -> str | None:
        """Renders one message of a user's as it is given, or returns None if that fails."""
        values = {**self._tokenizer.named_tokens, **self._clock()}
        try:
            return self._compiled.render(
                values, messages=[{"role": "user", "content": content}], tools=tools
            )
        except RequestError:  # an overrun
            raise
        except Exception:
            return None

    @cached_property
    def _prints_question(self) -> bool | None:
        """Returns whether a lone user's message reaches the prompt, or None if it is refused."""
        if (text := self._probe([{"role": "user", "content": _SAMPLE}], [])) is not None:
            return _SAMPLE in text
        return None if re.search("messages|raise_exception", self.source or "") else False

    @cached_property
    def _tool_support(self) -> ToolSupport | None:
        support = find_tool_support(self._probe)
        lacks_harmony_tokens = support and support.calls is None and not self._imitates_harmony
        return None if lacks_harmony_tokens else support

    @cached_property
    def _has_own_format(self) -> bool:
        return has_own_format(self._probe)

    @cached_property
    def _imitates_harmony(self) -> bool:
        return harmony.is_harmony(self._tokenizer) and harmony.MESSAGE in (self.source or "")

    @cached_property
    def _addressed(self) -> CallFormat | None:
        """Returns the format if its answers have headers, which they do even without tools."""
        source = self.source or ""
        if "to=self" in source and "<|eom|>" in source:
            return MUSE
        return FUNCTIONARY_3_2 if ">>>all" in source else None

    @cached_property
    def _is_lfm(self) -> bool:
        """Returns whether it is one of LFM's, which read earlier reasoning as `thinking`."""
        return "<|tool_call_start|>" in (self.source or "")

    @cached_property
    def _thinking(self) -> Thinking | None:
        source, tokens = self.source or "", self._tokenizer.added_ids
        if "Reasoning Mode: " in source and "/no_think" in source:
            return SMOLLM3_THINKING
        named = [t for t in THINKINGS if t.opener in source or t.closer in source]
        return next(iter(named or (t for t in THINKINGS if t.closer in tokens)), None)

    @cached_property
    def _tags(self) -> frozenset[str]:
        return find_tags(self._tokenizer, self.source or "")

    @cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return any_of([*self._tokenizer.special_ids, *self._tags])

    @cached_property
    def _own_tags(self) -> re.Pattern[str]:
        return any_of(THINKING_TAGS | self._tags.intersection([CALL, CALL_END]))
