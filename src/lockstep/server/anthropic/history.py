"""Turns `system` and messages of content blocks into the messages of a chat."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import get_args

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import RequestError
from lockstep.server.anthropic.schemas import Role
from lockstep.server.bodies import Json, objects_in
from lockstep.server.errors import invalid

# A call's `input` must be an object, so any other arguments are the value of this key.
INVALID_JSON = "invalid_json"
# Claude Code opens its system prompt with this line. It varies, which would spoil the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_BLOCK_TYPES = {
    "system": ("text",),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_RESULT_TYPES = ("text", "tool_reference")

_Blocks = list[tuple[str, Json]]  # each with its name for errors

_check = Checker(RequestError)


def read_messages(system: object, given: object) -> list[Json]:
    messages: list[Json] = []
    call_ids: set[str] = set()
    for name, message in objects_in("messages", given):
        role = _check.choice(f"{name}.role", message.get("role"), get_args(Role))
        content = message.get("content", [] if role == "system" else None)
        blocks = _blocks(f"{name}.content", content, _BLOCK_TYPES[role])
        if role == "assistant":
            messages.append(_answer(blocks))
            call_ids.update(call["id"] for call in messages[-1]["tool_calls"])
            continue
        results = [_result(*block, call_ids) for block in _of_type("tool_result", blocks)]
        messages += results
        if (text := _text(blocks)) or (role == "user" and not results):
            messages.append({"role": role, "content": text})
    if not messages:
        raise _check.refuse("messages", "a list of at least one message", given)
    blocks = _blocks("system", [] if system is None else system, _BLOCK_TYPES["system"])
    if text := "".join(_BILLING_HEADER.sub("", _string(*block, "text")) for block in blocks):
        messages.insert(0, {"role": "system", "content": text})
    return messages


def _blocks(name: str, content: object, types: tuple[str, ...]) -> _Blocks:
    if isinstance(content, str):
        return [(name, {"type": "text", "text": content})]
    if not isinstance(content, list):
        raise _check.refuse(name, "a string or a list of blocks", content)
    blocks = list(objects_in(name, content))
    for place, block in blocks:
        if (kind := block.get("type")) in ("image", "document"):
            cause = f"{place} has the type {shown(kind)}, and Lockstep supports only text"
            # With this tag, Claude Code drops the block and goes on. Without it, it is stuck.
            raise invalid(f"{cause} (capability_rejected: {kind}_block)")
        _check.choice(f"{place}.type", kind, types)
    return blocks


def _answer(blocks: _Blocks) -> Json:
    thoughts = [_string(*block, "thinking") for block in _of_type("thinking", blocks)]
    return {
        "role": "assistant",
        "content": _text(blocks),
        "reasoning_content": "\n".join(filter(None, thoughts)) or None,
        "tool_calls": [_call(*block) for block in _of_type("tool_use", blocks)],
    }


def _call(name: str, block: Json) -> Json:
    if not isinstance(arguments := block.get("input"), dict):
        raise _check.refuse(f"{name}.input", "an object", arguments)
    if arguments.keys() == {INVALID_JSON} and isinstance(arguments[INVALID_JSON], str):
        arguments = arguments[INVALID_JSON]
    function = {"name": _string(name, block, "name"), "arguments": arguments}
    return {"id": _string(name, block, "id"), "function": function}


def _result(name: str, block: Json, call_ids: set[str]) -> Json:
    if (id := _string(name, block, "tool_use_id")) not in call_ids:
        raise invalid(f"{name} is the result of {shown(id)}, which is no earlier tool_use")
    content, is_error = block.get("content"), block.get("is_error")
    blocks = _blocks(f"{name}.content", [] if content is None else content, _RESULT_TYPES)
    # A search for tools needs only their names, since the prompt lists every tool.
    found = [_string(*x, "tool_name") for x in _of_type("tool_reference", blocks)]
    text = "\n".join(filter(None, [_text(blocks), *(f"You can now call {x}." for x in found)]))
    has_failed = is_error is not None and _check.flag(f"{name}.is_error", is_error)
    if has_failed or block.get("status") == "failed":
        text = f"Error: {text}"  # no chat template has a place for the flag
    return {"role": "tool", "tool_call_id": id, "content": text}


def _text(blocks: _Blocks) -> str:
    """Joins text as chat does: neighbours directly, and by a line break across other blocks."""
    runs = groupby(blocks, lambda block: block[1]["type"])
    return "\n".join(
        "".join(_string(*block, "text") for block in run) for kind, run in runs if kind == "text"
    )


def _of_type(kind: str, blocks: _Blocks) -> Iterator[tuple[str, Json]]:
    return (block for block in blocks if block[1]["type"] == kind)


def _string(name: str, block: Json, key: str) -> str:
    return _check.text(f"{name}.{key}", block.get(key))
