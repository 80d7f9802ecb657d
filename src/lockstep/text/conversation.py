"""Defines a chat's request and answer, in the same form for every dialect and model."""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lockstep.text.grammars.grammar import Grammar

# As in chat completions: role and content, and where they apply reasoning_content, tool_calls
# (each with an id, and a function with a name and arguments as text, or a custom with a name and
# an input) and tool_call_id. From the Responses API, an assistant's may have a phase.
Message = Mapping[str, Any]
# Where a prompt ends: in the assistant's next turn, after the last message, or still inside it.
Ending = Literal["new turn", "closed", "open"]
# Whether the assistant's text is a remark between calls, or its final answer.
Phase = Literal["commentary", "final_answer"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    is_strict: bool = False  # its arguments follow the schema even if the call is not forced
    is_custom: bool = False  # it takes free text, and not JSON
    grammar: Grammar | None = None  # that a custom tool's text must match


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # names; None allows all
    parallel_calls: bool = True
    reasoning_effort: str | None = None
    grammar: Grammar | None = None  # for the answer's text, after any reasoning
    ending: Ending = "new turn"
    template_values: Mapping[str, Any] = field(default_factory=dict)
    date: datetime.date | None = None  # what the template sees in place of today
    # The name and description of a JSON schema for the answer, which harmony shows to the model.
    format_name: str | None = None
    format_description: str | None = None
    images: Sequence[str] = ()  # the tokens for each of the messages' marks; see prompts/images.py

    @property
    def uses_tools(self) -> bool:
        """Returns whether it offers tools, or holds calls or results."""
        has_calls = any("tool_calls" in m or m["role"] == "tool" for m in self.messages)
        return bool(self.tools) or has_calls

    @property
    def follows_result(self) -> bool:
        return bool(self.messages[-1]["role"] == "tool")

    @property
    def callable_tools(self) -> list[Tool]:
        if self.tool_choice == "none":
            return []
        allowed = None if self.allowed_tools is None else set(self.allowed_tools)
        return [tool for tool in self.tools if allowed is None or tool.name in allowed]


class Delta(NamedTuple):
    """The next piece of an answer, whose items are reasoning, text and tool calls."""

    item: int  # counts from 0; an item is over once a later one has begun
    kind: Literal["reasoning", "text", "call"]
    text: str  # of a call: its arguments, or a custom tool's input
    name: str = ""  # of the called tool, in each of its deltas
    phase: Phase | None = None  # of text, in a format that tells it
