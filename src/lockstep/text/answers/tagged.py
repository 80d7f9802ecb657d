"""Describes the formats that set reasoning and calls apart by tags in one stream of text."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from lockstep.text.conversation import Conversation, Tool

CALL, CALL_END = "<tool_call>", "</tool_call>"
RESULT, RESULT_END = "<tool_response>", "</tool_response>"
CALL_ID, ARGUMENTS = "[CALL_ID]", "[ARGS]"
# Where calls are JSON, a custom tool is a function with these parameters.
INPUT = "input"
INPUT_SCHEMA = {
    "type": "object",
    "properties": {INPUT: {"type": "string"}},
    "required": [INPUT],
    "additionalProperties": False,
}


class Shape(Enum):
    """The syntax of a call, after the tag that opens it."""

    ENCLOSED = '{"name": NAME, "arguments": {}}</tool_call>'
    BARE = '{"name": NAME, "parameters": {}}, as the whole answer, and perhaps with no tag'
    LIST = '[{"name": NAME, "arguments": {}}, ...]'
    NAMED = "NAME[ARGS]{}"


@dataclass(frozen=True)
class CallFormat:
    """The way that a family of models writes tool calls."""

    shape: Shape
    openers: tuple[str, ...]  # any of these opens a call; the first is the usual one
    inner_tags: tuple[str, ...] = ()  # those that may follow the opener
    result_tags: tuple[str, ...] = ()  # those that open and close a tool's result
    has_ids: bool = False  # a call may have an id, of nine letters and digits


HERMES = CallFormat(Shape.ENCLOSED, (CALL,), (CALL_END,), (RESULT, RESULT_END))
LLAMA = CallFormat(Shape.BARE, ("<|python_tag|>",))
MISTRAL = CallFormat(
    Shape.NAMED,
    ("[TOOL_CALLS]",),
    (CALL_ID, ARGUMENTS),
    ("[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    has_ids=True,
)
MISTRAL_LIST = replace(MISTRAL, shape=Shape.LIST)
GRANITE = CallFormat(Shape.LIST, ("<|tool_call|>", CALL))
# Its template asks for the special token, but the model spells out the other tag. Shown the token
# in an earlier call, it writes the next call with no tag at all.
GRANITE_3_1 = CallFormat(Shape.LIST, (CALL, "<|tool_call|>"))
CALL_FORMATS = HERMES, LLAMA, MISTRAL, MISTRAL_LIST, GRANITE, GRANITE_3_1


class Thinking(NamedTuple):
    opener: str
    closer: str
    gap: str  # between the closer and the text


THINKINGS = Thinking("<think>", "</think>", "\n\n"), Thinking("[THINK]", "[/THINK]", "")
SMOLLM3_THINKING = Thinking("<think>", "</think>", "\n")


@dataclass(frozen=True)
class Expected:
    """The tools, call format and reasoning that an answer to one prompt may have."""

    conversation: Conversation
    calls: CallFormat
    thinking: Thinking | None  # None: no reasoning, or none any more
    is_thinking: bool  # the prompt has already opened the reasoning

    @property
    def tools(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.conversation.callable_tools}
