"""Rewrites messages and tools into what a chat template takes, so that none of them is lost."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from lockstep.text.answers.tagged import CALL_END, HERMES, INPUT, INPUT_SCHEMA, CallFormat, Shape
from lockstep.text.conversation import Message, Tool
from lockstep.text.prompts.messages import describe
from lockstep.text.prompts.tool_support import Json, ToolSupport

_INSTRUCTING = ("system", "developer")
_MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}")
# SmolLM3's template takes these out of the system message.
_SWITCH = re.compile("/no_think|/think|/system_override")
_FILLER = "Noted."  # Ministral refuses an empty message
_TOOLS = """\
# Tools

You can call these functions, each of which is described by a line of JSON:
<tools>
{tools}
</tools>

{how}"""
_HOW_IN_HERMES = """\
To call one, write its name and its arguments as a JSON object between these tags:
<tool_call>
{"name": "the function's name", "arguments": {"a parameter's name": "its value"}}
</tool_call>
Its result will come back between <tool_response> and </tool_response>."""
# Without it, SmolLM2 repeats the result or the call. Words that invite another call bring that
# back. benchmarks/tool_loop.py measures it.
_AFTER_RESULTS = "\n\nUse this result. Give your final answer in plain sentences, without tags."


def template_tool(tool: Tool, support: ToolSupport | None) -> Json:
    parameters = tool.parameters
    if tool.is_custom:
        parameters = {"type": "string"} if _is_harmony(support) else INPUT_SCHEMA
    function = {"name": tool.name, "description": describe(tool), "parameters": parameters}
    if support is not None and not support.takes_bare_tools:
        function["description"] = function["description"] or ""
        function["parameters"] = {"type": "object", "properties": {}, **(parameters or {})}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def template_messages(messages: Sequence[Message], support: ToolSupport | None) -> list[Json]:
    """Returns the messages with calls and results in the form that the template expects."""
    fitted = [dict(message) for message in messages]
    has_ids = support is not None and support.calls is not None and support.calls.has_ids
    renamed: dict[str, str] = {}

    def call_id(given: str) -> str:
        """Numbers ids in order, so that a client's random ids do not change the prompt."""
        if not has_ids or _MISTRAL_ID.fullmatch(given):
            return given
        return renamed.setdefault(given, f"call{len(renamed):05}")

    for message in fitted:
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [{"id": call_id(c["id"]), **_call(c, support)} for c in calls]
        if "tool_call_id" in message:
            message["tool_call_id"] = call_id(message["tool_call_id"])
    return fitted if support is None or support.takes_several else list(_one_call_each(fitted))


def write_out_tools(messages: list[Json], tools: list[Json], *, knows_results: bool) -> list[Json]:
    """Writes tools, calls and results in Hermes' format into the text of ordinary messages.

    A model that has not learnt Hermes' results is told what to do with them.
    """
    advice = "" if knows_results else _AFTER_RESULTS
    written: list[Json] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in group)
            written.append({"role": "user", "content": "\n".join(results) + advice})
        else:
            written += (_write_out_calls(message, HERMES) for message in group)
    return _with_tools(written, tools, _HOW_IN_HERMES)


def fill_in(messages: list[Json], tools: list[Json], support: ToolSupport) -> list[Json]:
    """Writes into the messages' text whichever of calls and tools the template does not print."""
    if (calls := support.calls) is None:
        return messages
    if not support.prints_calls:
        return [
            m | {"role": support.result_role} if m["role"] == "tool" else _write_out_calls(m, calls)
            for m in messages
        ]
    if not support.prints_tools:
        example = {"name": "function_name", "arguments": {"parameter_name": "its value"}}
        how = f"To call one, write exactly this form:\n{_written(calls, [example])}"
        messages = _with_tools(messages, tools, how)
    return [
        m | {"content": (m["content"] if support.takes_remarks else "") or support.no_text}
        if "tool_calls" in m
        else m
        for m in messages
    ]


def _with_tools(messages: list[Json], tools: list[Json], how: str) -> list[Json]:
    if not tools:
        return messages
    about = _TOOLS.format(tools="\n".join(map(_json, tools)), how=how)
    if messages[0]["role"] in _INSTRUCTING:
        return [_joined(messages[0], {"content": about}), *messages[1:]]
    return [{"role": "system", "content": about}, *messages]


def simplifications(messages: list[Json]) -> Iterator[list[Json]]:
    """Yields the messages as they are, and then in forms that more and more templates take."""
    yield messages
    yield from _alternating(messages)
    if (answered := _all_answered(messages)) != messages:
        yield from _alternating(answered)


