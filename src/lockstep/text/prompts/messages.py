"""Checks a conversation, and brings its messages into one form."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import RequestError
from lockstep.text.conversation import Conversation, Tool

MAX_TOOLS = 512  # a grammar for that many is still within llguidance's limits
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Nothing in it needs quoting in any format.
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_OWN_VALUES = ("messages", "tools", "add_generation_prompt", "continue_final_message")

_check = Checker(RequestError)


def checked(conversation: Conversation) -> Conversation:
    """Returns it with each content as a string, and each call with a type, id and function."""
    _check_tools(conversation)
    if conversation.reasoning_effort is not None:
        _check.choice("the reasoning effort", conversation.reasoning_effort, EFFORTS)
    if own := next((key for key in _OWN_VALUES if key in conversation.template_values), None):
        raise RequestError(f"chat_template_kwargs cannot set {own}, which the request itself does")
    messages: object = conversation.messages
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise _check.refuse("messages", "a list of at least one message", messages)
    custom = {tool.name for tool in conversation.tools if tool.is_custom}
    messages = [_message(f"messages[{i}]", message, custom) for i, message in enumerate(messages)]
    _order_results(messages)
    if conversation.ending == "open" and "tool_calls" in messages[-1]:
        raise RequestError("a message with tool calls cannot be continued")
    if conversation.ending == "open" and conversation.tool_choice == "required":
        raise RequestError("a message cannot be continued if a tool call is required")
    return replace(conversation, messages=messages)


def map_strings(value: object, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {map_strings(k, change): map_strings(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def all_text(value: object) -> str:
    """Returns all the strings in a nested value, joined and checked to be valid Unicode."""
    strings: list[str] = []

    def collect(string: str) -> str:
        strings.append(string)
        return string

    try:
        map_strings(value, collect)
    except RecursionError:
        raise RequestError("the messages are nested too deeply") from None
    return _check.text("a message", "".join(strings))


def describe(tool: Tool) -> str | None:
    """Returns the tool's description and its grammar, which a model follows better if shown."""
    if tool.grammar is None:
        return tool.description
    kind = "regular expression" if tool.grammar.kind == "regex" else "grammar"
    rule = f"The input must match this {kind}:\n{tool.grammar.source}"
    return f"{tool.description}\n{rule}" if tool.description else rule


def _check_tools(conversation: Conversation) -> None:
    _check.integer("the number of tools", len(conversation.tools), 0, MAX_TOOLS)
    names: set[str] = set()
    for tool in conversation.tools:
        if not TOOL_NAME.fullmatch(_check.text("a tool's name", tool.name)):
            raise _check.refuse("a tool's name", "1 to 128 letters, digits or _.:/-", tool.name)
        if tool.name in names:
            raise RequestError(f"two tools have the name {shown(tool.name)}")
        names.add(tool.name)
    for name in conversation.allowed_tools or ():
        if name not in names:
            raise RequestError(f"tool_choice names {shown(name)}, which is not among the tools")
    if conversation.tool_choice == "required" and not conversation.callable_tools:
        raise RequestError("tool_choice requires a call, but there is no tool to call")


def _order_results(messages: list[dict[str, Any]]) -> None:
    """Sorts results into the order of their calls, since many prompts match them by position."""
    ranks: dict[str, tuple[int, int]] = {}
    steps: list[dict[int, tuple[int, int] | None]] = [{}]  # the results after each answer
    for index, message in enumerate(messages):
        for place, call in enumerate(message.get("tool_calls", ())):
            ranks[call["id"]] = index, place
        if "tool_call_id" in message and (id := message["tool_call_id"]) not in ranks:
            raise RequestError(f"messages[{index}] is the result of {shown(id)}, an unknown call")
        if message["role"] == "assistant":
            steps.append({})
        elif message["role"] == "tool":
            steps[-1][index] = ranks[id] if "tool_call_id" in message else None
    for step in steps:
        if None not in step.values():  # or else position is all that the client has said
            ordered = [messages[index] for _, index in sorted((r, i) for i, r in step.items())]
            for index, result in zip(step, ordered, strict=True):
                messages[index] = result


def _message(name: str, message: object, custom: set[str]) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise _check.refuse(name, "a mapping with role and content", message)
    role = _check.text(f"{name}.role", message.get("role"))
    # Templates ask whether a key is there, so one with nothing in it must not be.
    kept = {key: value for key, value in message.items() if value not in (None, [])}
    for key in ("name", "reasoning_content", "tool_call_id", "refusal"):
        _check.text(f"{name}.{key}", kept.get(key, ""))
    if "tool_calls" in kept:
        if role != "assistant":
            raise RequestError(f"{name} has tool_calls, which only the assistant's messages may")
        calls = _check.items(f"{name}.tool_calls", kept["tool_calls"])
        kept["tool_calls"] = [
            _call(f"{name}.tool_calls[{index}]", call, custom) for index, call in enumerate(calls)
        ]
    content = message.get("content")
    # An answer that was cut short may have had no text, and clients send it back as it came.
    if content is None and role == "assistant":
        content = ""
    texts = _text_of(f"{name}.content", content), kept.pop("refusal", "")
    return kept | {"content": "\n".join(filter(None, texts))}


def _call(name: str, call: object, custom: set[str]) -> dict[str, Any]:
    if not isinstance(call, Mapping):
        raise _check.refuse(name, "a mapping with id and function", call)
    kind = _check.choice(f"{name}.type", call.get("type") or "function", ("function", "custom"))
    if not isinstance(inner := call.get(kind), Mapping):
        raise _check.refuse(f"{name}.{kind}", "a mapping with a name", inner)
    tool = _check.text(f"{name}.{kind}.name", inner.get("name"))
    key = "input" if kind == "custom" else "arguments"
    arguments = inner.get(key)
    if kind == "function" and isinstance(arguments, Mapping):  # as transformers takes them
        try:
            arguments = json.dumps(arguments, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError):
            raise _check.refuse(f"{name}.function.arguments", "JSON", arguments) from None
    return {
        "id": _check.text(f"{name}.id", call.get("id", "")),
        "type": "custom" if tool in custom else kind,
        "function": {"name": tool, "arguments": _check.text(f"{name}.{kind}.{key}", arguments)},
    }


def _text_of(name: str, content: object) -> str:
    if not isinstance(content, list):
        return _check.text(name, content)
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") not in ("text", "refusal"):
            raise _check.refuse(f"each part of {name}", "of type text or image_url", part)
    return "".join(_check.text(f"the text in {name}", part.get(part["type"])) for part in content)
