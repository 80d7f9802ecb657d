"""Turns `system` and messages of content blocks into the messages of a chat."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import get_args

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import RequestError
from lockstep.loading.vision import Sight
from lockstep.server.anthropic.schemas import Role
from lockstep.server.bodies import Json, objects_in
from lockstep.server.errors import invalid

# A call's `input` must be an object, so any other arguments are the value of this key.
INVALID_JSON = "invalid_json"
# Claude Code opens its system prompt with this line. It varies, which would spoil the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_BLOCK_TYPES = {
    "system": ("text",),
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_RESULT_TYPES = ("text", "image", "tool_reference")

_Blocks = list[tuple[str, Json]]  # each with its name for errors

_check = Checker(RequestError)


def read_messages(system: object, given: object, sight: Sight) -> list[Json]:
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
        results = [_result(*block, call_ids, sight) for block in _of_type("tool_result", blocks)]
        messages += results
        if (content := _parts(blocks, sight) or _text(blocks)) or (role == "user" and not results):
            messages.append({"role": role, "content": content})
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
        if (kind := block.get("type")) == "document":
            raise _rejected(place, kind, "Lockstep reads no documents")
        _check.choice(f"{place}.type", kind, types)
    return blocks


def _rejected(name: str, kind: str, why: str) -> Exception:
    # With this tag, Claude Code drops the block and goes on. Without it, it is stuck.
    return invalid(f"{name} has the type {kind!r}, and {why} (capability_rejected: {kind}_block)")


def _parts(blocks: _Blocks, sight: Sight) -> list[Json]:
    """Returns the content as chat's parts, or none unless it has an image."""
    parts: list[Json] = []
    for is_image, run in groupby(blocks, lambda block: block[1]["type"] == "image"):
        if is_image:
            parts += (_image(*block, sight) for block in run)
        else:
            parts.append({"type": "text", "text": _text(list(run))})
    return parts if any(_of_type("image", blocks)) else []


def _image(name: str, block: Json, sight: Sight) -> Json:
    if sight.tiling is None:
        raise _rejected(name, "image", sight.why_not)
    if not isinstance(source := block.get("source"), dict) or source.get("type") != "base64":
        raise _check.refuse(f"{name}.source", "in base64, since Lockstep fetches nothing", source)
    return {"type": "image", "image": "data:;base64," + _string(f"{name}.source", source, "data")}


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


def _result(name: str, block: Json, call_ids: set[str], sight: Sight) -> Json:
    if (id := _string(name, block, "tool_use_id")) not in call_ids:
        raise invalid(f"{name} is the result of {shown(id)}, which is no earlier tool_use")
    content, is_error = block.get("content"), block.get("is_error")
    blocks = _blocks(f"{name}.content", [] if content is None else content, _RESULT_TYPES)
    # A search for tools needs only their names, since the prompt lists every tool.
    found = [_string(*x, "tool_name") for x in _of_type("tool_reference", blocks)]
    text = "\n".join(filter(None, [_text(blocks), *(f"You can now call {x}." for x in found)]))
    has_failed = is_error is not None and _check.flag(f"{name}.is_error", is_error)
    # No chat template has a place for the flag.
    opening = "Error: " if has_failed or block.get("status") == "failed" else ""
    content = opening + text
    if parts := _parts(blocks, sight):
        content = [{"type": "text", "text": opening}, *parts]
    return {"role": "tool", "tool_call_id": id, "content": content}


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
