"""Finds out how a chat template writes tools, by showing it some."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from lockstep.text.answers.tagged import (
    APRIEL,
    CALL_FORMATS,
    GRANITE,
    GRANITE_3_1,
    HERMES,
    LFM,
    LLAMA,
    MISTRAL,
    MISTRAL_LIST,
    NEMOTRON_2,
    THINKINGS,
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
    NEMOTRON_2: rf"<TOOLCALL>\s*\[\s*{_OBJECT % 'arguments'}",
    APRIEL: rf"<tool_calls>\s*\[\s*{_OBJECT % 'arguments'}",
    LLAMA: _OBJECT % "parameters",
    None: rf"to=functions\.{_NAME}.*<\|message\|>{_WRITTEN}",
}
# These templates print tools but no calls, so they are known by how they list the tools. Each has
# its model's format for calls, and the role in which the model reads results.
_LISTINGS = {
    r"<\|start_of_role\|>available_tools<": (GRANITE, "tool_response"),
    r"<\|start_of_role\|>tools<": (GRANITE_3_1, "tool_response"),
    r'(?s)### Tools\n.*<tool_call>\s*\{"name"': (HERMES, "tool"),  # SmolLM3
    r"List of tools: (<\|tool_list_start\|>)?\[": (LFM, "tool"),
}
_LIKE_HERMES = re.compile(r"""<tool_call>\s*\{\s*["'](name|arguments)["']""")
_LAYOUT = re.compile(r"""[\s"']""")  # in which templates of one format differ
_REMARK, _THOUGHT = "probe remark", "probe thought"
_OPTIONAL = re.compile(r"\s|</?think>|<\|python_tag\|>")


@dataclass(frozen=True)
class ToolSupport:
    calls: CallFormat | None  # None: in harmony
    takes_text: bool  # it wants arguments as JSON text, and not as an object
    takes_several: bool  # calls in one message
    takes_bare_tools: bool  # with no description and no parameters
    prints_calls: bool = True  # if not, earlier calls are written into the assistant's text
    result_role: str = "tool"
    prints_tools: bool = True  # if not, they are described in the system message
    takes_remarks: bool = True  # text in a message with calls
    no_text: str | None = ""  # the content of a message that has only calls
    thinking_gap: str | None = None  # what it prints after the reasoning, if that is known


def find_tool_support(render: Render) -> ToolSupport | None:
    """Returns None unless the template prints tools and results, and has a known call format."""
    tried = partial(_tried, render)
    takes_bare_tools = bool(tried([_QUESTION], [_tool(_NAME)]))
    if _NAME not in (opening := tried([_QUESTION])):
        return _written_support(tried, opening, takes_bare_tools)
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
    if support := _written_support(tried, opening, takes_bare_tools):
        return support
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


def _written_support(
    tried: Callable[[list[Json]], str], opening: str, takes_bare_tools: bool
) -> ToolSupport | None:
    """Finds the format whose own writing of the sample calls is what the template prints."""
    samples = [
        (tried(_exchange([_NAME], arguments, content)), arguments, content)
        for arguments, content in product(_BOTH_WAYS, ("", None))
    ]
    # Some of DeepSeek's print an empty turn for empty content, so the shortest text is the best.
    for text, arguments, content in sorted(samples, key=lambda sample: len(sample[0])):
        calls = next((x for x in CALL_FORMATS if _prints(x, text, opening, [_NAME])), None)
        if calls is None or _RESULT not in text or (calls.pairs and isinstance(arguments, str)):
            continue
        both = tried(_exchange([_NAME, _OTHER], arguments, content))
        takes_several = _prints(calls, both, opening, [_NAME, _OTHER])
        if calls.addressing is not None and not takes_several:  # only its separator tells it
            continue
        # Gemma 4's prints a remark after the results, and then starts no new turn.
        remarked = tried(_exchange([_NAME], arguments, _REMARK))
        is_in_order = remarked.find(_REMARK) < remarked.find(_RESULT)
        return ToolSupport(
            calls,
            takes_text=isinstance(arguments, str),
            takes_several=takes_several,
            takes_bare_tools=takes_bare_tools,
            prints_tools=_NAME in opening,
            takes_remarks=is_in_order and _ARGUMENTS["probe_key"] in remarked,
            no_text=content,
            thinking_gap=_thinking_gap(tried, arguments),
        )
    return None


def _prints(calls: CallFormat, text: str, opening: str, names: list[str]) -> bool:
    if calls.syntax is None:
        return False
    functions = [{"name": name, "arguments": _ARGUMENTS} for name in names]
    written = calls.syntax.write("".join(calls.openers), functions)
    said = _LAYOUT.sub("", _lead(text))
    if calls.openers:  # DeepSeek R1's template leaves the end out after a single call
        written = written.removesuffix("".join(calls.syntax.end))
        return _LAYOUT.sub("", written) in said
    # With no opener, the calls begin the answer. With tags around them, it is another format.
    return said.startswith(_LAYOUT.sub("", _lead(opening) + written))


def _thinking_gap(tried: Callable[[list[Json]], str], arguments: object) -> str | None:
    question, said, result = _exchange([_NAME], arguments, _REMARK)
    text = tried([question, said | {"reasoning_content": _THOUGHT, "thinking": _THOUGHT}, result])
    closers = "|".join(re.escape(thinking.closer) for thinking in THINKINGS)
    found = re.search(rf"(?:{closers})(\s*){_REMARK}", text)
    return found[1] if found else None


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
