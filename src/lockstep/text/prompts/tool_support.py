"""Finds out how a chat template writes tools, by showing it some."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from lockstep.text.answers.tagged import (
    GRANITE,
    GRANITE_3_1,
    HERMES,
    LLAMA,
    MISTRAL,
    MISTRAL_LIST,
    CallFormat,
)

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json]], str | None]


def _tool(name: str, **more: object) -> Json:
    return {"type": "function", "function": {"name": name, **more}}


_NAME, _OTHER, _RESULT = "probe_tool", "probe_other", "probe result"
_ARGUMENTS = {"probe_key": "probe value"}
_BOTH_WAYS = _ARGUMENTS, json.dumps(_ARGUMENTS)
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "k"}}}
_TOOLS = [_tool(name, description="d", parameters=_SCHEMA) for name in (_NAME, _OTHER)]
_QUESTION = {"role": "user", "content": "probe question"}
_WRITTEN = r'\{\s*"probe_key":\s*"probe value"\s*\}'
_OBJECT = rf'\{{\s*"name":\s*"{_NAME}",\s*"%s":\s*{_WRITTEN}'
# How a template prints the sample call, in each format.
_FORMS = {
    HERMES: rf"<tool_call>\s*{_OBJECT % 'arguments'}",
    MISTRAL_LIST: rf"\[TOOL_CALLS\]\s*\[\s*{_OBJECT % 'arguments'}",
    MISTRAL: rf"\[TOOL_CALLS\]{_NAME}(\[CALL_ID\]\w+)?\[ARGS\]{_WRITTEN}",
    LLAMA: _OBJECT % "parameters",
    None: rf"to=functions\.{_NAME}.*<\|message\|>{_WRITTEN}",
}
# These templates print tools but no calls, so they are known by how they list the tools. Each has
# its model's format for calls, and the role in which the model reads results.
_LISTINGS = {
    r"<\|start_of_role\|>available_tools<": (GRANITE, "tool_response"),
    r"<\|start_of_role\|>tools<": (GRANITE_3_1, "tool_response"),
    r'(?s)### Tools\n.*<tool_call>\s*\{"name"': (HERMES, "tool"),  # SmolLM3
}
_LIKE_HERMES = re.compile(r"""<tool_call>\s*\{\s*["'](name|arguments)["']""")
_OPTIONAL = re.compile(r"\s|</?think>|<\|python_tag\|>")


@dataclass(frozen=True)
class ToolSupport:
    calls: CallFormat | None  # None: in harmony
    takes_text: bool  # it wants arguments as JSON text, and not as an object
    takes_several: bool  # calls in one message
    takes_bare_tools: bool  # with no description and no parameters
    prints_calls: bool = True  # if not, earlier calls are written into the assistant's text
    result_role: str = "tool"


def find_tool_support(render: Render) -> ToolSupport | None:
    """Returns None unless the template prints tools and results, and has a known call format."""
    tried = partial(_tried, render)
    if _NAME not in (opening := tried([_QUESTION])):
        return None
    takes_bare_tools = bool(tried([_QUESTION], [_tool(_NAME)]))
    for arguments in _BOTH_WAYS:
        text = tried(_exchange([_NAME], arguments))
        for calls, form in _FORMS.items():
            if _RESULT not in text or not (found := re.search(form, text)):
                continue
            # Llama's call is the whole answer. With tags around it, it is another format.
            if calls is LLAMA and not _lead(opening).startswith(_lead(text[: found.start()])):
                continue
            both = tried(_exchange([_NAME, _OTHER], arguments))
            return ToolSupport(
                calls,
                takes_text=isinstance(arguments, str),
                takes_several=len(re.findall(_WRITTEN, both)) == 2,
                takes_bare_tools=takes_bare_tools,
            )
    for listing, (calls, role) in _LISTINGS.items():
        answered = [_QUESTION, {"role": "assistant", "content": "a"}]
        if re.search(listing, opening) and _RESULT in tried(
            [*answered, {"role": role, "content": _RESULT}]
        ):
            return ToolSupport(
                calls,
                takes_text=False,
                takes_several=True,
                takes_bare_tools=takes_bare_tools,
                prints_calls=False,
                result_role=role,
            )
    return None


def has_own_format(render: Render) -> bool:
    """Returns whether the template shows that its model knows a call format other than Hermes'."""
    tried = partial(_tried, render)
    # DeepSeek's write a call only if its message has no content.
    for arguments, content, tools in product(_BOTH_WAYS, ("", None), (_TOOLS, [])):
        exchange = _exchange([_NAME], arguments, content)
        if _ARGUMENTS["probe_key"] in (
            text := tried(exchange, tools) or tried(exchange[:2], tools)
        ):
            return not _LIKE_HERMES.search(text)
    # Some only list the tools. Phi-4-mini's and GLM-4's take them in the system message.
    system = {"role": "system", "content": "a"}
    texts = [tried([system | {"tools": x}, _QUESTION], []) for x in (_TOOLS, json.dumps(_TOOLS))]
    texts.append(tried([_QUESTION]))
    return any(_NAME in text and not _LIKE_HERMES.search(text) for text in texts)


def _tried(render: Render, messages: list[Json], tools: list[Json] = _TOOLS) -> str:
    return render(messages, tools) or ""


def _lead(text: str) -> str:
    """Returns the text after the question, less the spaces and tags that may open an answer."""
    return _OPTIONAL.sub("", text.rpartition(_QUESTION["content"])[2])


def _exchange(names: list[str], arguments: object, content: str | None = "") -> list[Json]:
    calls = [_tool(name, arguments=arguments) | {"id": name[-5:] + "0000"} for name in names]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": _RESULT} for call in calls]
    return [_QUESTION, {"role": "assistant", "content": content, "tool_calls": calls}, *results]
