"""Reads the tools of a chat: OpenAI's descriptions, Python's functions, and pydantic's models."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lockstep.base.checks import Checker
from lockstep.base.errors import RequestError, one_line
from lockstep.text.conversation import Tool

Tools = Sequence[Mapping[str, Any] | Callable[..., object]] | None

_check = Checker(RequestError)


def offering(tools: Tools, tool_choice: str = "auto") -> dict[str, Any]:
    """Returns the fields of a `Conversation` that offer these tools."""
    items = _check.items("tools", () if tools is None else tools)
    read = [_tool(f"tools[{index}]", tool) for index, tool in enumerate(items)]
    if _check.text("tool_choice", tool_choice) in ("none", "auto", "required"):
        return {"tools": read, "tool_choice": tool_choice}
    named = {"tool_choice": "required", "allowed_tools": [tool_choice], "parallel_calls": False}
    return {"tools": read, **named}


def function_tool(name: str, fields: Mapping[str, Any]) -> Tool:
    """Reads the `function` object of OpenAI's description, which errors call `name`."""
    description, strict = fields.get("description"), fields.get("strict")
    # TGI and huggingface_hub once called them arguments.
    parameters = fields.get("parameters", fields.get("arguments"))
    if not isinstance(parameters, dict | None):
        raise _check.refuse(f"{name}.parameters", "an object", parameters)
    return Tool(
        _check.text(f"{name}.name", fields.get("name")),
        None if description is None else _check.text(f"{name}.description", description),
        parameters,
        is_strict=strict is not None and _check.flag(f"{name}.strict", strict),
    )


def schema_of(name: str, source: Any) -> dict[str, Any]:
    """Returns the JSON schema of a class's fields or of a function's arguments."""
    import pydantic

    try:
        return pydantic.TypeAdapter(source).json_schema()
    except (pydantic.PydanticUserError, NameError) as error:
        raise RequestError(f"{name} has no JSON schema: {one_line(error)}") from None


def _tool(name: str, tool: object) -> Tool:
    if isinstance(tool, Mapping) and isinstance(tool.get("function"), Mapping):
        return function_tool(f"{name}.function", tool["function"])
    if not (inspect.isfunction(tool) or inspect.ismethod(tool) or isinstance(tool, type)):
        raise _check.refuse(name, 'a function, a pydantic model, or a dict with "function"', tool)
    schema = schema_of(name, tool)
    described = schema.pop("description", None) if isinstance(tool, type) else inspect.getdoc(tool)
    return Tool(tool.__name__, described, schema)
