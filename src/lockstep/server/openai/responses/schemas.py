"""The bodies of the Responses routes. Null stands for the default, as in docs/openai.md."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from lockstep.server.bodies import Body
from lockstep.server.openai.schemas import ReasoningOptions, SamplingBody, Verbosity
from lockstep.text.conversation import Phase

Role = Literal["system", "developer", "user", "assistant"]
Status = Literal["in_progress", "completed", "incomplete"]
Includable = Literal[
    "message.output_text.logprobs",
    # These ask for more about items that no response has.
    "reasoning.encrypted_content",
    "file_search_call.results",
    "web_search_call.results",
    "web_search_call.action.sources",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "message.input_image.image_url",
]


class ItemImage(TypedDict):
    type: Literal["input_image"]
    image_url: str
    detail: NotRequired[str]


class ItemText(TypedDict):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Item(TypedDict):
    id: NotRequired[str]
    status: NotRequired[Status]


class MessageItem(Item):
    type: NotRequired[Literal["message"]]
    role: Role
    content: str | list[ItemText | ItemImage]
    phase: NotRequired[Phase]


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: list[ItemText]
    summary: NotRequired[list[ItemText]]


class CallItem(Item):
    call_id: str
    name: str
    namespace: NotRequired[str]


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str


class CustomCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str


class CallOutputItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | list[ItemText | ItemImage]


class ItemReference(TypedDict):
    type: Literal["item_reference"]
    id: str


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem


class OwnTool(TypedDict):
    type: Literal["function", "custom"]
    name: str
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any] | None]
    strict: NotRequired[bool | None]
    format: NotRequired[dict[str, Any] | None]


class Namespace(TypedDict):
    type: Literal["namespace"]
    name: str
    description: NotRequired[str]
    tools: list[OwnTool]


class NamedChoice(TypedDict):
    type: Literal["function", "custom"]
    name: str


class AllowedChoice(TypedDict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]]


ToolChoice = Literal["none", "auto", "required"] | NamedChoice | AllowedChoice


class TextOptions(Body):
    format: SkipValidation[dict[str, Any] | None] = None
    verbosity: Verbosity | None = None


class ResponseBody(SamplingBody):
    input: SkipValidation[str | list[OutputItem | CallOutputItem | ItemReference] | None] = None
    instructions: str | None = None
    date: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: SkipValidation[list[OwnTool | Namespace] | None] = None
    tool_choice: SkipValidation[ToolChoice | None] = None
    parallel_tool_calls: bool | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    max_output_tokens: int | None = None
    truncation: Literal["auto", "disabled"] | None = None
    include: SkipValidation[list[Includable] | None] = None
    top_logprobs: int | None = None
    metadata: SkipValidation[dict[str, str] | None] = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None
    chat_template_kwargs: dict[str, SkipValidation[Any]] | None = None


class Paging(Body):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100, strict=False)] = 20  # a query holds only text
    order: Literal["asc", "desc"] = "desc"


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponseObject(TypedDict):
    """A response, which also repeats the request's options."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    status: Status | Literal["failed"]
    error: dict[str, str] | None
    incomplete_details: dict[str, str | None] | None
    model: str
    output: list[OutputItem]
    usage: ResponseUsage | None
    tools: list[OwnTool | Namespace]
    tool_choice: ToolChoice
    seed: int
    system_fingerprint: str
    date: NotRequired[str]
    prompt_token_ids: NotRequired[list[int]]
    token_ids: NotRequired[list[int]]


class ItemList(TypedDict):
    object: Literal["list"]
    data: list[OutputItem | CallOutputItem]
    first_id: str
    last_id: str
    has_more: bool


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int
