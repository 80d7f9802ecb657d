"""Finds out how a chat template writes tools, by showing it some."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lockstep.errors import RequestError
from lockstep.text.answers.tagged import Calls

Json = dict[str, Any]
Render = Callable[[list[Json], list[Json]], str]

_NAME, _OTHER, _RESULT = "probe_tool", "probe_other", "probe result"
_ARGUMENTS = {"probe_key": "probe value"}
_WRITTEN = r'\{\s*"probe_key":\s*"probe value"\s*\}'
_OBJECT = rf'\{{\s*"name":\s*"{_NAME}",\s*"%s":\s*{_WRITTEN}'
_FORMS = {
    Calls.HERMES: rf"<tool_call>\s*{_OBJECT % 'arguments'}",
    Calls.MISTRAL_LIST: rf"\[TOOL_CALLS\]\s*\[\s*{_OBJECT % 'arguments'}",
    Calls.MISTRAL: rf"\[TOOL_CALLS\]{_NAME}(\[CALL_ID\]\w+)?\[ARGS\]{_WRITTEN}",
    Calls.LLAMA: _OBJECT % "parameters",
    None: rf"to=functions\.{_NAME}.*<\|message\|>{_WRITTEN}",
}


@dataclass(frozen=True)
class ToolSupport:
    calls: Calls | None  # None: in harmony
    takes_text: bool  # it wants arguments as JSON text, and not as an object
    takes_several: bool  # calls in one message
    takes_bare_tools: bool  # with no description and no parameters


def find_tool_support(render: Render) -> ToolSupport | None:
    """None unless tools, calls and results all show, and the calls are in a known format."""
    schema = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "k"}}}
    tools = [_tool(name, description="d", parameters=schema) for name in (_NAME, _OTHER)]
    question = {"role": "user", "content": "Hi"}

    def tried(messages: list[Json], tools: list[Json] = tools) -> str:
        try:
            return render([question, *messages], tools)
        except RequestError:
            return ""

    if _NAME not in tried([]):
        return None
    for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS)):
        text = tried(_exchange([_NAME], arguments))
        for calls, form in _FORMS.items():
            if _RESULT in text and re.search(form, text):
                both = tried(_exchange([_NAME, _OTHER], arguments))
                return ToolSupport(
                    calls,
                    takes_text=isinstance(arguments, str),
                    takes_several=len(re.findall(_WRITTEN, both)) == 2,
                    takes_bare_tools=bool(tried([], [_tool(_NAME)])),
                )
    return None


def _tool(name: str, **more: object) -> Json:
    return {"type": "function", "function": {"name": name, **more}}


def _exchange(names: list[str], arguments: object) -> list[Json]:
    calls = [_tool(name, arguments=arguments) | {"id": name[-5:] + "0000"} for name in names]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": _RESULT} for call in calls]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
