"""Turns a conversation into token ids with the model's chat template, as transformers does.

One thing differs: a marker's text inside a message stays text.
"""

import datetime
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lockstep.checkpoint.config import Config
from lockstep.checkpoint.files import ModelFiles, read_text
from lockstep.checks import Checker
from lockstep.errors import ModelError, RequestError, one_line
from lockstep.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    import jinja2

Message = Mapping[str, Any]
# Where a prompt ends: in the assistant's next turn, after the last message, or still inside it.
Ending = Literal["new turn", "closed", "open"]

# Random, so that no text holds it.
_END_OF_CONTENT = secrets.token_hex(16)
_PRIVATE_USE = range(0xF0000, 0x10FFFE)

_check = Checker(RequestError)


def find_chat_template(files: ModelFiles, settings: Config, override: str | None) -> str | None:
    path = Path(override) if override is not None else files.find("chat_template.jinja")
    if path is not None:
        return read_text(path)
    template = (files.config("chat_template.json").values or settings.values).get("chat_template")
    if isinstance(template, list):  # several, by name
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    if template is None or isinstance(template, str):
        return template
    raise ModelError(f"the chat_template of {files.name} is not a string")


class ChatTemplate:
    def __init__(
        self, source: str | None, tokenizer: Tokenizer, date: datetime.date | None
    ) -> None:
        self.source = source
        self._tokenizer = tokenizer
        self._date = date

    def render(self, messages: Sequence[Message], ending: Ending = "new turn") -> str:
        """As text, in which a message's markers can no longer be told from the template's."""
        return self._render(_check_conversation(messages), ending)

    def encode(
        self,
        messages: Sequence[Message],
        check_length: Callable[[str], None],
        ending: Ending = "new turn",
    ) -> list[int]:
        """`check_length` sees the prompt's text first."""
        conversation = _check_conversation(messages)
        try:
            all_text = "".join(_strings_in(conversation))
        except RecursionError:
            raise RequestError("the messages are nested too deeply") from None
        _check.text("a message", all_text)
        check_length(all_text)
        if not self._tokenizer.holds_marker(all_text):
            prompt = self._render(conversation, ending)
            check_length(prompt)
            return self._tokenizer.encode(prompt, add_special_tokens=False)

        # A character that no text holds breaks up each look-alike until the real markers are found.
        used = set(all_text) | set(self.source or "")
        guard = next((chr(code) for code in _PRIVATE_USE if chr(code) not in used), None)
        if guard is None:
            raise RequestError("the messages use every private-use character")
        first_character = re.compile(f"(?={self._tokenizer.marker_pattern.pattern}).", re.DOTALL)
        guarded = _map_strings(conversation, lambda s: first_character.sub(rf"\g<0>{guard}", s))
        prompt = self._render(guarded, ending)
        check_length(prompt)
        return self._tokenizer.encode_around_markers(prompt, guard)

    def _render(self, conversation: Any, ending: Ending) -> str:
        if ending != "open":
            return self._run(conversation, add_generation_prompt=ending == "new turn")
        *earlier, last = conversation
        # The space shows whether the template trims a message's end.
        marked = {**last, "content": f"{last['content']}{_END_OF_CONTENT} "}
        text = self._run([*earlier, marked], add_generation_prompt=False)
        before, mark, after = text.rpartition(_END_OF_CONTENT)
        if not mark:
            raise RequestError("the chat template leaves out the message that is to be continued")
        return before if after.startswith(" ") else before.rstrip()

    def _run(self, conversation: object, add_generation_prompt: bool) -> str:
        template = self.compiled
        now = self._date or datetime.datetime.now()
        try:
            return template.render(
                self._tokenizer.named_tokens,
                messages=conversation,
                add_generation_prompt=add_generation_prompt,
                tools=None,
                documents=None,
                strftime_now=now.strftime,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                f"the chat template refused the messages: {one_line(error)}"
            ) from None

    @cached_property
    def compiled(self) -> "jinja2.Template":
        """On first use, since Jinja is slow to import."""
        if self.source is None:
            raise RequestError(
                "this model has no chat template; give one with the chat_template option"
            )
        from lockstep.text.sandbox import compile_template

        return compile_template(self.source)


def _check_conversation(messages: object) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise _check.refuse("messages", "a list of at least one message", messages)
    conversation = []
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise _check.refuse(name, "a mapping with role and content", message)
        _check.text(f"{name}.role", message.get("role"))
        conversation.append(
            {**message, "content": _text_of(f"{name}.content", message.get("content"))}
        )
    return conversation


def _text_of(name: str, content: object) -> str:
    if not isinstance(content, list):
        return _check.text(name, content)
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            raise _check.refuse(f"each part of {name}", "of type text", part)
    return "".join(_check.text(f"the text in {name}", part.get("text")) for part in content)


def _map_strings(value: object, change: Callable[[str], str]) -> object:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(k, change): _map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value


def _strings_in(value: object) -> list[str]:
    strings: list[str] = []

    def collect(string: str) -> str:
        strings.append(string)
        return string

    _map_strings(value, collect)
    return strings