def _all_answered(messages: list[Json]) -> list[Json]:
    """Inserts the assistant's text that Mistral's templates need between a call and a user."""
    answered: list[Json] = []
    is_in_calls = False
    for index, message in enumerate(messages):
        role = message["role"]
        is_empty = role == "assistant" and not (message["content"] or "tool_calls" in message)
        if is_in_calls and role in ("user", *_INSTRUCTING):
            answered.append({"role": "assistant", "content": _FILLER})
        if is_empty and index < len(messages) - 1:  # the last may be continued
            message = message | {"content": _FILLER}
        answered.append(message)
        is_in_calls = role == "tool" or "tool_calls" in message
    return answered


def _alternating(messages: list[Json]) -> Iterator[list[Json]]:
    """Yields the messages with alternating roles, and then with no system role at all."""
    merged: list[Json] = []
    for message in messages:
        role = message["role"]
        if role in _INSTRUCTING:
            role = "system" if not merged or merged[-1]["role"] == "system" else "user"
        message = message | {"role": role}
        if merged and merged[-1]["role"] == role != "tool" and "tool_calls" not in merged[-1]:
            message = _joined(merged.pop(), message)
        merged.append(message)
    yield merged
    if merged[0]["role"] == "system":
        system, *rest = merged
        if rest and rest[0]["role"] == "user":
            yield [_joined(system, rest[0]), *rest[1:]]
        else:
            yield [system | {"role": "user"}, *rest]


def instructions(messages: list[Json]) -> list[str]:
    return [message["content"].strip() for message in messages if message["role"] in _INSTRUCTING]


def loses_instructions(prompt: str, messages: list[Json], template: str) -> bool:
    texts = set(instructions(messages))
    if "/no_think" in template:
        texts = {part.strip() for text in texts for part in _SWITCH.split(text)}
    return any(text not in prompt and _json(text)[1:-1] not in prompt for text in texts)


def loses_tools(prompt: str, tools: list[Json]) -> bool:
    """Returns whether the prompt lacks the tools, as SmolLM3's does after /system_override."""
    names = [tool["function"]["name"] for tool in tools]
    return any(f"'name': '{x}'" not in prompt and f'"name": "{x}"' not in prompt for x in names)


def _is_harmony(support: ToolSupport | None) -> bool:
    return support is not None and support.calls is None


def _call(call: Json, support: ToolSupport | None) -> Json:
    text = call["function"]["arguments"]
    if call["type"] == "custom" and not _is_harmony(support):
        text = _json({INPUT: text})
    arguments = text if support is not None and support.takes_text else _parsed(text)
    if support and support.calls and support.calls.pairs and isinstance(arguments, str):
        arguments = {"arguments": text}  # these templates loop over the keys
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"type": "function", "function": function}


def _parsed(arguments: str) -> Any:
    """Returns the arguments as an object, or as their text if they are not a JSON object."""
    try:
        value = json.loads(arguments.strip() or "{}")
        _json(value).encode()  # an escape may have spelt half a character
    except (ValueError, RecursionError):
        return arguments
    return value if isinstance(value, dict) else arguments


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """Yields each call in a message of its own, with its result after it."""
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results: dict[str | None, list[Json]] = {}
        while index < len(messages) and messages[index]["role"] == "tool":
            results.setdefault(messages[index].get("tool_call_id"), []).append(messages[index])
            index += 1
        for call in calls:
            yield message | {"tool_calls": [call]}
            yield from results.pop(call["id"], ())
            message = {"role": "assistant", "content": ""}
        yield from (result for others in results.values() for result in others)


def _write_out_calls(message: Json, format: CallFormat) -> Json:
    if "tool_calls" not in message:
        return message
    calls = _written(format, [call["function"] for call in message["tool_calls"]])
    kept = {key: value for key, value in message.items() if key != "tool_calls"}
    return kept | {"content": "\n".join(filter(None, [message["content"], calls]))}


def _written(calls: CallFormat, functions: list[Json]) -> str:
    opener = "".join(calls.openers[:1])
    if calls.syntax is not None:
        return calls.syntax.write(opener, functions)
    if calls.shape is Shape.LIST:
        return opener + _json(functions)
    return "\n".join(f"{opener}\n{_json(function)}\n{CALL_END}" for function in functions)


def _joined(first: Json, second: Json) -> Json:
    content = "\n\n".join(filter(None, [first["content"], second["content"]]))
    return first | second | {"content": content}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
