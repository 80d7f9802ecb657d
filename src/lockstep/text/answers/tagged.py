"""The formats that set reasoning and calls apart by tags in one stream of text."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from lockstep.text.conversation import Conversation, Tool

CALL_END = "</tool_call>"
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


class Calls(Enum):
    """How calls are written."""

    HERMES = '<tool_call>{"name": NAME, "arguments": {}}</tool_call>'
    LLAMA = '{"name": NAME, "parameters": {}}, perhaps after <|python_tag|>'
    MISTRAL_LIST = '[TOOL_CALLS][{"name": NAME, "arguments": {}}]'
    MISTRAL = "[TOOL_CALLS]NAME[ARGS]{}"

    @property
    def opener(self) -> str:
        return {Calls.HERMES: "<tool_call>", Calls.LLAMA: "<|python_tag|>"}.get(
            self, "[TOOL_CALLS]"
        )

    @property
    def result_tags(self) -> list[str]:
        """What opens and closes a tool's result. Llama's has no tags of its own."""
        tags = {Calls.HERMES: [RESULT, RESULT_END], Calls.LLAMA: []}
        return tags.get(self, ["[TOOL_RESULTS]", "[/TOOL_RESULTS]"])


class Thinking(NamedTuple):
    opener: str
    closer: str
    gap: str  # between it and the text


THINKINGS = Thinking("<think>", "</think>", "\n\n"), Thinking("[THINK]", "[/THINK]", "")


@dataclass(frozen=True)
class Expected:
    """What may come after one prompt."""

    conversation: Conversation
    calls: Calls
    thinking: Thinking | None  # None: no reasoning, or none any more
    is_thinking: bool  # the prompt has opened it

    @property
    def tools(self) -> dict[str, Tool]:
        return {tool.name: tool for tool in self.conversation.callable_tools}
