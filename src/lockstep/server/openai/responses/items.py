"""Checks input items, gives them the form in which they are stored, and makes messages of them."""

import uuid
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import RequestError
from lockstep.server.bodies import Json
from lockstep.server.errors import invalid
from lockstep.server.openai.responses.schemas import Role, Status
from lockstep.server.openai.responses.tools import full_name
from lockstep.text.conversation import Phase

# Each takes a row in the store.
MAX_ITEMS = 10_000
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
# Where each kind of call keeps what the model wrote.
CALL_TEXT = {"function_call": "arguments", "custom_tool_call": "input"}
_TEXT_PARTS = ("input_text", "output_text", "text", "refusal")

_check = Checker(RequestError)


def new_id(kind: str) -> str:
    return f"{_ID_PREFIXES[kind]}_{uuid.uuid4().hex}"


def read_items(given: object) -> list[Json]:
    """Checks and normalises input items. It resolves no references, and makes no ids."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise _check.refuse("input", "a string or a list of items", given)
    _check.integer("the number of input items", len(given), 0, MAX_ITEMS)
    return [_read_item(f"input[{index}]", item) for index, item in enumerate(given)]


def give_ids(items: Iterable[Json], earlier: Iterable[Json]) -> set[str]:
    """Gives new ids to items whose id is missing or taken, as paging needs, and returns them."""
    taken, made = {item["id"] for item in earlier}, set()
    for item in items:
        if not item["id"] or item["id"] in taken:
            item["id"] = new_id(item["type"])
            made.add(item["id"])
        taken.add(item["id"])
    return made


def check_outputs(items: Iterable[Json], earlier: Iterable[Json]) -> None:
    """Refuses a tool's output that answers no call, naming the item as the client sent it."""
    ids = {item["call_id"] for item in earlier if item["type"] in CALL_TEXT}
    for index, item in enumerate(items):
        if item["type"] in CALL_TEXT:
            ids.add(item["call_id"])
        elif "output" in item and item["call_id"] not in ids:
            name = f"input[{index}]"
            raise invalid(
                f"{name} is the output of {shown(item['call_id'])}, an unknown call", name
            )


def as_messages(items: Iterable[Json]) -> list[Json]:
    """Returns chat messages for the items. Those of one answer become one message."""
    groups: list[list[Json]] = []
    has_call = False  # then the message lasts until the results, which must come next
    for item in items:
        if groups and _is_from_assistant(item) and (has_call or _continues(groups[-1][-1], item)):
            groups[-1].append(item)
        else:
            groups.append([item])
            has_call = False
        has_call |= item["type"] in CALL_TEXT
    return [_as_message(group) for group in groups]


def _read_item(name: str, item: object) -> Json:
    if not isinstance(item, dict):
        raise _check.refuse(name, "an object", item)

    def text(key: str) -> str:
        return _check.text(f"{name}.{key}", item.get(key))

    def optional(key: str, choices: Any = None) -> Json:
        if item.get(key) is None:
            return {}
        if choices is None:
            return {key: text(key)}
        return {key: _check.choice(f"{name}.{key}", item[key], get_args(choices))}

    implied = "item_reference" if "id" in item and "role" not in item else "message"
    kind = optional("type").get("type", implied)
    if kind == "item_reference":
        return {"type": kind, "id": text("id")}
    if kind not in _ID_PREFIXES:
        raise invalid(f"{name} has the type {shown(kind)}, which Lockstep does not support", name)
    common = {"type": kind, "id": None, "status": "completed"}
    common |= optional("id") | optional("status", Status)
    if kind in CALL_TEXT:
        own = {key: text(key) for key in ("call_id", "name", CALL_TEXT[kind])}
        return common | own | optional("namespace")
    if kind == "reasoning":
        return common | _read_reasoning(name, item)
    if kind != "message":
        output = item.get("output")
        if not isinstance(output, str):
            output = _read_parts(f"{name}.output", output, "input_text")
        return common | {"call_id": text("call_id"), "output": output}
    role = _check.choice(f"{name}.role", item.get("role"), get_args(Role))
    part_type = "output_text" if role == "assistant" else "input_text"
    content = _read_parts(f"{name}.content", item.get("content"), part_type)
    if role == "assistant":
        common |= optional("phase", Phase)
        content = [part | {"annotations": []} for part in content]
    return common | {"role": role, "content": content}


