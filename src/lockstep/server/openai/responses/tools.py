"""Reads `tools` and `tool_choice`. To a model, a tool in a namespace is one with a longer name."""

from dataclasses import replace
from typing import cast, get_args

from lockstep.base.checks import Checker, shown
from lockstep.base.errors import RequestError
from lockstep.server.bodies import Json, objects_in
from lockstep.server.errors import invalid
from lockstep.server.openai.common import ToolMode, optional_text
from lockstep.server.openai.formats import read_tool_grammar
from lockstep.text.conversation import Tool

_OWN_TYPES = ("function", "custom")

_check = Checker(RequestError)


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    """The tools of one request."""

    def __init__(self, given: object) -> None:
        self.tools: list[Tool] = []
        self.declared: list[Json] = []  # the same tools, as a response shows them
        self.left_out: set[str] = set()  # the types of built-in tools, which are never run
        self._calls: dict[str, Json] = {}
        for name, tool in objects_in("tools", [] if given is None else given):
            kind = _check.text(f"{name}.type", tool.get("type"))
            if kind in _OWN_TYPES:
                self.declared.append(self._add(name, tool, None))
            elif kind == "namespace":
                self.declared.append(self._add_namespace(name, tool))
            else:
                self.left_out.add(kind)

    def call_of(self, name: str) -> Json:
        """Returns the type, name and namespace of a call, even to a tool that the model made up."""
        return self._calls.get(name, {"type": "function_call", "name": name})

    def read_choice(self, choice: object) -> tuple[ToolMode, list[str] | None]:
        """Returns the mode, and the names of the tools that may be called, or None for all."""
        if not isinstance(choice, dict):
            modes = get_args(ToolMode)
            mode = _check.choice("tool_choice", "auto" if choice is None else choice, modes)
            return cast(ToolMode, mode), None
        if choice.get("type") != "allowed_tools":
            return "required", self._chosen("tool_choice", choice)
        mode = _check.choice("tool_choice.mode", choice.get("mode"), ("auto", "required"))
        names = {
            name: None
            for place, tool in objects_in("tool_choice.tools", choice.get("tools"))
            if _check.text(f"{place}.type", tool.get("type")) not in self.left_out
            for name in self._chosen(place, tool)
        }
        if not names and mode == "required":
            raise invalid("tool_choice requires a call, and allows no tool", "tool_choice")
        return (cast(ToolMode, mode), list(names)) if names else ("none", None)

    def _chosen(self, place: str, choice: Json) -> list[str]:
        if (kind := choice.get("type")) not in _OWN_TYPES:
            message = f"{place} has the type {shown(kind)}, and Lockstep runs no built-in tool"
            raise invalid(f"{message}; choose a function or a custom tool", "tool_choice")
        name = _check.text(f"{place}.name", choice.get("name"))
        name = full_name(optional_text(place, choice, "namespace"), name)
        # The Agents SDK puts a dot between a namespace and a name.
        for spelling in (name, name.replace(".", "__", 1)):
            if self._calls.get(spelling, {}).get("type", "").startswith(kind):
                return [spelling]
        raise invalid(f"{place} names {shown(name)}, which is no {kind} tool", "tool_choice")

    def _add_namespace(self, place: str, given: Json) -> Json:
        namespace, first = _check.text(f"{place}.name", given.get("name")), len(self.tools)
        description = optional_text(place, given, "description") or ""
        members = [
            self._add(*x, namespace) for x in objects_in(f"{place}.tools", given.get("tools"))
        ]
        if description and members:  # once, since it may be long and the tools many
            own = self.tools[first].description or ""
            both = f"{own}\n\nAbout all {full_name(namespace, '*')} tools: {description}"
            self.tools[first] = replace(self.tools[first], description=both.lstrip())
        return {
            "type": "namespace",
            "name": namespace,
            "description": description,
            "tools": members,
        }

    def _add(self, place: str, given: Json, namespace: str | None) -> Json:
        kind = _check.choice(f"{place}.type", given.get("type"), _OWN_TYPES)
        name = _check.text(f"{place}.name", given.get("name"))
        tool = Tool(full_name(namespace, name), optional_text(place, given, "description"))
        if tool.name in self._calls:
            raise invalid(f"two tools have the name {shown(tool.name)}", "tools")
        callers = _check.items(f"{place}.allowed_callers", given.get("allowed_callers") or [])
        if callers and "direct" not in callers:
            raise invalid(f"{place}.allowed_callers must have 'direct'; Lockstep runs no programs")
        if given.get("async"):
            raise invalid(f"`{place}.async` is not supported by Lockstep; leave it out", "tools")
        declared: Json = {"type": kind, "name": name, "description": tool.description}
        if kind == "custom":
            grammar = read_tool_grammar(given.get("format"))
            tool = replace(tool, is_custom=True, grammar=grammar)
            declared["format"] = (
                {"type": "grammar", "syntax": grammar.kind, "definition": grammar.source}
                if grammar
                else {"type": "text"}
            )
        else:
            parameters, strict = given.get("parameters"), given.get("strict")
            if not isinstance(parameters, dict | None):
                raise _check.refuse(f"{place}.parameters", "a JSON schema", parameters)
            strict = strict is not None and _check.flag(f"{place}.strict", strict)
            tool = replace(tool, parameters=parameters, is_strict=strict)
            declared |= {"parameters": parameters, "strict": strict}
        self.tools.append(tool)
        call = {"type": "custom_tool_call" if tool.is_custom else "function_call", "name": name}
        self._calls[tool.name] = call | ({"namespace": namespace} if namespace else {})
        return declared
