"""The bodies of the Messages routes. Null stands for the default; see docs/openai.md."""

from typing import Any, Literal, NotRequired

from pydantic import SkipValidation
from typing_extensions import TypedDict

from lockstep.server.bodies import Body
from lockstep.server.openai.schemas import Effort, SamplingBody

Role = Literal["user", "assistant", "system"]
StopReason = Literal[
    "end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"
]


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ImageSource(TypedDict):
    type: Literal["base64"]
    media_type: str
    data: str


class ImageBlock(TypedDict):
    type: Literal["image"]
    source: ImageSource


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResultBlock(TypedDict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: NotRequired[str | list[TextBlock | ImageBlock]]
    is_error: NotRequired[bool]


AnswerBlock = TextBlock | ThinkingBlock | ToolUseBlock


class BlockMessage(TypedDict):
    role: Role
    content: str | list[AnswerBlock | ImageBlock | ToolResultBlock]


class ClientTool(TypedDict):
    name: str
    description: NotRequired[str]
    input_schema: dict[str, Any]
    strict: NotRequired[bool]


class ToolChoiceOptions(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]


class OutputOptions(Body):
    effort: Effort | None = None
    format: SkipValidation[dict[str, Any] | None] = None


class MessagesBody(SamplingBody):
    messages: SkipValidation[list[BlockMessage]]
    system: SkipValidation[str | list[TextBlock] | None] = None
    stop_sequences: SkipValidation[list[str] | None] = None
    tools: SkipValidation[list[ClientTool] | None] = None
    tool_choice: ToolChoiceOptions | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None
    date: str | None = None
    chat_template_kwargs: dict[str, SkipValidation[Any]] | None = None


class ThinkingTokens(TypedDict):
    thinking_tokens: int


class MessageUsage(TypedDict):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class MessageObject(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[AnswerBlock]
    stop_reason: StopReason
    stop_sequence: str | None
    usage: MessageUsage
    seed: int
    system_fingerprint: str
    date: NotRequired[str]
    prompt_token_ids: NotRequired[list[int]]
    token_ids: NotRequired[list[int]]


class MessageTokens(TypedDict):
    input_tokens: int