def _read_reasoning(name: str, item: Json) -> Json:
    def parts(key: str, kind: str) -> list[Json]:
        return [] if item.get(key) is None else _read_parts(f"{name}.{key}", item[key], kind)

    content, summary = parts("content", "reasoning_text"), parts("summary", "summary_text")
    if item.get("encrypted_content") and not (content or summary):
        raise invalid(f"{name} has only encrypted_content, which Lockstep cannot read", name)
    return {"content": content, "summary": summary}


def _read_parts(name: str, parts: object, kind: str) -> list[Json]:
    if isinstance(parts, str):
        return [{"type": kind, "text": parts}]
    if not isinstance(parts, list):
        raise _check.refuse(name, "a string or a list of parts", parts)
    checked = []
    for index, part in enumerate(parts):
        own_name = f"{name}[{index}]"
        if not isinstance(part, dict):
            raise _check.refuse(own_name, "an object", part)
        if (given := part.get("type")) == "input_image" and kind == "input_text":
            url = _check.text(f"{own_name}.image_url", part.get("image_url"))
            checked.append({"type": given, "image_url": url, "detail": "auto"})
            continue
        if given not in (kind, *_TEXT_PARTS):
            message = f"{own_name} has the type {shown(given)}, which Lockstep does not take there"
            raise invalid(message, own_name)
        key = "refusal" if given == "refusal" else "text"
        checked.append({"type": kind, "text": _check.text(f"{own_name}.{key}", part.get(key))})
    return checked


def _is_from_assistant(item: Json) -> bool:
    return item["type"] in ("reasoning", *CALL_TEXT) or item.get("role") == "assistant"


def _continues(before: Json, item: Json) -> bool:
    if before.get("role") != "assistant":
        return _is_from_assistant(before)
    if item["type"] in CALL_TEXT:
        return before.get("phase") != "final_answer"
    return before.get("phase") == item.get("phase") == "commentary"


def _as_message(group: list[Json]) -> Json:
    first = group[0]
    if "output" in first:
        return {
            "role": "tool",
            "tool_call_id": first["call_id"],
            "content": _content(first["output"]),
        }
    if not _is_from_assistant(first):
        return {"role": first["role"], "content": _content(first["content"])}
    said = [_text(item["content"]) for item in group if item["type"] == "message"]
    thoughts = [_text(x["content"] or x["summary"]) for x in group if x["type"] == "reasoning"]
    message: Json = {"role": "assistant", "content": "\n".join(said)}
    if reasoning := "\n".join(filter(None, thoughts)):
        message["reasoning_content"] = reasoning
    if calls := [_as_call(item) for item in group if item["type"] in CALL_TEXT]:
        message["tool_calls"] = calls
    elif group[-1].get("phase") == "commentary":
        message["phase"] = "commentary"
    return message


def _as_call(item: Json) -> Json:
    name = full_name(item.get("namespace"), item["name"])
    if item["type"] == "custom_tool_call":
        own = {"type": "custom", "custom": {"name": name, "input": item["input"]}}
    else:
        own = {"type": "function", "function": {"name": name, "arguments": item["arguments"]}}
    return {"id": item["call_id"], **own}


def _content(parts: str | list[Json]) -> str | list[Json]:
    """Returns text, or chat's parts if there is an image."""
    if isinstance(parts, str) or all("text" in part for part in parts):
        return _text(parts)
    return [part | {"type": "text" if "text" in part else "image_url"} for part in parts]


def _text(parts: str | Iterable[Mapping[str, str]]) -> str:
    return parts if isinstance(parts, str) else "".join(part["text"] for part in parts)
